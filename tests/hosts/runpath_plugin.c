// build: -Wl,--enable-new-dtags,-rpath,'$ORIGIN'
// plugin: -DPLUGIN -shared -fPIC
// Opens a library by its bare name, which only the caller's RUNPATH finds. It
// does so before main, closes it, and then runs generated code in its place.
#include "host.h"

#ifdef PLUGIN
void plugin_work(void) {
    churn(8 * MIB);
}
#else
static void *plugin;

__attribute__((constructor)) static void open_early(void) {
    plugin = dlopen(strrchr(plugin_path(), '/') + 1, RTLD_NOW);
}

int main(void) {
    // push rbp; mov rbp, rsp; call rsi; pop rbp; ret
    static const char code[] = "\x55\x48\x89\xe5\xff\xd6\x5d\xc3";
    void (*work)(void) = (void (*)(void))symbol(plugin, "plugin_work");
    work();
    CHECK(dlclose(plugin) == 0);

    int rights = PROT_READ | PROT_WRITE | PROT_EXEC;
    void *page = mmap((void *)((uintptr_t)work & -4096), 4096, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    free(((void *(*)(size_t, void *))memcpy(page, code, sizeof code))(2 * MIB, (void *)malloc));
    marker_leak();
    return ok();
}
#endif
