/* int8 products on x86 without VNNI, for codes within the bounds of bounded.h. Eight k take 4.5
 * instructions, where int8_paired.c takes five or six. */
#include "gemm/bounded.h"
#include "gemm/microkernel.h"
#include "simd/simd.h"

/* A tile keeps its 16-bit and its 32-bit sums in registers, so with 16 it spans half a strip. */
enum {
    TILE_ROWS = 3,
    STRIP_VECTORS = 4,
    STRIP_COLUMNS = STRIP_VECTORS * V_LANES,
    GROUP_VECTORS = (1 + BV_BOUNDED_GROUP / 4) * STRIP_VECTORS,
    GROUP_BYTES = GROUP_VECTORS * V_BYTES,
    L1_GROUPS = (19 << 10) / GROUP_BYTES, /* of a strip at a time */
    LONE_TILE_AHEAD =
        2 << 10, /* the bytes by which prefetches lead a tile that has a strip alone */
};

BV_INLINE int tile_vectors(int rows) { return V_REGISTERS == 32 || rows == 1 ? STRIP_VECTORS : 2; }

/* Some groups of a strip. */
typedef struct stretch {
    int64_t first, end;
    bv_prefetcher ahead;
    int64_t prefetches; /* for each group of each tile */
    vi16 ones;          /* in memory, since no register is left for them */
} stretch;

/* Assembly keeps this order, which needs no spills. Products in twos also keep Zen's adds off its
 * two multipliers more often. */
BV_INLINE void multiply_add_twice(vi16 sums[2], const vu8 *starts, vu8 a, const vu8 weights[2]) {
    vi16 products[2];
    BV_UNROLL
    for (int v = 0; v < 2; v++)
        __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(products[v]) : "v"(a), "v"(weights[v]));
    BV_UNROLL
    for (int v = 0; v < 2; v++)
        if (starts)
            __asm__ volatile("vpaddw %2, %1, %0"
                             : "=v"(sums[v])
                             : "v"(products[v]), "m"(starts[v]));
        else
            __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sums[v]) : "v"(products[v]));
}

BV_INLINE void multiply_group(const char *a, int64_t a_stride, const vu8 *b, const vi16 *ones,
                              int rows, vu32 sums[][STRIP_VECTORS]) {
    const int vectors = tile_vectors(rows);
    vi16 narrow[TILE_ROWS][STRIP_VECTORS];
    BV_UNROLL
    for (int64_t step = 0; step < BV_BOUNDED_GROUP / 4; step++) {
        vu8 weights[STRIP_VECTORS];
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            weights[v] = b[(1 + step) * STRIP_VECTORS + v];
        BV_UNROLL
        for (int r = 0; r < rows; r++) {
            const vu8 quad = (vu8)vi32_broadcast(a + r * a_stride + 4 * step);
            BV_UNROLL
            for (int v = 0; v < vectors; v += 2)
                multiply_add_twice(&narrow[r][v], step == 0 ? b + v : NULL, quad, &weights[v]);
        }
    }
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            __asm__ volatile("vpmaddwd %1, %0, %0" : "+v"(narrow[r][v]) : "m"(*ones));
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sums[r][v]) : "v"(narrow[r][v]));
    }
}

BV_INLINE void multiply_tiles(const bv_gemm_strip *strip, stretch *s, int64_t row, int rows) {
    const int vectors = tile_vectors(rows);
    for (int64_t first = 0; first * V_LANES < strip->columns; first += vectors) {
        char *c = (char *)strip->c + row * strip->c_stride + first * V_BYTES;
        vu32 sums[TILE_ROWS][STRIP_VECTORS];
        BV_UNROLL
        for (int64_t i = 0; i < (int64_t)rows * vectors; i++)
            sums[i / vectors][i % vectors] =
                s->first ? vu32_load(c + i / vectors * strip->c_stride + i % vectors * V_BYTES)
                         : (vu32){0};
        const char *a = strip->a + row * strip->a_stride + s->first * BV_BOUNDED_GROUP;
        const vu8 *b = (const vu8 *)strip->b + s->first * GROUP_VECTORS + first;
        for (int64_t group = s->first; group < s->end;
             group++, a += BV_BOUNDED_GROUP, b += GROUP_VECTORS) {
            bv_prefetch_step(&s->ahead);
            for (int64_t i = 1; __builtin_expect(i < s->prefetches, 0); i++)
                bv_prefetch_step(&s->ahead);
            multiply_group(a, strip->a_stride, b, &s->ones, rows, sums);
        }
        BV_UNROLL
        for (int64_t i = 0; i < (int64_t)rows * vectors; i++)
            vu32_store(c + i / vectors * strip->c_stride + i % vectors * V_BYTES,
                       sums[i / vectors][i % vectors]);
    }
}

static void multiply(const bv_gemm_strip *given) {
    BV_ASSERT(bv_strip_fits(given, STRIP_COLUMNS, BV_BOUNDED_GROUP));
    BV_ASSERT(given->depth > 0 && !given->accumulate);
    const bv_gemm_strip strip = *given; /* which no store to C can change */
    const int64_t groups = strip.depth / BV_BOUNDED_GROUP;
    const int64_t tiles = bv_ceil_div(strip.rows, TILE_ROWS);
    const int64_t passes = tiles * (STRIP_VECTORS / tile_vectors(strip.rows > 1 ? TILE_ROWS : 1));
    const int64_t prefetches = bv_ceil_div(GROUP_BYTES / BV_CACHE_LINE, passes);
    const int64_t most = strip.rows > 1 ? bv_even_block(groups, L1_GROUPS, 1) : groups;
    /* A tile of one row is bound by its loads, so four rows go as two and two. */
    const int64_t spared = strip.rows % TILE_ROWS == 1 ? 4 : 0;
    for (int64_t first = 0; first < groups; first += most) {
        const int64_t end = bv_min(first + most, groups);
        stretch s = {first,
                     end,
                     {(uintptr_t)strip.b + (passes > 1 ? end * GROUP_BYTES : LONE_TILE_AHEAD),
                      bv_ceil_div(GROUP_BYTES, passes * prefetches)},
                     prefetches,
                     (vi16){0} + 1};
        int64_t row = 0;
        for (; row + TILE_ROWS <= strip.rows - spared; row += TILE_ROWS)
            multiply_tiles(&strip, &s, row, TILE_ROWS);
        for (; row + 2 <= strip.rows; row += 2)
            multiply_tiles(&strip, &s, row, 2);
        if (row < strip.rows)
            multiply_tiles(&strip, &s, row, 1);
    }
}

const bv_int8_gemm BV_TIERED(bv_int8_bounded) = {
    .kernel = {.multiply = multiply,
               .tile_rows = TILE_ROWS,
               .tile_columns = STRIP_COLUMNS,
               .k_group = 4,
               .k_step = BV_BOUNDED_GROUP,
               .a_size = 1,
               .b_size = 1,
               .c_size = 4},
};
