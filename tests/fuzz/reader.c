/* The libFuzzer target for the safetensors reader. run.sh builds and runs it, in the folder of its
 * corpus, to which it adds a file with checksums. */
#include "read_file.h"

static bevel_context *reading;
static uint8_t sealed[1024];
static size_t sealed_size;

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    PROMISE(bevel_context_create(NULL, &reading) == BEVEL_OK);
    sealed_size = save_sealed_sample(reading, sealed, sizeof sealed);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    read_file(reading, bytes, size);
    read_header(reading, bytes, size);
    if (size >= 3)
        read_damaged(reading, sealed, sealed_size, (bytes[0] << 8 | bytes[1]) % sealed_size,
                     bytes[2]);
    return 0;
}
