#include "core/kernels/transpose.h"
#include "simd/bytes.h"

/* Interleaving the two halves of a square, once for each bit of an index, transposes it. Each quad
 * of the vectors is such a square. */
BV_INLINE void transpose_squares(vu8 rows[QUAD_BYTES]) {
    BV_UNROLL
    for (int round = 0; round < 4; round++) {
        vu8 mixed[QUAD_BYTES];
        BV_UNROLL
        for (int i = 0; i < QUAD_BYTES / 2; i++)
            vu8_interleave(rows[i], rows[i + QUAD_BYTES / 2], mixed + 2 * i);
        BV_UNROLL
        for (int i = 0; i < QUAD_BYTES; i++)
            rows[i] = mixed[i];
    }
}

BV_INLINE void transpose_block(const uint8_t *from, int64_t from_stride, int64_t columns,
                               uint8_t *to, int64_t to_stride) {
    vu8 rows[QUAD_BYTES];
    BV_UNROLL
    for (int r = 0; r < QUAD_BYTES; r++)
        rows[r] = vu8_load(from + r * from_stride);
    transpose_squares(rows);
    BV_UNROLL
    for (int q = 0; q < V_QUADS; q++) {
        BV_UNROLL
        for (int c = 0; c < QUAD_BYTES; c++)
            if (q * QUAD_BYTES + c < columns)
                quad_store(to + (q * QUAD_BYTES + c) * to_stride, vu8_quad(rows[c], q));
    }
}

/* A block that is too short, or too near the end of the input, goes through buffers. */
static void transpose_edge(const uint8_t *from, int64_t from_stride, const uint8_t *from_end,
                           int64_t rows, int64_t columns, uint8_t *to, int64_t to_stride) {
    BV_ASSERT(rows > 0 && rows <= QUAD_BYTES && columns <= V_BYTES);
    uint8_t before[QUAD_BYTES][V_BYTES] = {0}, after[V_BYTES][QUAD_BYTES];
    for (int64_t r = 0; r < rows; r++, from += from_stride)
        vu8_store(before[r], vu8_load_part(from, from_end - from));
    transpose_block((uint8_t *)before, V_BYTES, V_BYTES, (uint8_t *)after, QUAD_BYTES);
    /* Dense short rows may run into the next, which are written after them. */
    const int64_t whole = rows == QUAD_BYTES  ? columns
                          : rows == to_stride ? columns - QUAD_BYTES / rows
                                              : 0;
    for (int64_t c = 0; c < columns; c++)
        if (c < whole)
            quad_store(to + c * to_stride, quad_load(after[c]));
        else
            for (int64_t r = 0; r < rows; r++)
                to[c * to_stride + r] = after[c][r];
}

static void transpose(const uint8_t *from, int64_t from_stride, const uint8_t *from_end,
                      int64_t rows, int64_t columns, uint8_t *to, int64_t to_stride) {
    const int64_t height = bv_min(rows, QUAD_BYTES), width = bv_min(columns, V_BYTES);
    for (int64_t next_row = 0; next_row < rows; next_row += QUAD_BYTES)
        for (int64_t next = 0; next < columns; next += V_BYTES) {
            const int64_t r = bv_min(next_row, rows - height), c = bv_min(next, columns - width);
            const uint8_t *block = from + r * from_stride + c;
            uint8_t *turned = to + c * to_stride + r;
            if (height < QUAD_BYTES || from_end - block < (height - 1) * from_stride + V_BYTES)
                transpose_edge(block, from_stride, from_end, height, width, turned, to_stride);
            else if (width < V_BYTES)
                transpose_block(block, from_stride, width, turned, to_stride);
            else
                transpose_block(block, from_stride, V_BYTES, turned, to_stride);
        }
}

const bv_transpose_kernels BV_TIERED(bv_transpose_kernels) = {transpose};
