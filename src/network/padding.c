#include "network/padding.h"

#include "core/copy.h"
#include "core/parallel.h"
#include "dense/attention.h"
#include "network/int8/linear.h"
#include "network/plan.h"

enum { MOST_OPERANDS = 16, BYTES_PER_WORKER = 128 << 10 };

static bv_padded_rows *padded_rows_of(const bv_value *x) {
    return bv_is_given(x) ? x->storage->padded : NULL;
}

bv_live_tokens *bv_live_tokens_of(const bv_value *x) {
    return padded_rows_of(x) ? x->storage->padded->live : NULL;
}

/* ---- What a view of a padded value covers ---- */

/* Whether it stays within one row along all axes but those with a bit in `across`. */
static bool is_within_row(const bv_value *x, int64_t offset, unsigned across) {
    int64_t low = offset, high = offset + bv_type_size(x->view.type);
    for (int d = 0; d < x->view.ndim; d++) {
        const int64_t reach = across >> d & 1 ? 0 : (x->view.shape[d] - 1) * x->view.strides[d];
        *(reach < 0 ? &low : &high) += reach;
    }
    return x->view.count > 0 && low >= 0 && high <= x->storage->padded->row_bytes;
}

/* False unless it has every token of every sample, in order. */
static bool find_token_axes(const bv_value *x, bv_token_axes *axes) {
    const bv_live_tokens *live = bv_live_tokens_of(x);
    const int64_t row = x->storage->padded->row_bytes, *shape = x->view.shape;
    *axes = (bv_token_axes){-1, -1};
    for (int d = 0; d < x->view.ndim; d++)
        if (shape[d] > 1 && x->view.strides[d] == row)
            axes->token = d;
        else if (shape[d] > 1 && shape[d] == live->samples &&
                 x->view.strides[d] == row * live->tokens)
            axes->sample = d;
    return axes->token >= 0 &&
           shape[axes->token] == live->tokens * (axes->sample < 0 ? live->samples : 1) &&
           is_within_row(x, x->offset,
                         1U << axes->token | (axes->sample < 0 ? 0 : 1U << axes->sample));
}

/* As a classifier reads them. */
static bool has_only_first_tokens(const bv_value *x) {
    const bv_live_tokens *live = bv_live_tokens_of(x);
    const int64_t sample = x->storage->padded->row_bytes * live->tokens;
    unsigned across = 0;
    for (int d = 0; d < x->view.ndim; d++)
        across |= (unsigned)(x->view.strides[d] % sample == 0) << d;
    return live->has_first_tokens && is_within_row(x, x->offset % sample, across);
}

static bool is_exact(const bv_value *x) {
    return x->storage->padded->are_others_zero || has_only_first_tokens(x);
}

/* Along the axes of samples and tokens. */
static void resize(bv_view *v, bv_token_axes axes, int64_t samples, int64_t tokens) {
    if (axes.sample >= 0)
        v->shape[axes.sample] = samples;
    v->shape[axes.token] = axes.sample >= 0 ? tokens : samples * tokens;
    v->count = 1;
    for (int d = 0; d < v->ndim; d++)
        v->count = bv_product(v->count, v->shape[d]);
}

static bv_value live_rows_of(const bv_value *x, bv_token_axes axes) {
    const bv_padded_rows *padded = x->storage->padded;
    bv_value rows = {x->view, padded->rows.storage, padded->rows.offset + x->offset};
    resize(&rows.view, axes, 1, padded->live->rows);
    return rows;
}

/* ---- Between ordinary values, live rows and padded values ---- */

static void order_by_token(const bv_value *x, int token, int order[BEVEL_MAX_DIMS]) {
    bv_order_of(x, order);
    for (int i = x->view.ndim - 1, kept = i; i >= 0; i--)
        if (order[i] != token)
            order[kept--] = order[i];
    order[0] = token;
}

typedef struct gather_plan {
    bv_token_axes axes;
    int64_t samples, sample_stride;
} gather_plan;

static gather_plan plan_gather(const bv_live_tokens *live, bv_token_axes axes, const bv_view *x) {
    return (gather_plan){axes, live->samples,
                         axes.sample < 0 ? live->tokens * x->strides[axes.token]
                                         : x->strides[axes.sample]};
}

