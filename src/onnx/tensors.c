/* Tensors become constants. Large ones are read together, on all threads, straight into place. */
#include "core/copy.h"
#include "core/numbers.h"
#include "memory/failures.h"
#include "memory/prefault.h"
#include "onnx/reader.h"

enum {
    READ_BYTES = 512 << 10,
    READS_PER_SLICE = 128, /* between two polls for an interrupt */
    WIDENED_BYTES = 16 << 10,
    EXTERNAL = 1, /* a data_location */
};

static const struct {
    const char *name;
    bv_type type; /* 0 if it is not supported */
} data_types[] = {
    {"undefined"},
    {"float", BV_F32},
    {"uint8", BV_U8},
    {"int8", BV_I8},
    {"uint16", BV_U16},
    {"int16", BV_I16},
    {"int32", BV_I32},
    {"int64", BV_I64},
    {"string"},
    {"bool", BV_BOOL},
    {"float16", BV_F16},
    {"double", BV_F64},
    {"uint32", BV_U32},
    {"uint64", BV_U64},
    {"complex64"},
    {"complex128"},
    {"bfloat16", BV_BF16},
    {"float8e4m3fn"},
    {"float8e4m3fnuz"},
    {"float8e5m2"},
    {"float8e5m2fnuz"},
    {"uint4"},
    {"int4"},
    {"float4e2m1"},
};

bevel_status bv_onnx_type_of(bevel_context *context, int64_t data_type, bv_type *type) {
    if (data_type < 0 || data_type >= BV_COUNT(data_types))
        return BV_FAIL(context, BEVEL_ERROR_TYPE, "the data type %" PRId64 " is not supported",
                       data_type);
    *type = data_types[data_type].type;
    return *type ? BEVEL_OK
                 : BV_FAIL(context, BEVEL_ERROR_TYPE, "the data type %s is not supported",
                           data_types[data_type].name);
}

int64_t bv_onnx_data_type(bv_type type) {
    int data_type = BV_COUNT(data_types) - 1;
    while (data_type > 0 && data_types[data_type].type != type)
        data_type--;
    return data_type;
}

/* ---- Raw bytes ---- */

static bv_error read_and_widen(const bevel_context *context, const bv_onnx_read *read) {
    char halves[WIDENED_BYTES];
    for (int64_t at = 0; at < read->bytes; at += WIDENED_BYTES) {
        const int64_t bytes = bv_min(read->bytes - at, WIDENED_BYTES);
        const bv_error error = bv_os_read(read->descriptor, read->offset + at, bytes, halves);
        if (error)
            return error;
        bv_copy_matrix(context, 1, bytes / 2, bv_row_major(halves, read->type, bytes),
                       bv_row_major(read->to + 2 * at, BV_F32, 2 * bytes));
    }
    return 0;
}

static bv_error read_part(const bevel_context *context, const bv_onnx_read *read) {
    if (read->type & BV_HALVES)
        return read_and_widen(context, read);
    if (read->bytes == READ_BYTES) /* one call in place of a fault for each page */
        bv_os_advise(bv_pages_around(read->to, read->bytes), BV_ADVISE_POPULATE_WRITE);
    const bv_error error = bv_os_read(read->descriptor, read->offset, read->bytes, read->to);
    for (int64_t i = 0; read->type == BV_BOOL && !error && i < read->bytes; i++)
        read->to[i] = (char)(read->to[i] != 0);
    return error;
}

typedef struct read_job {
    const bevel_context *context;
    const bv_onnx_read *reads;
    _Atomic bv_error error;
} read_job;

static void read_task(void *argument, int64_t task, int worker) {
    read_job *job = argument;
    const bv_error error = job->error ? 0 : read_part(job->context, &job->reads[task]);
    if (error)
        job->error = error;
}

