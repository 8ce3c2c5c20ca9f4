// Sixteen threads begin with pthread_getattr_np, which allocates while it holds
// the thread's lock.
#include "host.h"

static void *ask(void *unused) {
    for (int i = 0; i < 200; i++) {
        pthread_attr_t attributes;
        CHECK(pthread_getattr_np(pthread_self(), &attributes) == 0);
        pthread_attr_destroy(&attributes);
    }
    return unused;
}

int main(void) {
    run_threads(16, ask);
    ask(NULL);
    marker_leak();
    return ok();
}