static bevel_status run_gather(bevel_context *context, const void *argument,
                               const bv_view *operands, void *scratch) {
    const gather_plan *plan = argument;
    const bv_jagged_tokens *spans = (const bv_jagged_tokens *)operands[0].data;
    for (int64_t sample = 0; sample < plan->samples; sample++) {
        const bv_token_span span = spans[sample].span;
        bv_view from = operands[1], to = operands[2];
        from.data += sample * plan->sample_stride + span.begin * from.strides[plan->axes.token];
        to.data += spans[sample].row * to.strides[plan->axes.token];
        resize(&from, plan->axes, 1, span.end - span.begin);
        resize(&to, plan->axes, 1, span.end - span.begin);
        if (to.count > 0)
            bv_copy(context, &from, &to);
    }
    return BEVEL_OK;
}

bevel_status bv_gather_live_rows(bv_planner *p, const bv_live_tokens *live, bv_token_axes axes,
                                 bv_value *x) {
    const bv_value whole = *x;
    const gather_plan plan = plan_gather(live, axes, &whole.view);
    int order[BEVEL_MAX_DIMS];
    bv_view rows = whole.view;
    resize(&rows, axes, 1, live->rows);
    order_by_token(&whole, axes.token, order);
    BV_TRY(bv_new_value(p, rows.type, rows.ndim, rows.shape, order, x));
    return bv_emit(
        p, &(bv_step_spec){run_gather, BV_PLAN(plan), BV_OPERANDS(&live->spans, &whole, x)});
}

bevel_status bv_as_padded(bv_planner *p, bv_live_tokens *live, bv_token_axes axes, bv_value *x) {
    bevel_context *context = bv_context_of(p);
    const int ndim = x->view.ndim;
    if (x->view.count == 0 || bv_max(axes.sample, axes.token) >= ndim ||
        x->view.shape[axes.token] != live->rows ||
        (axes.sample >= 0 && x->view.shape[axes.sample] != 1))
        return BV_PADDING_IS_SEEN(p);
    int order[BEVEL_MAX_DIMS];
    bv_padded_rows *padded;
    bv_view checked;
    order_by_token(x, axes.token, order);
    BV_TRY(bv_in_order(p, x, order, x));
    BV_TRY(bv_scratch_take(context, 1, sizeof *padded, &padded));
    *padded = (bv_padded_rows){live, *x, x->view.strides[axes.token]};
    resize(&x->view, axes, live->samples, live->tokens);
    BV_TRY(bv_view_of_shape(context, "a result", x->view.type, ndim, x->view.shape, &checked));
    if (axes.sample >= 0)
        x->view.strides[axes.sample] = padded->row_bytes * live->tokens;
    x->offset = 0;
    BV_TRY(bv_scratch_take(context, 1, sizeof *x->storage, &x->storage));
    *x->storage = (bv_storage){.where = BV_PADDED, .padded = padded};
    return BEVEL_OK;
}

bevel_status bv_live_rows_of_heads(bv_planner *p, const bv_live_tokens *live, bv_value *x) {
    bv_token_axes axes = {0, 2};
    if (x->view.shape[0] != live->samples || x->view.shape[2] != live->tokens)
        return BV_PADDING_IS_SEEN(p);
    if (!bv_live_tokens_of(x))
        return bv_gather_live_rows(p, live, axes, x);
    if (bv_live_tokens_of(x) != live || !find_token_axes(x, &axes) || axes.token != 2 ||
        axes.sample > 0)
        return BV_PADDING_IS_SEEN(p);
    *x = live_rows_of(x, axes);
    return BEVEL_OK;
}

/* Its operands are the spans, the hidden tokens or none, the live rows, and all the rows. */
static void scatter_sample(void *job, int64_t sample, int worker) {
    const bv_view *operands = job, *all = &operands[3];
    const bv_jagged_tokens *live = (const bv_jagged_tokens *)operands[0].data + sample;
    const int64_t tokens = all->shape[1], bytes = all->shape[2];
    for (int64_t token = 0; token < tokens; token++) {
        const int64_t index = sample * tokens + token;
        if (token < live->span.begin || token >= live->span.end ||
            (operands[1].data && operands[1].data[index]))
            memset(all->data + index * bytes, 0, bytes);
        else
            memcpy(all->data + index * bytes,
                   operands[2].data + (live->row + token - live->span.begin) * bytes, bytes);
    }
}

