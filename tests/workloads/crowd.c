// Forks as many children as its argument says. Each allocates a little, and is then idle until stdin ends.
#include "../hosts/host.h"

int main(int argc, char **argv) {
    int ready[2];
    char byte;
    CHECK(argc == 2 && pipe(ready) == 0);
    for (int left = atoi(argv[1]); left > 0; left--) {
        pid_t child = fork();
        if (child == 0) {
            for (int block = 0; block < 1000; block++) escape(malloc(200));
            put(ready[1], "!");
            _exit(read(STDIN_FILENO, &byte, 1));
        }
        CHECK(child > 0 && read(ready[0], &byte, 1) == 1);
    }
    put(STDOUT_FILENO, "done\n");
    while (wait(NULL) > 0) {
    }
}
