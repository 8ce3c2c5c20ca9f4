// lifetimes spike: holds 8 MiB throughout, and 64 MiB more for 50 ms.
// lifetimes flat: holds 8 MiB in blocks of 1 KiB, which it replaces 100 times over.
// lifetimes flat-then-freed: the same, and then frees them.
#include "../hosts/host.h"

enum { BLOCKS = 8192 };

static void *base[BLOCKS];

NOINLINE static void renew_base(void) {
    for (int i = 0; i < BLOCKS; i++) {
        free(base[i]);
        base[i] = malloc(KIB);
    }
}

NOINLINE static void spike(void) {
    void *blocks[64];
    for (int i = 0; i < 64; i++) blocks[i] = escape(malloc(MIB));
    usleep(50000);
    for (int i = 0; i < 64; i++) free(blocks[i]);
}

NOINLINE static void scratch(void) {
    for (int i = 0; i < 10000; i++) free(escape(malloc(100)));
}

NOINLINE static void afterwards(void) { escape(malloc(16 * MIB)); }

int main(int argc, char **argv) {
    CHECK(argc == 2);
    renew_base();
    if (strcmp(argv[1], "spike")) {
        for (int round = 0; round < 100; round++) renew_base();
        for (int i = 0; i < BLOCKS && !strcmp(argv[1], "flat-then-freed"); i++) free(base[i]);
        return 0;
    }
    spike();
    scratch();
    afterwards();
    return 0;
}
