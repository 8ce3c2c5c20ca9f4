// Allocates through generated code, and names it in a perf map. The argument
// is what comes before each number there.
#include "../hosts/host.h"

int main(int count, char **arguments) {
    // push %rbp; mov %rsp,%rbp; call *%rsi; pop %rbp; ret
    static const unsigned char call[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd6, 0x5d, 0xc3};
    char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(code != MAP_FAILED);
    memcpy(code, call, sizeof call);

    char path[64];
    const char *prefix = count > 1 ? arguments[1] : "";
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    CHECK(map != NULL);
    fprintf(map, "%s%lx %s8 replaced\nnonsense\n", prefix, (uintptr_t)code, prefix);
    fprintf(map, "%s%lx %s8 JS:*grow app.js:3\n", prefix, (uintptr_t)code, prefix);
    fprintf(map, "%s%lx %s8 neighbour\n", prefix, (uintptr_t)code + 8, prefix);
    fclose(map);
    return !((void *(*)(size_t, void *))code)(4 * MIB, malloc);
}
