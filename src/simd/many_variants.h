/* For sources that stamp out many variants of a kernel, to be included before the vector layer. A
 * sanitizer would instrument each unrolled copy, which takes clang many minutes, so there they stay
 * loops in ordinary functions. */
#ifndef BEVEL_SIMD_MANY_VARIANTS_H
#define BEVEL_SIMD_MANY_VARIANTS_H

#include "core/base.h"

#ifdef __has_feature
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#undef BV_INLINE
#undef BV_UNROLL
#define BV_INLINE static inline
#define BV_UNROLL
#endif
#endif

#endif
