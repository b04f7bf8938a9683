/* The libFuzzer target for the ONNX reader, the passes and the planner. run.sh builds and runs it,
 * on seeds from tests/python/onnx_mutants.py. */
#include "core/numbers.h"
#include "core/view.h"
#include "read_file.h"

enum { MEMORY_LIMIT = 2 << 20, MOST_INPUTS = 16, MOST_ELEMENTS = 1 << 14 };

static bevel_context *context;

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    bevel_context_options options = bevel_context_defaults();
    options.threads = 1;
    PROMISE(bevel_context_create(&options, &context) == BEVEL_OK);
    return 0;
}

static void check_outcome(bevel_status status) {
    PROMISE(status == BEVEL_OK || (status <= BEVEL_ERROR_OS && *bevel_context_message(context)));
}

/* Small numbers, which often make valid indices and sizes. Gives false if it would be too large. */
static bool make_input(const bevel_port *port, int64_t dynamic, int64_t shape[BEVEL_MAX_DIMS],
                       bevel_named_tensor *input) {
    const int ndim = port->ndim < 0 ? 2 : port->ndim;
    int64_t count = 1;
    for (int d = 0; d < ndim; d++) {
        shape[d] = port->ndim < 0 || port->shape[d] < 0 ? dynamic : port->shape[d];
        count = bv_product(count, shape[d]);
    }
    bv_type type;
    PROMISE(bv_type_of(context, port->dtype, port->name, BV_ANY, &type) == BEVEL_OK);
    if (count > MOST_ELEMENTS)
        return false;
    type = type & BV_FLOATS ? BV_F32 : type;
    char *data = malloc(count * bv_type_size(type));
    for (int64_t i = 0; i < count; i++)
        if (type == BV_F32)
            ((float *)data)[i] = (float)(i * 7 % 11) * 0.25F - 1;
        else
            bv_store_integer(type, data + i * bv_type_size(type), (i + dynamic) % 3);
    *input = (bevel_named_tensor){port->name, bevel_dense(data, bv_dtype_of(type), ndim, shape)};
    return true;
}

/* The sanitizers check what this reads. */
static void read_outputs(const bevel_network *network, const bevel_named_tensor *outputs) {
    static char copy[MEMORY_LIMIT];
    int64_t count;
    bevel_network_outputs(network, &count);
    for (int64_t i = 0; i < count; i++) {
        const bevel_tensor *t = &outputs[i].tensor;
        int64_t bytes = t->dtype.bits / 8;
        for (int d = 0; d < t->ndim; d++)
            bytes *= t->shape[d];
        PROMISE(bytes >= 0 && bytes <= MEMORY_LIMIT);
        if (bytes > 0)
            PROMISE(memcmp(memcpy(copy, t->data, bytes), t->data, bytes) == 0);
    }
}

/* The second run uses the plan of the first. */
static void run_twice(const bevel_network *network, int64_t dynamic) {
    int64_t shapes[MOST_INPUTS][BEVEL_MAX_DIMS], count, made = 0;
    bevel_named_tensor inputs[MOST_INPUTS];
    const bevel_port *ports = bevel_network_inputs(network, &count);
    while (made < bv_min(count, MOST_INPUTS) &&
           make_input(&ports[made], dynamic, shapes[made], &inputs[made]))
        made++;
    const bevel_named_tensor *outputs;
    const bevel_status status = bevel_network_run(context, network, inputs, made, &outputs);
    check_outcome(status);
    if (status == BEVEL_OK) {
        PROMISE(bevel_network_run(context, network, inputs, made, &outputs) == BEVEL_OK);
        read_outputs(network, outputs);
    }
    while (made > 0)
        free(inputs[--made].tensor.data);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    char path[PATH_OF_INPUT];
    const int descriptor = write_input(bytes, size, path);
    bevel_network_options options = bevel_network_defaults();
    options.memory_limit = MEMORY_LIMIT;
    options.skip_padding = size % 2;
    bevel_network *network;
    const bevel_status status = bevel_network_open(context, path, &options, &network);
    close(descriptor);
    check_outcome(status);
    PROMISE((status == BEVEL_OK) == (network != NULL));
    if (network)
        run_twice(network, (int64_t)(size / 2 % 4));
    bevel_network_close(network);
    return 0;
}
