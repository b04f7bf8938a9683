/* Indexing 256 bytes takes two vpermi2b with VBMI, 16 pshufb on AVX2 and AVX-512, and four tbl on
 * NEON. */
#include "quantized/kernels/lookup.h"

#include "quantized/kernels/codes_simd.h"

#if defined(__AVX512VBMI__)

typedef struct loaded_table {
    __m512i quarters[4];
} loaded_table;

BV_INLINE void load_table(const uint8_t table[256], loaded_table *loaded) {
    memcpy(loaded, table, sizeof *loaded);
}

BV_INLINE vu8 look_up(const loaded_table *t, vu8 x) {
    const __m512i low = _mm512_permutex2var_epi8(t->quarters[0], (__m512i)x, t->quarters[1]);
    const __m512i high = _mm512_permutex2var_epi8(t->quarters[2], (__m512i)x, t->quarters[3]);
    return vu8_select_by_sign(x, (vu8)high, (vu8)low);
}

#elif defined(__AVX2__)

/* A shuffle indexes 16 bytes, and gives 0 for a negative index. So shuffles by x, x - 16, x - 32
 * and so on reach the rows of 16 up to x's own, and with each row stored as its XOR with the one
 * before they cancel down to that. The halves of the table share their indices. */
typedef struct loaded_table {
    vu8 changes[2][8];
} loaded_table;

BV_INLINE void load_table(const uint8_t table[256], loaded_table *loaded) {
    BV_UNROLL
    for (int row = 0; row < 16; row++)
        loaded->changes[row / 8][row % 8] =
            vu8_broadcast_16(table + 16 * row) ^
            (row % 8 ? vu8_broadcast_16(table + 16 * (row - 1)) : (vu8){0});
}

BV_INLINE vu8 look_up(const loaded_table *t, vu8 x) {
    vu8 index = x & 0x7f, low = {0}, high = {0};
    BV_UNROLL
    for (int row = 0; row < 8; row++) {
        low ^= vu8_shuffle_16(t->changes[0][row], index);
        high ^= vu8_shuffle_16(t->changes[1][row], index);
        index -= 16;
        /* Or GCC does all the shuffles first, and spills them. */
        __asm__("" : "+v"(low), "+v"(high), "+v"(index));
    }
    return vu8_select_by_sign(x, high, low);
}

#else

typedef struct loaded_table {
    uint8x16x4_t quarters[4];
} loaded_table;

BV_INLINE void load_table(const uint8_t table[256], loaded_table *loaded) {
    BV_UNROLL
    for (int i = 0; i < 4; i++)
        loaded->quarters[i] = vld1q_u8_x4(table + 64 * i);
}

/* An index past 63 gives 0. */
BV_INLINE vu8 look_up(const loaded_table *t, vu8 x) {
    return (vqtbl4q_u8(t->quarters[0], x) | vqtbl4q_u8(t->quarters[1], x ^ 64)) |
           (vqtbl4q_u8(t->quarters[2], x ^ 128) | vqtbl4q_u8(t->quarters[3], x ^ 192));
}

#endif

static void lookup(const uint8_t table[256], const uint8_t *x, int64_t rows, int64_t columns,
                   uint8_t *out, int64_t out_stride) {
    BV_ASSERT(rows <= 1 || out_stride >= columns);
    loaded_table loaded;
    load_table(table, &loaded);
    const int64_t last = vector_start(columns, columns);
    for (int64_t r = 0; r < rows; r++, x += columns, out += out_stride) {
        for (int64_t at = 0; at < last; at += V_BYTES)
            vu8_store(out + at, look_up(&loaded, vu8_load(x + at)));
        vu8_store_part(out + last, look_up(&loaded, vu8_load_part(x + last, columns)), columns);
    }
}

BV_INLINE vu8 clamped(bv_code_clamp c, vu8 x) {
    return vu8_min(vu8_max(x ^ c.x_flip, vu8_splat(c.low)), vu8_splat(c.high)) ^ c.out_flip;
}

static void clamp(bv_code_clamp c, const uint8_t *x, int64_t count, uint8_t *out) {
    vu8_store_part(out, clamped(c, vu8_load_part(x, count)), count);
    if (count <= V_BYTES)
        return;
        /* The loop is store-bound, so its stores are aligned. */
#pragma GCC unroll 4
    for (int64_t at = V_BYTES - (uintptr_t)out % V_BYTES; at < count - V_BYTES; at += V_BYTES)
        vu8_store(out + at, clamped(c, vu8_load(x + at)));
    vu8_store(out + count - V_BYTES, clamped(c, vu8_load(x + count - V_BYTES)));
}

const bv_lookup_kernels BV_TIERED(bv_lookup_kernels) = {lookup, clamp};
