/* The process and the processors that it runs on. */
#pragma once

#include <stdio.h>

#include "os/files.h"

int64_t bv_os_process_id(void);

/* From the environment, or NULL. A trusted one, such as a path to code, is NULL in a process that
 * has more privileges than its user. */
const char *bv_os_variable(const char *name);
const char *bv_os_trusted_variable(const char *name);

/* Where the user's cached files of a program belong. Gives the length, as snprintf does, or 0. */
int bv_os_cache_folder(const char *program, char path[BV_PATH_SIZE]);

/* As open_memstream. Only GPU programs need it, so it is NULL where no driver is loaded. */
FILE *bv_os_open_text(char **text, size_t *length);

/* The processors that this process can keep busy: its affinity mask, cut to its cgroup's quota. */
int bv_os_usable_cpus(void);

typedef struct bv_arm_features {
    bool dot_product, i8mm;
} bv_arm_features;

bv_arm_features bv_os_arm_features(void);
