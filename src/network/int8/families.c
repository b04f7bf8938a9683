#include "network/int8/forms.h"

const bv_layer_family *const bv_layer_families[] = {
    NULL,
};
