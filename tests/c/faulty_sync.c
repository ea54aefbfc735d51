/* Preloaded into a scheduler, and so its store, to make a disk that fails under the queue's database and its
 * write-ahead log.
 *
 * While $FAULTS/fail exists, their syncs fail. As in Linux, the unsynced pages can then still be read, but no later
 * sync writes them. $FAULTS/NAME.disk holds what has reached the disk, so a test cuts the power by copying it over NAME.
 * While $FAULTS/kill exists, a sync that succeeds is the last thing that the process does. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PAGE = 4096 };

static int is_set(const char *fault) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), fault);
    return access(path, F_OK) == 0;
}

/* Returns the file's name if it is the database or its log, and otherwise NULL. */
static const char *name_of(int descriptor) {
    char link[64], path[512] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    const char *name = readlink(link, path, sizeof path - 1) > 0 ? strrchr(path, '/') : NULL;
    if (name && strcmp(name, "/store.db") == 0) return "store.db";
    if (name && strcmp(name, "/store.db-wal") == 0) return "store.db-wal";
    return NULL;
}

/* NAME.dirty lists the unsynced pages. It is a file, since the page cache outlives a process. */
static int open_beside(const char *name, const char *ending, int flags) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s.%s", getenv("FAULTS"), name, ending);
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC | flags, 0600);
    if (descriptor < 0) abort();
    return descriptor;
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset) {
    const char *name = name_of(descriptor);
    if (name) {
        int dirty = open_beside(name, "dirty", O_APPEND);
        for (off64_t page = offset - offset % PAGE; page < offset + (off64_t)count; page += PAGE)
            if (write(dirty, &page, sizeof page) != sizeof page) abort();
        close(dirty);
    }
    return syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}

ssize_t pwrite(int descriptor, const void *bytes, size_t count, off_t offset) {
    return pwrite64(descriptor, bytes, count, offset);
}

static void write_back(int descriptor, const char *name) {
    int dirty = open_beside(name, "dirty", 0), disk = open_beside(name, "disk", 0);
    char bytes[PAGE];
    off64_t page;
    while (read(dirty, &page, sizeof page) == sizeof page) {
        ssize_t count = pread(descriptor, bytes, PAGE, page);
        if (count < 0 || syscall(SYS_pwrite64, disk, bytes, count, page) != count) abort();
    }
    struct stat file;
    if (fstat(descriptor, &file) || ftruncate(disk, file.st_size)) abort();
    close(dirty);
    close(disk);
}

int fsync(int descriptor) {
    const char *name = name_of(descriptor);
    if (!name) return syscall(SYS_fsync, descriptor);
    int fails = is_set("fail");
    if (!fails) write_back(descriptor, name);
    close(open_beside(name, "dirty", O_TRUNC));
    if (fails) {
        errno = EIO;
        return -1;
    }
    if (is_set("kill")) kill(getpid(), SIGKILL);
    return 0;
}

int fdatasync(int descriptor) { return fsync(descriptor); }
