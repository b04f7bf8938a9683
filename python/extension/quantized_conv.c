#include "extension.h"

PyMethodDef quantized_conv_methods[] = {{0}};
