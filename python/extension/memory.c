#include "extension.h"

PyMethodDef memory_methods[] = {{0}};
