/* Compiled kernels between runs. It only saves time, so what goes wrong here is a miss. */
#ifndef BEVEL_GPU_DISK_CACHE_H
#define BEVEL_GPU_DISK_CACHE_H

#include "gpu/driver.h"

bool bv_cache_is_on(void);
/* Has no bytes on a miss. */
bv_program_binary bv_cache_find(const char *compiler, const char *text);
void bv_cache_keep(const char *compiler, const char *text, bv_program_binary binary);

/* FNV-1a. `seed` is 0, or the hash of the bytes before. */
static inline uint64_t bv_hash(const char *bytes, size_t size, uint64_t seed) {
    uint64_t hash = seed ? seed : 0xcbf29ce484222325;
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ (uint8_t)bytes[i]) * 0x100000001b3;
    return hash;
}

#endif
