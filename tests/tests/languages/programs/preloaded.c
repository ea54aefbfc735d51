/* Replies with its uid at start-up, in a fork handler and after End_Preload, and a random number. */
#include <cpic.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int in_handler = -1;

static void note_uid(void) { in_handler = getuid(); }

int main(void)
{
    CONVERSATION_ID id;
    unsigned char buffer[100];
    CM_DATA_RECEIVED_TYPE data;
    CM_REQUEST_TO_SEND_RECEIVED asked;
    CM_SEND_TYPE type = CM_SEND_AND_DEALLOCATE;
    CM_RETURN_CODE rc;
    int at_start = getuid(), after;

    srand(getpid());
    printf("started");
    pthread_atfork(NULL, NULL, note_uid);
    mtendpre(&rc);
    after = rc == MT_ATB_OK ? (int)getuid() : -1;
    for (atbgtrn(&rc); rc == MT_ATB_OK; atbgtrn(&rc)) {
        CM_INT32 length = sizeof buffer;
        CM_STATUS_RECEIVED status = CM_NO_STATUS_RECEIVED;

        cmaccp(id, &rc);
        while (rc == CM_OK && status != CM_SEND_RECEIVED)
            cmrcv(id, buffer, &length, &data, &length, &status, &asked, &rc);
        length = sprintf((char *)buffer, "%d %d %d %d", at_start, in_handler, after, rand());
        cmsst(id, &type, &rc);
        cmsend(id, buffer, &length, &asked, &rc);
    }
    return 0;
}
