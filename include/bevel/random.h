#ifndef BEVEL_RANDOM_H
#define BEVEL_RANDOM_H

#include "bevel/core.h"

#endif
