/* Takes an ONNX file through a network's whole life: network_life MODE MAX_ERROR MODEL INPUTS...
 * Each of the inputs is a safetensors file. tests/python/test_network_life.py makes them.
 *
 *     costs        prints each call's peak of memory, and its work: the requests' bytes in all
 *     places       fails a request for memory, or interrupts, once from each place in the code
 *     allocations  does that, and fails each call of the allocator too
 *
 * A call that fails is made again, and the life must then give the bits of an undisturbed one. */
#include <inttypes.h>
#include <string.h>
#include <unwind.h>

#include "core/base.h"
#include "failures.h"
#include "promise.h"
#include "recipes.h"

enum { MOST_SAMPLES = 8, MOST_TARGETS = 1 << 20, PLACE_SLOTS = 1 << 18, REFUSED = 2 };

static const char own_file[] = "network.safetensors";

static struct {
    enum { COSTS, PLACES, ALLOCATIONS } mode;
    double max_error;
    const char *model;
    bevel_file *samples[MOST_SAMPLES];
    int sample_count;
} given;

/* ---- Choosing the requests to fail ---- */

static struct {
    bool is_in_call, is_choosing;
    int64_t made, target, work;
    bevel_status expected; /* of the call that is running */
    int64_t targets[MOST_TARGETS], target_count;
} requests;

typedef struct stack_walk {
    uint64_t callee;
    bool is_new;
} stack_walk;

/* A place is a pair of neighbouring return addresses, so each caller gets to pass a failure on. */
static _Unwind_Reason_Code note_place(struct _Unwind_Context *frame, void *argument) {
    static uint64_t seen[PLACE_SLOTS];
    stack_walk *walk = argument;
    const uint64_t address = _Unwind_GetIP(frame), place = walk->callee << 32 ^ address;
    uint64_t slot = place * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    while (seen[slot % PLACE_SLOTS] && seen[slot % PLACE_SLOTS] != place)
        slot++;
    walk->is_new |= seen[slot % PLACE_SLOTS] != place;
    seen[slot % PLACE_SLOTS] = place;
    walk->callee = address;
    return _URC_NO_REASON;
}

static bool is_target(bool is_allocation, bevel_status status) {
    if (!requests.is_in_call)
        return false;
    if (requests.is_choosing) {
        stack_walk walk = {.is_new = is_allocation && given.mode == ALLOCATIONS};
        _Unwind_Backtrace(note_place, &walk);
        PROMISE(requests.target_count < MOST_TARGETS);
        if (walk.is_new)
            requests.targets[requests.target_count++] = requests.made;
    }
    if (requests.made++ != requests.target)
        return false;
    requests.expected = status;
    return true;
}

bool fails(need request, int64_t filled) {
    requests.work += BV_CACHE_LINE + filled;
    return is_target(request == ALLOCATION, BEVEL_ERROR_MEMORY);
}

static bool interrupts(void *user) { return is_target(false, BEVEL_ERROR_INTERRUPTED); }

/* ---- Calls ---- */

typedef struct life {
    bevel_context *context;
    ledger memory;
    uint64_t hash; /* of every result */
} life;

static void begin_call(life *l) {
    l->memory.peak = l->memory.bytes;
    requests.work = 0;
    requests.is_in_call = true;
}

static bool must_repeat(life *l, const char *call, bevel_status status) {
    const bevel_status expected = requests.expected;
    const char *message = bevel_context_message(l->context);
    requests.expected = BEVEL_OK;
    if (status != BEVEL_OK && (status != expected || !*message)) {
        fprintf(stderr, "request %" PRId64 ": %s gave status %d: %s\n", requests.target, call,
                status, message);
        PROMISE(requests.target < 0);
        _Exit(REFUSED);
    }
    requests.is_in_call = status != BEVEL_OK;
    if (given.mode == COSTS)
        printf("%.*s %" PRId64 " %" PRId64 "\n", (int)strcspn(call, "("), call, l->memory.peak,
               requests.work);
    return status != BEVEL_OK;
}

#define CALL(l, call) for (begin_call(l); must_repeat(l, #call, call);)

static void digest(life *l, const void *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        l->hash = (l->hash ^ ((const uint8_t *)bytes)[i]) * UINT64_C(0x100000001b3);
}

static void digest_outputs(life *l, const bevel_network *network,
                           const bevel_named_tensor *outputs) {
    int64_t count;
    bevel_network_outputs(network, &count);
    for (const bevel_named_tensor *output = outputs; output < outputs + count; output++) {
        const bevel_tensor *t = &output->tensor;
        int64_t bytes = t->dtype.bits / 8;
        for (int d = 0; d < t->ndim; d++)
            bytes *= t->shape[d];
        digest(l, t->shape, t->ndim * (int64_t)sizeof *t->shape);
        digest(l, t->data, bytes);
    }
}

static bevel_network *open_network(life *l, const char *path, bool skip_padding) {
    bevel_network_options options = bevel_network_defaults();
    bevel_network *network;
    options.skip_padding = skip_padding;
    CALL(l, bevel_network_open(l->context, path, &options, &network))
    PROMISE(!network);
    return network;
}

/* The first sample comes twice, and then finds its plan. */
static void run_samples(life *l, const bevel_network *network) {
    for (int i = 0; i <= given.sample_count; i++) {
        int64_t count;
        const bevel_named_tensor *outputs,
            *inputs = bevel_file_tensors(given.samples[i % given.sample_count], &count);
        CALL(l, bevel_network_run(l->context, network, inputs, count, &outputs))
        PROMISE(!outputs);
        digest_outputs(l, network, outputs);
    }
}

