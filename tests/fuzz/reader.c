/* The libFuzzer target for the safetensors reader. run.sh builds and runs it. */
#include "read_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static bevel_context *context;
    PROMISE(context || bevel_context_create(NULL, &context) == BEVEL_OK);
    read_file(context, bytes, size);
    read_header(context, bytes, size);
    return 0;
}
