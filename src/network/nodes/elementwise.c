#include "network/nodes/elementwise.h"

#include <math.h>
#include <stdlib.h>

#include "network/activation.h"
#include "network/row_chain.h"

enum {
    UNSIGNED = BV_U16 | BV_U32 | BV_U64,
    WHOLE = BV_INTEGERS | UNSIGNED,
    NUMBERS = WHOLE | BV_FLOATS,
    SINGLES = BV_F32 | BV_HALVES, /* 16-bit floats are widened around the operation */
    FEWEST_TRANSPOSED = 1 << 12,
    FEWEST_CHAINED_COLUMNS = 128, /* a chain runs a program on one row at a time */
};

extern const bv_node_kind bv_elementwise_nodes[];

/* ---- Programs ---- */

static bevel_status run_program(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    const int count = ((const bv_elementwise_plan *)plan)->program.input_count;
    const void *inputs[BV_MOST_PROGRAM_INPUTS];
    for (int i = 0; i < count; i++)
        inputs[i] = operands[i].data;
    bv_run_elementwise(context, plan, inputs, operands[count].data, scratch);
    return BEVEL_OK;
}

typedef struct row_program {
    bv_elementwise_plan row;
    int64_t strides[BV_MOST_ROW_OPERANDS];
} row_program;

static void run_rows(bevel_context *context, const void *argument, char *const *operands,
                     int64_t rows, void *scratch) {
    const row_program *plan = argument;
    const int count = plan->row.program.input_count;
    const void *inputs[BV_MOST_PROGRAM_INPUTS];
    for (int64_t r = 0; r < rows; r++) {
        for (int i = 0; i < count; i++)
            inputs[i] = operands[i] + r * plan->strides[i];
        bv_run_elementwise(context, &plan->row, inputs, operands[count] + r * plan->strides[count],
                           scratch);
    }
}

/* False unless x is rows along its last axis, or the same in every row. */
static bool find_row_stride(const bv_value *x, const int *order, int64_t *stride) {
    bool is_shared = true;
    for (int d = 0; d + 1 < x->view.ndim; d++)
        is_shared &= x->view.shape[d] == 1 || x->view.strides[d] == 0;
    *stride = 0;
    return is_shared || bv_has_rows(x, order, 1, stride);
}

/* The last operand is the result. */
static bevel_status offer_rows(bv_planner *p, const bv_elementwise_program *program,
                               const bv_value *const *operands, const int *order) {
    const int count = program->input_count, last = operands[count]->view.ndim - 1;
    if (!bv_follows_layer(p) || last < 1 || order[last] != last)
        return BEVEL_OK;
    const int64_t width = operands[count]->view.shape[last];
    bv_row_work work = {run_rows, .rows = operands[count]->view.count / width, .result = count};
    bv_view row[BV_MOST_ROW_OPERANDS];
    const bv_view *views[BV_MOST_ROW_OPERANDS];
    if (width < FEWEST_CHAINED_COLUMNS || !bv_can_chain(p, work.rows))
        return BEVEL_OK;
    for (int i = 0; i <= count; i++) {
        const bv_view *x = &operands[i]->view;
        if (!find_row_stride(operands[i], order, &work.strides[i]))
            return BEVEL_OK;
        row[i] = (bv_view){.type = x->type, .ndim = 1, width, {width}, {x->strides[last]}};
        views[i] = &row[i];
    }
    row_program plan;
    bv_plan_elementwise(bv_context_of(p), program, views, (int[]){0}, &plan.row);
    plan.row.schedule.workers = 1;
    memcpy(plan.strides, work.strides, sizeof plan.strides);
    work.plan = &plan;
    work.plan_bytes = sizeof plan;
    work.scratch = plan.row.worker_bytes;
    return bv_offer_rows(p, &work);
}

static int64_t distinct_elements(const bv_view *x) {
    int64_t count = 1;
    for (int d = 0; d < x->ndim; d++)
        count *= x->strides[d] ? x->shape[d] : 1;
    return count;
}

/* Whether each element would come from another cache line. Then a blocked copy is quicker. */
static bool runs_across(const bv_view *x, const int *order) {
    int place = x->ndim - 1;
    if (x->count < FEWEST_TRANSPOSED || distinct_elements(x) < x->count)
        return false;
    while (x->shape[order[place]] == 1)
        place--;
    return llabs(x->strides[order[place]]) >= BV_CACHE_LINE;
}

