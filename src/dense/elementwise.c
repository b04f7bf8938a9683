/* Kernels see only dense arrays. An input that is broadcast or strided within a tile is gathered
 * into a buffer, and that is kept while its source stays the same, as a bias's does. */
#include "dense/elementwise.h"

#include "core/context.h"
#include "dispatch/elementwise_kernel.h"

enum {
    TILE = 1024,
    SHARE = 1 << 14, /* of the cheapest operations, for a worker */
    MOST_BLOCK = 1 << 16,
};

typedef struct bv_elementwise_input input;

/* ---- Planning ---- */

static void merge_axes(const bv_view *const *views, const int *order, bv_elementwise_plan *plan) {
    const int count = plan->program.input_count;
    int ndim = 0;
    for (int place = views[0]->ndim - 1; place >= 0; place--) {
        const int d = order[place];
        if (views[0]->shape[d] == 1)
            continue;
        bool continues = ndim > 0;
        for (int i = 0; i < count; i++) {
            int64_t *strides = plan->inputs[i].strides;
            strides[ndim] = views[i]->strides[d];
            continues = continues && strides[ndim] == strides[ndim - 1] * plan->sizes[ndim - 1];
        }
        if (continues)
            plan->sizes[ndim - 1] *= views[0]->shape[d];
        else
            plan->sizes[ndim++] = views[0]->shape[d];
    }
    for (int i = 0; i < count && ndim == 0; i++)
        plan->inputs[i].strides[0] = 0;
    plan->sizes[0] = ndim ? plan->sizes[0] : 1;
    plan->ndim = ndim ? ndim : 1;
}

static void choose_tile(bv_elementwise_plan *plan) {
    plan->inner = 1;
    plan->cut = 0;
    while (plan->cut + 1 < plan->ndim && plan->sizes[plan->cut] <= TILE / 2 / plan->inner)
        plan->inner *= plan->sizes[plan->cut++];
    const int64_t size = plan->sizes[plan->cut];
    plan->step = size * plan->inner <= TILE
                     ? size
                     : bv_even_block(size, TILE / plan->inner, plan->cut ? 1 : 16);
    plan->tiles_along_cut = bv_ceil_div(size, plan->step);
}

static bool has_dense_tiles(const bv_elementwise_plan *plan, const input *x) {
    int64_t stride = x->size;
    for (int d = 0; d < plan->cut; stride *= plan->sizes[d++])
        if (x->strides[d] != stride)
            return false;
    return plan->step == 1 || x->strides[plan->cut] == stride;
}

static bool is_vectorized(const bv_instruction *instruction) {
    return instruction->type == BV_F32 && instruction->operation < BV_OP_EQUAL;
}

/* Roughly, in additions. */
static int cost_of(const bv_instruction *instruction) {
    const bv_operation operation = instruction->operation;
    if (operation == BV_OP_ACTIVATE)
        return instruction->activation <= BV_ACTIVATION_LEAKY_RELU ? 1 : 3;
    const bool is_basic = operation < BV_OP_EXP || operation == BV_OP_FMA;
    return is_vectorized(instruction) && is_basic && operation != BV_OP_POW ? 1 : 3;
}

void bv_plan_elementwise(const bevel_context *context, const bv_elementwise_program *program,
                         const bv_view *const *inputs, const int *order,
                         bv_elementwise_plan *plan) {
    plan->program = *program;
    merge_axes(inputs, order, plan);
    choose_tile(plan);
    const int64_t tile = plan->inner * plan->step;
    int bytes = 0, cost = 0;
    for (int i = 0; i < program->input_count; i++) {
        input *x = &plan->inputs[i];
        x->size = (int)bv_type_size(inputs[i]->type);
        x->buffer = has_dense_tiles(plan, x) ? -1 : bytes;
        bytes += x->buffer < 0 ? 0 : (int)bv_round_up(tile * x->size, BV_CACHE_LINE);
    }
    for (int i = 0; i < program->instruction_count; i++) {
        const bv_instruction *instruction = &program->instructions[i];
        BV_ASSERT(instruction->result == BV_F32 || i + 1 == program->instruction_count);
        plan->functions[i] = is_vectorized(instruction)
                                 ? bv_elementwise_kernel_for(context->tiers)->floats
                                 : bv_typed_elementwise_function(instruction);
        cost += cost_of(instruction);
    }
    plan->results = bytes;
    plan->result_bytes = (int)bv_round_up(tile * (int64_t)sizeof(float), BV_CACHE_LINE);
    plan->worker_bytes = bytes + (program->instruction_count - 1) * plan->result_bytes;
    int64_t tiles = plan->tiles_along_cut;
    for (int d = plan->cut + 1; d < plan->ndim; d++)
        tiles *= plan->sizes[d];
    plan->schedule = tiles == 1 ? (bv_schedule){1, 1, 1}
                                : bv_even_schedule(context, tiles, SHARE / bv_max(tile * cost, 1),
                                                   MOST_BLOCK / tile, 1);
    plan->scratch = (int64_t)plan->schedule.workers * plan->worker_bytes;
}

/* ---- Running ---- */

