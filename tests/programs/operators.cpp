// build: -std=c++17 -fsized-deallocation
// Each via_ function allocates 10 blocks of 4,096 bytes with one form of new, and deletes 3.
#include "../hosts/host.h"

#include <new>

using std::nothrow;
constexpr std::align_val_t wide{256};

#define VIA(name, allocate, release)            \
    extern "C" NOINLINE void via_##name() {     \
        for (int i = 0; i < 10; i++) {          \
            void *block = escape(allocate);     \
            if (i < 3) release;                 \
        }                                       \
    }

VIA(new, operator new(4096), operator delete(block))
VIA(sized, operator new(4096), operator delete(block, 4096))
VIA(nothrow, operator new(4096, nothrow), operator delete(block, nothrow))
VIA(aligned, operator new(4096, wide), operator delete(block, 4096, wide))
VIA(aligned_nothrow, operator new(4096, wide, nothrow), operator delete(block, wide, nothrow))
VIA(array, operator new[](4096), operator delete[](block))
VIA(array_sized, operator new[](4096), operator delete[](block, 4096))
VIA(array_nothrow, operator new[](4096, nothrow), operator delete[](block, nothrow))
VIA(array_aligned, operator new[](4096, wide), operator delete[](block, wide))
VIA(array_aligned_nothrow, operator new[](4096, wide, nothrow), operator delete[](block, wide, nothrow))

int main() {
    via_new(), via_sized(), via_nothrow(), via_aligned(), via_aligned_nothrow();
    via_array(), via_array_sized(), via_array_nothrow(), via_array_aligned(), via_array_aligned_nothrow();
}
