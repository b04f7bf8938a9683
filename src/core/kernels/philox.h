/* The CPU's kernels that make Philox blocks, many at a time. */
#ifndef BEVEL_CORE_KERNELS_PHILOX_H
#define BEVEL_CORE_KERNELS_PHILOX_H

#include "core/philox.h"

enum { BV_PHILOX_BATCH = 512 };

/* Word w of block i is lanes[w][i]. */
typedef struct bv_philox_blocks {
    _Alignas(BV_CACHE_LINE) uint32_t lanes[4][BV_PHILOX_BATCH];
} bv_philox_blocks;

/* Memory that the caller will use next, in proportion to the blocks. Philox is bound by its
 * multiplications and loads nothing, so prefetching under it is free. */
typedef struct bv_prefetch_list {
    int count;
    struct bv_prefetch_stream {
        const char *data;
        int64_t bytes_per_block;
    } streams[12];
} bv_prefetch_list;

/* fma(x, scale, shift). A uniform value equal to `end` becomes `shift`. */
typedef struct bv_variate_map {
    double scale, shift, end;
} bv_variate_map;

typedef struct bv_philox_kernels {
    /* The blocks of one step in `count` neighbouring subsequences. A counter is the step and then
     * the subsequence, low halves first. */
    void (*generate)(uint64_t key, uint64_t step, uint64_t subsequence, int64_t count,
                     const bv_prefetch_list *ahead, bv_philox_blocks *blocks);
    /* Turns any counters into their blocks, in place. */
    void (*scramble)(uint64_t key, int64_t count, bv_philox_blocks *blocks);
    /* float32 normals from two neighbouring lanes of a bv_philox_blocks. */
    void (*box_muller)(const uint32_t *words, int64_t count, const bv_variate_map *map,
                       float *sines, float *cosines);
    void (*uniform)(const uint32_t *words, int64_t count, const bv_variate_map *map, float *out);
    /* The first `width` words of each block in turn; 8 come from blocks[0] and blocks[1]. */
    void (*interleave)(const bv_philox_blocks *blocks, int64_t count, int width, uint32_t *out);
} bv_philox_kernels;

#endif