/* Whether a float32 result in that order can take the place of x, which is one of `inputs`. */
static bool may_overwrite(const bv_planner *p, const bv_value *x, const int *order,
                          const bv_value *inputs, int count) {
    for (const bv_value *other = inputs; other < inputs + count; other++)
        if (other != x && other->storage == x->storage)
            return false;
    return x->view.type == BV_F32 && bv_has_order(x, order) && bv_is_spent(p, x);
}

/* `ends_node` says that the result is float32, and that no later step needs the node's inputs. */
static bevel_status apply_program(bv_planner *p, const bv_elementwise_program *program,
                                  const bv_value *const *inputs, bool ends_node, bv_value *out) {
    const int count = program->input_count;
    bevel_shape shape;
    shape.ndim = 0;
    for (int i = 0; i < count; i++)
        BV_TRY(bv_join_shape(p, inputs[i], &shape));
    bv_value wide[BV_MOST_PROGRAM_INPUTS];
    const bv_value *operands[BV_MOST_PROGRAM_INPUTS + 1], *leader = NULL;
    const bv_view *views[BV_MOST_PROGRAM_INPUTS];
    int64_t best = -1;
    for (int i = 0; i < count; i++) {
        BV_TRY(bv_broadcast(p, inputs[i], shape.ndim, shape.sizes, &wide[i]));
        operands[i] = &wide[i];
        views[i] = &wide[i].view;
        /* A mask's or a constant's order counts for less. */
        const int64_t weight =
            3 * distinct_elements(views[i]) + !bv_is_known(&wide[i]) + (views[i]->type != BV_BOOL);
        leader = weight > best ? &wide[i] : leader;
        best = bv_max(best, weight);
    }
    int order[BEVEL_MAX_DIMS];
    bv_order_of(leader, order);
    for (int i = 0; i < count; i++)
        if (&wide[i] != leader && runs_across(views[i], order))
            BV_TRY(bv_in_order(p, &wide[i], order, &wide[i]));
    BV_TRY(bv_new_value(p, program->instructions[program->instruction_count - 1].result, shape.ndim,
                        shape.sizes, order, out));
    if (out->view.count == 0)
        return BEVEL_OK;
    if (ends_node && leader && may_overwrite(p, leader, order, wide, count))
        out->storage = leader->storage;
    bv_elementwise_plan plan;
    bv_plan_elementwise(bv_context_of(p), program, views, order, &plan);
    operands[count] = out;
    BV_TRY(
        bv_emit(p, &(bv_step_spec){run_program, BV_PLAN(plan), plan.scratch, count + 1, operands}));
    return offer_rows(p, program, operands, order);
}

bevel_status bv_apply_program(bv_planner *p, const bv_elementwise_program *program,
                              const bv_value *const *inputs, bv_value *out) {
    return apply_program(p, program, inputs, false, out);
}

static bevel_status apply_one(bv_planner *p, bv_instruction instruction, int count,
                              const bv_value *const *inputs, bv_value *out) {
    for (int i = 0; i < BV_MOST_SOURCES; i++)
        instruction.sources[i] = i < count ? i : 0;
    return bv_apply_program(p, &(bv_elementwise_program){count, 1, {instruction}}, inputs, out);
}

/* ---- Casts and Where ---- */

bv_type bv_cast_type(int64_t onnx_type) {
    static const bv_type types[] = {[1] = BV_F32, BV_U8,  BV_I8,         BV_U16, BV_I16,
                                    BV_I32,       BV_I64, [9] = BV_BOOL, BV_F16, BV_F64,
                                    BV_U32,       BV_U64, [16] = BV_BF16};
    return types[onnx_type > 0 && onnx_type < BV_COUNT(types) ? onnx_type : 0];
}

bevel_status bv_cast_value(bv_planner *p, const bv_value *x, bv_type type, bv_value *out) {
    if (x->view.type != type)
        return apply_one(p, (bv_instruction){BV_OP_CAST, .type = x->view.type, .result = type}, 1,
                         &x, out);
    *out = *x;
    return BEVEL_OK;
}

static bevel_status plan_cast(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    const int64_t to = bv_int_attribute(node, "to", 0);
    const bv_type type = node->input_count == 2 ? in[1].view.type : bv_cast_type(to);
    if (!type)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_TYPE,
                       "casts to ONNX's type %" PRId64 " are not supported", to);
    return bv_cast_value(p, in, type, out);
}

