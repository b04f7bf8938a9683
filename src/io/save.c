#include <stdio.h>

#include "core/context.h"
#include "core/copy.h"
#include "io/format.h"
#include "io/json.h"
#include "io/replace.h"

enum { DATA_ALIGNMENT = 64, BUFFER_BYTES = 1 << 20 };

typedef struct contents {
    const bevel_named_tensor *tensors;
    const bevel_metadata *metadata;
    int64_t tensor_count, metadata_count, data_bytes;
    struct place {
        int64_t begin, bytes;
    } * places;     /* of each tensor among the data */
    int64_t *order; /* the tensors as they lie there */
} contents;

static bevel_status check_list(bevel_context *context, const void *items, int64_t count,
                               const char *name) {
    if (count < 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the count of %s is %" PRId64 ", expected 0 or more", name, count);
    return count > 0 ? bv_require(context, items, name) : BEVEL_OK;
}

static bevel_status check_text(bevel_context *context, const char *text, const char *list,
                               int64_t index, const char *field) {
    if (text && bv_is_utf8(text))
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s[%" PRId64 "].%s is %s", list, index, field,
                   text ? "not UTF-8" : "NULL");
}

static bevel_status check_distinct(bevel_context *context, const void *items, int64_t count,
                                   size_t item_size, const char *what) {
    bv_name_pointer *index;
    BV_TRY(bv_scratch_take(context, count, sizeof *index, &index));
    const char *twice = bv_index_names(items, count, item_size, index);
    return twice ? BV_FAIL(context, BEVEL_ERROR_VALUE, "%s '%.100s' appears twice", what, twice)
                 : BEVEL_OK;
}

static bevel_status check_names(bevel_context *context, const contents *all) {
    BV_TRY(check_list(context, all->tensors, all->tensor_count, "tensors"));
    BV_TRY(check_list(context, all->metadata, all->metadata_count, "metadata"));
    for (int64_t i = 0; i < all->tensor_count; i++) {
        BV_TRY(check_text(context, all->tensors[i].name, "tensors", i, "name"));
        if (strcmp(all->tensors[i].name, BV_METADATA_NAME) == 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "a tensor is named " BV_METADATA_NAME ", which the format reserves");
    }
    for (int64_t i = 0; i < all->metadata_count; i++) {
        BV_TRY(check_text(context, all->metadata[i].key, "metadata", i, "key"));
        BV_TRY(check_text(context, all->metadata[i].value, "metadata", i, "value"));
    }
    BV_TRY(
        check_distinct(context, all->tensors, all->tensor_count, sizeof *all->tensors, "tensor"));
    return check_distinct(context, all->metadata, all->metadata_count, sizeof *all->metadata,
                          "the metadata key");
}

/* The format forbids padding, so alignment comes from the order: first the tensors whose sizes are
 * multiples of 64, then of 32, and so on. */
static bevel_status place_tensors(bevel_context *context, contents *all) {
    BV_TRY(bv_scratch_take(context, all->tensor_count, sizeof *all->places, &all->places));
    BV_TRY(bv_scratch_take(context, all->tensor_count, sizeof *all->order, &all->order));
    for (int64_t i = 0; i < all->tensor_count; i++) {
        char label[128];
        bv_view view;
        snprintf(label, sizeof label, "tensor '%.100s'", all->tensors[i].name);
        BV_TRY(bv_view_of(context, &all->tensors[i].tensor, label, BV_ANY, &view));
        all->places[i] = (struct place){-1, view.count * bv_type_size(view.type)};
    }
    int64_t placed = 0;
    for (int64_t unit = DATA_ALIGNMENT; unit >= 1; unit /= 2)
        for (int64_t i = 0; i < all->tensor_count; i++) {
            struct place *place = &all->places[i];
            if (place->begin >= 0 || place->bytes % unit != 0)
                continue;
            place->begin = all->data_bytes;
            all->order[placed++] = i;
            if ((all->data_bytes += place->bytes) > BV_MAX_BYTES)
                return BV_FAIL(context, BEVEL_ERROR_OVERFLOW, "the file would pass 2^60 bytes");
        }
    return BEVEL_OK;
}

