// build: -fno-builtin
// Four call sites that a sampler could get wrong. Prints each one's name, bytes and blocks.
#include "../hosts/host.h"

static size_t bytes, count;

static inline __attribute__((always_inline)) void *counted(void *block, size_t size) {
    bytes += size;
    count++;
    return realloc(block, size);
}

NOINLINE static void tiny(void) {
    for (int i = 0; i < 10000000; i++) free(counted(NULL, 24));
}

NOINLINE static void huge(void) {
    for (int i = 0; i < 2000; i++) free(counted(NULL, 300 * KIB + (size_t)i * KIB));
}

NOINLINE static void mixed(void) {
    for (int i = 0; i < 2000000; i++) free(counted(NULL, i % 4000 ? 100 : 700 * KIB));
}

NOINLINE static void grown(void) {
    for (int i = 0; i < 200; i++) {
        void *block = NULL;
        for (size_t size = 64; size < 2 * MIB; size += size / 2) block = counted(block, size);
        free(block);
    }
}

#define REPORT(site) (bytes = count = 0, site(), printf(#site " %zu %zu\n", bytes, count))

int main(void) {
    REPORT(tiny), REPORT(huge), REPORT(mixed), REPORT(grown);
    return 0;
}
