// Prints the median microseconds from a fork to the child's end, with an exec of the arguments if there are any.
#include "../hosts/host.h"

#include <time.h>

enum { ROUNDS = 201 };

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int argc, char **argv) {
    double times[ROUNDS];
    if (getenv("CHILD_PRELOAD")) setenv("LD_PRELOAD", getenv("CHILD_PRELOAD"), 1);
    for (int round = 0; round < ROUNDS; round++) {
        double began = now_us();
        pid_t child = fork();
        if (child == 0) _exit(argc > 1 ? execv(argv[1], argv + 1) : 0);
        CHECK(reap(child) == 0);
        times[round] = now_us() - began;
    }
    qsort(times, ROUNDS, sizeof *times, ascending);
    printf("%f\n", times[ROUNDS / 2]);
}
