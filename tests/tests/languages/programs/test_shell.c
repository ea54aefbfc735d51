/* Tests APP in this process, and prints the replies that its own user's calls get. */
#include <assert.h>
#include <cpic.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CALL "multitrans call APP -d 'env WHICH'"

static CM_INT32 register_test(const char *tp)
{
    CM_INT32 length = (CM_INT32)strlen(tp), lu_length = 8, rc;
    atbter1(&length, (unsigned char *)tp, &lu_length, (unsigned char *)"        ", &rc);
    return rc;
}

static CM_INT32 accept_test(void)
{
    unsigned char tp_id[8];
    CM_INT32 rc;
    atbtea1(tp_id, &rc);
    return rc;
}

static CM_INT32 unregister_test(void)
{
    CM_INT32 yes = 1, rc;
    atbteu1(&yes, NULL, &rc);
    return rc;
}

static void *cancel_once_waiting(void *unused)
{
    while (system("multitrans status | grep -q 'APP (dev).*idle'") != 0)
        usleep(5000);
    assert(accept_test() == MT_TEST_IN_CONVERSATION);
    assert(unregister_test() == MT_TEST_OK);
    return unused;
}

int main(void)
{
    unsigned char id[CM_CID_SIZE], buffer[64];
    CM_INT32 size = sizeof buffer, length, data, status, asked, rc;
    pthread_t thread;

    assert(accept_test() == MT_TEST_WRONG_STATE);
    assert(unregister_test() == MT_TEST_WRONG_STATE);
    assert(register_test("NO-SUCH-TP") == MT_TEST_NOT_ALLOWED);
    for (int round = 0; round < 10; round++) {
        assert(register_test("APP") == MT_TEST_OK);
        assert(register_test("OUTER") == MT_TEST_WRONG_STATE);
        FILE *caller = popen(CALL, "w");
        assert(accept_test() == MT_TEST_OK);
        cmaccp(id, &rc);
        cmrcv(id, buffer, &size, &data, &length, &status, &asked, &rc);
        assert(rc == CM_OK && length == 9);
        while (status != CM_SEND_RECEIVED && rc == CM_OK)
            cmrcv(id, buffer, &size, &data, &length, &status, &asked, &rc);
        length = 7;
        cmsend(id, (unsigned char *)"tested\n", &length, &asked, &rc);
        cmdeal(id, &rc);
        assert(rc == CM_OK && pclose(caller) == 0);
        assert(system(CALL) == 0);
    }
    assert(register_test("APP") == MT_TEST_OK);
    pthread_create(&thread, NULL, cancel_once_waiting, NULL);
    assert(accept_test() == MT_TEST_CANCELLED);
    pthread_join(thread, NULL);
    return system(CALL);
}
