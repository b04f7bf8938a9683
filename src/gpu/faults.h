/* What kernels find wrong with their input. The host and the kernels share this header. */
#ifndef BEVEL_GPU_FAULTS_H
#define BEVEL_GPU_FAULTS_H

#include <stdint.h>

/* A queue keeps the first fault to arrive, and counts the rest. */
typedef struct bv_faults {
    uint32_t count;
    int32_t kind; /* as bv_gpu_fault numbers them */
    int64_t numbers[3];
} bv_faults;

#ifdef BEVEL_GPU_DIALECT_H
/* The numbers fill in the message that the host gave for `kind`. */
BV_INLINE void report_fault(GLOBAL bv_faults *faults, int kind, int64_t a, int64_t b, int64_t c) {
    if (fetch_add(&faults->count, 1) != 0)
        return;
    faults->kind = kind;
    faults->numbers[0] = a;
    faults->numbers[1] = b;
    faults->numbers[2] = c;
}
#endif

#endif
