#include <cpic.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
    CONVERSATION_ID id;
    char request[100], reply[120];
    CM_INT32 code, most = sizeof request, length;
    CM_DATA_RECEIVED_TYPE data;
    CM_STATUS_RECEIVED status;
    CM_REQUEST_TO_SEND_RECEIVED asked;
    CM_RETURN_CODE rc;

    for (atbgtrn(&code); code <= MT_ATB_NO_WORK; atbgtrn(&code)) {
        if (code != MT_ATB_OK)
            continue;
        cmaccp(id, &rc);
        cmrcv(id, (unsigned char *)request, &most, &data, &length, &status, &asked, &rc);
        if (rc != CM_OK || status != CM_SEND_RECEIVED)
            continue;
        length = sprintf(reply, "%d%.*s", (int)geteuid(), length - 8, request + 8);
        cmsend(id, (unsigned char *)reply, &length, &asked, &rc);
        cmdeal(id, &rc);
    }
    return code != MT_ATB_MUST_END;
}
