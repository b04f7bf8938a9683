/* Brings a tile's values into local memory with 128-bit loads, whatever its segments are. */
#ifndef BEVEL_JAGGED_GPU_STAGING_H
#define BEVEL_JAGGED_GPU_STAGING_H

#include "jagged/gpu/totals.h"

/* The gaps keep threads whose segments have equal lengths on different banks. */
BV_INLINE uint32_t staged_at(uint32_t i) { return i + i / BV_BANKS; }

/* Lines of BV_REDUCE_COLUMNS values. They are a block of wider rows, or else lie end to end. */
typedef struct stretch {
    GLOBAL const char *first;
    int pitch;   /* in bytes */
    int count;   /* of values, with those past `columns` */
    int columns; /* that exist in each line */
} stretch;

BV_INLINE GLOBAL const char *address_in(stretch s, int size, uint32_t i) {
    return s.first + (uint64_t)(i / BV_REDUCE_COLUMNS) * (uint32_t)s.pitch +
           i % BV_REDUCE_COLUMNS * size;
}

BV_INLINE bool exists_in(stretch s, int i, int end) {
    return i < end && (i & (BV_REDUCE_COLUMNS - 1)) < s.columns;
}

BV_INLINE uint64_t bits_in_vector(uint4 vector, int size, int i) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    return size == 8 ? (uint64_t)words[(2 * i + 1) % 4] << 32 | words[2 * i % 4]
                     : words[i * size / 4 % 4] >> i * size % 4 * 8;
}

/* With 256 threads, a whole tile's loads are in flight at once. */
BV_INLINE void stage_vectors(int type, int size, stretch s, int begin, int end, LOCAL staged *to) {
    enum { AT_ONCE = BV_MOST_TILE_PIECES * BV_PIECE_BYTES / 16 / 256 };
    const int values = 16 / size, at_once = AT_ONCE * size / (int)sizeof(staged);
    const int step = THREADS * values;
    int first = begin + afresh(thread_in_group()) * values;
    const int64_t stride = (int64_t)(step / BV_REDUCE_COLUMNS) * s.pitch;
    GLOBAL const char *from = address_in(s, size, first);
    BV_ROLLED
    for (; exists_in(s, first, end); first += at_once * step) { /* each step keeps the column */
        uint4 vectors[AT_ONCE];
        BV_UNROLL
        for (int k = 0; k < AT_ONCE; k++) {
            vectors[k] = make_uint4(0, 0, 0, 0);
            if (k < at_once && k * step < end - first)
                vectors[k] = *(GLOBAL const uint4 *)from;
            from += k < at_once ? stride : 0;
        }
        BV_UNROLL
        for (int k = 0; k < AT_ONCE; k++) {
            BV_UNROLL
            for (int i = 0; i < 16 / SMALL_VALUE; i++)
                if (k < at_once && i < values && k * step < end - first)
                    to[(int)staged_at(first + i) + k * (int)staged_at(step)] =
                        staged_of(type, size, bits_in_vector(vectors[k], size, i));
        }
    }
}

/* For blocks of rows that are not aligned. */
BV_INLINE void stage_elements(int type, int size, stretch s, LOCAL staged *to) {
    enum { AT_ONCE = 8 };
    BV_ROLLED
    for (int first = afresh(thread_in_group()); first < s.count; first += AT_ONCE * THREADS) {
        uint64_t bits[AT_ONCE];
        BV_UNROLL
        for (int k = 0; k < AT_ONCE; k++) {
            const int i = first + k * THREADS;
            bits[k] = exists_in(s, i, s.count) ? load_bits(address_in(s, size, i), size, 0) : 0;
        }
        BV_UNROLL
        for (int k = 0; k < AT_ONCE; k++)
            if (first + k * THREADS < s.count)
                to[staged_at(first + k * THREADS)] = staged_of(type, size, bits[k]);
    }
}

/* `size` is a constant. No byte outside the stretch is read, so the first threads each take a value
 * from before the first whole vector or after the last. */
BV_INLINE void stage_as(int type, int size, stretch s, LOCAL staged *to) {
    const int head = (int)(-(uint64_t)s.first % 16) / size;
    if (s.pitch != BV_REDUCE_COLUMNS * size && (head != 0 || s.pitch % 16 != 0)) {
        stage_elements(type, size, s, to);
        return;
    }
    const int end = head + (s.count > head ? (s.count - head) & -(16 / size) : 0);
    stage_vectors(type, size, s, head, end, to);
    const int thread = afresh(thread_in_group()),
              edge = thread < head ? thread : thread - head + end;
    if (edge < s.count)
        to[staged_at(edge)] = staged_of(type, size, load_bits(s.first, size, edge));
}

BV_INLINE void stage(bv_segment_reduce_params job, stretch s, LOCAL staged *to) {
    if (SMALL_VALUE == LARGE_VALUE || value_size(job) == LARGE_VALUE)
        stage_as(job.type, LARGE_VALUE, s, to);
    else
        stage_as(job.type, SMALL_VALUE, s, to);
}

#endif
