// Leaks, says "done", and then prints the number of each signal that it gets, until SIGTERM.
#include "../hosts/host.h"

int main(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    marker_leak();
    put(STDOUT_FILENO, "done\n");
    for (int signal; (signal = sigwaitinfo(&all, NULL)) != SIGTERM;) dprintf(STDOUT_FILENO, "%d\n", signal);
    return 0;
}
