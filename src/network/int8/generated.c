/* Stand-ins for samples. No form is safe for every convolution: a few layers of some networks
 * magnify any rounding, whatever the input. Pink noise has the spectrum of photographs and sounds,
 * and finds those layers. It only ever sends layers to float, and sets no range. */
#include "network/int8/conversion.h"

enum {
    OCTAVES = 8,
    SIDE = 256,         /* for a dynamic size */
    WAVE_LENGTH = 8192, /* for that of a lone channel */
};

static bool is_signal(const bevel_port *port) {
    const bevel_dtype type = port->dtype;
    return port->ndim >= 2 && (type.code == BEVEL_CODE_FLOAT || type.code == BEVEL_CODE_BFLOAT ||
                               (type.code == BEVEL_CODE_UINT && type.bits == 8));
}

static bool suits_noise(const bevel_network *network) {
    int64_t convolutions = 0, signals = 0;
    for (const bv_node *node = network->graph.first; node; node = node->next)
        convolutions += bv_family_of(node) && bv_family_of(node)->channel_axis == 1;
    for (int64_t i = 0; i < network->graph.inputs.count; i++) {
        if (network->inputs[i].ndim < 0)
            return false;
        signals += is_signal(&network->inputs[i]);
    }
    return convolutions > 1 && signals > 0; /* the first reads raw input, and stays in float */
}

static void guess_shape(const bevel_port *port, int64_t *shape) {
    const bool is_wave = port->ndim == 2 || (port->ndim == 3 && port->shape[1] == 1);
    for (int d = 0; d < port->ndim; d++)
        shape[d] = port->shape[d] >= 0         ? port->shape[d]
                   : d == 0                    ? 1
                   : d == 1 && port->ndim == 4 ? 3
                   : is_wave                   ? WAVE_LENGTH
                                               : SIDE;
}

/* Within about [-2, 2]: a sum of ever larger blocks of random levels. */
static float noise_at(const bv_view *x, int64_t index, uint64_t seed) {
    float sum = 0;
    for (int octave = 0; octave < OCTAVES; octave++) {
        uint64_t block = bv_mix_bits(seed * OCTAVES + octave + 1);
        int64_t rest = index;
        for (int d = x->ndim - 1; d >= 0; rest /= x->shape[d--]) {
            const bool is_colour = x->shape[d] <= 4 && octave % 3 == 1; /* which varies as well */
            block = block * 0x10001 + (rest % x->shape[d] >> (is_colour ? 0 : octave));
        }
        sum += ((float)(bv_mix_bits(block) >> 40) * 0x1p-23F - 1) * (float)(octave + 1) / OCTAVES;
    }
    return sum;
}

/* Inputs that are no signals, such as masks, are ones. */
static bevel_status generate(bevel_context *context, const bevel_network *network,
                             const bevel_port *port, int seed, float contrast,
                             bevel_tensor *tensor) {
    const bool is_float =
        port->dtype.code == BEVEL_CODE_FLOAT || port->dtype.code == BEVEL_CODE_BFLOAT;
    const bv_type type = is_float ? BV_F32 : BV_U8;
    int64_t *shape;
    bv_view x;
    BV_TRY(bv_scratch_take(context, port->ndim, sizeof *shape, &shape));
    guess_shape(port, shape);
    BV_TRY(bv_view_of_shape(context, port->name, type, port->ndim, shape, &x));
    BV_TRY(bv_check_network_memory(context, network, 0, x.count * bv_type_size(type)));
    BV_TRY(bv_scratch_take(context, x.count, bv_type_size(type), &x.data));
    for (int64_t i = 0; i < x.count; i++) {
        const float level = is_signal(port) ? contrast * noise_at(&x, i, seed) : 1;
        if (is_float)
            ((float *)x.data)[i] = level;
        else
            ((uint8_t *)x.data)[i] =
                is_signal(port) ? (uint8_t)bv_clamp((int64_t)(128 + 58 * level), 0, 255) : 1;
    }
    *tensor = bevel_dense(x.data, bv_dtype_of(type), x.ndim, shape);
    return BEVEL_OK;
}

static bevel_status add_noise(bevel_context *context, bevel_calibration *calibration) {
    static const float contrasts[] = {0.25F, 0.5F, 1, 1};
    const bevel_network *network = calibration->network;
    const int64_t count = network->graph.inputs.count;
    int64_t held_out;
    for (int seed = 0; seed < BV_COUNT(contrasts); seed++) {
        bevel_named_tensor *inputs;
        BV_CALL(context);
        BV_TRY(bv_scratch_take(context, count, sizeof *inputs, &inputs));
        for (int64_t i = 0; i < count; i++) {
            inputs[i].name = network->inputs[i].name;
            BV_TRY(generate(context, network, &network->inputs[i], seed, contrasts[seed],
                            &inputs[i].tensor));
        }
        BV_TRY(bevel_calibration_add(context, calibration, inputs, count));
    }
    return bv_hold_out(context, calibration, &held_out); /* which runs some */
}

bevel_status bv_generate_samples(bevel_context *context, const bevel_network *network,
                                 bevel_calibration **calibration) {
    *calibration = NULL;
    if (!suits_noise(network))
        return BEVEL_OK;
    BV_TRY(bevel_calibration_create(context, network, calibration));
    const bevel_status status = add_noise(context, *calibration);
    if (status == BEVEL_OK)
        return BEVEL_OK;
    bevel_calibration_destroy(*calibration);
    *calibration = NULL;
    /* Any other failure means that the shapes were guessed wrong. */
    return status == BEVEL_ERROR_INTERRUPTED || status == BEVEL_ERROR_MEMORY ? status : BEVEL_OK;
}
