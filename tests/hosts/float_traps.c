// build: -lm
// needs: x86_64
// Traps every floating-point exception, and does no floating-point work itself.
#include "host.h"

#include <fenv.h>

int main(void) {
    CHECK(feclearexcept(FE_ALL_EXCEPT) == 0 && feenableexcept(FE_ALL_EXCEPT) != -1);
    churn(32 * MIB);
    marker_leak();
    CHECK(fetestexcept(FE_ALL_EXCEPT) == 0);
    return ok();
}
