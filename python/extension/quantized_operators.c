#include "extension.h"

PyMethodDef quantized_operators_methods[] = {{0}};
