// exit: SIGSEGV
// Dies of a fault straight after leaking.
#include "host.h"

#include <sys/resource.h>

int main(void) {
    CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0);
    marker_leak();
    ok();
    return *(volatile int *)escape(NULL);
}
