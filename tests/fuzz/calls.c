/* The libFuzzer target for the cases of cases/. run.sh builds and runs it. */
#include "recipes.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    fuzzed f;
    if (size >= RECIPE_HEADER && read_recipe(bytes, size, &f))
        check_recipe(&f, false);
    return 0;
}
