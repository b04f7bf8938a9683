#include "network/activation.h"

#include <math.h>
#include <stdio.h>

const char *const bv_activation_names[] = {"None",        "Clip",  "LeakyRelu", "Gelu",
                                           "GeluTanh",    "Swish", "Sigmoid",   "HardSwish",
                                           "HardSigmoid", "Tanh",  NULL};

static bool read_bound(const bv_node *clip, int index, float *bound) {
    if (index >= clip->input_count || !clip->inputs[index])
        return true;
    const bv_view *constant = clip->inputs[index]->constant;
    if (!constant || constant->type != BV_F32 || constant->count != 1)
        return false;
    memcpy(bound, constant->data, sizeof *bound);
    return true;
}

bool bv_is_activation(const bv_node *node, bv_activation *activation) {
    bv_activation a = {BV_ACTIVATION_NONE};
    if (bv_is_kind(node, "Relu")) {
        a = (bv_activation){BV_ACTIVATION_CLAMP, 0, INFINITY};
    } else if (bv_is_kind(node, "Clip")) {
        a = (bv_activation){BV_ACTIVATION_CLAMP, -INFINITY, INFINITY};
        if (!read_bound(node, 1, &a.alpha) || !read_bound(node, 2, &a.beta))
            return false;
    } else if (bv_is_kind(node, "LeakyRelu")) {
        a = (bv_activation){BV_ACTIVATION_LEAKY_RELU, bv_float_attribute(node, "alpha", 0.01F)};
    } else if (bv_is_kind(node, "Gelu")) {
        const char *form = bv_text_attribute(node, "approximate", "none");
        a.kind = strcmp(form, "none") == 0   ? BV_ACTIVATION_GELU
                 : strcmp(form, "tanh") == 0 ? BV_ACTIVATION_GELU_TANH
                                             : BV_ACTIVATION_NONE;
    } else if (bv_is_kind(node, "Swish")) {
        a = (bv_activation){BV_ACTIVATION_SWISH, bv_float_attribute(node, "alpha", 1)};
    } else if (bv_is_kind(node, "Sigmoid")) {
        a.kind = BV_ACTIVATION_SIGMOID;
    } else if (bv_is_kind(node, "HardSwish")) {
        a = (bv_activation){BV_ACTIVATION_HARD_SWISH, 1.F / 6, 0.5F};
    } else if (bv_is_kind(node, "HardSigmoid")) {
        a = (bv_activation){BV_ACTIVATION_HARD_SIGMOID, bv_float_attribute(node, "alpha", 0.2F),
                            bv_float_attribute(node, "beta", 0.5F)};
    } else if (bv_is_kind(node, "Tanh")) {
        a.kind = BV_ACTIVATION_TANH;
    }
    if (a.kind != BV_ACTIVATION_NONE)
        *activation = a;
    return a.kind != BV_ACTIVATION_NONE;
}

bevel_status bv_read_named_activation(bevel_context *context, const bv_node *node, const char *name,
                                      bv_activation *activation) {
    int kind;
    BV_TRY(bv_choice_attribute(context, node, name, bv_activation_names, &kind));
    *activation = (bv_activation){(bv_activation_kind)kind};
    if (kind == BV_ACTIVATION_NONE)
        return BEVEL_OK;
    char key[64];
    snprintf(key, sizeof key, "%s_parameters", name);
    const bevel_attribute *parameters = bv_find_attribute(node, key);
    if (!parameters || parameters->count != 2)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s must be two numbers", key);
    activation->alpha = ((const float *)parameters->values)[0];
    activation->beta = ((const float *)parameters->values)[1];
    return BEVEL_OK;
}
