// Registers unwind tables as a JIT compiler does, so that libgcc allocates under
// its registry's lock while four threads throw.
#include "host.h"

#include <link.h>
#include <stdexcept>

extern "C" void __register_frame(const void *tables);

static int register_own_tables(dl_phdr_info *program, size_t, void *) {
    for (int i = 0; i < program->dlpi_phnum; i++) {
        if (program->dlpi_phdr[i].p_type != PT_GNU_EH_FRAME) continue;
        // Four bytes into .eh_frame_hdr stands the distance from there to .eh_frame.
        auto pointer = reinterpret_cast<const char *>(program->dlpi_addr + program->dlpi_phdr[i].p_vaddr + 4);
        __register_frame(pointer + *reinterpret_cast<const int32_t *>(pointer));
    }
    return 1;
}

static void *throw_often(void *) {
    for (int i = 0; i < 500; i++) {
        try {
            throw std::runtime_error(std::string(8 * KIB, 'x'));
        } catch (const std::runtime_error &error) {
            CHECK(strlen(error.what()) == 8 * KIB);
        }
    }
    return nullptr;
}

int main() {
    dl_iterate_phdr(register_own_tables, nullptr);
    run_threads(4, throw_often);
    marker_leak();
    return ok();
}
