#include "embedding/table.h"

#include "dispatch/row_kernels.h"

#define MOST_ROWS (INT64_C(1) << 48)

static bevel_status check_dim(bevel_context *context, int64_t dim) {
    if (dim >= 1 && dim <= BEVEL_MAX_TABLE_DIM)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "the table's width is %" PRId64 ", expected 1 to %d",
                   dim, BEVEL_MAX_TABLE_DIM);
}

static bevel_status describe_codes(bevel_context *context, int bits, int layout, int64_t dim,
                                   bv_row_format *format) {
    if (bits != 8 && bits != 4 && bits != 2)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "bits is %d, expected 8, 4 or 2", bits);
    if ((unsigned)layout > BEVEL_LAYOUT_SBHALF)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "layout is %d, expected a bevel_row_layout",
                       layout);
    BV_TRY(check_dim(context, dim));
    const bool half_scale = bits < 8 || layout != BEVEL_LAYOUT_TORCH;
    const int64_t codes = bv_ceil_div(dim * bits, 8), scales = half_scale ? 4 : 8;
    *format = (bv_row_format){
        .type = BV_U8, .bits = bits, .half_scale = half_scale, .dim = dim, .bytes = codes + scales};
    if (layout == BEVEL_LAYOUT_FBGEMM)
        format->codes_at = scales;
    else
        format->scale_at = codes;
    return BEVEL_OK;
}

bevel_status bevel_row_bytes(bevel_context *context, int32_t bits, bevel_row_layout layout,
                             int64_t dim, int64_t *bytes) {
    bv_row_format format;
    BV_CALL(context);
    BV_TRY(bv_require(context, bytes, "bytes"));
    BV_TRY(describe_codes(context, bits, (int)layout, dim, &format));
    *bytes = format.bytes;
    return BEVEL_OK;
}

static bevel_status check_table(bevel_context *context, bv_embedding_table *table) {
    const bevel_table *t = &table->given;
    const bv_view *view = &table->view;
    bv_row_format *format = &table->format;
    BV_TRY(bv_view_of(context, &t->rows, "the table", t->bits ? BV_U8 : BV_FLOATS, &table->view));
    BV_TRY(bv_expect_ndim(context, view, 2, "[rows, width]"));
    table->count = view->shape[0];
    table->patches = NULL;
    if (t->bits) {
        BV_TRY(describe_codes(context, t->bits, t->layout, t->dim, format));
        BV_TRY(bv_expect_shape(context, view, 2, (int64_t[]){table->count, format->bytes},
                               "[rows, bytes of a row]"));
        if (view->strides[1] != 1 && table->count > 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "the bytes of a packed row are not adjacent");
    } else {
        BV_TRY(check_dim(context, view->shape[1]));
        *format = bv_float_row_format(view->type, view->shape[1]);
        format->step = format->dim > 1 ? view->strides[1] : format->step;
    }
    if (t->id < 0 || t->id > UINT32_MAX)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "id is %" PRId64 ", expected 0 to 2^32 - 1",
                       t->id);
    if (t->first_row < 0 || t->first_row > MOST_ROWS - table->count)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%" PRId64 " rows from first_row %" PRId64 " do not lie within 0 to 2^48",
                       table->count, t->first_row);
    const bool irregular =
        !t->bits && (view->type == BV_F64 || format->step != bv_type_size(view->type));
    /* A row that fills an AVX2 register, but not one of AVX-512, is faster without masks. */
    const bv_tier_set too_wide = format->dim >= 8 && format->dim < 16 ? 1U << BV_TIER_AVX512 : 0;
    table->kernels = bv_row_kernels_for(irregular ? 0 : context->tiers & ~too_wide);
    return BEVEL_OK;
}

bevel_status bv_read_table(bevel_context *context, const bevel_table *given,
                           bv_embedding_table *table) {
    table->given = bevel_float_table((bevel_tensor){0});
    BV_TRY(bv_require(context, given, "table"));
    BV_TRY(bv_read_options(context, given, "table", &table->given));
    return bv_blame(context, check_table(context, table), "table", table->given.name);
}

void bv_patch_table(bv_embedding_table *table, const bv_table_patches *patches) {
    table->patches = patches->staged || patches->kept ? patches : NULL;
    table->count = patches->rows;
    table->view.strides[0] = table->format.bytes; /* also of a table that had one row or none */
}

void bv_decode_row_at(const bv_embedding_table *table, const char *address, float *out) {
    const char *rows[] = {address};
    table->kernels->sum(&table->format, &(bv_row_bags){bv_rows_at(rows), NULL, (int64_t[]){0, 1}, 1,
                                                       out, 0, -0.0F, 0, true, address, NULL});
}