static bevel_status plan_where(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    const bv_type type = in[1].view.type;
    BV_TRY(bv_expect_type(p, &in[0], BV_BOOL));
    BV_TRY(bv_expect_type(p, &in[2], type));
    return apply_one(p, (bv_instruction){BV_OP_WHERE, .type = type, .result = type}, 3,
                     (const bv_value *[]){in, in + 1, in + 2}, out);
}

/* ---- Arithmetic ---- */

static unsigned types_of(bv_operation operation) {
    if (operation == BV_OP_EQUAL)
        return BV_ANY;
    if (operation >= BV_OP_NOT)
        return operation <= BV_OP_XOR ? WHOLE | BV_BOOL : WHOLE;
    if (operation >= BV_OP_EQUAL)
        return operation >= BV_OP_IS_NAN ? BV_FLOATS : NUMBERS;
    if (operation == BV_OP_ACTIVATE || operation >= BV_OP_FMA)
        return SINGLES;
    return operation >= BV_OP_RECIPROCAL ? BV_FLOATS : NUMBERS;
}

/* The type in which an operation on these is computed. Only a power may mix two. */
static bv_type working_type(bv_type x, bv_type y) {
    if (x & SINGLES)
        return BV_F32;
    return x == y ? x : (x | y) & BV_FLOATS ? BV_F64 : BV_I64;
}

/* `y` is NULL for an operation with one input. `out` may be either. */
static bevel_status operate(bv_planner *p, bv_instruction instruction, const bv_value *x,
                            const bv_value *y, bv_value *out) {
    const bv_operation operation = instruction.operation;
    const bv_type type = x->view.type;
    const bool is_test = operation >= BV_OP_EQUAL && operation <= BV_OP_IS_INF;
    BV_TRY(bv_expect_type(p, x, types_of(operation)));
    if (y)
        BV_TRY(bv_expect_type(p, y, operation == BV_OP_POW ? NUMBERS : type));
    instruction.type = working_type(type, y ? y->view.type : type);
    instruction.result = is_test ? BV_BOOL : instruction.type;
    const bv_value *inputs[] = {x, y};
    bv_value cast[2];
    for (int i = 0; i < 2; i++)
        if (inputs[i] && inputs[i]->view.type != instruction.type) {
            BV_TRY(bv_cast_value(p, inputs[i], instruction.type, &cast[i]));
            inputs[i] = &cast[i];
        }
    BV_TRY(apply_one(p, instruction, y ? 2 : 1, inputs, out));
    return is_test || type == instruction.type ? BEVEL_OK : bv_cast_value(p, out, type, out);
}

static bv_instruction activation_instruction(bv_activation a) {
    return (bv_instruction){BV_OP_ACTIVATE, a.kind, a.alpha, a.beta};
}

static bv_instruction instruction_of(const bv_node *node) {
    bv_instruction made = {(bv_operation)node->kind->variant};
    const bool is_selu = made.operation == BV_OP_SELU && bv_is_kind(node, "Selu");
    switch (made.operation) {
    case BV_OP_MOD:
        made.operation = bv_int_attribute(node, "fmod", 0) ? BV_OP_FMOD : BV_OP_MOD;
        break;
    case BV_OP_SHRINK:
        made.alpha = bv_float_attribute(node, "lambd", 0.5F);
        made.beta = bv_float_attribute(node, "bias", 0);
        break;
    case BV_OP_THRESHOLD:
    case BV_OP_CELU:
    case BV_OP_SELU:
        made.alpha = bv_float_attribute(node, "alpha", is_selu ? 1.67326319F : 1);
        made.beta = bv_float_attribute(node, "gamma", is_selu ? 1.05070102F : 1);
        break;
    case BV_OP_IS_INF:
        made.alpha = (float)bv_int_attribute(node, "detect_negative", 1);
        made.beta = (float)bv_int_attribute(node, "detect_positive", 1);
        break;
    default:
        break;
    }
    return made;
}

