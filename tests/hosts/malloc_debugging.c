// build: -Wl,--no-as-needed -l:libc_malloc_debug.so.0
// Runs on glibc's checking allocator, whose symbols have only hidden versions.
#include "host.h"

#include <malloc.h>
#include <mcheck.h>

static void check_from_the_start(void) {
    CHECK(mcheck(NULL) == 0);
}

__attribute__((section(".preinit_array"), used)) static void (*const early)(void) = check_from_the_start;

int main(void) {
    void *block = escape(malloc(100));
    CHECK(mprobe(block) == MCHECK_OK && malloc_usable_size(block) == 100);
    marker_leak();
    return ok();
}
