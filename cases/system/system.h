/* What the cases, the command and the tests need of the system, beyond what MinGW and POSIX share.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { LONGEST_PATH = 4096 };

/* A new one for this user alone: in TMPDIR or TEMP, the system's own, or else the working folder.
 */
bool make_temporary_folder(char path[LONGEST_PATH]);

bool are_same_file(const char *a, const char *b);

/* Has `write` fill a new file, which then takes the place of the one at `path` in one step. That
 * must be writable or missing, and a symbolic link is followed. A failure sets errno. */
bool replace_file(const char *path, bool (*write)(FILE *file, const void *data), const void *data);

/* Its name is free at once, even while the file is open or mapped. */
void remove_file(const char *path);

/* A file of so many bytes, open as bevel_region_attach takes it, or -1. */
int open_descriptor(const char *path, int64_t bytes);
void close_descriptor(int descriptor);

/* On 64 bytes, as an allocator must give it. */
void *allocate_aligned(size_t bytes);
void free_aligned(void *memory);

/* In the environment. NULL removes it. */
void set_variable(const char *name, const char *value);

/* Whole pages, between two that cannot be touched. NULL on failure. */
char *map_guarded(size_t bytes);
void unmap_guarded(char *start, size_t bytes);

/* The bytes of this process in RAM, or 0 where they are unknown. */
typedef struct memory_use {
    int64_t now, peak;
} memory_use;

memory_use resident_memory(void);
