/* For kernels that are written once and built for float32 and for float64. */
#ifndef BEVEL_CORE_REAL_H
#define BEVEL_CORE_REAL_H

#include "core/base.h"

#if BV_REAL_BITS == 64
typedef double real;
#define BV_REAL(name) name##_f64
#else
typedef float real;
#define BV_REAL(name) name##_f32
#endif

#endif
