/* The argument of the copy kernel. */
#ifndef BEVEL_GPU_COPY_LAYOUT_H
#define BEVEL_GPU_COPY_LAYOUT_H

#include <stdint.h>

/* A tensor's dimensions, and one for the bytes of an element that is not aligned. */
enum { BV_COPY_DIMS = 17 };

/* Innermost first. Strides are in bytes, and unused dimensions have size 1. */
typedef struct bv_copy_layout {
    int64_t sizes[BV_COPY_DIMS], from_strides[BV_COPY_DIMS], to_strides[BV_COPY_DIMS];
} bv_copy_layout;

#endif
