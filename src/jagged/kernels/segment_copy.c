/* Copies of constant size, which compilers turn into each tier's vector moves. */
#include "jagged/kernels/segment_copy.h"

#ifdef BV_HAS_VECTORS
#include "simd/simd.h"
enum { PIECE = V_BYTES };
#else
enum { PIECE = 16 };
#endif

enum { STRETCH = 128, PREFETCH_SEGMENTS = 8, CACHED_BYTES = 256 << 10, LONG_COPY = 2048 };

typedef char piece __attribute__((vector_size(sizeof(char[PIECE])), aligned(1), may_alias));

/* Keeps the compiler from turning a loop into a call of memcpy, or into many versions of itself. */
BV_INLINE char *opaque(const char *p) {
    __asm__("" : "+r"(p));
    return (char *)p;
}

BV_INLINE void copy_stretch(const char *from, int bytes, char *to) {
    BV_UNROLL
    for (int at = 0; at < bytes; at += PIECE)
        *(piece *)(to + at) = *(const piece *)(from + at);
}

/* Short segments go in fixed-size copies, whose excess the next ones overwrite. That avoids most
 * of the unpredictable branches on their lengths. */
BV_INLINE void gather_in_stretches(const char *from, int64_t from_rows, int64_t row_bytes,
                                   const int64_t *starts, const int64_t *bounds, int64_t count,
                                   int stretch, char *to) {
    const int64_t from_end = from_rows * row_bytes - stretch,
                  to_end = bounds[count] * row_bytes - stretch,
                  prefetched = from_end > CACHED_BYTES ? count - PREFETCH_SEGMENTS : 0;
    for (int64_t i = 0, target = bounds[0] * row_bytes, end; i < count; i++, target = end) {
        if (i < prefetched) {
            const char *later = from + starts[i + PREFETCH_SEGMENTS] * row_bytes;
            __builtin_prefetch(later);
            __builtin_prefetch(later + bv_min(stretch - 1, BV_CACHE_LINE));
        }
        end = bounds[i + 1] * row_bytes;
        const int64_t source = starts[i] * row_bytes, bytes = end - target;
        BV_ASSERT(source >= 0 && bytes >= 0 && source + bytes <= from_end + stretch);
        if (__builtin_expect(bytes > LONG_COPY || source + bytes > from_end || end > to_end, 0)) {
            memcpy(to + target, from + source, bytes);
            continue;
        }
        int64_t at = 0;
        do
            copy_stretch(from + source + at, stretch, to + target + at);
        while ((at += stretch) < bytes);
    }
}

/* A stretch should hold most segments, and no more: unaligned stores are what takes the time. */
static void gather(const char *from, int64_t from_rows, int64_t row_bytes, const int64_t *starts,
                   const int64_t *bounds, int64_t count, char *to) {
    const int64_t bytes = (bounds[count] - bounds[0]) * row_bytes;
    if (2 * bytes <= PIECE * count)
        gather_in_stretches(from, from_rows, row_bytes, starts, bounds, count, PIECE, to);
    else if (2 * bytes <= 3 * PIECE * count)
        gather_in_stretches(from, from_rows, row_bytes, starts, bounds, count, 2 * PIECE, to);
    else
        gather_in_stretches(from, from_rows, row_bytes, starts, bounds, count, STRETCH, to);
}

/* Unlike memcpy, it needs no call, and no `rep movsb`, which is slow to start. */
BV_INLINE void copy_bytes(const char *from, int64_t bytes, char *to) {
    if (bytes < PIECE) {
        int64_t at = 0;
        for (; at + 4 <= bytes; at += 4)
            memcpy(to + at, opaque(from + at), 4);
        for (; at < bytes; at++)
            to[at] = *opaque(from + at);
        return;
    }
    int64_t at = 0;
    for (; at + STRETCH <= bytes; at += STRETCH)
        copy_stretch(opaque(from + at), STRETCH, to + at);
    for (; at < bytes; at += PIECE) {
        const int64_t within = bv_min(at, bytes - PIECE); /* the last piece overlaps */
        *(piece *)(to + within) = *(const piece *)(from + within);
    }
}

/* Of whole elements. */
BV_INLINE void fill_bytes(piece pattern, int64_t bytes, char *to) {
    if (bytes < PIECE) {
        copy_bytes((const char *)&pattern, bytes, to);
        return;
    }
    int64_t at = 0;
    for (; at + STRETCH < bytes; at += STRETCH) {
        char *stretch = opaque(to + at);
        BV_UNROLL
        for (int within = 0; within < STRETCH; within += PIECE)
            *(piece *)(stretch + within) = pattern;
    }
    for (; at < bytes; at += PIECE)
        *(piece *)(to + bv_min(at, bytes - PIECE)) = pattern;
}

static void copy_padded(const char *from, int64_t row_bytes, const int64_t *starts,
                        const int64_t *held, const int64_t *bounds, int64_t count, uint64_t pattern,
                        char *to) {
    typedef uint64_t words __attribute__((vector_size(sizeof(piece))));
    const piece patterns = (piece)((words){0} + pattern);
    for (int64_t i = 0; i < count; i++) {
        const int64_t bytes = held[i] * row_bytes, padded = (bounds[i + 1] - bounds[i]) * row_bytes;
        char *target = to + bounds[i] * row_bytes;
        BV_ASSERT(bytes >= 0 && bytes <= padded);
        copy_bytes(from + starts[i] * row_bytes, bytes, target);
        fill_bytes(patterns, padded - bytes, target + bytes);
    }
}

static void interleave(const bv_strided_run *runs, int64_t count, int64_t rows, char *to,
                       int64_t to_stride) {
    for (int64_t row = 0; row < rows; row++) {
        char *target = to + row * to_stride;
        for (const bv_strided_run *run = runs; run < runs + count; target += run++->bytes)
            copy_bytes(run->from + row * run->stride, run->bytes, target);
    }
}

const bv_segment_copy_kernels BV_TIERED(bv_segment_copy_kernels) = {gather, copy_padded,
                                                                    interleave};
