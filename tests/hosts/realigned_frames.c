// Leaks under frames that have both an over-aligned local and a variable-length
// array, whose unwind rules are expressions that read memory.
#include "host.h"

NOINLINE static void realigned(size_t bytes, int depth) {
    _Alignas(64) char aligned[64];
    char variable[bytes];
    escape(aligned);
    escape(variable);
    if (depth > 0) {
        realigned(bytes + 24, depth - 1);
    } else {
        marker_leak();
    }
    escape(variable);
}

int main(void) {
    realigned(100, 2);
    return ok();
}