static bevel_status plan_operation(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    const bv_operation operation = (bv_operation)node->kind->variant;
    if ((operation == BV_OP_ADD || operation == BV_OP_MUL) && in[0].view.type == BV_F32 &&
        in[1].view.type == BV_F32) {
        const bv_instruction only = {operation, .type = BV_F32, .result = BV_F32,
                                     .sources = {0, 1}};
        return apply_program(p, &(bv_elementwise_program){2, 1, {only}},
                             (const bv_value *[]){in, in + 1}, true, out);
    }
    return operate(p, instruction_of(node), in, node->input_count == 2 ? &in[1] : NULL, out);
}

static bevel_status plan_shift(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    int is_right;
    BV_TRY(bv_choice_attribute(bv_context_of(p), node, "direction",
                               (const char *[]){"LEFT", "RIGHT", NULL}, &is_right));
    return operate(p, (bv_instruction){is_right ? BV_OP_SHIFT_RIGHT : BV_OP_SHIFT_LEFT}, in, &in[1],
                   out);
}

/* From left to right. */
static bevel_status plan_variadic(bv_planner *p, const bv_node *node, const bv_value *in,
                                  bv_value *out) {
    *out = *in;
    for (int i = 1; i < node->input_count; i++)
        BV_TRY(operate(p, instruction_of(node), out, &in[i], out));
    return BEVEL_OK;
}

static bevel_status number_like(bv_planner *p, int64_t number, const bv_value *like,
                                bv_value *out) {
    BV_TRY(bv_known_value(p, BV_I64, 0, like->view.shape, &number, out));
    return bv_cast_value(p, out, like->view.type, out);
}

static bevel_status plan_mean(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    bv_value count;
    BV_TRY(plan_variadic(p, node, in, out));
    BV_TRY(number_like(p, node->input_count, out, &count));
    return operate(p, (bv_instruction){BV_OP_DIV}, out, &count, out);
}

/* ---- Activations ---- */

bevel_status bv_apply_activation(bv_planner *p, bv_activation a, const bv_value *x, bv_value *out) {
    const bool is_relu = a.kind == BV_ACTIVATION_CLAMP && a.alpha == 0 && a.beta == INFINITY;
    if (!is_relu || x->view.type & SINGLES)
        return operate(p, activation_instruction(a), x, NULL, out);
    bv_value zero;
    BV_TRY(number_like(p, 0, x, &zero));
    return operate(p, (bv_instruction){BV_OP_MAX}, &zero, x, out);
}

static bevel_status plan_activation(bv_planner *p, const bv_node *node, const bv_value *in,
                                    bv_value *out) {
    bv_activation activation;
    if (!bv_is_activation(node, &activation))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "approximate is '%.100s', expected none or tanh",
                       bv_text_attribute(node, "approximate", ""));
    return bv_apply_activation(p, activation, in, out);
}

static bevel_status plan_clip(bv_planner *p, const bv_node *node, const bv_value *in,
                              bv_value *out) {
    bv_value bounds[2] = {in[1], in[2]};
    bool is_clamp = in->view.type == BV_F32;
    for (bv_value *bound = bounds; bound < bounds + 2; bound++)
        if (bv_is_given(bound)) {
            BV_TRY(bv_expect_type(p, bound, in->view.type));
            BV_TRY(bv_reshape(p, bound, 0, in->view.shape, bound));
            is_clamp = is_clamp && bv_is_known(bound);
        }
    if (is_clamp) {
        double low = -INFINITY, high = INFINITY;
        BV_TRY(bv_read_number(p, &bounds[0], &low));
        BV_TRY(bv_read_number(p, &bounds[1], &high));
        return bv_apply_activation(p, (bv_activation){BV_ACTIVATION_CLAMP, (float)low, (float)high},
                                   in, out);
    }
    *out = *in;
    for (int i = 0; i < 2; i++)
        if (bv_is_given(&bounds[i]))
            BV_TRY(operate(p, (bv_instruction){i ? BV_OP_MIN : BV_OP_MAX}, &bounds[i], out, out));
    return BEVEL_OK;
}

/* ---- Chains ---- */

/* 0 if chains cannot hold the kind. Their results have the type of their first source. */
static int sources_in_chain(const bv_node_kind *kind) {
    if (kind->plan == plan_variadic)
        return 2;
    return kind->plan == plan_operation && kind->variant < BV_OP_EQUAL && kind->variant != BV_OP_MOD
               ? kind->most_inputs
               : 0;
}

