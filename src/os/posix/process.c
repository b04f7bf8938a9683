#include "os/process.h"

#include <stdlib.h>
#include <unistd.h>

int64_t bv_os_process_id(void) { return getpid(); }

const char *bv_os_variable(const char *name) { return getenv(name); }
