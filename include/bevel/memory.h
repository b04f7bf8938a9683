#ifndef BEVEL_MEMORY_H
#define BEVEL_MEMORY_H

#include "bevel/core.h"

#endif
