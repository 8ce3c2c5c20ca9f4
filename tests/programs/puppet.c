// Does as each line of stdin says, and answers "done".
#include "../hosts/host.h"

#include <sys/prctl.h>

enum { MAX_BLOCKS = 1 << 22 };

static void *blocks[MAX_BLOCKS];
static size_t held;

NOINLINE static void puppet_leak(size_t count, size_t size) {
    while (count--) CHECK(held < MAX_BLOCKS && (blocks[held++] = malloc(size)));
}

// Each bit of `path` picks one of two call sites, so each path is a stack of its own.
NOINLINE static void descend(size_t path, int bits) {
    if (bits == 0) {
        escape(malloc(64));
    } else if (path & 1) {
        descend(path >> 1, bits - 1);
        __asm__ volatile("nop");
    } else {
        descend(path >> 1, bits - 1);
        __asm__ volatile("nop; nop");
    }
}

// Prints the child's pid once it has ended.
static void leak_in_child(size_t size) {
    pid_t child = fork();
    if (child == 0) {
        puppet_leak(1, size);
        _exit(0);
    }
    CHECK(reap(child) == 0);
    dprintf(STDOUT_FILENO, "%d\n", child);
}

static void *spin(void *unused) {
    for (;;) churn(MIB);
    return unused;
}

// Fills the memory that the shim shares with the daemon with noise.
static void scribble(uint64_t random) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    uintptr_t start = 0, end = 0;
    while (fgets(line, sizeof line, maps)) {
        if (strstr(line, "memfd:heapshim")) CHECK(sscanf(line, "%lx-%lx", &start, &end) == 2);
    }
    CHECK(start != 0);
    // The first word would just stop the recording.
    for (uint64_t *word = (uint64_t *)start + 1; word < (uint64_t *)end; word++) {
        *word = random = random * 6364136223846793005u + 1442695040888963407u;
    }
}

int main(void) {
    char line[256], name[256];
    size_t a, b;
    put(STDOUT_FILENO, "done\n");
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "leak %zu %zu", &a, &b) == 2) {
            puppet_leak(a, b);
        } else if (sscanf(line, "churn %zu", &a) == 1) {
            churn(a);
        } else if (sscanf(line, "stacks %zu", &a) == 1) {
            while (a--) descend(a, 20);
        } else if (sscanf(line, "spin %zu", &a) == 1) {
            while (a--) start_thread(spin, NULL);
        } else if (sscanf(line, "scribble %zu", &a) == 1) {
            scribble(a);
        } else if (sscanf(line, "release %zu", &a) == 1) {
            while (a-- && held) free(blocks[--held]);
        } else if (sscanf(line, "touch %zu", &a) == 1) {
            puppet_leak(1, a);
            memset(blocks[held - 1], 1, a);
        } else if (sscanf(line, "fork %zu", &a) == 1) {
            leak_in_child(a);
        } else if (sscanf(line, "load %255s", name) == 1) {
            ((void (*)(void))symbol(dlopen(name, RTLD_LAZY), "plugin_work"))();
        } else if (!strcmp(line, "bindings\n")) {
            dprintf(STDOUT_FILENO, "%p %p\n", escape((void *)free), dlsym(RTLD_DEFAULT, "malloc"));
        } else if (!strcmp(line, "allow tracing\n")) {
            prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        } else if (!strcmp(line, "free\n")) {
            while (held) free(blocks[--held]);
        } else {
            quit(1, "unknown command\n");
        }
        put(STDOUT_FILENO, "done\n");
    }
    return 0;
}
