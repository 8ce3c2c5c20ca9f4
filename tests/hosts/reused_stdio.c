// Closes stdout and stderr and opens data files under their numbers, which must
// stay empty. A program that it then runs must inherit no further descriptor.
#include "host.h"

#include <sys/stat.h>

static int open_descriptors(int with_close_on_exec) {
    int count = 0;
    for (int fd = 0; fd < 4096; fd++) {
        int flags = fcntl(fd, F_GETFD);
        count += flags >= 0 && (with_close_on_exec || !(flags & FD_CLOEXEC));
    }
    return count;
}

int main(int argc, char **argv) {
    if (argc > 1) return open_descriptors(0);
    CHECK(close_range(3, ~0u, CLOSE_RANGE_CLOEXEC) == 0);
    int out = fcntl(1, F_DUPFD_CLOEXEC, 10), before = open_descriptors(1);
    close(1);
    close(2);
    CHECK(memfd_create("one", 0) == 1 && memfd_create("two", 0) == 2);
    marker_leak();
    churn(32 * MIB);
    pid_t child = fork();
    if (child == 0) {
        CHECK(open_descriptors(1) <= before);
        execl("/proc/self/exe", argv[0], "count", NULL);
    }
    CHECK(reap(child) == 3);
    struct stat one, two;
    CHECK(fstat(1, &one) == 0 && fstat(2, &two) == 0 && one.st_size + two.st_size == 0);
    CHECK(dup2(out, 1) == 1);
    return ok();
}