static void put_counts(bv_json_writer *json, int length, const int64_t *counts) {
    bv_json_put(json, "[");
    for (int i = 0; i < length; i++) {
        bv_json_put(json, i > 0 ? "," : "");
        bv_json_put_count(json, counts[i]);
    }
    bv_json_put(json, "]");
}

static void put_header(bv_json_writer *json, const contents *all) {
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
        const struct place place = all->places[i];
        bv_json_put(json, i > 0 || all->metadata_count > 0 ? "," : "");
        bv_json_put_string(json, all->tensors[i].name);
        bv_json_put(json, ":{\"dtype\":");
        bv_json_put_string(json, bv_format_type_name(tensor->dtype));
        bv_json_put(json, ",\"shape\":");
        put_counts(json, tensor->ndim, tensor->shape);
        bv_json_put(json, ",\"data_offsets\":");
        put_counts(json, 2, (int64_t[]){place.begin, place.begin + place.bytes});
        bv_json_put(json, "}");
    }
    bv_json_put(json, "}");
    while (json->length % DATA_ALIGNMENT != 0)
        bv_json_put(json, " ");
}

/* All that comes before the data, in scratch. */
static bevel_status compose_start(bevel_context *context, const contents *all,
                                  bv_json_writer *start) {
    *start = (bv_json_writer){NULL, BV_PREFIX_BYTES};
    put_header(start, all);
    const int64_t length = start->length - BV_PREFIX_BYTES;
    if (length > BV_LARGEST_HEADER)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the names and metadata need a header of %" PRId64
                       " bytes, and the limit is %d",
                       length, BV_LARGEST_HEADER);
    BV_TRY(bv_scratch_take(context, start->length, 1, &start->text));
    memcpy(start->text, &length, BV_PREFIX_BYTES);
    start->length = BV_PREFIX_BYTES;
    put_header(start, all);
    return BEVEL_OK;
}

/* The run of elements that begins at the `first` in C order and is as long as the buffer allows:
 * whole inner dimensions, and part of the next. */
static bv_view next_slab(const bv_view *view, int64_t first) {
    const int64_t room = BUFFER_BYTES / bv_type_size(view->type);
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

static bevel_status write_tensor(bevel_context *context, const bv_replacement *file,
                                 const bevel_tensor *tensor, char *buffer) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, "tensor", BV_ANY, &view));
    const int64_t size = bv_type_size(view.type);
    if (bv_is_dense(&view))
        return bv_replace_write(context, file, view.data, view.count * size);
    for (int64_t done = 0; done < view.count;) {
        const bv_view slab = next_slab(&view, done),
                      dense = bv_dense_view(&slab, slab.type, buffer);
        bv_copy(context, &slab, &dense);
        BV_TRY(bv_replace_write(context, file, buffer, slab.count * size));
        done += slab.count;
    }
    return BEVEL_OK;
}

static bevel_status write_file(bevel_context *context, const char *path, const contents *all,
                               const bv_json_writer *start, bv_replacement *file) {
    char *buffer;
    BV_TRY(bv_replace_begin(context, path, start->length + all->data_bytes, file));
    BV_TRY(bv_scratch_take(context, bv_min(all->data_bytes, BUFFER_BYTES), 1, &buffer));
    BV_TRY(bv_replace_write(context, file, start->text, start->length));
    for (int64_t i = 0; i < all->tensor_count; i++)
        BV_TRY(write_tensor(context, file, &all->tensors[all->order[i]].tensor, buffer));
    return bv_replace_commit(context, file);
}

bevel_status bevel_file_save(bevel_context *context, const char *path,
                             const bevel_named_tensor *tensors, int64_t tensor_count,
                             const bevel_metadata *metadata, int64_t metadata_count) {
    contents all = {.tensors = tensors,
                    .metadata = metadata,
                    .tensor_count = tensor_count,
                    .metadata_count = metadata_count};
    bv_json_writer start;
    BV_CALL(context);
    BV_TRY(bv_require(context, path, "path"));
    BV_TRY(check_names(context, &all));
    BV_TRY(place_tensors(context, &all));
    BV_TRY(compose_start(context, &all, &start));
    bv_replacement file;
    const bevel_status status = write_file(context, path, &all, &start, &file);
    bv_replace_end(&file);
    return status == BEVEL_OK ? bv_call_end(context) : status;
}
