/* For kernels that are written once and built for several types: see cmake/Kernels.cmake. */
#ifndef BEVEL_CORE_ELEMENT_H
#define BEVEL_CORE_ELEMENT_H

#include "core/base.h"

/* `name` becomes `name_f32`. */
#define BV_TYPED(name) BV_JOIN(name, BV_ELEMENT)

#if defined(BV_ELEMENT_IS_f32)
typedef float element;
#elif defined(BV_ELEMENT_IS_f64)
typedef double element;
#elif defined(BV_ELEMENT_IS_i32)
typedef int32_t element;
#else
typedef int64_t element;
#endif

#if defined(BV_ELEMENT_IS_f32) || defined(BV_ELEMENT_IS_i32)
typedef uint32_t element_bits;
#else
typedef uint64_t element_bits;
#endif

#if defined(BV_ELEMENT_IS_f32) || defined(BV_ELEMENT_IS_f64)
#define BV_ELEMENT_IS_FLOAT 1
typedef element real;
#else
#define BV_ELEMENT_IS_FLOAT 0
#endif

#endif
