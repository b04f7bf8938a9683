/* The CPU's kernels that make Philox blocks, many at a time. */
#ifndef BEVEL_RANDOM_BLOCKS_H
#define BEVEL_RANDOM_BLOCKS_H

#include "random/philox.h"

enum { BV_MOST_BLOCKS = 512 };

/* Word w of block i is lanes[w][i]. */
typedef struct bv_blocks {
    _Alignas(BV_CACHE_LINE) uint32_t lanes[4][BV_MOST_BLOCKS];
} bv_blocks;

/* Memory that the caller will use next, in proportion to the blocks. Philox itself touches none, so
 * it can fetch this for free. */
typedef struct bv_lookahead {
    int count;
    struct bv_stream {
        const char *data;
        int64_t bytes_per_block;
    } streams[12];
} bv_lookahead;

/* fma(x, scale, shift). A uniform value equal to `end` becomes `shift`. */
typedef struct bv_affine {
    double scale, shift, end;
} bv_affine;

typedef struct bv_philox_kernels {
    /* The blocks of one step in `count` neighbouring subsequences, which must not cross a multiple
     * of 2^32. A counter is the step and then the subsequence, low halves first. */
    void (*generate)(uint64_t key, uint64_t step, uint64_t subsequence, int64_t count,
                     const bv_lookahead *ahead, bv_blocks *blocks);
    /* Turns any counters into their blocks, in place. */
    void (*scramble)(uint64_t key, int64_t count, bv_blocks *blocks);
    /* float32 normals from two neighbouring lanes of a bv_blocks. */
    void (*box_muller)(const uint32_t *words, int64_t count, const bv_affine *map, float *sines,
                       float *cosines);
} bv_philox_kernels;

#endif
