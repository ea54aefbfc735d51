/* Preloaded into wrk, which knows only TCP: every connection goes to the Unix socket $WRK_SOCKET. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

int socket(int family, int type, int protocol)
{
    return syscall(SYS_socket, AF_UNIX, type, 0);
}

int connect(int descriptor, const struct sockaddr *ignored, socklen_t length)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, getenv("WRK_SOCKET"), sizeof address.sun_path - 1);
    return syscall(SYS_connect, descriptor, &address, sizeof address);
}