static bevel_status run_scatter(bevel_context *context, const void *plan, const bv_view *operands,
                                void *scratch) {
    bv_parallel(context, bv_workers(context, operands[3].count, BYTES_PER_WORKER),
                operands[3].shape[0], scatter_sample, (void *)operands);
    return BEVEL_OK;
}

/* To an ordinary value, which is zero at the skipped tokens, or at all that are hidden. */
static bevel_status scatter(bv_planner *p, bool zeroes_hidden, bv_value *x) {
    const bv_padded_rows *padded = x->storage->padded;
    const bv_live_tokens *live = padded->live;
    bv_value all;
    BV_TRY(bv_new_value(p, BV_U8, 3, (int64_t[]){live->samples, live->tokens, padded->row_bytes},
                        NULL, &all));
    x->storage = all.storage;
    return bv_emit(p, &(bv_step_spec){run_scatter, BV_OPERANDS(&live->spans,
                                                               zeroes_hidden ? &live->hidden : NULL,
                                                               &padded->rows, &all)});
}

bevel_status bv_restore_padding(bv_planner *p, bv_value *output) {
    if (!padded_rows_of(output))
        return BEVEL_OK;
    bv_token_axes axes;
    const bool zeroes = bv_padding_of(p)->is_asked && find_token_axes(output, &axes);
    return zeroes || is_exact(output) ? scatter(p, zeroes, output) : BV_PADDING_IS_SEEN(p);
}

/* ---- Nodes that treat each token alone ---- */

static bool is_among(const bv_node *node, const char *names) {
    const size_t length = strlen(node->kind->name);
    for (const char *at = names; (at = strstr(at, node->kind->name)); at += length)
        if (at[-1] == ' ' && at[length] == ' ')
            return true;
    return false;
}

/* The first of the axes that it mixes, or `ndim` for none. It is 0 for a kind that is unknown. */
static bevel_status find_mixed_axes(bv_planner *p, const bv_node *node, const bv_value *in,
                                    int ndim, int64_t *first) {
    int64_t read[BEVEL_MAX_DIMS] = {bv_int_attribute(node, "axis", -1)};
    const int64_t *axes = read;
    int count = 1;
    *first = ndim;
    if (is_among(node, " Elementwise Add Sub Mul Div Pow Min Max Sum Neg Abs Sqrt Exp Log Erf "
                       "Reciprocal Softplus Mish Elu Relu LeakyRelu Gelu Swish Sigmoid HardSwish "
                       "HardSigmoid Tanh Clip Where Cast Equal Less Greater IsNaN IsInf Not And Or "
                       "Lookup QuantizedAdd QuantizedMul ") ||
        (is_among(node, " QuantizeLinear DequantizeLinear ") && in[1].view.count == 1))
        return BEVEL_OK;
    if (is_among(node, " ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 "))
        BV_TRY(bv_read_ints(p, &in[1], BEVEL_MAX_DIMS, read, &count));
    else if (bv_is_kind(node, "Normalize"))
        count = (int)bv_ints_attribute(node, "axes", &axes);
    else if (bv_is_kind(node, "ArgMax"))
        read[0] = bv_int_attribute(node, "axis", 0);
    else if (!is_among(
                 node,
                 " Linear Int8Linear LayerNormalization RMSNormalization LpNormalization Softmax "
                 "LogSoftmax Concat ") ||
             bv_find_attribute(node, "perm"))
        count = 0;
    *first = count > 0 ? ndim : 0;
    for (int i = 0; i < count; i++)
        *first = bv_min(*first, axes[i] < 0 ? bv_max(axes[i], -ndim) + ndim : axes[i]);
    return BEVEL_OK;
}

