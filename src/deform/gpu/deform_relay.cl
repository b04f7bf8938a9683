/* Moves a tensor to a table or back, through a tile so that both sides go in their own order.
 *
 * On the way back it adds up `parts` tables and the bias, which may be NULL. With `largest`, the
 * table holds fixed-point sums. */
#include "gpu/dialect/quads.h"

#include "deform/gpu/sums.h"

#define TILE BV_RELAY_TILE
#define TURNS (TILE * TILE / THREADS)

typedef struct relay_tile {
    int64_t row_places[TILE];
    int32_t channels[TILE]; /* -1 for padding */
    float inverse_scales[TILE];
    float values[TILE][TILE + 1];
} relay_tile;

BV_INLINE int channel_of(bv_quad_shape shape, int column) {
    const int plane = column / (4 * shape.plane_quads), within = column % (4 * shape.plane_quads);
    const int copy = plane / shape.planes;
    return within < shape.plane_channels && copy < shape.copies
               ? (plane % shape.planes * shape.plane_channels + within) * shape.copies + copy
               : -1;
}

/* The element of the tile that this thread has in a turn. */
BV_INLINE int row_in(int turn, bool along_rows) {
    return along_rows ? thread_in_group() % TILE : (turn * THREADS + thread_in_group()) / TILE;
}
BV_INLINE int column_in(int turn, bool along_rows) { return row_in(turn, !along_rows); }

BV_INLINE void read_tensor(GLOBAL const void *tensor, int type, int64_t channel_stride,
                           bool along_rows, int rows, LOCAL relay_tile *tile) {
    BV_UNROLL_BY(8)
    for (int turn = 0; turn < TURNS; turn++) {
        const int r = row_in(turn, along_rows), c = column_in(turn, along_rows);
        const int channel = tile->channels[c];
        tile->values[r][c] =
            r < rows && channel >= 0
                ? load_float(tensor, type, tile->row_places[r] + channel * channel_stride)
                : 0;
    }
}

BV_INLINE void write_tensor(GLOBAL void *tensor, bv_field_strides at, GLOBAL const float *bias,
                            bool along_rows, int rows, LOCAL const relay_tile *tile) {
    BV_UNROLL_BY(1)
    for (int turn = 0; turn < TURNS; turn++) {
        const int r = row_in(turn, along_rows), c = column_in(turn, along_rows);
        const int channel = tile->channels[c];
        if (r < rows && channel >= 0)
            store_float(tensor, at.type, tile->row_places[r] + channel * at.channel,
                        tile->values[r][c] + (bias ? bias[channel] : 0));
    }
}

/* The table's side goes by quads. `first` and the steps count them. Only a table that is filled may
 * have another `type` than float32. */
BV_INLINE void move_quads(GLOBAL float4 *table, int type, int64_t first, int row_step,
                          int64_t part_step, int parts, bool to_table, int rows, int quads,
                          LOCAL relay_tile *tile) {
    BV_UNROLL_BY(1)
    for (int i = thread_in_group(); i < TILE * TILE / 4; i += THREADS) {
        const int r = i / (TILE / 4), quad = i % (TILE / 4);
        if (r >= rows || quad >= quads)
            continue;
        const int64_t at = first + (int64_t)r * row_step + quad;
        LOCAL float *here = &tile->values[r][4 * quad];
        if (to_table) {
            const float values[] = {here[0], here[1], here[2], here[3]};
            store_float_quad(table, type & (BV_F32 | BV_HALVES), 4 * at, values);
            continue;
        }
        float4 sum = make_float4(0, 0, 0, 0);
        BV_UNROLL_BY(4)
        for (int part = 0; part < parts; part++) {
            const float4 term = table[at + part * part_step];
            sum = make_float4(sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w);
        }
        here[0] = sum.x, here[1] = sum.y, here[2] = sum.z, here[3] = sum.w;
    }
}

BV_INLINE void read_sums(GLOBAL const int64_t *sums, int width, int rows, LOCAL relay_tile *tile) {
    BV_UNROLL_BY(2)
    for (int turn = 0; turn < TURNS; turn++) {
        const int r = row_in(turn, false), c = column_in(turn, false);
        if (r < rows && tile->channels[c] >= 0)
            tile->values[r][c] = value_of(sums[(int64_t)r * width + c], tile->inverse_scales[r]);
    }
}

BV_INLINE void deform_relay(GLOBAL void *tensor, bv_field_strides at, bool along_rows,
                            GLOBAL float4 *table, bv_quad_shape shape, bool to_table, int parts,
                            GLOBAL const float *bias, GLOBAL const uint32_t *largest, int term_bits,
                            LOCAL relay_tile *tile) {
    const int row_quads = shape.copies * shape.planes * shape.plane_quads;
    const int across = (4 * row_quads + TILE - 1) / TILE;
    const int64_t tiles = (int64_t)((shape.rows + TILE - 1) / TILE) * across;
    for (int64_t index = group_index(); index < tiles; index += group_count()) {
        const int row = (int)(index / across) * TILE, column = (int)(index % across) * TILE;
        const int rows = shape.rows - row, quads = row_quads - column / 4, t = thread_in_group();
        const int64_t first = (int64_t)row * row_quads + column / 4;
        if (t < TILE)
            tile->channels[t] = channel_of(shape, column + t);
        if (t < TILE && t < rows) {
            const int image = (row + t) / at.positions;
            tile->row_places[t] = image * at.image + (row + t) % at.positions * at.position;
            tile->inverse_scales[t] = largest ? 1 / scale_of(largest, term_bits, image) : 1;
        }
        sync_group();
        if (to_table && at.type == BV_F32) /* without a branch on the type, the loads overlap */
            read_tensor(tensor, BV_F32, at.channel, along_rows, rows, tile);
        else if (to_table && at.type == BV_F16)
            read_tensor(tensor, BV_F16, at.channel, along_rows, rows, tile);
        else if (to_table)
            read_tensor(tensor, BV_BF16, at.channel, along_rows, rows, tile);
        else if (largest)
            read_sums((GLOBAL const int64_t *)table + 4 * first, 4 * row_quads, rows, tile);
        else
            move_quads(table, BV_F32, first, row_quads, (int64_t)shape.rows * row_quads, parts,
                       false, rows, quads, tile);
        sync_group();
        if (to_table)
            move_quads(table, shape.type, first, row_quads, 0, 0, true, rows, quads, tile);
        else
            write_tensor(tensor, at, bias, along_rows, rows, tile);
        sync_group();
    }
}
