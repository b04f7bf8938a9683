#include "check.h"

const check quantized_conv_checks[] = {{0}};