/* Whether an input has no part in broadcasting. */
static bool is_parameter(const bv_node *node, int input) {
    if (bv_is_kind(node, "Int8Linear"))
        return input != BV_INT8_LINEAR_X && input != BV_INT8_LINEAR_RESIDUAL;
    return input == 1 &&
           (is_among(node, " Linear Lookup ") || strncmp(node->kind->name, "Reduce", 6) == 0);
}

/* Gives an ordinary operand `ndim` axes, and every token or just one, which is the same for all. */
static bevel_status align(bv_planner *p, const bv_live_tokens *live, bv_token_axes axes, int ndim,
                          bv_value *x, bool *varies) {
    bv_view wide = {.ndim = ndim};
    const int added = ndim - x->view.ndim;
    bv_value aligned;
    for (int d = 0; d < ndim; d++)
        wide.shape[d] = d < added ? 1 : x->view.shape[d - added];
    resize(&wide, axes, live->samples, live->tokens);
    BV_TRY(bv_broadcast(p, x, ndim, wide.shape, &aligned));
    *varies = aligned.view.strides[axes.token] != 0 ||
              (axes.sample >= 0 && aligned.view.strides[axes.sample] != 0);
    if (*varies)
        *x = aligned;
    for (int d = added; d < ndim && !*varies; d++)
        if (d == axes.token || d == axes.sample)
            *x = bv_sliced(x, d - added, 0, 1, 1);
    return BEVEL_OK;
}

typedef struct gate_plan {
    gather_plan gate;
    int64_t tokens;
    bool closed; /* what a boolean gate holds where it is */
} gate_plan;

static bevel_status run_gate_check(bevel_context *context, const void *argument,
                                   const bv_view *operands, void *scratch) {
    const gate_plan *plan = argument;
    const bv_view *gate = &operands[1];
    bool is_closed = true;
    for (int64_t sample = 0; sample < plan->gate.samples; sample++) {
        const bv_token_span span = ((const bv_jagged_tokens *)operands[0].data)[sample].span;
        for (int64_t token = 0; token < plan->tokens && is_closed; token++) {
            const char *at = gate->data + sample * plan->gate.sample_stride +
                             token * gate->strides[plan->gate.axes.token];
            for (int64_t i = 0; (token < span.begin || token >= span.end) && i < gate->count; i++)
                is_closed &= gate->type == BV_F32
                                 ? *(const float *)(at + i * gate->strides[gate->ndim - 1]) == 0
                                 : (at[i * gate->strides[gate->ndim - 1]] != 0) == plan->closed;
        }
    }
    *operands[2].data = (char)is_closed;
    return BEVEL_OK;
}

/* Whether a factor or a condition shuts out every skipped token, as the mask of a pooling does. */
static bevel_status check_gate(bv_planner *p, const bv_live_tokens *live, bv_token_axes axes,
                               bv_value gate, bool closed, bool *is_closed) {
    const gate_plan plan = {plan_gather(live, axes, &gate.view), live->tokens, closed};
    const int last = gate.view.ndim - 1;
    const char *answer;
    bv_value flag;
    resize(&gate.view, axes, 1, 1); /* the step walks through those by their strides */
    *is_closed = gate.view.type & (BV_F32 | BV_BOOL) && gate.view.count == gate.view.shape[last];
    if (!*is_closed)
        return BEVEL_OK;
    if (gate.view.strides[last] == 0)
        gate = bv_sliced(&gate, last, 0, bv_min(gate.view.count, 1), 1);
    BV_TRY(bv_new_value(p, BV_BOOL, 0, NULL, NULL, &flag));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_gate_check, BV_PLAN(plan),
                                      BV_OPERANDS(&live->spans, &gate, &flag)}));
    BV_TRY(bv_contents(p, &flag, &answer));
    *is_closed = *answer;
    bv_padding_of(p)->failed_a_check |= !*is_closed;
    return BEVEL_OK;
}

