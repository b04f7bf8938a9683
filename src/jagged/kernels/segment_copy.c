/* Copies of constant size, which compilers turn into each tier's vector moves. */
#include "jagged/kernels/segment_copy.h"

#ifdef BV_HAS_VECTORS
#include "simd/simd.h"
enum { PIECE = V_BYTES };
#else
enum { PIECE = 16 };
#endif

enum { STRETCH = 128, PREFETCH_SEGMENTS = 8, LONG_COPY = 2048 };

BV_INLINE void copy_stretch(const char *from, char *to) {
    typedef char piece __attribute__((vector_size(sizeof(char[PIECE])), aligned(1), may_alias));
    BV_UNROLL
    for (int at = 0; at < STRETCH; at += PIECE)
        *(piece *)(to + at) = *(const piece *)(from + at);
}

/* Short segments go in fixed-size copies, whose excess the next ones overwrite. That avoids most
 * of the unpredictable branches on their lengths. */
static void gather(const char *from, int64_t from_rows, int64_t row_bytes, const int64_t *starts,
                   const int64_t *bounds, int64_t count, char *to) {
    const int64_t from_end = from_rows * row_bytes, to_end = bounds[count] * row_bytes;
    for (int64_t i = 0; i < count; i++) {
        const char *later = from + starts[bv_min(i + PREFETCH_SEGMENTS, count - 1)] * row_bytes;
        __builtin_prefetch(later);
        __builtin_prefetch(later + BV_CACHE_LINE);
        const int64_t source = starts[i] * row_bytes, target = bounds[i] * row_bytes;
        const int64_t bytes = bounds[i + 1] * row_bytes - target;
        BV_ASSERT(source >= 0 && bytes >= 0 && source + bytes <= from_end);
        if (bytes > LONG_COPY || source + bytes + STRETCH > from_end ||
            target + bytes + STRETCH > to_end) {
            memcpy(to + target, from + source, bytes);
            continue;
        }
        int64_t at = 0;
        do
            copy_stretch(from + source + at, to + target + at);
        while ((at += STRETCH) < bytes);
    }
}

static void copy_padded(const char *from, int64_t bytes, uint64_t pattern, int64_t padded_bytes,
                        char *to) {
    BV_ASSERT(bytes >= 0 && bytes <= padded_bytes);
    memcpy(to, from, bytes);
    if (pattern == 0) {
        memset(to + bytes, 0, padded_bytes - bytes);
        return;
    }
    for (; bytes + 8 <= padded_bytes; bytes += 8)
        memcpy(to + bytes, &pattern, 8);
    memcpy(to + bytes, &pattern, padded_bytes - bytes);
}

const bv_segment_copy_kernels BV_TIERED(bv_segment_copy_kernels) = {gather, copy_padded};
