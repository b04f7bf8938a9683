#include "io/save.h"

#include <stdio.h>

#include "io/file.h"
#include "io/json.h"

/* ---- What is supplied ---- */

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

static bevel_status check_contents(bevel_context *context, const bv_file_contents *all) {
    BV_TRY(bv_check_list(context, all->tensors, all->tensor_count, BV_LARGEST_HEADER, "tensors"));
    BV_TRY(
        bv_check_list(context, all->metadata, all->metadata_count, BV_LARGEST_HEADER, "metadata"));
    for (int64_t i = 0; i < all->tensor_count; i++) {
        BV_TRY(check_text(context, all->tensors[i].name, "tensors", i, "name"));
        if (strcmp(all->tensors[i].name, BV_METADATA_NAME) == 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "a tensor is named " BV_METADATA_NAME ", which the format reserves");
        char label[128];
        bv_view view;
        snprintf(label, sizeof label, "tensor '%.100s'", all->tensors[i].name);
        BV_TRY(bv_view_of(context, &all->tensors[i].tensor, label, BV_ANY, &view));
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

/* ---- What is there ---- */

static bool begins_as_safetensors(const char *path) {
    char start[BV_PREFIX_BYTES + 1];
    int descriptor;
    const bool is_read =
        !bv_os_open_to_read(path, &descriptor) && !bv_os_read(descriptor, 0, sizeof start, start);
    bv_os_close(descriptor);
    return is_read && bv_is_safetensors(start, sizeof start);
}

/* Leaves *old NULL if there is nothing to keep. */
static bevel_status open_old(bevel_context *context, const char *path, const bv_save_rules *rules,
                             bevel_file **old) {
    bv_file_facts facts;
    if (bv_os_examine_path(path, &facts) || !facts.is_regular || facts.bytes == 0)
        return BEVEL_OK; /* writing reports what is wrong with the path */
    const bevel_status status = bv_file_begin(context, path, old);
    if (status != BEVEL_ERROR_VALUE && status != BEVEL_ERROR_TYPE)
        return status;
    if (status == BEVEL_ERROR_VALUE && rules->is_superseded && begins_as_safetensors(path)) {
        context->message[0] = '\0';
        return BEVEL_OK;
    }
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "saving would destroy a file that cannot be read, so remove it first: %s",
                   context->message);
}

static bevel_status check_kinds(bevel_context *context, const bevel_file *old,
                                const bv_save_rules *rules) {
    const bv_file_kind kind = bv_kind_of_file(old);
    const bool is_empty = old->header.tensor_count == 0 && kind == BV_FILE_OF_ARRAYS;
    if (kind == rules->kind || is_empty || rules->kind == BV_FILE_OF_ARRAYS ||
        (rules->kind == BV_FILE_OF_TABLES &&
         (kind == BV_FILE_OF_ARRAYS || kind == BV_FILE_OF_MODEL)))
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "it holds %s, which saving %s would destroy: remove it first, or save elsewhere",
                   bv_file_kind_words(kind), bv_file_kind_words(rules->kind));
}

/* Tensors or metadata entries, which both begin with their name. */
typedef struct named_list {
    const char *items;
    int64_t count, item_size;
} named_list;

static const char *name_at(named_list list, int64_t index) {
    return *(bv_name_pointer)(list.items + index * list.item_size);
}

typedef struct merger {
    const bevel_file *old;
    const bv_save_rules *rules;
    bool keeps_tensors, keeps_descriptions;
} merger;

/* An update keeps the old order, and new names follow. Otherwise the supplied order holds. */
static bevel_status merge_list(bevel_context *context, merger *m, named_list old, bool is_tensor,
                               named_list *list) {
    const named_list supplied = *list;
    const int64_t size = supplied.item_size;
    bv_name_pointer *index;
    const void **sources; /* for each old item: its replacement, itself or NULL */
    bool *is_placed;
    char *merged;
    BV_TRY(bv_scratch_take(context, supplied.count, sizeof *index, &index));
    BV_TRY(bv_scratch_take(context, old.count, sizeof *sources, &sources));
    BV_TRY(bv_scratch_take_zeroed(context, supplied.count, sizeof *is_placed, &is_placed));
    BV_TRY(bv_scratch_take(context, old.count + supplied.count, size, &merged));
    bv_index_names(supplied.items, supplied.count, size, index);
    for (int64_t i = 0; i < old.count; i++) {
        const char *name = name_at(old, i);
        sources[i] = bv_find_name(index, supplied.count, name);
        if (sources[i] ||
            (m->rules->is_superseded && m->rules->is_superseded(m->old, name, is_tensor)))
            continue;
        sources[i] = old.items + i * size;
        m->keeps_tensors |= is_tensor;
        m->keeps_descriptions |= !is_tensor && bv_starts_with(name, BV_OWN_KEYS);
        if (is_tensor)
            BV_TRY(bevel_file_verify(context, m->old, name));
    }

    *list = (named_list){merged, 0, size};
    for (int64_t i = 0; i < old.count; i++) {
        const bool is_kept = sources[i] == old.items + i * size;
        if (!sources[i] || (!is_kept && !m->keeps_tensors))
            continue;
        memcpy(merged + list->count++ * size, sources[i], size);
        if (!is_kept)
            is_placed[((const char *)sources[i] - supplied.items) / size] = true;
    }
    for (int64_t i = 0; i < supplied.count; i++)
        if (!is_placed[i])
            memcpy(merged + list->count++ * size, supplied.items + i * size, size);
    return BEVEL_OK;
}

