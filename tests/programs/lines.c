// build: -fno-builtin -Wno-unused-result
// Allocates 5,000 bytes through an inlined function, as the last act of each line.
#include <stdlib.h>

volatile int progress;

static inline __attribute__((always_inline)) void inlined(void) {
    malloc(5000); // inlined line
    progress++;
}

__attribute__((noipa)) static void hidden(void) {
    inlined(); // hidden line
    progress++;
}

__attribute__((noipa)) void exported(void) {
    hidden(); // exported line
    progress++;
}

int main(void) {
    exported(); // main line
    progress++;
    return 0;
}
