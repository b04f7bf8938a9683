#include "recommender/dlrm.h"

#include <math.h>

#include "bevel/quantized.h"
#include "dense/kernels/interaction.h"

const char *const bv_stage_names[BV_STAGES] = {"bottom", "cross", "top"};

bv_entry_name bv_name_in_stage(int stage, int64_t index, const char *field) {
    if (stage == BV_STAGE_CROSS)
        return bv_make_name("cross.%" PRId64 ".%s.%s", index / 2, index % 2 ? "up" : "down", field);
    return bv_make_name("%s.%" PRId64 ".%s", bv_stage_names[stage], index, field);
}

bv_entry_name bv_layer_name(const bv_dlrm *dlrm, int64_t layer, const char *field) {
    int stage = BV_STAGE_TOP;
    while (stage > BV_STAGE_BOTTOM && layer < dlrm->first_layer[stage])
        stage--;
    return bv_name_in_stage(stage, layer - dlrm->first_layer[stage], field);
}

/* ---- Shapes ---- */

enum { ANY_WIDTH = -1 };

static bevel_status check_terms(bevel_context *context, const bevel_tensor *tensor,
                                bv_entry_name name, int64_t outputs) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, name.text, BV_FLOATS, &view));
    return bv_expect_shape(context, &view, 1, &outputs, "[outputs]");
}

/* `width` is what the layer is given, and becomes what it gives. */
static bevel_status check_layer(bevel_context *context, const bv_dlrm *d, int64_t index,
                                int64_t outputs, int64_t *width) {
    const bevel_model_layer *layer = &d->layers[index];
    const bv_entry_name name = bv_layer_name(d, index, "weight");
    bv_view weight;
    BV_TRY(
        bv_view_of(context, &layer->weight, name.text, layer->scales ? BV_I8 : BV_FLOATS, &weight));
    BV_TRY(bv_expect_ndim(context, &weight, 2, "[outputs, inputs]"));
    if (weight.count == 0 || bv_max(weight.shape[0], weight.shape[1]) > BEVEL_MAX_MODEL_WIDTH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s has shape [%" PRId64 ", %" PRId64 "], expected sizes of 1 to %d",
                       name.text, weight.shape[0], weight.shape[1], BEVEL_MAX_MODEL_WIDTH);
    const int64_t shape[] = {outputs == ANY_WIDTH ? weight.shape[0] : outputs,
                             *width == ANY_WIDTH ? weight.shape[1] : *width};
    BV_TRY(bv_expect_shape(context, &weight, 2, shape, "to fit what comes before it"));
    if (layer->scales)
        BV_TRY(check_terms(context, layer->scales, bv_layer_name(d, index, "scales"), shape[0]));
    if (layer->bias)
        BV_TRY(check_terms(context, layer->bias, bv_layer_name(d, index, "bias"), shape[0]));
    *width = shape[0];
    return BEVEL_OK;
}

static bevel_status check_stage(bevel_context *context, const bv_dlrm *d, bv_dlrm_stage stage,
                                int64_t *width) {
    const int64_t first = d->first_layer[stage], given = *width;
    for (int64_t i = first; i < d->first_layer[stage + 1]; i++) {
        const bool is_up = stage == BV_STAGE_CROSS && (i - first) % 2;
        BV_TRY(check_layer(context, d, i, is_up ? given : ANY_WIDTH, width));
    }
    return BEVEL_OK;
}

static bevel_status check_counts(bevel_context *context, const bv_dlrm *d, int64_t features) {
    const int64_t *first = d->first_layer, cross = first[BV_STAGE_TOP] - first[BV_STAGE_CROSS];
    if (features == 0 || first[BV_STAGE_CROSS] == 0 || first[BV_STAGES] == first[BV_STAGE_TOP])
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "there is no %s",
                       features == 0                ? "feature"
                       : first[BV_STAGE_CROSS] == 0 ? "bottom layer"
                                                    : "top layer");
    if (cross % 2)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has no layer up after it",
                       bv_layer_name(d, first[BV_STAGE_TOP] - 1, "weight").text);
    if (cross > 0 && d->interaction == BEVEL_INTERACTION_DOT)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "there are cross layers, but the interaction is by dot products");
    return BEVEL_OK;
}

bevel_status bv_check_dlrm(bevel_context *context, const bv_model_tables *tables, int64_t features,
                           bv_dlrm *d) {
    int64_t dim = ANY_WIDTH;
    BV_TRY(check_counts(context, d, features));
    BV_TRY(check_stage(context, d, BV_STAGE_BOTTOM, &dim));
    for (int64_t i = 0; i < tables->count; i++)
        if (tables->dims[i] != dim)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "table '%.100s' has width %" PRId64 ", but %s has %" PRId64 " outputs",
                           tables->names[i], tables->dims[i],
                           bv_layer_name(d, d->first_layer[BV_STAGE_CROSS] - 1, "weight").text,
                           dim);
    const int64_t rows = 1 + features;
    if (rows * dim > BEVEL_MAX_MODEL_WIDTH)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the bottom and %" PRId64 " features of width %" PRId64
                       " are wider than the limit of %d",
                       features, dim, BEVEL_MAX_MODEL_WIDTH);
    d->pooled_width = features * dim;
    d->outputs =
        d->interaction == BEVEL_INTERACTION_DOT ? dim + bv_pairs_before(rows, rows) : rows * dim;
    BV_TRY(check_stage(context, d, BV_STAGE_CROSS, &d->outputs));
    return check_stage(context, d, BV_STAGE_TOP, &d->outputs);
}

/* ---- Rounding ---- */

