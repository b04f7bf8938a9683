#ifndef BEVEL_IO_H
#define BEVEL_IO_H

#include "bevel/core.h"

#endif
