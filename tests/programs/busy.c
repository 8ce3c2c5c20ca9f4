// plugin: -DPLUGIN -shared -fPIC
// No thread is ever idle. They allocate, load and unload a library, and keep
// values in vector registers, errno and dlerror, all of which they check. The
// argument is how many threads there are beside the first. Ends at SIGTERM.
#include "../hosts/host.h"

#ifdef PLUGIN
void plugin_work(void) {
    churn(64 * KIB);
}
#else
#ifdef __x86_64__
#pragma GCC target("avx")
#define VECTOR_REGISTER "+x"
enum { LANES = 8 };
#else
#define VECTOR_REGISTER "+w"
enum { LANES = 4 };
#endif
typedef uint32_t vector __attribute__((vector_size(4 * LANES)));

static volatile sig_atomic_t is_over;

static void end(int number) {
    is_over = number;
}

NOINLINE static void count_in_vectors(void) {
    enum { STEPS = 20000 };
    vector sum = {0}, step = {0};
    for (unsigned lane = 0; lane < LANES; lane++) step[lane] = lane + 1;
    CHECK(dlopen("/no such library", RTLD_NOW) == NULL);
    *(volatile int *)&errno = EDOM;
    for (int i = 0; i < STEPS; i++) {
        sum += step;
        __asm__ volatile("" : VECTOR_REGISTER(sum));
    }
    CHECK(*(volatile int *)&errno == EDOM && strstr(dlerror(), "no such library"));
    for (unsigned lane = 0; lane < LANES; lane++) CHECK(sum[lane] == STEPS * (lane + 1));
}

static void *work(void *unused) {
    while (!is_over) {
        churn(MIB);
        void *plugin = dlopen(plugin_path(), RTLD_LAZY);
        ((void (*)(void))symbol(plugin, "plugin_work"))();
        CHECK(dlclose(plugin) == 0);
        count_in_vectors();
    }
    return unused;
}

int main(int count, char **arguments) {
    pthread_t threads[16];
    int others = count > 1 ? atoi(arguments[1]) : 0;
    signal(SIGTERM, end);
    plugin_path();
    for (int i = 0; i < others; i++) threads[i] = start_thread(work, NULL);
    put(STDOUT_FILENO, "done\n");
    work(NULL);
    for (int i = 0; i < others; i++) join_thread(threads[i]);
    return ok();
}
#endif
