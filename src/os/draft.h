/* Replacing a file in one step. The new one is written beside the old, without a name where the
 * file system allows, so that even a killed process leaves nothing behind. */
#pragma once

#include "os/files.h"

typedef struct bv_draft {
    int descriptor;     /* to write to */
    const char *failed; /* after an error: words to put between "cannot" and the path */

    int folder;                /* not on Windows */
    char target[BV_PATH_SIZE]; /* past its symbolic links */
    const char *target_name;   /* the last part of that */
    char name[64];             /* empty while the draft has none */
} bv_draft;

/* The draft gets the permissions of the file at `path`, which must be writable or missing. Whether
 * or not this succeeds, bv_os_draft_end must follow. */
bv_error bv_os_draft_begin(const char *path, bv_draft *draft);

/* Starts writeback of a range and waits for all before it, so that little is left to flush. */
bv_error bv_os_draft_write_behind(const bv_draft *draft, int64_t offset, int64_t bytes);
bv_error bv_os_draft_flush(const bv_draft *draft);
/* Puts a flushed draft in the target's place, durably. */
bv_error bv_os_draft_commit(bv_draft *draft);

/* Discards a draft that was not committed. Keeps errno. */
void bv_os_draft_end(bv_draft *draft);
