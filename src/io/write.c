/* Writing a file. The header comes last, since it holds the checksums. */
#include <stdio.h>

#include "core/copy.h"
#include "io/file.h"
#include "io/json.h"
#include "io/save.h"
#include "os/draft.h"

enum {
    DATA_ALIGNMENT = 64,
    BUFFER_BYTES = 512 << 10, /* stays in L2 from its filling to its writing */
    WRITEBACK_BYTES = 16 << 20,
};

typedef struct file_layout {
    bv_file_contents contents;
    bv_file_extent *extents; /* in the order of the data */
    int64_t *extent_of_tensor, *tensor_of_extent;
    _Atomic uint64_t *sums; /* by extent */
    int64_t data_start, data_bytes;
} file_layout;

/* The format forbids padding, so alignment comes from the order: first the tensors whose sizes are
 * multiples of 64, then of 32, and so on. */
static bevel_status place_tensors(bevel_context *context, file_layout *layout) {
    const int64_t count = layout->contents.tensor_count;
    BV_TRY(bv_scratch_take(context, count, sizeof *layout->extents, &layout->extents));
    BV_TRY(bv_scratch_take(context, count, sizeof(int64_t), &layout->extent_of_tensor));
    BV_TRY(bv_scratch_take(context, count, sizeof(int64_t), &layout->tensor_of_extent));
    BV_TRY(bv_scratch_take_zeroed(context, count, sizeof *layout->sums, &layout->sums));
    int64_t placed = 0;
    for (int64_t unit = DATA_ALIGNMENT; unit >= 1; unit /= 2)
        for (int64_t i = 0; i < count; i++) {
            const int64_t bytes = bv_dense_bytes(&layout->contents.tensors[i].tensor);
            if (bytes % unit != 0 || (unit < DATA_ALIGNMENT && bytes % (2 * unit) == 0))
                continue;
            layout->extents[placed] = (bv_file_extent){.begin = layout->data_bytes,
                                                       .end = layout->data_bytes + bytes,
                                                       .has_checksum = true};
            layout->extent_of_tensor[i] = placed;
            layout->tensor_of_extent[placed++] = i;
            if ((layout->data_bytes += bytes) > BV_MAX_BYTES)
                return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the file would pass 2^60 bytes");
        }
    return BEVEL_OK;
}

/* ---- The header ---- */

static void put_counts(bv_json_writer *json, int length, const int64_t *counts) {
    bv_json_put(json, "[");
    for (int i = 0; i < length; i++) {
        bv_json_put(json, i > 0 ? "," : "");
        bv_json_put_count(json, counts[i]);
    }
    bv_json_put(json, "]");
}

/* Gives where the digits begin. */
static int64_t put_checksum(bv_json_writer *json, const char *field, const char *lead,
                            uint64_t sum) {
    char text[64];
    snprintf(text, sizeof text, ",\"%s\":\"%s%016" PRIx64 "\"", field, lead, sum);
    bv_json_put(json, text);
    return json->length - 1 - BV_CHECKSUM_DIGITS;
}

