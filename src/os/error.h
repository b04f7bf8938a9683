/* src/os holds every call to the system, and uses nothing else of the library. Its headers are the
 * same everywhere, and a folder for each system implements them. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* 0, or an errno value. */
typedef int bv_error;
