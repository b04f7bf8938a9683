#include "extension.h"

PyMethodDef embedding_methods[] = {{0}};
