/* A feature and its table, as the kernels of lookups and of training take them. Both sides include
 * this. */
#ifndef BEVEL_EMBEDDING_GPU_FEATURE_H
#define BEVEL_EMBEDDING_GPU_FEATURE_H

#include "jagged/gpu/bounds.h"

/* So many ids of a bag, or gradients of a row, are summed in order. Then such sums are joined. */
enum { BV_PIECE_IDS = 1024 };

/* The widest access that a table's type, address and strides allow. */
typedef enum bv_row_access { BV_BY_VECTORS, BV_BY_ELEMENTS, BV_BY_BYTES } bv_row_access;

typedef struct bv_gpu_feature {
    int64_t first_item; /* of the kernel's work */
    int64_t first_bag, bags;
    int64_t table, row_stride, column_stride; /* in bytes; `table` from the launch's base */
    int64_t rows, padding;
    int64_t remap, remap_count; /* likewise from a base; the count is negative without one */
    int64_t out, out_stride;    /* in elements */
    int64_t column;             /* for inverse indices */
    int64_t first_key;          /* for training: that of its table, or negative if that is frozen */
    int32_t key, number, dim, codes_at, scale_at;
    int32_t layer;  /* among the launch's features of its key */
    int32_t launch; /* for training: the one whose bases it has */
    int32_t blocks; /* of columns, each for a team of 2^team_bits threads */
    int32_t bad_id; /* a kind of fault, whose numbers follow from `names_feature` */
    int16_t type;
    uint8_t team_bits, access, bits, half_scale;
    uint8_t wide_remap, pruned, takes_max, divides, stores_vectors, names_feature;
} bv_gpu_feature;

#ifdef BEVEL_GPU_DIALECT_H
typedef GLOBAL const bv_gpu_feature *feature_pointer;

/* For sums of pieces. */
#ifdef HAS_FLOAT64
typedef double joined;
#else
typedef float joined;
#endif

/* What an id stands for, if not a row. */
enum { PRUNED = -1, LEFT_OUT = -2, BAD = -3 };

/* As bv_row_of_id. */
BV_INLINE int64_t row_of_id(feature_pointer f, GLOBAL const char *remaps, int64_t id) {
    if (id < 0)
        return id == -1 && f->pruned ? PRUNED : BAD;
    if (id == f->padding)
        return LEFT_OUT;
    if (f->remap_count >= 0) {
        if (id >= f->remap_count)
            return BAD;
        if ((id = load_index(remaps + f->remap, f->wide_remap, id)) == -1)
            return PRUNED;
    }
    return (uint64_t)id < (uint64_t)f->rows ? id : BAD;
}

BV_INLINE int64_t row_of_bad_id(feature_pointer f, bool reads_row_0) {
    return reads_row_0 && f->rows > 0 ? 0 : LEFT_OUT;
}

/* `position` counts from the feature's first id. */
BV_INLINE void report_bad_id(feature_pointer f, int64_t position, int64_t id,
                             GLOBAL bv_faults *faults) {
    report_fault(faults, f->bad_id, position, f->names_feature ? f->number : id,
                 f->names_feature ? id : f->rows);
}

/* The last feature whose items start at `item` or before. */
BV_INLINE feature_pointer feature_of_item(feature_pointer features, int count, int64_t item) {
    for (; count > 1; count -= count >> 1)
        features += features[count >> 1].first_item <= item ? count >> 1 : 0;
    return features;
}

BV_INLINE float float_of_bits(int type, uint64_t bits) {
#ifdef HAS_FLOAT64
    if (type == BV_F64)
        return (float)from_bits64(bits);
#endif
    return type == BV_F32 ? bv_bits_float((uint32_t)bits) : from_half(type, (uint32_t)bits);
}

/* A column of a packed row stands for x * code + y. */
BV_INLINE float2 scale_and_bias(feature_pointer f, uint32_t low, uint32_t high) {
    if (f->half_scale)
        return make_float2(from_half(BV_F16, low), from_half(BV_F16, low >> 16));
    return make_float2(bv_bits_float(low), bv_bits_float(high));
}
#endif

#endif
