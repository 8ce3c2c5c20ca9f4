// Forks from a thread that has never allocated, and by a raw system call that
// runs no fork handlers. Each child frees its copy of the leaked blocks.
#include "host.h"

#include <sys/syscall.h>

static void free_markers_and_exit(void) {
    for (int i = 0; i < MARKER_BLOCKS; i++) free(marker_blocks[i]);
    churn(8 * MIB);
    _exit(0);
}

static void *fork_first_thing(void *unused) {
    pid_t child = fork();
    if (child == 0) free_markers_and_exit();
    CHECK(reap(child) == 0);
    return unused;
}

int main(void) {
    marker_leak();
    pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) free_markers_and_exit();
    CHECK(reap(child) == 0);
    join_thread(start_thread(fork_first_thing, NULL));
    return ok();
}
