#ifndef BEVEL_QUANTIZED_OPERATORS_H
#define BEVEL_QUANTIZED_OPERATORS_H

#include "bevel/core.h"

#endif
