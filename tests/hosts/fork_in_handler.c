// A timer's handler forks in the middle of whatever is running, by fork and by
// _Fork in turn. Each child returns from the handler into that code.
#include "host.h"

#include <sys/time.h>

enum { FORKS = 60 };

static volatile sig_atomic_t forks, is_child;

static void handler(int number) {
    (void)number;
    if (is_child || forks == FORKS) return;
    pid_t child = forks % 2 ? fork() : _Fork();
    is_child = child == 0;
    CHECK(is_child || reap(child) == 0);
    forks++;
}

int main(void) {
    struct itimerval often = {{0, 500}, {0, 500}};
    signal(SIGPROF, handler);
    CHECK(setitimer(ITIMER_PROF, &often, NULL) == 0);
    while (forks < FORKS && !is_child) churn(MIB);
    if (is_child) {
        churn(MIB);
        _exit(0);
    }
    marker_leak();
    return ok();
}
