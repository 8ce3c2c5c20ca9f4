// Installs, with prctl, a filter that kills on any call that glibc's allocator
// and fork do not need. Then it allocates 100 MiB, and forks.
#include "host.h"

#include "filter.h"

int main(void) {
    struct sock_filter code[] = {LOAD_NUMBER, ALLOW_BARE_MINIMUM, RETURN(KILL_PROCESS)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PROGRAM(code)) == 0);
    marker_leak();
    churn(100 * MIB);
    pid_t child = fork();
    if (child == 0) {
        churn(8 * MIB);
        exit(0);
    }
    CHECK(reap(child) == 0);
    return ok();
}
