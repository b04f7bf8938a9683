/* The libFuzzer target for both readers of networks, and for every call on what they open. run.sh
 * builds and runs it, on seeds from tests/python/onnx_mutants.py. */
#include "core/numbers.h"
#include "core/view.h"
#include "io/checksum.h"
#include "read_file.h"
#include "system.h"

enum { MEMORY_LIMIT = 2 << 20, MOST_INPUTS = 16, MOST_ELEMENTS = 1 << 14 };

static bevel_context *context;
static char folder[LONGEST_PATH], own_file[LONGEST_PATH + 16];

static void remove_folder(void) { rmdir(folder); }

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    bevel_context_options options = bevel_context_defaults();
    options.threads = 1;
    PROMISE(bevel_context_create(&options, &context) == BEVEL_OK);
    PROMISE(make_temporary_folder(folder) && atexit(remove_folder) == 0);
    snprintf(own_file, sizeof own_file, "%s/network", folder);
    return 0;
}

static bool succeeds(bevel_status status) {
    PROMISE(status == BEVEL_OK || (status <= BEVEL_ERROR_OS && *bevel_context_message(context)));
    return status == BEVEL_OK;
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

typedef struct sample {
    int64_t count, shapes[MOST_INPUTS][BEVEL_MAX_DIMS];
    bevel_named_tensor inputs[MOST_INPUTS];
} sample;

static void make_sample(const bevel_network *network, int64_t dynamic, sample *s) {
    int64_t count;
    const bevel_port *ports = bevel_network_inputs(network, &count);
    s->count = 0;
    while (s->count < bv_min(count, MOST_INPUTS) &&
           make_input(&ports[s->count], dynamic, s->shapes[s->count], &s->inputs[s->count]))
        s->count++;
}

/* Gives a hash of the outputs, or 0 if the run is refused. */
static uint64_t run(const bevel_network *network, const sample *s) {
    const bevel_named_tensor *outputs;
    if (!succeeds(bevel_network_run(context, network, s->inputs, s->count, &outputs)))
        return 0;
    int64_t count;
    uint64_t hash = 0;
    bevel_network_outputs(network, &count);
    for (int64_t i = 0; i < count; i++) {
        const bevel_tensor *t = &outputs[i].tensor;
        int64_t bytes = t->dtype.bits / 8;
        for (int d = 0; d < t->ndim; d++)
            bytes = bv_product(bytes, t->shape[d]);
        PROMISE(bytes >= 0 && bytes <= MEMORY_LIMIT);
        hash = 3 * hash + (bytes > 0 ? bv_checksum(context, t->data, 0, bytes) : 0);
    }
    return hash | 1;
}

static bevel_status see_constant(void *user, const bevel_named_tensor *constant) {
    return BEVEL_OK;
}

static bevel_status see_node(void *user, const bevel_node *node) { return BEVEL_OK; }

/* Only its memory limit may keep a saved network from doing what it did. */
static void describe_and_save(const bevel_network *network, const bevel_network_options *options,
                              const sample *s, uint64_t hash) {
    char text[256];
    bevel_network *saved;
    succeeds(bevel_network_summary(context, network, text, sizeof text, &(int64_t){0}));
    succeeds(bevel_network_visit(context, network, see_constant, see_node, NULL));
    if (!succeeds(bevel_network_save(context, network, own_file)))
        return;
    const bevel_status status = bevel_network_open(context, own_file, options, &saved);
    remove(own_file);
    PROMISE(status == BEVEL_OK || status == BEVEL_ERROR_MEMORY);
    const uint64_t again = saved && hash ? run(saved, s) : hash;
    PROMISE(again == hash || (!again && strstr(bevel_context_message(context), "memory_limit")));
    bevel_network_close(saved);
}

/* Gives NULL if it is refused. */
static bevel_network *convert(const bevel_network *network, const sample *s, bool has_samples) {
    bevel_calibration *calibration = NULL;
    bevel_network *quantized = NULL;
    if (!has_samples ||
        (succeeds(bevel_calibration_create(context, network, &calibration)) &&
         succeeds(bevel_calibration_add(context, calibration, s->inputs, s->count))))
        succeeds(bevel_network_quantize(context, network, calibration, NULL, &quantized));
    bevel_calibration_destroy(calibration);
    return quantized;
}

/* The file's size makes the choices, so that it stays a plain model. The slow ones are rare. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    char path[PATH_OF_INPUT];
    const int descriptor = write_input(bytes, size, path);
    bevel_network_options options = bevel_network_defaults();
    options.memory_limit = MEMORY_LIMIT;
    options.skip_padding = size % 2;
    bevel_network *network;
    const bool opens = succeeds(bevel_network_open(context, path, &options, &network));
    close(descriptor);
    PROMISE(opens == (network != NULL));
    if (!opens)
        return 0;
    sample s;
    make_sample(network, (int64_t)(size / 2 % 4), &s);
    const uint64_t hash = run(network, &s), again = hash ? run(network, &s) : 0;
    /* The second run is on the plan of the first, but a random operator draws anew. */
    PROMISE(again == hash || (again && memmem(bytes, size, "Random", strlen("Random"))));
    if (size % 3 == 0)
        describe_and_save(network, &options, &s, hash);
    bevel_network *quantized = size % 5 == 0 ? convert(network, &s, hash && size % 7 > 0) : NULL;
    if (quantized)
        describe_and_save(quantized, &options, &s, run(quantized, &s));
    while (s.count > 0)
        free(s.inputs[--s.count].tensor.data);
    bevel_network_close(quantized);
    bevel_network_close(network);
    return 0;
}
