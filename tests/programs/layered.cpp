// plugin: -DPLUGIN -shared -fPIC -fno-builtin
// A program, and an allocator to preload whose functions are built on one another.
#include "../hosts/host.h"

#ifdef PLUGIN
static char pool[64 * MIB];
static size_t used;

extern "C" void *calloc(size_t count, size_t size) noexcept {
    return memset(malloc(count * size), 0, count * size);
}

void *operator new(size_t size) {
    return size > 64 ? malloc(size) : &pool[used += 64];
}
#else
enum { BLOCKS = 500000 };

extern "C" NOINLINE void via_calloc() { escape(calloc(1, 100)); }
extern "C" NOINLINE void via_heap() { escape(operator new(100)); }
extern "C" NOINLINE void via_pool() { escape(operator new(50)); }

int main() {
    for (int i = 0; i < BLOCKS; i++) {
        via_calloc();
        via_heap();
        via_pool();
    }
}
#endif