/* Gives the place of the digits of the header's own checksum, which are zeros, or 0. */
static int64_t put_header(bv_json_writer *json, const file_layout *layout) {
    const bv_file_contents *all = &layout->contents;
    int64_t seal_at = 0;
    char seal_lead[BV_SEAL_LEAD_SIZE];
    bv_seal_lead(bv_max(layout->data_start - BV_PREFIX_BYTES, 0), seal_lead);
    bv_json_put(json, "{");
    for (int64_t i = 0; i < all->metadata_count; i++) {
        bv_json_put(json, i > 0 ? "," : "\"" BV_METADATA_NAME "\":{");
        bv_json_put_string(json, all->metadata[i].key);
        bv_json_put(json, ":");
        bv_json_put_string(json, all->metadata[i].value);
    }
    bv_json_put(json, all->metadata_count > 0 ? "}" : "");
    for (int64_t i = 0; i < all->tensor_count; i++) {
        const bevel_tensor *tensor = &all->tensors[i].tensor;
        const int64_t extent = layout->extent_of_tensor[i];
        bv_json_put(json, i > 0 || all->metadata_count > 0 ? "," : "");
        bv_json_put_string(json, all->tensors[i].name);
        bv_json_put(json, ":{\"dtype\":");
        bv_json_put_string(json, bv_format_type_name(tensor->dtype));
        bv_json_put(json, ",\"shape\":");
        put_counts(json, tensor->ndim, tensor->shape);
        bv_json_put(json, ",\"data_offsets\":");
        put_counts(json, 2,
                   (int64_t[]){layout->extents[extent].begin, layout->extents[extent].end});
        put_checksum(json, BV_CHECKSUM_FIELD, "", layout->sums[extent]);
        if (i == 0)
            seal_at = put_checksum(json, BV_SEAL_FIELD, seal_lead, 0);
        bv_json_put(json, "}");
    }
    bv_json_put(json, "}");
    while (json->length % DATA_ALIGNMENT != 0)
        bv_json_put(json, " ");
    return seal_at;
}

static bevel_status measure_header(bevel_context *context, file_layout *layout) {
    bv_json_writer json = {NULL, BV_PREFIX_BYTES};
    put_header(&json, layout);
    layout->data_start = json.length;
    if (json.length - BV_PREFIX_BYTES <= BV_LARGEST_HEADER)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "the names and metadata need a header of %" PRId64 " bytes, and the limit is %d",
                   json.length - BV_PREFIX_BYTES, BV_LARGEST_HEADER);
}

/* All that comes before the data, in scratch. */
static bevel_status compose_start(bevel_context *context, const file_layout *layout, char **start) {
    const int64_t length = layout->data_start - BV_PREFIX_BYTES;
    BV_TRY(bv_scratch_take(context, layout->data_start, 1, start));
    memcpy(*start, &length, BV_PREFIX_BYTES);
    const int64_t seal_at = put_header(&(bv_json_writer){*start, BV_PREFIX_BYTES}, layout);
    char digits[BV_CHECKSUM_DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64,
             bv_checksum(context, *start + BV_PREFIX_BYTES, 0, length));
    if (seal_at > 0)
        memcpy(*start + seal_at, digits, BV_CHECKSUM_DIGITS);
    return BEVEL_OK;
}

/* ---- The data ---- */

/* Even dense tensors pass through the buffer, so that a checksum is of the very bytes written while
 * another thread trains them. */
typedef struct data_writer {
    const char *path;
    const file_layout *layout;
    bv_draft draft;
    char *buffer;
    int64_t held, written, flushing; /* bytes: in the buffer, in the file, and sent to the disk */
} data_writer;

/* Writes what the buffer holds, but for a last part of a word if more is to come. */
static bevel_status drain(bevel_context *context, data_writer *w, bool is_last) {
    const file_layout *layout = w->layout;
    const int64_t bytes = is_last ? w->held : w->held / 8 * 8;
    BV_TRY(bv_note_work(context, bytes));
    bv_checksum_block(context, layout->extents, layout->contents.tensor_count, layout->sums,
                      w->buffer, w->written, bytes);
    bv_error error =
        bv_os_write(w->draft.descriptor, layout->data_start + w->written, bytes, w->buffer);
    w->written += bytes;
    w->held -= bytes;
    memmove(w->buffer, w->buffer + bytes, w->held);
    if (!error && layout->data_start + w->written >= w->flushing + WRITEBACK_BYTES) {
        error = bv_os_draft_write_behind(&w->draft, w->flushing, WRITEBACK_BYTES);
        w->flushing += WRITEBACK_BYTES;
    }
    return bv_check_os(context, error, "write", w->path);
}

/* The run of elements that begins at the `first` in C order and is as long as `room` allows:
 * whole inner dimensions, and part of the next. */
