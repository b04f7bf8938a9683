/* What the code for all POSIX systems leaves to each one's folder. A failure sets errno. */
#pragma once

#include <sys/types.h>

#include "os/error.h"

/* A file to write that has no name yet, or -1 where there are none such. */
int bv_posix_create_nameless(int folder, mode_t mode);
bool bv_posix_give_name(int descriptor, int folder, const char *name);

/* Makes a file's access control list that of the one at `from`. */
bool bv_posix_copy_access_list(const char *from, int descriptor);

/* Returns once the file or folder would survive a loss of power. */
bool bv_posix_sync(int descriptor);
