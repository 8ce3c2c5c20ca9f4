// needs: root
// Forks four workers that each become nobody and then serve. The last forks
// again after that, and its child leaks.
#include "host.h"

#include <grp.h>

enum { WORKERS = 4, NOBODY = 65534 };

static int serve(int worker) {
    CHECK(setgroups(0, NULL) == 0 && setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
    churn(16 * MIB);
    if (worker < WORKERS - 1) return 0;
    pid_t child = fork();
    if (child != 0) return reap(child);
    marker_leak();
    return 0;
}

int main(void) {
    pid_t workers[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        if ((workers[i] = fork()) == 0) exit(serve(i));
    }
    for (int i = 0; i < WORKERS; i++) CHECK(reap(workers[i]) == 0);
    return ok();
}
