#include <stdlib.h>

#include "core/context.h"
#include "core/copy.h"
#include "dispatch/copy_kernels.h"

enum { TILE = 32, TILE_ELEMENTS = 2048, SHORTEST_FOR_VECTORS = 4 };

BV_INLINE void move_items(int64_t rows, int64_t columns, bv_matrix from, bv_matrix to,
                          size_t size) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < columns; c++)
            memcpy(bv_matrix_from(to, r, c).data, bv_matrix_from(from, r, c).data, size);
}

/* Between matrices of one type. */
static void move(const bv_copy_kernels *kernels, int64_t rows, int64_t columns, bv_matrix from,
                 bv_matrix to) {
    const int64_t size = bv_type_size(to.type);
    const bool long_rows = columns >= SHORTEST_FOR_VECTORS,
               long_columns = rows >= SHORTEST_FOR_VECTORS;
    if (long_rows && from.column_stride == size && to.column_stride == size) {
        kernels->copy_rows(from.data, from.row_stride, rows, columns * size, to.data,
                           to.row_stride);
    } else if (long_columns && from.row_stride == size && to.row_stride == size) {
        kernels->copy_rows(from.data, from.column_stride, columns, rows * size, to.data,
                           to.column_stride);
    } else if (long_rows && long_columns && size == 4 && from.column_stride == 4 &&
               to.row_stride == 4) {
        kernels->transpose(from.data, from.row_stride, rows, columns, to.data, to.column_stride);
    } else if (long_rows && long_columns && size == 4 && from.row_stride == 4 &&
               to.column_stride == 4) {
        kernels->transpose(from.data, from.column_stride, columns, rows, to.data, to.row_stride);
    } else if (size == 1) {
        move_items(rows, columns, from, to, 1);
    } else if (size == 2) {
        move_items(rows, columns, from, to, 2);
    } else if (size == 4) {
        move_items(rows, columns, from, to, 4);
    } else {
        move_items(rows, columns, from, to, 8);
    }
}

typedef union tile_buffer {
    uint8_t u8[TILE_ELEMENTS];
    int8_t i8[TILE_ELEMENTS];
    int16_t i16[TILE_ELEMENTS];
    int32_t i32[TILE_ELEMENTS];
    int64_t i64[TILE_ELEMENTS];
    float f32[TILE_ELEMENTS];
    double f64[TILE_ELEMENTS];
} tile_buffer;

// NOLINTBEGIN(clang-analyzer-core.uninitialized.Assign): it cannot see that move fills `from`
static void convert(const bv_copy_kernels *kernels, bv_type source, const tile_buffer *from,
                    int64_t count, bv_type target, tile_buffer *to) {
    if (source & BV_HALVES)
        kernels->widen(source, from, count, to);
    else if (target & BV_HALVES)
        kernels->narrow(target, from, count, to);
    else if (source == BV_F64)
        for (int64_t i = 0; i < count; i++)
            to->f32[i] = (float)from->f64[i];
    else if (source == BV_F32)
        for (int64_t i = 0; i < count; i++)
            to->f64[i] = from->f32[i];
    else
        for (int64_t i = 0; i < count; i++)
            to->i64[i] = source == BV_I32   ? from->i32[i]
                         : source == BV_I16 ? from->i16[i]
                         : source == BV_I8  ? from->i8[i]
                                            : from->u8[i];
}
// NOLINTEND(clang-analyzer-core.uninitialized.Assign)

/* Through buffers whose rows are the matrices' rows. */
static void convert_tiles(const bv_copy_kernels *kernels, int64_t rows, int64_t columns,
                          bv_matrix from, bv_matrix to) {
    const int64_t tile_columns = bv_min(columns, TILE_ELEMENTS / bv_min(rows, TILE));
    const int64_t tile_rows = TILE_ELEMENTS / tile_columns;
    tile_buffer before, after;
    for (int64_t r = 0; r < rows; r += tile_rows)
        for (int64_t c = 0; c < columns; c += tile_columns) {
            const int64_t height = bv_min(tile_rows, rows - r),
                          width = bv_min(tile_columns, columns - c);
            move(kernels, height, width, bv_matrix_from(from, r, c),
                 bv_row_major(&before, from.type, width * bv_type_size(from.type)));
            convert(kernels, from.type, &before, height * width, to.type, &after);
            move(kernels, height, width,
                 bv_row_major(&after, to.type, width * bv_type_size(to.type)),
                 bv_matrix_from(to, r, c));
        }
}

void bv_copy_matrix(const bevel_context *context, int64_t rows, int64_t columns, bv_matrix from,
                    bv_matrix to) {
    if (rows == 0 || columns == 0)
        return;
    /* Rows follow the side that is not float32, so that any transposing falls to the side that is.
     */
    const bv_matrix lead = to.type == BV_F32 && from.type != BV_F32 ? from : to;
    const bool turn =
        rows > 1 && (columns == 1 || llabs(lead.row_stride) < llabs(lead.column_stride));
    (from.type == to.type ? move : convert_tiles)(
        bv_copy_kernels_for(context->tiers), turn ? columns : rows, turn ? rows : columns,
        turn ? bv_transposed(from) : from, turn ? bv_transposed(to) : to);
}
