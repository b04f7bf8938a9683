#include "extension.h"

PyMethodDef io_methods[] = {{0}};
