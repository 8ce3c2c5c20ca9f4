// plugin: -DPLUGIN -shared -fPIC -x c++ -Wl,--no-as-needed -lstdc++
// A C program loads a C++ plugin with RTLD_LOCAL, so no operator new is in the
// global scope. The plugin relies on bad_alloc and on its new_handler.
#include "host.h"

#ifdef PLUGIN
#include <new>
#include <string>
#include <vector>

static int handled;

extern "C" void plugin_work(void) {
    std::vector<std::string> words(10000, std::string(100, 'x'));
    std::set_new_handler([] {
        handled++;
        std::set_new_handler(nullptr);
    });
    try {
        escape(operator new(SIZE_MAX / 4));
        CHECK(false);
    } catch (const std::bad_alloc &) {
        CHECK(handled == 1);
    }
    escape(new char[3 * MIB]);
}
#else
int main(void) {
    void *plugin = dlopen(plugin_path(), RTLD_NOW | RTLD_LOCAL);
    ((void (*)(void))symbol(plugin, "plugin_work"))();
    marker_leak();
    return ok();
}
#endif
