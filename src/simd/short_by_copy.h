/* Loads and stores of less than a vector, for tiers without byte masks. */
#ifndef BEVEL_SIMD_SHORT_BY_COPY_H
#define BEVEL_SIMD_SHORT_BY_COPY_H

/* One move per bit of the count. A call to memcpy would spill every vector register. */
BV_INLINE void copy_short(char *to, const char *from, int64_t count) {
    BV_UNROLL
    for (int piece = V_BYTES / 2; piece > 0; piece /= 2)
        if (count & piece) {
            memcpy(to, from, piece);
            to += piece;
            from += piece;
        }
}

BV_INLINE vu8 vu8_load_short(const void *from, int64_t count) {
#ifdef __AVX2__
    if (count % 4 == 0) /* a load from the copy would wait for its stores */
        return (vu8)_mm256_maskload_epi32(
            from, (__m256i)((vi32){0, 4, 8, 12, 16, 20, 24, 28} < (int32_t)count));
#endif
    char bytes[V_BYTES] = {0};
    copy_short(bytes, from, count);
    return vu8_load(bytes);
}

BV_INLINE void vu8_store_short(void *to, vu8 v, int64_t count) {
    char bytes[V_BYTES];
    vu8_store(bytes, v);
    copy_short(to, bytes, count);
}

#endif
