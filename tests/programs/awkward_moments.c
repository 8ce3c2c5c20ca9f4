// plugin: -DPLUGIN -shared -fPIC
// build: -rdynamic
// Waits for a byte on stdin in a state that makes an attach dangerous, which
// the argument names, and then checks that it is unharmed.
#include "../hosts/host.h"

#include <alloca.h>

void host_register(void);

#ifdef PLUGIN
__attribute__((constructor)) static void on_load(void) {
    host_register();
}
#else
enum { CANARY_BYTES = 16 * KIB, STACK_BYTES = 64 * KIB };

static pthread_mutex_t registry = PTHREAD_MUTEX_INITIALIZER;
static char *canary;

static void await_byte(void) {
    char byte;
    CHECK(read(STDIN_FILENO, &byte, 1) == 1);
}

// It runs under the loader's lock.
void host_register(void) {
    put(STDOUT_FILENO, "done\n");
    pthread_mutex_lock(&registry);
    pthread_mutex_unlock(&registry);
}

static void *load(void *unused) {
    CHECK(dlopen("./awkward_moments.so", RTLD_NOW));
    return unused;
}

static void *fill_stack(void *unused) {
    char here;
    put(STDOUT_FILENO, "done\n");
    escape(alloca(&here - (canary + CANARY_BYTES) - KIB));
    await_byte();
    pthread_mutex_unlock(&registry);
    return unused;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    pthread_t thread;
    pthread_mutex_lock(&registry);
    if (!strcmp(arguments[1], "loading")) {
        CHECK(pthread_create(&thread, NULL, load, NULL) == 0);
        await_byte();
        pthread_mutex_unlock(&registry);
        pthread_join(thread, NULL);
    } else if (!strcmp(arguments[1], "full-stack")) {
        pthread_attr_t attributes;
        canary = memset(aligned_alloc(4096, CANARY_BYTES + STACK_BYTES), 0x55, CANARY_BYTES);
        pthread_attr_init(&attributes);
        pthread_attr_setstack(&attributes, canary + CANARY_BYTES, STACK_BYTES);
        CHECK(pthread_create(&thread, &attributes, fill_stack, NULL) == 0);
        pthread_mutex_lock(&registry);
        for (int i = 0; i < CANARY_BYTES; i++) CHECK(canary[i] == 0x55);
    } else {
        escape(memset(alloca(MIB), 1, MIB));
        put(STDOUT_FILENO, "done\n");
        await_byte();
    }
    put(STDOUT_FILENO, "ok\n");
    return 0;
}
#endif
