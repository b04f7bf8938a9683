/* Shared libraries, loaded at run time. */
#pragma once

#include "os/error.h"

/* NULL on failure. With `only_if_loaded`, it shares the process's copy and loads nothing. */
void *bv_os_open_library(const char *file, bool only_if_loaded);
void bv_os_close_library(void *library);

/* In that library, or with NULL among the process's global symbols. NULL if there is none. */
void *bv_os_find_symbol(void *library, const char *name);

/* Why this thread's last such call failed, or NULL. */
const char *bv_os_library_error(void);

/* Loads for good the library `file` from the folder of the one that holds `address`, if it can. */
void bv_os_load_beside(const void *address, const char *file);
