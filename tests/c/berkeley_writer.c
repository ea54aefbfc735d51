/* Writes to Berkeley DB on a TP's behalf, so that the TP needs no foreign calls of its own.
 *
 * It poses as a resource. Enlisted ahead of db_xa_switch, its start comes before that branch, where
 * a database must be opened, and its end falls inside it.
 */
#include <db.h>
#include <stddef.h>

#include "xa_switch.h"

static DB *database;

static int nothing(char *info, int rmid, long flags) { return 0; }
static int undone(XID *xid, int rmid, long flags) { return 0; }
static int read_only(XID *xid, int rmid, long flags) { return 3; }
static int none(XID *xids, long room, int rmid, long flags) { return 0; }

static int open_database(XID *xid, int rmid, long flags) {
    if (database) return 0;
    if (db_create(&database, NULL, DB_XA_CREATE)) return -3;
    return database->open(database, NULL, "test.db", NULL, DB_BTREE, DB_CREATE | DB_AUTO_COMMIT, 0666) ? -3 : 0;
}

static int write_record(XID *xid, int rmid, long flags) {
    DBT key = {.data = xid->data, .size = xid->gtrid_length}, value = {.data = "written", .size = 7};
    return database->put(database, NULL, &key, &value, 0) ? -3 : 0;
}

struct xa_switch_t writer_switch = {"writer", 0, 0, nothing, nothing, open_database, write_record, undone, read_only, NULL, none};