const char *bv_chain_link(const bv_node *node, int *source_count, float parameters[2]) {
    bv_activation a;
    const bool is_activation = bv_is_activation(node, &a);
    *source_count = is_activation ? 1 : sources_in_chain(node->kind);
    if (!is_activation && (*source_count == 0 || *source_count != node->input_count))
        return NULL;
    const bv_instruction instruction =
        is_activation ? activation_instruction(a) : instruction_of(node);
    parameters[0] = instruction.alpha;
    parameters[1] = instruction.beta;
    return is_activation ? bv_activation_names[a.kind] : node->kind->name;
}

static bool starts_with(const char *text, const char *word) {
    return *text == *word && strncmp(text, word, strlen(word)) == 0 && text[strlen(word)] == ' ';
}

/* Returns how many sources it has, or 0 if there is no such link. */
static int find_link(const char *text, bv_instruction *instruction) {
    *instruction = (bv_instruction){BV_OP_ACTIVATE, .type = BV_F32, .result = BV_F32};
    for (int i = 0; bv_activation_names[i]; i++)
        if (starts_with(text, bv_activation_names[i])) {
            instruction->activation = (bv_activation_kind)i;
            return 1;
        }
    for (const bv_node_kind *kind = bv_elementwise_nodes; kind->name; kind++)
        if (starts_with(text, kind->name)) {
            instruction->operation = (bv_operation)kind->variant;
            return sources_in_chain(kind);
        }
    return 0;
}

static bool read_chain(const bv_node *node, bv_elementwise_program *chain, int *source_counts) {
    const int64_t *sources, listed = bv_ints_attribute(node, "sources", &sources);
    const int64_t count = listed / BV_MOST_SOURCES;
    const bevel_attribute *parameters = bv_find_attribute(node, "parameters");
    const char *text = bv_text_attribute(node, "kinds", "");
    if (count < 1 || count > BV_MOST_INSTRUCTIONS || parameters->count != 2 * count ||
        node->input_count > BV_MOST_PROGRAM_INPUTS)
        return false;
    chain->input_count = node->input_count;
    chain->instruction_count = (int)count;
    for (int64_t i = 0; i < count; i++, text = strchr(text, ' ') + 1) {
        bv_instruction *link = &chain->instructions[i];
        source_counts[i] = find_link(text, link);
        if (source_counts[i] == 0)
            return false;
        link->alpha = ((const float *)parameters->values)[2 * i];
        link->beta = ((const float *)parameters->values)[2 * i + 1];
        for (int k = 0; k < BV_MOST_SOURCES; k++) {
            const int64_t s = sources[BV_MOST_SOURCES * i + (k < source_counts[i] ? k : 0)];
            if (s < 0 ||
                s >= (s < BV_MOST_PROGRAM_INPUTS ? node->input_count : BV_MOST_PROGRAM_INPUTS + i))
                return false;
            link->sources[k] = (int)s;
        }
    }
    return true;
}

/* Adds a link to the program. `places` has the source in it of each of the chain's, or -1. */
static bool append_link(bv_elementwise_program *program, bv_instruction link, int *places,
                        const bv_value *values, const bv_value **inputs) {
    for (int *s = link.sources; s < link.sources + BV_MOST_SOURCES; s++) {
        if (places[*s] < 0) {
            if (program->input_count == BV_MOST_PROGRAM_INPUTS)
                return false;
            inputs[program->input_count] = &values[*s];
            places[*s] = program->input_count++;
        }
        *s = places[*s];
    }
    program->instructions[program->instruction_count++] = link;
    return true;
}

/* A link runs alone if the program would repeat it: along a broadcast, or in each run though its
 * sources are known. So do all links of other types than float32. */
