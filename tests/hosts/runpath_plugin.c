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
#ifdef __aarch64__
    // stp x29, x30, [sp, -16]!; mov x29, sp; blr x1; ldp x29, x30, [sp], 16; ret
    static const uint32_t code[] = {0xa9bf7bfd, 0x910003fd, 0xd63f0020, 0xa8c17bfd, 0xd65f03c0};
#else
    // push rbp; mov rbp, rsp; call rsi; pop rbp; ret
    static const char code[] = "\x55\x48\x89\xe5\xff\xd6\x5d\xc3";
#endif
    void (*work)(void) = (void (*)(void))symbol(plugin, "plugin_work");
    work();
    CHECK(dlclose(plugin) == 0);

    int rights = PROT_READ | PROT_WRITE | PROT_EXEC;
    void *page = mmap((void *)((uintptr_t)work & -4096), 4096, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    __builtin___clear_cache(page, (char *)memcpy(page, code, sizeof code) + sizeof code);
    free(((void *(*)(size_t, void *))page)(2 * MIB, (void *)malloc));
    marker_leak();
    return ok();
}
#endif
