#include "network/activation.h"

#include <math.h>
#include <stdio.h>

const char *const bv_activation_names[] = {"None",        "Clip",  "LeakyRelu", "Gelu",
                                           "GeluTanh",    "Swish", "Sigmoid",   "HardSwish",
                                           "HardSigmoid", "Tanh",  NULL};

static bool read_number(const bv_node *node, int index, float *number) {
    if (index >= node->input_count || !node->inputs[index])
        return true;
    const bv_view *constant = node->inputs[index]->constant;
    if (!constant || constant->type != BV_F32 || constant->count != 1)
        return false;
    memcpy(number, constant->data, sizeof *number);
    return true;
}

bool bv_is_activation(const bv_node *node, bv_activation *activation) {
    bv_activation a = {BV_ACTIVATION_NONE};
    if (bv_is_kind(node, "Relu")) {
        a = (bv_activation){BV_ACTIVATION_CLAMP, 0, INFINITY};
    } else if (bv_is_kind(node, "Clip")) {
        a = (bv_activation){BV_ACTIVATION_CLAMP, -INFINITY, INFINITY};
        if (!read_number(node, 1, &a.alpha) || !read_number(node, 2, &a.beta))
            return false;
    } else if (bv_is_kind(node, "LeakyRelu")) {
        a = (bv_activation){BV_ACTIVATION_LEAKY_RELU, bv_float_attribute(node, "alpha", 0.01F)};
    } else if (bv_is_kind(node, "PRelu")) {
        a.kind = BV_ACTIVATION_LEAKY_RELU;
        if (!read_number(node, 1, &a.alpha))
            return false;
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
