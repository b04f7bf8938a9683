/* Single aligned elements of a type that is known only at run time, for work that is not hot. */
#pragma once

#include "core/types.h"

/* An integer or a boolean. uint64 wraps. */
static inline int64_t bv_load_integer(bv_type type, const void *from) {
    switch (type) {
    case BV_BOOL:
        return *(const uint8_t *)from != 0;
    case BV_U8:
        return *(const uint8_t *)from;
    case BV_I8:
        return *(const int8_t *)from;
    case BV_U16:
        return *(const uint16_t *)from;
    case BV_I16:
        return *(const int16_t *)from;
    case BV_U32:
        return *(const uint32_t *)from;
    case BV_I32:
        return *(const int32_t *)from;
    default:
        return *(const int64_t *)from;
    }
}

/* Keeps the low bits, or for a boolean whether any is set. */
static inline void bv_store_integer(bv_type type, void *to, int64_t value) {
    switch (bv_type_size(type)) {
    case 1:
        *(uint8_t *)to = (uint8_t)(type == BV_BOOL ? value != 0 : value);
        break;
    case 2:
        *(uint16_t *)to = (uint16_t)value;
        break;
    case 4:
        *(uint32_t *)to = (uint32_t)value;
        break;
    default:
        *(int64_t *)to = value;
    }
}

static inline double bv_load_number(bv_type type, const void *from) {
    switch (type) {
    case BV_F16:
        return bv_from_f16(*(const uint16_t *)from);
    case BV_BF16:
        return bv_from_bf16(*(const uint16_t *)from);
    case BV_F32:
        return *(const float *)from;
    case BV_F64:
        return *(const double *)from;
    case BV_U64:
        return (double)*(const uint64_t *)from;
    default:
        return (double)bv_load_integer(type, from);
    }
}
