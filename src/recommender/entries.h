/* The named tensors and metadata of the files of models and requests. */
#pragma once

#include "io/save.h"

/* A name of ours. None holds a caller's text, so all fit. */
typedef struct bv_entry_name {
    char text[64];
} bv_entry_name;

__attribute__((format(printf, 1, 2))) bv_entry_name bv_make_name(const char *format, ...);

/* ---- Reading ---- */

bevel_status bv_get_tensor(bevel_context *context, const bevel_file *file, bv_entry_name name,
                           const bevel_tensor **tensor);
bevel_status bv_get_text(bevel_context *context, const bevel_file *file, bv_entry_name key,
                         const char **text);
bevel_status bv_get_number(bevel_context *context, const bevel_file *file, bv_entry_name key,
                           int64_t low, int64_t high, int64_t *number);
/* Which of some words, whose list ends with NULL. */
bevel_status bv_get_choice(bevel_context *context, const bevel_file *file, bv_entry_name key,
                           const char *const *words, int32_t *choice);

/* ---- Writing ---- */

/* In scratch memory. */
typedef struct bv_file_entries {
    bevel_named_tensor *tensors;
    bevel_metadata *metadata;
    bv_entry_name *names;
    int64_t tensor_count, metadata_count, name_count;
} bv_file_entries;

/* Room for so many. */
bevel_status bv_take_entries(bevel_context *context, int64_t tensors, int64_t metadata,
                             bv_file_entries *entries);

bv_file_contents bv_contents_of(const bv_file_entries *entries);

/* A tensor of NULL is left out. Tensors and texts are borrowed. */
void bv_put_tensor(bv_file_entries *entries, bv_entry_name name, const bevel_tensor *tensor);
void bv_put_text(bv_file_entries *entries, bv_entry_name key, const char *text);
void bv_put_number(bv_file_entries *entries, bv_entry_name key, int64_t number);
