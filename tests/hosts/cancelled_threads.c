// Allocates with a cancellation pending. malloc and free are no cancellation
// points, so each thread must get as far as pthread_testcancel.
#include "host.h"

static void *allocate(void *finished) {
    CHECK(pthread_cancel(pthread_self()) == 0);
    churn(8 * MIB);
    *(int *)finished = 1;
    pthread_testcancel();
    return NULL;
}

int main(void) {
    for (int i = 0; i < 8; i++) {
        int finished = 0;
        CHECK(join_thread(start_thread(allocate, &finished)) == PTHREAD_CANCELED && finished);
    }
    marker_leak();
    return ok();
}
