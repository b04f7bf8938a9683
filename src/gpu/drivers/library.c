#include "gpu/drivers/library.h"

#include <stdio.h>

#include "os/files.h"
#include "os/libraries.h"

bool bv_bind_symbols(void *library, const bv_symbol *symbols, int count) {
    for (int i = 0; i < count; i++) {
        void *function = bv_os_find_symbol(library, symbols[i].name);
        if (!function)
            return false;
        memcpy(symbols[i].function, &function, sizeof function);
    }
    return true;
}

bool bv_load_library(const char *const *files, const char *folder, const bv_symbol *symbols,
                     int count, char reason[BV_REASON_SIZE]) {
    reason[0] = '\0';
    enum { LOADED, ON_PATH, IN_FOLDER };
    for (int where = LOADED; where <= (folder ? IN_FOLDER : ON_PATH); where++)
        for (const char *const *file = files; *file; file++) {
            const bool in_folder = where == IN_FOLDER;
            char path[BV_PATH_SIZE];
            snprintf(path, sizeof path, "%s%s%s", in_folder ? folder : "", in_folder ? "/" : "",
                     *file);
            void *library = bv_os_open_library(path, where == LOADED);
            if (library && bv_bind_symbols(library, symbols, count))
                return true;
            const char *words = bv_os_library_error();
            /* One that is too old says more than one that is missing. */
            if (library || (where != LOADED && !reason[0]))
                snprintf(reason, BV_REASON_SIZE, "%s", words ? words : *file);
            if (library)
                bv_os_close_library(library);
        }
    return false;
}

int bv_explain_absence(bv_outcome outcome, char reason[BV_REASON_SIZE]) {
    if (outcome.failed)
        snprintf(reason, BV_REASON_SIZE, "%s failed with error %d: %s", outcome.failed,
                 outcome.code, outcome.words);
    else
        snprintf(reason, BV_REASON_SIZE, "its driver finds no device");
    return 0;
}
