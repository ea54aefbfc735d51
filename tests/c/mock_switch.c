/* A resource manager whose open string is a directory.
 *
 *   calls         gets a line for each call that has an XID
 *   opens.PROGRAM gets a byte each time that PROGRAM opens it
 *   answer.CALL   holds the code that CALL returns; 99 makes it exit the process
 *   branch.GTRID  is a prepared or heuristically ended branch
 */
#define _GNU_SOURCE
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "xa_switch.h"

static char directory[256];

static const char *path(const char *kind, const char *name, int length) {
    static char result[512];
    snprintf(result, sizeof result, "%s/%s%.*s", directory, kind, length, name);
    return result;
}

static const char *branch(XID *xid) { return path("branch.", xid->data, xid->gtrid_length); }

static int answer(const char *call) {
    int code = 0;
    FILE *file = fopen(path("answer.", call, 64), "r");
    if (file) {
        if (fscanf(file, "%d", &code) != 1) code = 0;
        fclose(file);
    }
    if (code == 99) _exit(1);
    return code;
}

/* Callers and recovery write to it under different accounts. */
static void append(const char *path, const char *text) {
    FILE *file = fopen(path, "a");
    fchmod(fileno(file), 0666);
    fprintf(file, "%s ", text);
    fclose(file);
}

static int logged(const char *call) {
    append(path("calls", "", 0), call);
    return answer(call);
}

static int end_branch(const char *call, XID *xid) {
    int code = logged(call);
    return code == 0 && unlink(branch(xid)) ? -4 : code;
}

static int open_(char *info, int rmid, long flags) {
    snprintf(directory, sizeof directory, "%s", info);
    append(path("opens.", program_invocation_short_name, 64), "");
    int is_recovery = !strcmp(program_invocation_short_name, "multitrans-recovery");
    return answer(is_recovery ? "open" : "open-in-tp");
}

static int close_(char *info, int rmid, long flags) { return 0; }
static int start(XID *xid, int rmid, long flags) { return logged("start"); }
static int end(XID *xid, int rmid, long flags) { return logged("end"); }
static int forget(XID *xid, int rmid, long flags) { return end_branch("forget", xid); }

static int rollback(XID *xid, int rmid, long flags) {
    /* A scan may have listed a branch just before its TP ended it, which is no call of note. */
    int is_recovery = !strcmp(program_invocation_short_name, "multitrans-recovery");
    return is_recovery && access(branch(xid), F_OK) ? -4 : end_branch("rollback", xid);
}

static int commit(XID *xid, int rmid, long flags) {
    return flags & TMONEPHASE ? logged("one-phase") : end_branch("commit", xid);
}

static int prepare(XID *xid, int rmid, long flags) {
    int code = logged("prepare");
    if (code == 0) {
        FILE *file = fopen(branch(xid), "w");
        fwrite(xid, sizeof *xid, 1, file);
        fclose(file);
    }
    return code;
}

static int recover(XID *xids, long room, int rmid, long flags) {
    static glob_t found;
    static size_t next;
    int count = 0, code = answer("recover");
    if (code) return code;
    if (flags & TMSTARTRSCAN) {
        next = 0;
        glob(path("branch.*", "", 0), 0, NULL, &found);
    }
    while (count < room && next < found.gl_pathc) {
        FILE *file = fopen(found.gl_pathv[next++], "r");
        if (!file) continue;
        count += fread(&xids[count], sizeof *xids, 1, file);
        fclose(file);
    }
    return count;
}

struct xa_switch_t mock_switch = {"mock", 0, 0, open_, close_, start, end, rollback, prepare, commit, recover, forget};
struct xa_switch_t dynamic_switch = {"dynamic", TMREGISTER};
