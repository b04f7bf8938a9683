/* Add, mul and table lookup. A thread makes a chunk of neighbouring codes of the dense output at a
 * time, as four words, and reads its operands through their strides. */
#include "gpu/dialect/dialect.h"

#include "quantized/gpu/elementwise.h"

/* The offset of the code for element `i`, and how many elements are `left` in its row. */
BV_INLINE int64_t locate(bv_gpu_operand layout, int64_t i, int64_t *left) {
    int64_t offset = 0;
    BV_UNROLL
    for (int d = 0; d < BV_OPERAND_DIMS; d++)
        if (d == 0 || d < layout.dims) {
            const int64_t outer = d + 1 < layout.dims ? quotient_of(i, layout.sizes[d]) : 0;
            const int64_t index = i - outer * layout.sizes[d].divisor;
            if (d == 0)
                *left = layout.sizes[0].divisor - index;
            offset += index * layout.strides[d];
            i = outer;
        }
    return offset;
}

/* For the elements from `at`. Those from `count` on get 0. */
BV_INLINE void load_chunk(GLOBAL const uint8_t *codes, bv_gpu_operand layout, int64_t at,
                          int64_t count, uint32_t *words) {
    const int64_t stride = layout.strides[0];
    int64_t left, offset = locate(layout, at, &left);
    if (left >= BV_CODE_CHUNK && stride == 1 &&
        ((layout.misalignment + offset) & (BV_CODE_CHUNK - 1)) == 0) {
        const uint4 chunk = *(GLOBAL const uint4 *)(codes + offset);
        words[0] = chunk.x, words[1] = chunk.y, words[2] = chunk.z, words[3] = chunk.w;
        return;
    }
    if (left >= BV_CODE_CHUNK && stride == 0) {
        words[0] = words[1] = words[2] = words[3] = codes[offset] * 0x01010101U;
        return;
    }
    uint64_t low = 0, high = 0; /* since an index that varies would move `words` to the stack */
#pragma unroll 1
    for (int k = 0; k < BV_CODE_CHUNK; k++, left--, offset += stride) {
        const bool exists = at + k < count;
        if (left == 0 && exists)
            offset = locate(layout, at + k, &left);
        const uint64_t code = (uint64_t)(exists ? codes[offset] : 0) << k % 8 * 8;
        low |= k < 8 ? code : 0;
        high |= k < 8 ? 0 : code;
    }
    words[0] = (uint32_t)low, words[1] = (uint32_t)(low >> 32);
    words[2] = (uint32_t)high, words[3] = (uint32_t)(high >> 32);
}

BV_INLINE uint8_t code_in(const uint32_t *words, int k) {
    return (uint8_t)(words[k / 4] >> k % 4 * 8);
}

BV_INLINE void store_chunk(GLOBAL uint8_t *out, bool aligned, int64_t at, int64_t count,
                           const uint32_t *words) {
    if (aligned && at + BV_CODE_CHUNK <= count) {
        *(GLOBAL uint4 *)(out + at) = make_uint4(words[0], words[1], words[2], words[3]);
        return;
    }
    BV_UNROLL
    for (int k = 0; k < BV_CODE_CHUNK; k++)
        if (at + k < count)
            out[at + k] = code_in(words, k);
}

BV_INLINE void combine_chunks(bv_binary_formula formula, bool multiplies, const uint32_t *a,
                              const uint32_t *b, uint32_t *words) {
    formula.multiplies = multiplies;
    BV_UNROLL
    for (int k = 0; k < BV_CODE_CHUNK; k++)
        words[k / 4] |= (uint32_t)bv_combined(formula, code_in(a, k), code_in(b, k)) << k % 4 * 8;
}

BV_INLINE void quantized_combine(bv_binary_formula formula, GLOBAL const uint8_t *RESTRICT a,
                                 bv_gpu_operand of_a, GLOBAL const uint8_t *RESTRICT b,
                                 bv_gpu_operand of_b, GLOBAL uint8_t *RESTRICT out, bool aligned,
                                 int64_t count) {
    for (int64_t at = thread_index() * BV_CODE_CHUNK; at < count;
         at += thread_count() * BV_CODE_CHUNK) {
        uint32_t first[4], second[4], words[4] = {0, 0, 0, 0};
        load_chunk(a, of_a, at, count, first);
        load_chunk(b, of_b, at, count, second);
        if (formula.multiplies)
            combine_chunks(formula, true, first, second, words);
        else
            combine_chunks(formula, false, first, second, words);
        store_chunk(out, aligned, at, count, words);
    }
}

/* The table is 64 words, so at most two threads of a wave meet at a bank. */
BV_INLINE void quantized_look_up(bv_gpu_lookup_table table, GLOBAL const uint8_t *RESTRICT x,
                                 bv_gpu_operand of_x, GLOBAL uint8_t *RESTRICT out, bool aligned,
                                 int64_t count, LOCAL uint32_t *staged) {
    if (thread_in_group() == 0) { /* an index that varies would move the argument to the stack */
        BV_UNROLL
        for (int i = 0; i < BV_COUNT(table.words); i++)
            staged[i] = table.words[i];
    }
    sync_group();
    LOCAL const uint8_t *entries = (LOCAL const uint8_t *)staged;
    for (int64_t at = thread_index() * BV_CODE_CHUNK; at < count;
         at += thread_count() * BV_CODE_CHUNK) {
        uint32_t codes[4], words[4] = {0, 0, 0, 0};
        load_chunk(x, of_x, at, count, codes);
        BV_UNROLL
        for (int k = 0; k < BV_CODE_CHUNK; k++)
            words[k / 4] |= (uint32_t)entries[code_in(codes, k)] << k % 4 * 8;
        store_chunk(out, aligned, at, count, words);
    }
}
