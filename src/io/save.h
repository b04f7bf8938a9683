/* Saving over a file that exists. What it holds is kept, unless the save supplies something of the
 * same name, or the save is refused. */
#pragma once

#include "io/kinds.h"

typedef struct bv_file_contents {
    const bevel_named_tensor *tensors;
    const bevel_metadata *metadata;
    int64_t tensor_count, metadata_count;
} bv_file_contents;

typedef struct bv_save_rules {
    bv_file_kind kind; /* of what is supplied */
    /* For a kind that is always supplied whole: whether an old entry is a part of the old one, and
     * so goes. Such a kind is saved only over its own, or over a damaged file. */
    bool (*is_superseded)(const bevel_file *old, const char *name, bool is_tensor);
    /* For any other: refuses what does not fit the parts that stay, where Bevel's metadata
     * describes those. `merged` has both, and its metadata may be amended. */
    bevel_status (*check_update)(bevel_context *context, const bevel_file *old,
                                 const bv_file_contents *supplied, const bv_file_contents *merged);
} bv_save_rules;

/* Without `rules`, the old file is discarded. */
bevel_status bv_save(bevel_context *context, const char *path, const bv_file_contents *supplied,
                     const bv_save_rules *rules);

/* For check_update: each refuses a change to what the old file has of that name. */
bevel_status bv_check_same_form(bevel_context *context, const bevel_file *old,
                                const bevel_named_tensor *supplied);
bevel_status bv_check_same_value(bevel_context *context, const bevel_file *old,
                                 const bevel_metadata *supplied);

/* ---- write.c ---- */

/* Of contents whose names have been checked. If the file at `path` is no longer `source`, to which
 * they owe some tensors, it stays. `source` may be NULL. */
bevel_status bv_write_file(bevel_context *context, const char *path,
                           const bv_file_contents *contents, const bevel_file *source);
