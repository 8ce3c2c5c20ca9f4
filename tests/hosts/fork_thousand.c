// Forks 1,000 times while eight threads allocate. Each child allocates.
#include "host.h"

#include <stdatomic.h>

static atomic_int done;

static void *allocate(void *unused) {
    while (!done) {
        churn(64 * KIB);
        sched_yield();
    }
    return unused;
}

int main(void) {
    pthread_t threads[8];
    marker_leak();
    for (int i = 0; i < 8; i++) threads[i] = start_thread(allocate, NULL);
    for (int i = 0; i < 1000; i++) {
        pid_t child = fork();
        if (child == 0) {
            churn(64 * KIB);
            _exit(0);
        }
        CHECK(reap(child) == 0);
    }
    done = 1;
    for (int i = 0; i < 8; i++) join_thread(threads[i]);
    return ok();
}