static void describe(life *l, const bevel_network *network) {
    char text[4096] = "";
    int64_t length, node_count, count;
    CALL(l, bevel_network_summary(l->context, network, text, sizeof text, &length)) {}
    digest(l, text, (int64_t)strlen(text));

    bevel_network_nodes(network, &node_count);
    double *seconds = calloc(node_count + 1, sizeof *seconds);
    const bevel_named_tensor *outputs, *inputs = bevel_file_tensors(given.samples[0], &count);
    CALL(l, bevel_network_profile(l->context, network, inputs, count, &outputs, seconds))
    PROMISE(!outputs);
    digest_outputs(l, network, outputs);
    free(seconds);
}

/* Closes the network, and gives the one in its file. */
static bevel_network *save_and_open(life *l, bevel_network *network) {
    char block[4096];
    CALL(l, bevel_network_save(l->context, network, own_file)) {}
    bevel_network_close(network);
    FILE *file = fopen(own_file, "rb");
    PROMISE(file);
    for (size_t count; (count = fread(block, 1, sizeof block, file));)
        digest(l, block, (int64_t)count);
    fclose(file);
    return open_network(l, own_file, true);
}

/* Closes the network, and gives its int8 form. */
static bevel_network *convert(life *l, bevel_network *network, bool has_samples) {
    bevel_quantize_options options = bevel_quantize_defaults();
    bevel_calibration *calibration = NULL;
    bevel_network *quantized;
    if (has_samples || given.max_error > options.max_error)
        options.max_error = given.max_error;
    if (has_samples) {
        CALL(l, bevel_calibration_create(l->context, network, &calibration))
        PROMISE(!calibration);
    }
    for (int i = 0; has_samples && i < given.sample_count; i++) {
        int64_t count;
        const bevel_named_tensor *inputs = bevel_file_tensors(given.samples[i], &count);
        CALL(l, bevel_calibration_add(l->context, calibration, inputs, count)) {}
    }
    CALL(l, bevel_network_quantize(l->context, network, calibration, &options, &quantized))
    PROMISE(!quantized);
    bevel_calibration_destroy(calibration);
    bevel_network_close(network);
    return quantized;
}

/* ---- Chapters. Each begins anew, so that a failure repeats only one. ---- */

typedef enum chapter { FLOAT, SAVED, UNCALIBRATED, CALIBRATED, CHAPTERS } chapter;

static uint64_t live(chapter c) {
    life l = {.memory.dirt = requests.target < 0 ? 0 : 0xff};
    const int descriptors = sum_of_free_descriptors();
    const int threads = given.mode == COSTS ? 1 : 2; /* two take private scratch past some size */
    PROMISE(open_context(&l.memory, NULL, threads, &l.context) == BEVEL_OK);
    bevel_context_set_executor(l.context, take_turns, NULL);
    bevel_context_set_interrupt(l.context, interrupts, NULL);
    requests.made = 0;
    remove(own_file);

    bevel_network *network = open_network(&l, given.model, false);
    if (c >= UNCALIBRATED)
        network = convert(&l, network, c == CALIBRATED);
    if (c == SAVED) /* so that it also replaces a file, and saves one that is mapped */
        network = save_and_open(&l, network);
    if (c != FLOAT)
        network = save_and_open(&l, network);
    run_samples(&l, network);
    describe(&l, network);
    bevel_network_close(network);

    bevel_context_destroy(l.context);
    PROMISE(l.memory.blocks == 0 && sum_of_free_descriptors() == descriptors);
    return l.hash;
}

static bool survives(chapter c) {
    requests.target = -1;
    requests.target_count = 0;
    if (given.mode != COSTS) /* the library's first probes of the system would shift the requests */
        live(c);
    requests.is_choosing = given.mode != COSTS;
    const uint64_t undisturbed = live(c);
    requests.is_choosing = false;
    int64_t wrong = 0;
    for (int64_t i = 0; i < requests.target_count; i++) {
        requests.target = requests.targets[i];
        if (live(c) != undisturbed && wrong++ == 0)
            fprintf(stderr, "chapter %d, request %" PRId64 ": other results\n", c, requests.target);
        PROMISE(requests.made > requests.target);
    }
    if (given.mode != COSTS)
        printf("%" PRId64 " failures, %" PRId64 " wrong\n", requests.target_count, wrong);
    return wrong == 0;
}

int main(int argc, char **argv) {
    enum { FIRST_SAMPLE = 4 };
    bevel_context *context;
    PROMISE(argc > FIRST_SAMPLE && argc <= FIRST_SAMPLE + MOST_SAMPLES);
    PROMISE(bevel_context_create(NULL, &context) == BEVEL_OK);
    given.mode = strcmp(argv[1], "costs") == 0    ? COSTS
                 : strcmp(argv[1], "places") == 0 ? PLACES
                                                  : ALLOCATIONS;
    given.max_error = strtod(argv[2], NULL);
    given.model = argv[3];
    for (int i = FIRST_SAMPLE; i < argc; i++)
        PROMISE(bevel_file_open(context, argv[i], NULL, &given.samples[given.sample_count++]) ==
                BEVEL_OK);
    bool all_survive = true;
    for (chapter c = 0; c < CHAPTERS; c++)
        all_survive &= survives(c);
    while (given.sample_count > 0)
        bevel_file_close(given.samples[--given.sample_count]);
    bevel_context_destroy(context);
    return all_survive ? EXIT_SUCCESS : EXIT_FAILURE;
}
