// Forks with no descriptor to spare, and with a file size limit of 0 under which
// growing any file raises SIGXFSZ.
#include "host.h"

#include <sys/resource.h>

static void fork_under(int resource, rlim_t limit) {
    struct rlimit usual;
    CHECK(getrlimit(resource, &usual) == 0);
    CHECK(setrlimit(resource, &(struct rlimit){limit, usual.rlim_max}) == 0);
    pid_t child = fork();
    if (child == 0) {
        churn(8 * MIB);
        exit(0);
    }
    CHECK(reap(child) == 0 && setrlimit(resource, &usual) == 0);
}

int main(void) {
    fork_under(RLIMIT_NOFILE, 3);
    fork_under(RLIMIT_NOFILE, 4);
    fork_under(RLIMIT_FSIZE, 0);
    marker_leak();
    return ok();
}
