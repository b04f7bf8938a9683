#include "extension.h"

PyMethodDef random_methods[] = {{0}};
