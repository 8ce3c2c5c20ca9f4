// Uses memory in the way that each line of stdin names, and answers "done".
#include "../hosts/host.h"

#include <semaphore.h>

enum { ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS, WRITABLE = PROT_READ | PROT_WRITE };

static char *checked(void *mapping) {
    CHECK(mapping != MAP_FAILED);
    return mapping;
}

NOINLINE static char *map_region(void) { return escape(checked(mmap(NULL, 16 * MIB, WRITABLE, ANONYMOUS, -1, 0))); }

NOINLINE static void map_over(char *start) { checked(mmap(start, 2 * MIB, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0)); }

NOINLINE static char *map_small(void) { return escape(checked(mmap(NULL, MIB - 100, WRITABLE, ANONYMOUS, -1, 0))); }

NOINLINE static void remap_larger(char *start) { checked(mremap(start, MIB, 5 * MIB, MREMAP_MAYMOVE)); }

NOINLINE static void malloc_large(void) { escape(malloc(32 * MIB)); }

// Of the region's 16 MiB, 1 is cut from each end, 3 from the middle, and 2 are replaced.
static void mappings(void) {
    char *region = map_region();
    CHECK(munmap(region, MIB) == 0 && munmap(region + 15 * MIB, MIB) == 0 && munmap(region + 4 * MIB, 3 * MIB) == 0);
    map_over(region + 10 * MIB);
    CHECK(munmap(region + MIB + 1, MIB) != 0);
    remap_larger(map_small());
    malloc_large();
}

NOINLINE static void *filled(size_t size) { return memset(escape(malloc(size)), 1, size); }

static void live(void) {
    for (int i = 0; i < 50000; i++) escape(filled(2000));
}

static void tiny(void) {
    for (int i = 0; i < 2000000; i++) escape(filled(i % 100 ? 1 + i % 20 : 1 + i / 100 % 3000));
}

static void fragments(void) {
    static void *blocks[50000];
    for (int i = 0; i < 50000; i++) blocks[i] = filled(2000);
    for (int i = 0; i < 50000; i++) {
        if (i % 20) free(blocks[i]);
    }
    escape(filled(2000));
}

NOINLINE static void reserve(void) {
    char *start = checked(mmap(NULL, 5120 * MIB, WRITABLE, ANONYMOUS | MAP_NORESERVE, -1, 0));
    madvise(start, 5120 * MIB, MADV_NOHUGEPAGE);
    memset(start + 1024 * MIB, 1, 64 * MIB);
}

static void untouched(void) {
    for (int i = 0; i < 5120; i++) CHECK(escape(malloc(MIB)));
}

static void map_file(int fd) {
    CHECK(ftruncate(fd, 64 * MIB) == 0);
    memset(checked(mmap(NULL, 64 * MIB, WRITABLE, MAP_SHARED, fd, 0)), 1, 64 * MIB);
}

static void file(void) { map_file(open("table.db", O_RDWR | O_CREAT, 0600)); }

static void shared(void) { map_file(memfd_create("segment", 0)); }

static sem_t has_worked;

static void *work_and_wait(void *unused) {
    char buffer[512 * KIB];
    escape(memset(buffer, 1, sizeof buffer));
    sem_post(&has_worked);
    for (;;) pause();
    return unused;
}

static void threads(void) {
    sem_init(&has_worked, 0, 0);
    for (int i = 0; i < 128; i++) {
        start_thread(work_and_wait, NULL);
        sem_wait(&has_worked);
    }
}

int main(void) {
#define WAY(function) {#function "\n", function}
    const struct {
        const char *name;
        void (*use)(void);
    } ways[] = {WAY(mappings), WAY(live), WAY(tiny), WAY(fragments), WAY(reserve), WAY(untouched), WAY(file), WAY(shared), WAY(threads)};
    char line[64];
    put(STDOUT_FILENO, "done\n");
    while (fgets(line, sizeof line, stdin)) {
        size_t way = 0;
        while (strcmp(line, ways[way].name)) CHECK(++way < sizeof ways / sizeof *ways);
        ways[way].use();
        put(STDOUT_FILENO, "done\n");
    }
    return 0;
}