static bevel_status plan_chain(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    enum { SOURCES = BV_MOST_PROGRAM_INPUTS + BV_MOST_INSTRUCTIONS };
    bv_elementwise_program chain, program = {0};
    int source_counts[BV_MOST_INSTRUCTIONS], places[SOURCES];
    bv_value values[SOURCES]; /* without storage for the links in the program */
    const bv_value *inputs[BV_MOST_PROGRAM_INPUTS];
    bevel_shape whole = {0};
    bool is_valid = read_chain(node, &chain, source_counts), is_float = true;
    memset(places, -1, sizeof places);
    for (int i = 0; is_valid && i < node->input_count; i++) {
        values[i] = in[i];
        is_float = is_float && in[i].view.type == BV_F32;
        BV_TRY(bv_join_shape(p, &in[i], &whole));
    }
    for (int i = 0; is_valid && i < chain.instruction_count; i++) {
        const bv_instruction *link = &chain.instructions[i];
        const bv_value *x = &values[link->sources[0]], *y = &values[link->sources[1]];
        bv_value *result = &values[BV_MOST_PROGRAM_INPUTS + i];
        bool is_alone = bv_is_given(x) && bv_is_given(y);
        if (is_alone && is_float && !(bv_is_known(x) && bv_is_known(y))) {
            bevel_shape own = {0};
            BV_TRY(bv_join_shape(p, x, &own));
            BV_TRY(bv_join_shape(p, y, &own));
            is_alone = false;
            for (int back = 1; back <= whole.ndim; back++)
                is_alone |= whole.sizes[whole.ndim - back] !=
                            (back <= own.ndim ? own.sizes[own.ndim - back] : 1);
        }
        *out = (bv_value){.storage = NULL};
        if (is_alone && link->operation == BV_OP_ACTIVATE) {
            BV_TRY(bv_apply_activation(
                p, (bv_activation){link->activation, link->alpha, link->beta}, x, out));
        } else if (is_alone) {
            BV_TRY(operate(p, *link, x, source_counts[i] == 2 ? y : NULL, out));
        } else {
            places[BV_MOST_PROGRAM_INPUTS + i] = BV_MOST_PROGRAM_INPUTS + program.instruction_count;
            is_valid = append_link(&program, *link, places, values, inputs);
        }
        *result = *out;
    }
    if (!is_valid)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "its kinds, sources and parameters do not make a chain");
    return bv_is_given(out) ? BEVEL_OK : apply_program(p, &program, inputs, true, out);
}

#define CAST_ATTRIBUTES "saturate:int round_mode:text" /* which concern only 8-bit floats */

