/* X/Open's structures, as a resource manager's library has them. */
typedef struct {
    long format, gtrid_length, bqual_length;
    char data[128];
} XID;

struct xa_switch_t {
    char name[32];
    long flags, version;
    int (*open)(char *, int, long);
    int (*close)(char *, int, long);
    int (*start)(XID *, int, long);
    int (*end)(XID *, int, long);
    int (*rollback)(XID *, int, long);
    int (*prepare)(XID *, int, long);
    int (*commit)(XID *, int, long);
    int (*recover)(XID *, long, int, long);
    int (*forget)(XID *, int, long);
    int (*complete)(int *, int *, int, long);
};

#define TMREGISTER 1
#define TMSTARTRSCAN 0x01000000
#define TMONEPHASE 0x40000000
