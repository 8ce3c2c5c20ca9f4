// build: -fno-builtin
// Each via_ function allocates 10 blocks of 4,096 bytes in one way, and frees 3.
#include "../hosts/host.h"

#include <malloc.h>

// C23's, which older libraries lack.
void free_sized(void *block, size_t size) __attribute__((weak));
void free_aligned_sized(void *block, size_t alignment, size_t size) __attribute__((weak));

#define VIA(name, allocate, release)                   \
    NOINLINE static void via_##name(void) {            \
        for (int i = 0; i < 10; i++) {                 \
            void *block;                               \
            allocate;                                  \
            CHECK(block != NULL);                      \
            if (i < 3) release;                        \
        }                                              \
    }

VIA(malloc, block = malloc(4096), free(block))
VIA(calloc, block = calloc(64, 64), free(block))
VIA(realloc, block = realloc(NULL, 4096), free(block))
VIA(reallocarray, block = reallocarray(NULL, 64, 64), free(block))
VIA(memalign, block = memalign(256, 4096), free(block))
VIA(posix_memalign, CHECK(posix_memalign(&block, 256, 4096) == 0), free(block))
VIA(valloc, block = valloc(4096), free(block))
VIA(pvalloc, block = pvalloc(4096), free(block))
VIA(free_sized, block = malloc(4096), free_sized(block, 4096))
VIA(aligned_alloc, block = aligned_alloc(256, 4096), free_aligned_sized(block, 256, 4096))

int main(int argc, char **argv) {
    via_malloc(), via_calloc(), via_realloc(), via_reallocarray(), via_memalign();
    via_posix_memalign(), via_valloc(), via_free_sized(), via_aligned_alloc();
    // jemalloc has none, and must not be handed glibc's blocks.
    if (argc < 2 || !strstr(argv[1], "jemalloc")) via_pvalloc();
    return 0;
}