bevel_status bv_onnx_finish_reads(bv_onnx_reader *r) {
    const int64_t slice = bv_max(READS_PER_SLICE, 8 * (int64_t)r->context->threads);
    while (r->reads_done < r->reads.count) {
        const int64_t count = bv_min(r->reads.count - r->reads_done, slice);
        read_job job = {r->context, r->reads.items + r->reads_done};
        int64_t bytes = 0;
        for (int64_t i = 0; i < count; i++)
            bytes += job.reads[i].bytes;
        r->reads_done += count;
        BV_TRY(bv_note_work(r->context, bytes));
        bv_parallel(r->context, bv_workers(r->context, bytes, READ_BYTES), count, read_task, &job);
        BV_TRY(bv_check_read(r->context, job.error, "read its weights"));
    }
    return BEVEL_OK;
}

static bevel_status request(bv_onnx_reader *r, bv_onnx_read whole) {
    if (whole.bytes <= BV_ONNX_SMALL_BYTES)
        return bv_check_read(r->context, read_part(r->context, &whole), "read its weights");
    const int64_t growth = whole.type & BV_HALVES ? 2 : 1;
    for (int64_t at = 0; at < whole.bytes; at += READ_BYTES) {
        bv_onnx_read *part;
        BV_TRY(bv_proto_append(&r->file, &r->reads, sizeof *part, &part));
        *part = (bv_onnx_read){whole.descriptor, whole.type, whole.offset + at,
                               bv_min(whole.bytes - at, READ_BYTES), whole.to + growth * at};
    }
    return BEVEL_OK;
}

/* ---- Data in the model's own file ---- */

static int64_t bytes_of(const bv_proto_spans *spans) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < spans->count; i++)
        bytes += spans->items[i].end - spans->items[i].begin;
    return bytes;
}

static bevel_status refuse_amount(bv_onnx_reader *r, const bv_view *stored, bool has_more) {
    return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "it has too %s data for %s of shape %s",
                   has_more ? "much" : "little", bv_type_name(stored->type).letters,
                   bv_shape_text(stored->ndim, stored->shape).letters);
}

static bevel_status read_raw(bv_onnx_reader *r, const bv_proto_spans *spans, bv_type type,
                             char *to) {
    for (int64_t i = 0; i < spans->count; i++) {
        const int64_t bytes = spans->items[i].end - spans->items[i].begin;
        if (bytes % bv_type_size(type) != 0)
            return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "its data ends in part of an element");
        BV_TRY(
            request(r, (bv_onnx_read){r->file.descriptor, type, spans->items[i].begin, bytes, to}));
        to += type & BV_HALVES ? 2 * bytes : bytes;
    }
    return BEVEL_OK;
}

static bevel_status read_varints(bv_onnx_reader *r, const bv_proto_spans *spans,
                                 const bv_view *stored, char *to) {
    const bv_type type = stored->type;
    int64_t count = 0;
    for (int64_t i = 0; i < spans->count; i++)
        for (bv_proto_span span = spans->items[i]; span.begin < span.end; count++) {
            uint64_t value;
            BV_TRY(bv_proto_varint(&r->file, &span, &value));
            if (count == stored->count)
                return refuse_amount(r, stored, true);
            if (type & BV_HALVES)
                ((float *)to)[count] =
                    (type == BV_F16 ? bv_from_f16 : bv_from_bf16)((uint16_t)value);
            else
                bv_store_integer(type, to + count * bv_type_size(type), (int64_t)value);
        }
    return count == stored->count ? BEVEL_OK : refuse_amount(r, stored, false);
}

/* ---- Constants ---- */

static bevel_status view_of(bv_onnx_reader *r, int64_t data_type, const int64_t *dims, int64_t ndim,
                            bv_view *view) {
    bv_type type;
    BV_TRY(bv_onnx_type_of(r->context, data_type, &type));
    if (ndim > BEVEL_MAX_DIMS)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "it has %" PRId64 " dimensions, expected up to %d", ndim, BEVEL_MAX_DIMS);
    return bv_view_of_shape(r->context, "it", type, (int)ndim, dims, view);
}

static bevel_status new_constant(bv_onnx_reader *r, const bv_view *stored, const char *name,
                                 bv_edge **edge) {
    return bv_new_constant(r->context, r->network, name,
                           stored->type & BV_HALVES ? BV_F32 : stored->type, stored->ndim,
                           stored->shape, edge);
}

