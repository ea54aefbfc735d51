/* Both sides of an echo in CPI-C: `main` is the TP, and the benchmark's callers load `call`. */
#include "cpic.h"
#include <stdlib.h>

int main(void)
{
    static unsigned char buffer[32767];
    unsigned char id[CM_CID_SIZE];
    CM_INT32 size = sizeof buffer, length, data, status, asked, code, rc;

    for (atbgtrn(&code); code <= MT_ATB_NO_WORK; atbgtrn(&code)) {
        cmaccp(id, &rc);
        if (rc == CM_OK)
            cmrcv(id, buffer, &size, &data, &length, &status, &asked, &rc);
        if (rc == CM_OK)
            cmsend(id, buffer, &length, &asked, &rc);
        if (rc == CM_OK)
            cmdeal(id, &rc);
    }
    return 0;
}

int choose_socket(const char *socket)
{
    return setenv("MULTITRANS_SOCKET", socket, 1);
}

/* Returns the length of the reply, which is at most `length`, or minus the return code. */
int call(const unsigned char *request, unsigned char *reply, CM_INT32 length)
{
    unsigned char id[CM_CID_SIZE];
    CM_INT32 received = 0, data, status, asked, rc;

    cminit(id, (const unsigned char *)"BENCH   ", &rc);
    if (rc == CM_OK)
        cmallc(id, &rc);
    if (rc == CM_OK)
        cmsend(id, request, &length, &asked, &rc);
    if (rc == CM_OK)
        cmrcv(id, reply, &length, &data, &received, &status, &asked, &rc);
    return rc == CM_DEALLOCATED_NORMAL ? received : -rc;
}