/* False unless the node can work on the rows of its padded inputs, which `lead` is the first of. */
static bool can_take_rows(const bv_node *node, const bv_value *in, const bv_value *lead,
                          int64_t first_mixed, bv_token_axes *axes) {
    bool can = find_token_axes(lead, axes) && bv_max(axes->sample, axes->token) < first_mixed;
    for (int i = 0; i < node->input_count && can; i++) {
        bv_token_axes own;
        if (padded_rows_of(&in[i]))
            can = bv_live_tokens_of(&in[i]) == bv_live_tokens_of(lead) && !is_parameter(node, i) &&
                  in[i].view.ndim == lead->view.ndim && find_token_axes(&in[i], &own) &&
                  own.sample == axes->sample && own.token == axes->token;
        else if (bv_is_given(&in[i]) && !is_parameter(node, i))
            can = in[i].view.ndim <= lead->view.ndim && !bv_is_kind(node, "Concat");
    }
    return can;
}

/* `in` is a copy of the node's inputs. */
static bevel_status plan_rows(bv_planner *p, const bv_node *node, bv_value *in, int lead,
                              bv_token_axes axes, bv_value *out) {
    bv_live_tokens *live = bv_live_tokens_of(&in[lead]);
    const int ndim = in[lead].view.ndim;
    bool is_closed = false, varies;
    for (int i = 0; i < node->input_count; i++) {
        if (padded_rows_of(&in[i])) {
            in[i] = live_rows_of(&in[i], axes);
            continue;
        }
        if (!bv_is_given(&in[i]) || is_parameter(node, i))
            continue;
        BV_TRY(align(p, live, axes, ndim, &in[i], &varies));
        const bool selects = bv_is_kind(node, "Where") && i == 0 && !padded_rows_of(&in[3 - lead]);
        if (varies && !bv_is_known(&in[i]) && (selects || bv_is_kind(node, "Mul")))
            BV_TRY(check_gate(p, live, axes, in[i], lead == 2, &is_closed));
        if (selects && is_closed) {
            BV_TRY(scatter(p, false, &in[lead]));
            return node->kind->plan(p, node, in, out);
        }
        if (varies)
            BV_TRY(bv_gather_live_rows(p, live, axes, &in[i]));
    }
    BV_TRY(node->kind->plan(p, node, in, out));
    for (int i = 0; i < node->output_count; i++) {
        BV_TRY(bv_as_padded(p, live, axes, &out[i]));
        out[i].storage->padded->are_others_zero = is_closed;
    }
    return BEVEL_OK;
}

/* ---- Nodes that pick tokens, such as the last of each history ---- */

static bevel_status run_marks(bevel_context *context, const void *plan, const bv_view *operands,
                              void *scratch) {
    const int64_t tokens = operands[1].shape[1];
    memset(operands[1].data, false, operands[1].count);
    for (int64_t sample = 0; sample < operands[1].shape[0]; sample++) {
        const bv_token_span span = ((const bv_jagged_tokens *)operands[0].data)[sample].span;
        memset(operands[1].data + sample * tokens + span.begin, true, span.end - span.begin);
    }
    return BEVEL_OK;
}

static bevel_status run_all(bevel_context *context, const void *plan, const bv_view *operands,
                            void *scratch) {
    *operands[1].data = (char)!memchr(operands[0].data, false, operands[0].count);
    return BEVEL_OK;
}

/* The last axis along which it picks, or -1 for any other node. */
static int64_t last_picked_axis(const bv_node *node, const bv_value *in) {
    const int ndim = in->view.ndim;
    if (!is_among(node, " Gather GatherElements GatherND PaddedToJagged "))
        return -1;
    const int64_t axis = bv_clamp(bv_int_attribute(node, "axis", 0), -ndim, ndim);
    if (bv_is_kind(node, "Gather"))
        return axis < 0 ? axis + ndim : axis;
    if (bv_is_kind(node, "GatherND") && in[1].view.ndim > 0)
        return bv_clamp(bv_int_attribute(node, "batch_dims", 0), 0, ndim) +
               in[1].view.shape[in[1].view.ndim - 1] - 1;
    return bv_is_kind(node, "PaddedToJagged") ? 1 : ndim;
}

/* As in x[:, -1], after padding at the start. Other fixed indices give views, which stay padded. */
static bool picks_last_token(bv_planner *p, const bv_node *node, const bv_value *indices,
                             bool is_along_tokens) {
    double index;
    return bv_is_kind(node, "Gather") && is_along_tokens && indices->view.count == 1 &&
           bv_read_number(p, indices, &index) == BEVEL_OK && index == -1;
}

