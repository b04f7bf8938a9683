/* The libFuzzer target for the reader of deltas. run.sh builds and runs it, in the folder of its
 * corpus, to which it adds its samples. */
#include "read_delta.h"

static delta_samples known;

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    bevel_context_options options = bevel_context_defaults();
    options.threads = 1;
    bevel_context *context;
    PROMISE(bevel_context_create(&options, &context) == BEVEL_OK);
    known = open_delta_samples(context);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    enum { MOST_EDIT_BYTES = 64 };
    if (size <= MOST_EDIT_BYTES)
        read_edited_delta(&known, bytes, size);
    else
        read_delta(&known, bytes, size, bytes[size - 1]);
    return 0;
}
