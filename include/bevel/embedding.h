#ifndef BEVEL_EMBEDDING_H
#define BEVEL_EMBEDDING_H

#include "bevel/core.h"

#endif
