// build: -rdynamic -fno-builtin
// Defines its own dlsym, which allocates, and its own versions of calls that a
// profiler might make from inside malloc, which fail the test.
#include "host.h"

#include <sys/socket.h>
#include <time.h>

void *dlsym(void *restrict library, const char *restrict name) {
    free(escape(calloc(1, 2 * MIB)));
    return dlvsym(library, name, "GLIBC_2.2.5");
}

#define FORBID(name)                           \
    void forbidden_##name(void) __asm__(#name); \
    void forbidden_##name(void) { quit(1, #name " was called\n"); }

FORBID(clock_gettime)
FORBID(dl_iterate_phdr)
FORBID(getauxval)
FORBID(getenv)
FORBID(memmove)
FORBID(mmap)
FORBID(pthread_getattr_np)
FORBID(pthread_mutex_lock)
FORBID(sendmsg)
FORBID(socket)

int main(void) {
    churn(32 * MIB);
    marker_leak();
    return ok();
}