static bevel_status save_over(bevel_context *context, const char *path, const bevel_file *old,
                              const bv_file_contents *supplied, const bv_save_rules *rules) {
    const bv_file_header *h = &old->header;
    merger m = {.old = old, .rules = rules};
    named_list tensors = {(const char *)supplied->tensors, supplied->tensor_count,
                          sizeof *h->tensors};
    named_list metadata = {(const char *)supplied->metadata, supplied->metadata_count,
                           sizeof *h->metadata};
    const named_list old_tensors = {(const char *)h->tensors, h->tensor_count, sizeof *h->tensors};
    const named_list old_metadata = {(const char *)h->metadata, h->metadata_count,
                                     sizeof *h->metadata};
    BV_TRY(bv_blame_file(context, check_kinds(context, old, rules), path));
    BV_TRY(merge_list(context, &m, old_tensors, true, &tensors));
    BV_TRY(merge_list(context, &m, old_metadata, false, &metadata));
    const bv_file_contents merged = {(const void *)tensors.items, (const void *)metadata.items,
                                     tensors.count, metadata.count};
    if (rules->check_update && bv_kind_of_file(old) != BV_FILE_OF_ARRAYS &&
        (m.keeps_tensors || m.keeps_descriptions))
        BV_TRY(bv_blame_file(context, rules->check_update(context, old, supplied, &merged), path));
    return bv_write_file(context, path, &merged, m.keeps_tensors ? old : NULL);
}

bevel_status bv_save(bevel_context *context, const char *path, const bv_file_contents *supplied,
                     const bv_save_rules *rules) {
    bevel_file *old = NULL;
    BV_TRY(bv_require(context, path, "path"));
    BV_TRY(check_contents(context, supplied));
    if (rules)
        BV_TRY(open_old(context, path, rules, &old));
    const bevel_status status = old ? save_over(context, path, old, supplied, rules)
                                    : bv_write_file(context, path, supplied, NULL);
    bevel_file_close(old);
    return status;
}

/* ---- Plain arrays ---- */

bevel_status bv_check_same_form(bevel_context *context, const bevel_file *old,
                                const bevel_named_tensor *supplied) {
    const bevel_tensor *a = bevel_file_find(old, supplied->name), *b = &supplied->tensor;
    bool is_same = !a || (a->dtype.code == b->dtype.code && a->dtype.bits == b->dtype.bits &&
                          a->ndim == b->ndim);
    for (int d = 0; a && is_same && d < a->ndim; d++)
        is_same = a->shape[d] == b->shape[d];
    if (is_same)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "it holds %s, whose other parts would not fit tensor '%.100s' in another shape "
                   "or type",
                   bv_file_kind_words(bv_kind_of_file(old)), supplied->name);
}

bevel_status bv_check_same_value(bevel_context *context, const bevel_file *old,
                                 const bevel_metadata *supplied) {
    const char *value = bevel_file_find_metadata(old, supplied->key);
    if (value && strcmp(value, supplied->value) == 0)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "it holds %s, whose other parts would not fit the new metadata '%.100s'",
                   bv_file_kind_words(bv_kind_of_file(old)), supplied->key);
}

static bevel_status check_arrays(bevel_context *context, const bevel_file *old,
                                 const bv_file_contents *supplied, const bv_file_contents *merged) {
    for (int64_t i = 0; i < supplied->tensor_count; i++)
        BV_TRY(bv_check_same_form(context, old, &supplied->tensors[i]));
    for (int64_t i = 0; i < supplied->metadata_count; i++)
        if (bv_starts_with(supplied->metadata[i].key, BV_OWN_KEYS))
            BV_TRY(bv_check_same_value(context, old, &supplied->metadata[i]));
    return BEVEL_OK;
}

bevel_status bevel_file_save(bevel_context *context, const char *path,
                             const bevel_named_tensor *tensors, int64_t tensor_count,
                             const bevel_metadata *metadata, int64_t metadata_count) {
    static const bv_save_rules rules = {BV_FILE_OF_ARRAYS, NULL, check_arrays};
    BV_CALL(context);
    return bv_save(context, path,
                   &(bv_file_contents){tensors, metadata, tensor_count, metadata_count}, &rules);
}

bevel_status bevel_file_replace(bevel_context *context, const char *path,
                                const bevel_named_tensor *tensors, int64_t tensor_count,
                                const bevel_metadata *metadata, int64_t metadata_count) {
    BV_CALL(context);
    return bv_save(context, path,
                   &(bv_file_contents){tensors, metadata, tensor_count, metadata_count}, NULL);
}
