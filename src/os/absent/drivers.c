/* For systems on which no GPU driver is loaded, and so no compiled kernel is cached. */
#include "os/libraries.h"
#include "os/process.h"

void *bv_os_open_library(const char *file, bool only_if_loaded) { return NULL; }
void bv_os_close_library(void *library) {}
void *bv_os_find_symbol(void *library, const char *name) { return NULL; }
const char *bv_os_library_error(void) { return "Bevel loads GPU drivers only on Linux"; }
void bv_os_load_beside(const void *address, const char *file) {}

const char *bv_os_trusted_variable(const char *name) { return NULL; }
int bv_os_cache_folder(const char *program, char path[BV_PATH_SIZE]) { return 0; }

FILE *bv_os_open_text(char **text, size_t *length) { return NULL; }

bv_error bv_os_write_private_file(const char *path, const bv_file_part *parts, int count) {
    return ENOSYS;
}
