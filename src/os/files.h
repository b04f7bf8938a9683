/* Files, by descriptor, which on Windows is a HANDLE. Descriptors close on exec, no call waits on a
 * pipe, and paths are UTF-8. */
#pragma once

#include "os/error.h"

enum { BV_NO_DESCRIPTOR = -1, BV_PATH_SIZE = 4096 };

/* An error of bv_os_read beside errno's. */
enum { BV_END_OF_FILE = -1 };

typedef struct bv_file_facts {
    bool is_regular, is_folder;
    bool is_private; /* only this user can have written it */
    int64_t bytes;
    uint64_t volume, number; /* together they identify it */
} bv_file_facts;

bv_error bv_os_open_to_read(const char *path, int *descriptor);
/* For reading and writing. A missing file is created. */
bv_error bv_os_open_to_write(const char *path, int *descriptor, bool *created);
bv_error bv_os_duplicate(int descriptor, int *duplicate);

/* These two keep errno. */
void bv_os_close(int descriptor); /* takes BV_NO_DESCRIPTOR too */
void bv_os_remove(const char *path);

bv_error bv_os_examine(int descriptor, bv_file_facts *facts);
/* It follows symbolic links. */
bv_error bv_os_examine_path(const char *path, bv_file_facts *facts);
/* The absolute path of a file that exists, without symbolic links. Its separator is '/'. */
bv_error bv_os_real_path(const char *path, char real[BV_PATH_SIZE]);
/* The length of what comes before the file's name. */
int bv_os_folder_length(const char *path);

/* Each moves all the bytes or fails. Threads may share the descriptor. */
bv_error bv_os_read(int descriptor, int64_t offset, int64_t bytes, void *to);
bv_error bv_os_write(int descriptor, int64_t offset, int64_t bytes, const void *from);

/* The room on the disk that holds the file, or INT64_MAX if that is unknown. */
int64_t bv_os_free_space(int descriptor);
/* Gives an empty file so many zeros, and their disk space. After a failure it is empty again. */
bv_error bv_os_reserve_space(int descriptor, int64_t bytes);

typedef struct bv_file_part {
    const void *bytes;
    size_t size;
} bv_file_part;

/* Makes a file and its folders, for this user alone. It appears whole or not at all, but unlike a
 * draft need not survive a crash. */
bv_error bv_os_write_private_file(const char *path, const bv_file_part *parts, int count);

/* A nameless file in memory, whose size nobody can change. */
bv_error bv_os_create_memory_file(int64_t bytes, int *descriptor);
bool bv_os_is_memory_file(int descriptor);
