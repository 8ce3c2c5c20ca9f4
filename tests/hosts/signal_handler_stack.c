// Leaks in a handler for a signal that it raises itself, nested in another
// handler, on an alternate stack beside a guard page.
#include "host.h"

NOINLINE static void inner_handler(int signal) {
    marker_leak();
    escape(&signal);
}

NOINLINE static void outer_handler(int signal) {
    CHECK(raise(SIGUSR2) == 0);
    escape(&signal);
}

NOINLINE static void interrupted(void) {
    CHECK(raise(SIGUSR1) == 0);
}

int main(void) {
    stack_t stack = {.ss_sp = guarded_stack(32 * KIB), .ss_size = 32 * KIB};
    CHECK(sigaltstack(&stack, NULL) == 0);
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = outer_handler}, NULL) == 0);
    CHECK(sigaction(SIGUSR2, &(struct sigaction){.sa_handler = inner_handler, .sa_flags = SA_ONSTACK}, NULL) == 0);
    interrupted();
    return ok();
}