const bv_node_kind bv_elementwise_nodes[] = {
    {"Add", plan_operation, 2, 2, 1, NULL, BV_OP_ADD},
    {"Sub", plan_operation, 2, 2, 1, NULL, BV_OP_SUB},
    {"Mul", plan_operation, 2, 2, 1, NULL, BV_OP_MUL},
    {"Div", plan_operation, 2, 2, 1, NULL, BV_OP_DIV},
    {"Pow", plan_operation, 2, 2, 1, NULL, BV_OP_POW},
    {"Mod", plan_operation, 2, 2, 1, "fmod:int", BV_OP_MOD},
    {"PRelu", plan_operation, 2, 2, 1, NULL, BV_OP_PRELU},
    {"Min", plan_variadic, 1, BV_MANY, 1, NULL, BV_OP_MIN},
    {"Max", plan_variadic, 1, BV_MANY, 1, NULL, BV_OP_MAX},
    {"Sum", plan_variadic, 1, BV_MANY, 1, NULL, BV_OP_ADD},
    {"Mean", plan_mean, 1, BV_MANY, 1, NULL, BV_OP_ADD},
    {"Neg", plan_operation, 1, 1, 1, NULL, BV_OP_NEG},
    {"Abs", plan_operation, 1, 1, 1, NULL, BV_OP_ABS},
    {"Sign", plan_operation, 1, 1, 1, NULL, BV_OP_SIGN},
    {"Ceil", plan_operation, 1, 1, 1, NULL, BV_OP_CEIL},
    {"Floor", plan_operation, 1, 1, 1, NULL, BV_OP_FLOOR},
    {"Round", plan_operation, 1, 1, 1, NULL, BV_OP_ROUND},
    {"Reciprocal", plan_operation, 1, 1, 1, NULL, BV_OP_RECIPROCAL},
    {"Sqrt", plan_operation, 1, 1, 1, NULL, BV_OP_SQRT},
    {"Exp", plan_operation, 1, 1, 1, NULL, BV_OP_EXP},
    {"Log", plan_operation, 1, 1, 1, NULL, BV_OP_LOG},
    {"Erf", plan_operation, 1, 1, 1, NULL, BV_OP_ERF},
    {"Sin", plan_operation, 1, 1, 1, NULL, BV_OP_SIN},
    {"Cos", plan_operation, 1, 1, 1, NULL, BV_OP_COS},
    {"Tan", plan_operation, 1, 1, 1, NULL, BV_OP_TAN},
    {"Asin", plan_operation, 1, 1, 1, NULL, BV_OP_ASIN},
    {"Acos", plan_operation, 1, 1, 1, NULL, BV_OP_ACOS},
    {"Atan", plan_operation, 1, 1, 1, NULL, BV_OP_ATAN},
    {"Sinh", plan_operation, 1, 1, 1, NULL, BV_OP_SINH},
    {"Cosh", plan_operation, 1, 1, 1, NULL, BV_OP_COSH},
    {"Asinh", plan_operation, 1, 1, 1, NULL, BV_OP_ASINH},
    {"Acosh", plan_operation, 1, 1, 1, NULL, BV_OP_ACOSH},
    {"Atanh", plan_operation, 1, 1, 1, NULL, BV_OP_ATANH},
    {"Softsign", plan_operation, 1, 1, 1, NULL, BV_OP_SOFTSIGN},
    {"Softplus", plan_operation, 1, 1, 1, NULL, BV_OP_SOFTPLUS},
    {"Mish", plan_operation, 1, 1, 1, NULL, BV_OP_MISH},
    {"Elu", plan_operation, 1, 1, 1, "alpha:float", BV_OP_SELU},
    {"Selu", plan_operation, 1, 1, 1, "alpha:float gamma:float", BV_OP_SELU},
    {"Celu", plan_operation, 1, 1, 1, "alpha:float", BV_OP_CELU},
    {"Shrink", plan_operation, 1, 1, 1, "lambd:float bias:float", BV_OP_SHRINK},
    {"ThresholdedRelu", plan_operation, 1, 1, 1, "alpha:float", BV_OP_THRESHOLD},
    {"Relu", plan_activation, 1, 1, 1},
    {"LeakyRelu", plan_activation, 1, 1, 1, "alpha:float"},
    {"Gelu", plan_activation, 1, 1, 1, "approximate:text"},
    {"Swish", plan_activation, 1, 1, 1, "alpha:float"},
    {"Sigmoid", plan_activation, 1, 1, 1},
    {"HardSwish", plan_activation, 1, 1, 1},
    {"HardSigmoid", plan_activation, 1, 1, 1, "alpha:float beta:float"},
    {"Tanh", plan_activation, 1, 1, 1},
    {"Clip", plan_clip, 1, 3, 1},
    {"Equal", plan_operation, 2, 2, 1, NULL, BV_OP_EQUAL},
    {"Less", plan_operation, 2, 2, 1, NULL, BV_OP_LESS},
    {"LessOrEqual", plan_operation, 2, 2, 1, NULL, BV_OP_LESS_OR_EQUAL},
    {"Greater", plan_operation, 2, 2, 1, NULL, BV_OP_GREATER},
    {"GreaterOrEqual", plan_operation, 2, 2, 1, NULL, BV_OP_GREATER_OR_EQUAL},
    {"IsNaN", plan_operation, 1, 1, 1, NULL, BV_OP_IS_NAN},
    {"IsInf", plan_operation, 1, 1, 1, "detect_negative:int detect_positive:int", BV_OP_IS_INF},
    {"Not", plan_operation, 1, 1, 1, NULL, BV_OP_NOT},
    {"And", plan_operation, 2, 2, 1, NULL, BV_OP_AND},
    {"Or", plan_operation, 2, 2, 1, NULL, BV_OP_OR},
    {"Xor", plan_operation, 2, 2, 1, NULL, BV_OP_XOR},
    {"BitwiseNot", plan_operation, 1, 1, 1, NULL, BV_OP_NOT},
    {"BitwiseAnd", plan_operation, 2, 2, 1, NULL, BV_OP_AND},
    {"BitwiseOr", plan_operation, 2, 2, 1, NULL, BV_OP_OR},
    {"BitwiseXor", plan_operation, 2, 2, 1, NULL, BV_OP_XOR},
    {"BitShift", plan_shift, 2, 2, 1, "direction:text!"},
    {"Where", plan_where, 3, 3, 1},
    {"Cast", plan_cast, 1, 1, 1, "to:int! " CAST_ATTRIBUTES},
    {"CastLike", plan_cast, 2, 2, 1, CAST_ATTRIBUTES},
    {"Elementwise", plan_chain, 1, BV_MANY, 1, "kinds:text! sources:ints! parameters:floats!"},
    {0},
};
