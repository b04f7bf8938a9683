/* Loads a vendor's library at run time. */
#ifndef BEVEL_GPU_LIBRARY_H
#define BEVEL_GPU_LIBRARY_H

#include "gpu/driver.h"

typedef struct bv_symbol {
    const char *name;
    void *function; /* the address of the pointer to set */
} bv_symbol;

/* False if `library`, or with NULL the process, lacks one. */
bool bv_bind_symbols(void *library, const bv_symbol *symbols, int count);

/* Tries each of `files` up to a NULL: among those loaded, so as to share a framework's copy; on the
 * loader's path; and in `folder`, if that is not NULL. The first that has all the symbols stays
 * loaded for good. */
bool bv_load_library(const char *const *files, const char *folder, const bv_symbol *symbols,
                     int count, char reason[BV_REASON_SIZE]);

/* Puts an outcome into words, and gives 0 devices. */
int bv_explain_absence(bv_outcome outcome, char reason[BV_REASON_SIZE]);

#endif