BV_INLINE void gather_rows_of(int size, const char *from, const int64_t strides[2], int64_t columns,
                              int64_t rows, char *restrict to) {
    const int64_t stride = strides[0], row_stride = rows > 1 ? strides[1] : 0;
    for (int64_t row = 0; row < rows; row++, to += columns * size) {
        const char *x = from + row * row_stride;
        if (stride == size && columns > 4) {
            memcpy(to, x, columns * size);
        } else if (stride == 0 && columns * size >= 16) {
            char repeated[16];
            for (int i = 0; i < 16; i += size)
                memcpy(repeated + i, x, size);
            int64_t i = 0;
            for (; i + 64 <= columns * size; i += 64) /* a cache line for each branch */
                for (int part = 0; part < 64; part += 16)
                    memcpy(to + i + part, repeated, 16);
            for (; i < columns * size - 16; i += 16)
                memcpy(to + i, repeated, 16);
            memcpy(to + columns * size - 16, repeated, 16);
        } else {
            for (int64_t i = 0; i < columns; i++)
                memcpy(to + i * size, x + i * stride, size);
        }
    }
}

/* Takes `count` places of `axis`, and all of the axes below. Returns the end of what it wrote. */
// NOLINTNEXTLINE(misc-no-recursion): once for each axis
static char *gather(const bv_elementwise_plan *plan, const input *x, const char *from, int axis,
                    int64_t count, char *to) {
    if (axis > 1) {
        for (int64_t i = 0; i < count; i++)
            to = gather(plan, x, from + i * x->strides[axis], axis - 1, plan->sizes[axis - 1], to);
        return to;
    }
    const int64_t columns = axis ? plan->sizes[0] : count, rows = axis ? count : 1;
    if (x->size == 4)
        gather_rows_of(4, from, x->strides, columns, rows, to);
    else if (x->size == 8)
        gather_rows_of(8, from, x->strides, columns, rows, to);
    else if (x->size == 1)
        gather_rows_of(1, from, x->strides, columns, rows, to);
    else
        gather_rows_of(2, from, x->strides, columns, rows, to);
    return to + rows * columns * x->size;
}

typedef struct job {
    const bv_elementwise_plan *plan;
    const void *const *inputs;
    char *out, *scratch;
} job;

static void run_program(const bv_elementwise_plan *plan, const void **arrays, char *results,
                        char *out, int64_t count) {
    const int last = plan->program.instruction_count - 1;
    for (int i = 0; i <= last; i++) {
        const bv_instruction *instruction = &plan->program.instructions[i];
        const int *s = instruction->sources;
        char *to = i == last ? out : results + (int64_t)i * plan->result_bytes;
        plan->functions[i](instruction, (const void *[]){arrays[s[0]], arrays[s[1]], arrays[s[2]]},
                           to, count);
        arrays[BV_MOST_PROGRAM_INPUTS + i] = to;
    }
}

static void run_tiles(void *argument, int64_t begin, int64_t end, int worker) {
    const job *j = argument;
    const bv_elementwise_plan *plan = j->plan;
    const bv_elementwise_program *program = &plan->program;
    const int cut = plan->cut;
    const int64_t size = bv_type_size(program->instructions[program->instruction_count - 1].result);
    char *scratch = j->scratch + (int64_t)worker * plan->worker_bytes;
    struct {
        const char *from;
        int64_t places;
    } held[BV_MOST_PROGRAM_INPUTS] = {{0}};
    const void *arrays[BV_MOST_PROGRAM_INPUTS + BV_MOST_INSTRUCTIONS];
    int64_t at[BEVEL_MAX_DIMS], outer = begin / plan->tiles_along_cut;
    at[cut] = begin % plan->tiles_along_cut * plan->step;
    char *out = j->out + (outer * plan->sizes[cut] + at[cut]) * plan->inner * size;
    for (int d = cut + 1; d < plan->ndim; outer /= plan->sizes[d++])
        at[d] = outer % plan->sizes[d];

    for (int64_t tile = begin; tile < end; tile++) {
        const int64_t places = bv_min(plan->step, plan->sizes[cut] - at[cut]);
        for (int i = 0; i < program->input_count; i++) {
            const input *x = &plan->inputs[i];
            const char *from = j->inputs[i];
            for (int d = cut; d < plan->ndim; d++)
                from += at[d] * x->strides[d];
            arrays[i] = x->buffer < 0 ? from : scratch + x->buffer;
            if (x->buffer >= 0 && (held[i].places < places || held[i].from != from)) {
                gather(plan, x, from, cut, places, scratch + x->buffer);
                held[i].from = from;
                held[i].places = places;
            }
        }
        run_program(plan, arrays, scratch + plan->results, out, places * plan->inner);
        out += places * plan->inner * size;
        at[cut] += places;
        for (int d = cut; d + 1 < plan->ndim && at[d] == plan->sizes[d]; at[++d]++)
            at[d] = 0;
    }
}

void bv_run_elementwise(bevel_context *context, const bv_elementwise_plan *plan,
                        const void *const *inputs, void *out, void *scratch) {
    bv_parallel_blocks(context, plan->schedule, run_tiles, &(job){plan, inputs, out, scratch});
}
