/* A caller: `ask TP TEXT` sends one record, and prints the reply. */
#include <cpic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(const char *call, CM_RETURN_CODE code)
{
    unsigned char why[512];
    CM_INT32 size = sizeof why, length;
    CM_RETURN_CODE rc;

    if (code != CM_OK) {
        mterror(why, &size, &length, &rc);
        fprintf(stderr, "ask: %s returned %d: %.*s\n", call, (int)code, (int)length, (char *)why);
        exit(1);
    }
}

int main(int argc, char **argv)
{
    unsigned char id[CM_CID_SIZE], reply[4096];
    CM_INT32 length, size = sizeof reply;
    CM_DATA_RECEIVED_TYPE data;
    CM_STATUS_RECEIVED status;
    CM_REQUEST_TO_SEND_RECEIVED asked;
    CM_RETURN_CODE rc;

    if (argc != 3) {
        fputs("usage: ask TP TEXT\n", stderr);
        return 2;
    }
    cminit(id, (const unsigned char *)"        ", &rc);
    check("cminit", rc);
    length = (CM_INT32)strlen(argv[1]);
    cmstpn(id, (unsigned char *)argv[1], &length, &rc);
    check("cmstpn", rc);
    cmallc(id, &rc);
    check("cmallc", rc);
    length = (CM_INT32)strlen(argv[2]);
    cmsend(id, (unsigned char *)argv[2], &length, &asked, &rc);
    check("cmsend", rc);
    do {
        cmrcv(id, reply, &size, &data, &length, &status, &asked, &rc);
        fwrite(reply, 1, (size_t)length, stdout); /* the last data comes with the end */
    } while (rc == CM_OK && status == CM_NO_STATUS_RECEIVED);
    if (rc == CM_OK)
        cmdeal(id, &rc);
    check("the conversation", rc == CM_DEALLOCATED_NORMAL ? CM_OK : rc);
    return 0;
}