/* The node first picks from marks that say which tokens are live. */
static bevel_status plan_picks(bv_planner *p, const bv_node *node, bv_value *in, bv_token_axes axes,
                               int64_t last_axis, bv_value *out) {
    const bv_live_tokens *live = bv_live_tokens_of(in);
    bv_value marks[2] = {[1] = in[1]}, picked, flag;
    bv_view spread = in->view;
    const char *are_live;
    BV_TRY(bv_new_value(p, BV_BOOL, 2, (int64_t[]){live->samples, live->tokens}, NULL, marks));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_marks, BV_OPERANDS(&live->spans, marks)}));
    spread.type = BV_BOOL;
    for (int d = 0; d < spread.ndim; d++) {
        spread.strides[d] = d == axes.token ? 1 : d == axes.sample ? live->tokens : 0;
        spread.shape[d] = d <= last_axis || spread.strides[d] ? spread.shape[d] : 1;
    }
    resize(&spread, axes, live->samples, live->tokens);
    marks->view = spread;
    BV_TRY(node->kind->plan(p, node, marks, &picked));
    BV_TRY(bv_in_order(p, &picked, NULL, &picked));
    BV_TRY(bv_new_value(p, BV_BOOL, 0, NULL, NULL, &flag));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_all, BV_OPERANDS(&picked, &flag)}));
    BV_TRY(bv_contents(p, &flag, &are_live));
    bv_padding_of(p)->failed_a_check |= !*are_live;
    if (!*are_live)
        return BV_PADDING_IS_SEEN(p);
    BV_TRY(scatter(p, false, in));
    return node->kind->plan(p, node, in, out);
}

/* A Reshape would copy all the rows of a broadcast, as of the keys that grouped heads share. */
static bevel_status copy_repeats(bv_planner *p, bv_value *x) {
    bool repeats = false;
    bv_token_axes axes;
    int order[BEVEL_MAX_DIMS];
    for (int d = 0; d < x->view.ndim; d++)
        repeats |= x->view.shape[d] > 1 && x->view.strides[d] == 0;
    if (!repeats || !find_token_axes(x, &axes))
        return BEVEL_OK;
    for (int d = 0; d < x->view.ndim; d++)
        order[d] = d == 0 ? axes.token : d - (d <= axes.token);
    bv_live_tokens *live = bv_live_tokens_of(x);
    *x = live_rows_of(x, axes);
    BV_TRY(bv_in_order(p, x, order, x));
    return bv_as_padded(p, live, axes, x);
}

bevel_status bv_plan_on_live_rows(bv_planner *p, const bv_node *node, const bv_value *in,
                                  bv_value *out) {
    const int most = node->kind->most_inputs, count = most == BV_MANY ? node->input_count : most;
    int lead = 0;
    while (lead < node->input_count && !padded_rows_of(&in[lead]))
        lead++;
    if (lead == node->input_count || count > MOST_OPERANDS || is_among(node, " Shape Size "))
        return node->kind->plan(p, node, in, out);
    bv_value operands[MOST_OPERANDS];
    bv_token_axes axes;
    int64_t first_mixed;
    memcpy(operands, in, count * sizeof *in);
    BV_TRY(find_mixed_axes(p, node, in, in[lead].view.ndim, &first_mixed));
    if (can_take_rows(node, in, &in[lead], first_mixed, &axes))
        return plan_rows(p, node, operands, lead, axes, out);
    for (int i = lead; i < node->input_count; i++)
        if (padded_rows_of(&in[i]) && is_exact(&in[i]))
            BV_TRY(scatter(p, false, &operands[i]));
    const int64_t last_axis = padded_rows_of(operands) ? last_picked_axis(node, operands) : -1;
    if (last_axis >= 0 && find_token_axes(operands, &axes) &&
        (!bv_is_known(&in[1]) || picks_last_token(p, node, &in[1], last_axis == axes.token)))
        return plan_picks(p, node, operands, axes, last_axis, out);
    if (bv_is_kind(node, "Reshape") && padded_rows_of(operands))
        BV_TRY(copy_repeats(p, operands));
    return node->kind->plan(p, node, operands, out);
}