/* A dense tensor of zeros in scratch memory, with the first `ndim` sizes of `like`. */
static bevel_status take_tensor(bevel_context *context, bevel_dtype dtype, int ndim,
                                const bevel_tensor *like, const bevel_tensor **tensor) {
    bevel_tensor *made;
    void *data;
    BV_TRY(bv_scratch_take(context, 1, sizeof *made, &made));
    BV_TRY(bv_scratch_take_zeroed(context, like->shape[0] * (ndim == 2 ? like->shape[1] : 1),
                                  dtype.bits / 8, &data));
    *made = bevel_dense(data, dtype, ndim, like->shape);
    *tensor = made;
    return BEVEL_OK;
}

/* Of a tensor that has been checked. */
static bevel_status read_floats(bevel_context *context, const bevel_tensor *tensor,
                                const float **values) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, "a tensor", BV_FLOATS, &view));
    return bv_read(context, &view, BV_F32, values);
}

static bevel_status check_bias(bevel_context *context, const bevel_tensor *bias,
                               bv_entry_name name) {
    const float *values;
    BV_TRY(read_floats(context, bias, &values));
    for (int64_t i = 0; i < bias->shape[0]; i++)
        if (!isfinite(values[i]))
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s[%" PRId64 "] is %g", name.text, i,
                           (double)values[i]);
    return BEVEL_OK;
}

static bevel_status quantize_layer(bevel_context *context, bevel_model_layer *layer) {
    const bevel_tensor *codes, *zero_points;
    BV_TRY(take_tensor(context, BEVEL_INT8, 2, &layer->weight, &codes));
    BV_TRY(take_tensor(context, BEVEL_FLOAT32, 1, codes, &layer->scales));
    BV_TRY(take_tensor(context, BEVEL_INT32, 1, codes, &zero_points));
    bevel_choice_options choice = bevel_choice_defaults();
    choice.dtype = BEVEL_INT8;
    choice.symmetric = choice.per_channel = true;
    BV_TRY(bevel_choose_quantization(context, &layer->weight, &choice, layer->scales, zero_points));
    const bevel_quantization quantization = bevel_per_channel(layer->scales, NULL, 0);
    BV_TRY(bevel_quantize(context, &layer->weight, &quantization, codes));
    layer->weight = *codes;
    return BEVEL_OK;
}

static bevel_status dequantize_layer(bevel_context *context, bevel_model_layer *layer) {
    const bevel_quantization quantization = bevel_per_channel(layer->scales, NULL, 0);
    const bevel_tensor *floats;
    BV_TRY(take_tensor(context, BEVEL_FLOAT32, 2, &layer->weight, &floats));
    BV_TRY(bevel_dequantize(context, &layer->weight, &quantization, floats));
    layer->weight = *floats;
    layer->scales = NULL;
    return BEVEL_OK;
}

/* Whether the weights of some input are within a few steps of 0. That input may be far larger than
 * the others, as where a scaler was folded into the layer: rounding would then lose its weights,
 * and the other inputs. With few outputs, such a column may as well be chance. */
static bevel_status has_faint_column(bevel_context *context, const bevel_tensor *weight,
                                     const float *scales, bool *has) {
    enum { FEWEST_OUTPUTS = 8, FEWEST_STEPS = 2 };
    const int64_t mark = bv_scratch_mark(context), outputs = weight->shape[0],
                  inputs = weight->shape[1];
    const float *values;
    float *steps; /* the largest of each column */
    BV_TRY(read_floats(context, weight, &values));
    BV_TRY(bv_scratch_take_zeroed(context, inputs, sizeof *steps, &steps));
    for (int64_t n = 0; n < outputs; n++)
        for (int64_t k = 0; k < inputs; k++) {
            const float size = fabsf(values[n * inputs + k]) / scales[n];
            steps[k] = size > steps[k] ? size : steps[k];
        }
    *has = false;
    for (int64_t k = 0; k < inputs && outputs >= FEWEST_OUTPUTS; k++)
        *has |= steps[k] > 0 && steps[k] < FEWEST_STEPS;
    bv_scratch_rewind(context, mark);
    return BEVEL_OK;
}

/* Dense features may be raw counts and prices, which are never rounded together. */
static bevel_status round_layer(bevel_context *context, const bv_dlrm *d, int64_t index) {
    bevel_model_layer *layer = &d->layers[index];
    if (!layer->bias)
        BV_TRY(take_tensor(context, BEVEL_FLOAT32, 1, &layer->weight, &layer->bias));
    BV_TRY(check_bias(context, layer->bias, bv_layer_name(d, index, "bias")));
    if (layer->scales) {
        const bevel_quantization quantization = bevel_per_channel(layer->scales, NULL, 0);
        BV_TRY(bv_blame(context, bevel_check_quantization(context, &layer->weight, &quantization),
                        "tensor", bv_layer_name(d, index, "scales").text));
        return index == 0 ? dequantize_layer(context, layer) : BEVEL_OK;
    }
    bevel_model_layer rounded = *layer;
    bool stays_float = true;
    BV_TRY(bv_blame(context, quantize_layer(context, &rounded), "tensor",
                    bv_layer_name(d, index, "weight").text));
    if (index > 0)
        BV_TRY(has_faint_column(context, &layer->weight, rounded.scales->data, &stays_float));
    if (!stays_float)
        *layer = rounded;
    return BEVEL_OK;
}

bevel_status bv_round_dlrm(bevel_context *context, const bv_dlrm *d) {
    for (int64_t i = 0; i < bv_dlrm_layer_count(d); i++) {
        BV_TRY(bv_note_work(context, d->layers[i].weight.shape[0] * d->layers[i].weight.shape[1]));
        BV_TRY(round_layer(context, d, i));
    }
    return BEVEL_OK;
}