static bv_view next_slab(const bv_view *view, int64_t first, int64_t room) {
    bv_view slab = *view;
    slab.count = 1;
    bool is_cut = false;
    for (int d = view->ndim - 1; d >= 0; d--) {
        const int64_t index = first % view->shape[d];
        first /= view->shape[d];
        slab.data += index * view->strides[d];
        slab.shape[d] = is_cut ? 1 : bv_min(view->shape[d] - index, room / slab.count);
        slab.count *= slab.shape[d];
        is_cut |= slab.shape[d] < view->shape[d];
    }
    return slab;
}

static bevel_status write_tensor(bevel_context *context, data_writer *w,
                                 const bevel_tensor *tensor) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, "tensor", BV_ANY, &view));
    const int64_t size = bv_type_size(view.type);
    for (int64_t done = 0; done < view.count;) {
        if (w->held > BUFFER_BYTES / 2)
            BV_TRY(drain(context, w, false));
        const int64_t room = (BUFFER_BYTES - w->held) / size;
        int64_t count = bv_min(room, view.count - done);
        if (bv_is_dense(&view)) {
            memcpy(w->buffer + w->held, view.data + done * size, count * size);
        } else {
            const bv_view slab = next_slab(&view, done, room);
            const bv_view dense = bv_dense_view(&slab, slab.type, w->buffer + w->held);
            bv_copy(context, &slab, &dense);
            count = slab.count;
        }
        w->held += count * size;
        done += count;
    }
    return BEVEL_OK;
}

/* ---- The file ---- */

static bevel_status check_unchanged(bevel_context *context, const char *path,
                                    const bevel_file *source) {
    bv_file_facts now;
    if (!source || bv_os_examine_path(path, &now) ||
        (now.volume == source->facts.volume && now.number == source->facts.number))
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "another save replaced '%s' during this one, which would undo it: save again",
                   bv_path_tail(path));
}

static bevel_status write_draft(bevel_context *context, data_writer *w, const bevel_file *source) {
    const file_layout *layout = w->layout;
    const char *path = w->path;
    char *start;
    bv_error error = bv_os_draft_begin(path, &w->draft);
    BV_TRY(bv_check_os(context, error, w->draft.failed, path));
    BV_TRY(bv_check_disk_space(context, w->draft.descriptor, path,
                               layout->data_start + layout->data_bytes));
    BV_TRY(bv_scratch_take(context, bv_min(layout->data_bytes, BUFFER_BYTES), 1, &w->buffer));
    for (int64_t i = 0; i < layout->contents.tensor_count; i++)
        BV_TRY(write_tensor(context, w,
                            &layout->contents.tensors[layout->tensor_of_extent[i]].tensor));
    BV_TRY(drain(context, w, true));
    BV_TRY(compose_start(context, layout, &start));
    BV_TRY(bv_check_os(context, bv_os_write(w->draft.descriptor, 0, layout->data_start, start),
                       "write", path));
    BV_TRY(bv_check_os(context, bv_os_draft_flush(&w->draft), "write", path));
    BV_TRY(bv_poll_interrupt(context));
    BV_TRY(check_unchanged(context, path, source));
    error = bv_os_draft_commit(&w->draft);
    return bv_check_os(context, error, w->draft.failed, path);
}

bevel_status bv_write_file(bevel_context *context, const char *path,
                           const bv_file_contents *contents, const bevel_file *source) {
    file_layout layout = {.contents = *contents};
    bv_file_facts old;
    BV_TRY(place_tensors(context, &layout));
    BV_TRY(measure_header(context, &layout));
    if (!bv_os_examine_path(path, &old))
        BV_TRY(bv_check_regular(context, &old, path));
    data_writer writer = {.path = path, .layout = &layout};
    const bevel_status status = write_draft(context, &writer, source);
    bv_os_draft_end(&writer.draft);
    return status;
}
