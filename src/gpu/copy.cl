/* Copies between layouts and types. DIMS bounds the dimensions. */
#include "gpu/dialect/elements.h"

#include "gpu/copy_layout.h"

BV_INLINE void convert(GLOBAL const char *from, int from_type, GLOBAL char *to, int to_type) {
    if (from_type != to_type && from_type & BV_FLOATS) {
        store_float(to, to_type, 0, load_float(from, from_type, 0));
        return;
    }
    uint64_t bits = load_bits(from, (int)bv_type_size((bv_type)from_type), 0);
    bits = from_type == BV_I8    ? (uint64_t)(int8_t)bits
           : from_type == BV_I16 ? (uint64_t)(int16_t)bits
           : from_type == BV_I32 ? (uint64_t)(int32_t)bits
                                 : bits;
    store_bits(to, (int)bv_type_size((bv_type)to_type), 0, bits);
}

BV_INLINE void copy(GLOBAL const char *from, int from_type, GLOBAL char *to, int to_type,
                    bv_copy_layout layout, int64_t count) {
    for (int64_t i = thread_index(); i < count; i += thread_count()) {
        int64_t rest = i, from_offset = 0, to_offset = 0;
        BV_UNROLL
        for (int d = 0; d < DIMS; d++) {
            const int64_t size = layout.sizes[d], outer = rest < size ? 0 : rest / size;
            from_offset += (rest - outer * size) * layout.from_strides[d];
            to_offset += (rest - outer * size) * layout.to_strides[d];
            rest = outer;
        }
        convert(from + from_offset, from_type, to + to_offset, to_type);
    }
}
