#include "check.h"

const check quantized_operators_checks[] = {{0}};
