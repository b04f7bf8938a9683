/* Replacing a file in one step. The new one is written beside the old, without a name where the
 * file system allows, so that even a killed process leaves nothing behind. */
#ifndef BEVEL_IO_REPLACE_H
#define BEVEL_IO_REPLACE_H

#include <limits.h>

#include "bevel/core.h"

typedef struct bv_replacement {
    const char *path;      /* as the caller gave it, for messages */
    char target[PATH_MAX]; /* past its symbolic links */
    const char *name;      /* the last part of `target` */
    char draft_name[64];   /* empty while the draft has none */
    int folder, draft;
} bv_replacement;

/* `bytes` is the size to come. Whether or not this succeeds, bv_replace_end must follow. */
bevel_status bv_replace_begin(bevel_context *context, const char *path, int64_t bytes,
                              bv_replacement *file);
bevel_status bv_replace_write(bevel_context *context, const bv_replacement *file, const void *data,
                              int64_t bytes);
bevel_status bv_replace_commit(bevel_context *context, bv_replacement *file);

/* Discards a draft that was not committed. Keeps errno. */
void bv_replace_end(bv_replacement *file);

#endif
