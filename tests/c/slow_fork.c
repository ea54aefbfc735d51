/* Holds a parent back after each fork, as a busy host does, so that its child gets far ahead. */

#include <pthread.h>
#include <unistd.h>

static void fall_behind(void) { usleep(500000); }

__attribute__((constructor)) static void install(void) { pthread_atfork(NULL, fall_behind, NULL); }
