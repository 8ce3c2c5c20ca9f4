// A worker's first act after fork is to install, with syscall, a filter that
// kills on nearly every call. It is the worker that leaks.
#include "host.h"

#include "filter.h"

int main(void) {
    churn(8 * MIB);
    pid_t worker = fork();
    if (worker == 0) {
        struct sock_filter code[] = {LOAD_NUMBER, ALLOW_BARE_MINIMUM, RETURN(KILL_PROCESS)};
        CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
        CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, PROGRAM(code)) == 0);
        marker_leak();
        churn(32 * MIB);
        exit(0);
    }
    CHECK(reap(worker) == 0);
    return ok();
}
