/* A libfcgi worker that reads the whole request, and then sends it back. */
#include <fcgiapp.h>

static char body[2 << 20];

int main(void)
{
    FCGX_Request request;

    if (FCGX_Init() != 0 || FCGX_InitRequest(&request, 0, 0) != 0)
        return 1;
    while (FCGX_Accept_r(&request) >= 0)
        FCGX_PutStr(body, FCGX_GetStr(body, sizeof body, request.in), request.out);
    return 0;
}