/* Nothing is allocated until the file is known to have the data. */
static bevel_status read_tensor(bv_onnx_reader *r, const bv_onnx_tensor *tensor, const char *name,
                                bv_edge **edge) {
    bv_view stored;
    BV_TRY(view_of(r, tensor->data_type, tensor->dims.items, tensor->dims.count, &stored));
    const int64_t bytes = stored.count * bv_type_size(stored.type);
    if (tensor->data_location == EXTERNAL) {
        int64_t offset;
        BV_TRY(bv_onnx_locate(r, tensor, bytes, &offset));
        BV_TRY(new_constant(r, &stored, name, edge));
        return request(r, (bv_onnx_read){r->external.descriptor, stored.type, offset, bytes,
                                         (*edge)->constant->data});
    }
    const int64_t raw_bytes = bytes_of(&tensor->raw_data);
    const bool is_raw = raw_bytes > 0 || stored.type & (BV_F32 | BV_F64);
    if (is_raw ? raw_bytes != bytes : bytes_of(&tensor->varints) < stored.count)
        return refuse_amount(r, &stored, raw_bytes > bytes);
    BV_TRY(new_constant(r, &stored, name, edge));
    return is_raw ? read_raw(r, &tensor->raw_data, stored.type, (*edge)->constant->data)
                  : read_varints(r, &tensor->varints, &stored, (*edge)->constant->data);
}

bevel_status bv_onnx_constant(bv_onnx_reader *r, const bv_onnx_tensor *tensor, const char *name,
                              bv_edge **edge) {
    return bv_blame(r->context, read_tensor(r, tensor, name, edge), "tensor", name);
}

/* Each index is a position in C order, or a row of coordinates. */
static bevel_status scatter(bevel_context *context, const bv_view *values, const bv_view *indices,
                            const bv_view *dense) {
    const int width = indices->ndim == 2 ? dense->ndim : 1;
    const int64_t size = bv_type_size(dense->type), *index = (const int64_t *)indices->data;
    if (indices->type != BV_I64 || indices->count != values->count * width)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "its indices do not match its values");
    bv_zero(context, dense->data, dense->count * size);
    for (int64_t i = 0; i < values->count; i++) {
        int64_t position = 0;
        for (int d = 0; d < width; d++, index++) {
            const int64_t bound = indices->ndim == 2 ? dense->shape[d] : dense->count;
            if (*index < 0 || *index >= bound)
                return BV_FAIL(context, BEVEL_ERROR_VALUE, "its index %" PRId64 " is out of range",
                               *index);
            position = position * bound + *index;
        }
        memcpy(dense->data + position * size, values->data + i * size, size);
    }
    return BEVEL_OK;
}

static bevel_status read_sparse(bv_onnx_reader *r, const bv_onnx_sparse_tensor *tensor,
                                const char *name, bv_edge **edge) {
    bv_edge *values, *indices;
    bv_view stored;
    if (!tensor->values || !tensor->indices)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "it lacks its values or its indices");
    BV_TRY(view_of(r, tensor->values->data_type, tensor->dims.items, tensor->dims.count, &stored));
    BV_TRY(read_tensor(r, tensor->values, NULL, &values));
    BV_TRY(read_tensor(r, tensor->indices, NULL, &indices));
    BV_TRY(bv_onnx_finish_reads(r));
    BV_TRY(new_constant(r, &stored, name, edge));
    BV_TRY(scatter(r->context, values->constant, indices->constant, (*edge)->constant));
    bv_release_if_unused(r->network, values);
    bv_release_if_unused(r->network, indices);
    return BEVEL_OK;
}

bevel_status bv_onnx_sparse_constant(bv_onnx_reader *r, const bv_onnx_sparse_tensor *tensor,
                                     const char *name, bv_edge **edge) {
    return bv_blame(r->context, read_sparse(r, tensor, name, edge), "tensor", name);
}
