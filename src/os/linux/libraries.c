#include "os/libraries.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

void *bv_os_open_library(const char *file, bool only_if_loaded) {
    return dlopen(file, RTLD_NOW | (only_if_loaded ? RTLD_NOLOAD : 0));
}

void bv_os_close_library(void *library) { dlclose(library); }

void *bv_os_find_symbol(void *library, const char *name) {
    return dlsym(library ? library : RTLD_DEFAULT, name);
}

const char *bv_os_library_error(void) { return dlerror(); }

void bv_os_load_beside(const void *address, const char *file) {
    Dl_info holder;
    const char *slash = dladdr(address, &holder) ? strrchr(holder.dli_fname, '/') : NULL;
    if (!slash)
        return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/%s", (int)(slash - holder.dli_fname), holder.dli_fname, file);
    dlopen(path, RTLD_NOW);
}
