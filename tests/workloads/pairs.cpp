// build: -fno-builtin -fno-allocation-dce
// Usage: pairs malloc|new COUNT
#include <cstdlib>

int main(int, char **argv) {
    for (long left = atol(argv[2]); left > 0; left--) argv[1][0] == 'n' ? delete new long : free(malloc(8));
}
