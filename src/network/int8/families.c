#include "network/int8/conv_forms.h"
#include "network/int8/forms.h"

extern const bv_layer_family bv_linear_family, bv_table_family;

const bv_layer_family *const bv_layer_families[] = {
    &bv_linear_family,
    &bv_table_family,
    &bv_conv_family,
    NULL,
};
