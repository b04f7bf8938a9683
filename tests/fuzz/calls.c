/* The libFuzzer target for the families' entry points. run.sh builds and runs it. */
#include "trial.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    if (size >= RECIPE_HEADER) {
        const recipe r = recipe_of(bytes, size);
        check_recipe(&r, false);
    }
    return 0;
}
