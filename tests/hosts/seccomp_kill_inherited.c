// Leaks in its first image, and has a child run a second one under a filter
// that kills on sockets and on calls that a profiler's start-up might make.
#include "host.h"

#include "filter.h"

int main(int argc, char **argv) {
    if (argc > 1) {
        churn(8 * MIB);
        return 0;
    }
    marker_leak();
    pid_t child = fork();
    if (child == 0) {
        struct sock_filter code[] = {
            LOAD_NUMBER,
            ON(socket, KILL_PROCESS),
            ON(memfd_create, KILL_PROCESS),
            ON(madvise, KILL_PROCESS),
#ifdef SYS_access // Without that call, the loader itself needs this one.
            ON(faccessat, KILL_PROCESS),
#endif
            ON(readlinkat, KILL_PROCESS),
            RETURN(ALLOW),
        };
        CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
        CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PROGRAM(code)) == 0);
        execl("/proc/self/exe", argv[0], "again", NULL);
        _exit(1);
    }
    CHECK(reap(child) == 0);
    return ok();
}
