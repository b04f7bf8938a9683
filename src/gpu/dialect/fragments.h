/* Tensor cores, through PTX's wmma: 32 threads add the product of a 16 x DEPTH matrix A and a
 * DEPTH x 16 matrix B to 16 x 16 float32 sums. Fragments are opaque, so nothing here depends on
 * which thread holds which element. Off NVIDIA's GPUs it is emulated, slowly, for tests.
 *
 * The kernel's constants TF32 and BF16 say which type the factors have, or else float16. A_BY_ROWS
 * and B_BY_ROWS say whether a row of that matrix is contiguous, or else a column.
 *
 * All 32 threads make each call, with the same arguments. A matrix starts at a multiple of 32 bytes
 * of local memory, its `pitch` in elements makes a multiple of 16 bytes, and it must not change
 * until its fragment has been used. */
#ifndef BEVEL_GPU_FRAGMENTS_H
#define BEVEL_GPU_FRAGMENTS_H

#include "gpu/dialect/elements.h"

enum {
    FACTOR_TYPE = TF32   ? BV_F32
                  : BF16 ? BV_BF16
                         : BV_F16,
    FACTOR_BYTES = TF32 ? 4 : 2,
    FRAGMENT_THREADS = 32,
    FRAGMENT_SIDE = 16,
    FRAGMENT_DEPTH = 32 / FACTOR_BYTES,
};

/* It starts as all zeros. */
typedef struct sum_fragment {
    float x[FRAGMENT_SIDE * FRAGMENT_SIDE / FRAGMENT_THREADS];
} sum_fragment;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800

#if A_BY_ROWS
#define A_LAYOUT ".row"
#else
#define A_LAYOUT ".col"
#endif
#if B_BY_ROWS
#define B_LAYOUT ".row"
#else
#define B_LAYOUT ".col"
#endif

#if TF32
#define WMMA_SHAPE ".m16n16k8"
#define WMMA_TYPE ".tf32"
#else
#define WMMA_SHAPE ".m16n16k16"
#define WMMA_TYPE ".bf16"
#endif

#define FOUR(constraint, x)                                                                        \
    constraint((x)[0]), constraint((x)[1]), constraint((x)[2]), constraint((x)[3])
#define EIGHT(constraint, x) FOUR(constraint, x), FOUR(constraint, (x) + 4)

/* A float16 fragment has eight registers, and the others four. */
typedef struct factor_fragment {
    uint32_t x[TF32 || BF16 ? 4 : 8];
} factor_fragment;

#if TF32 || BF16
#define WMMA_LOAD(matrix, layout, f, address, pitch)                                               \
    asm volatile("wmma.load." matrix ".sync.aligned" layout WMMA_SHAPE ".shared" WMMA_TYPE         \
                 " {%0, %1, %2, %3}, [%4], %5;"                                                    \
                 : FOUR("=r", (f).x)                                                               \
                 : "r"(address), "r"(pitch)                                                        \
                 : "memory")
#else
#define WMMA_LOAD(matrix, layout, f, address, pitch)                                               \
    asm volatile("wmma.load." matrix ".sync.aligned" layout WMMA_SHAPE ".shared.f16"               \
                 " {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"                                    \
                 : EIGHT("=r", (f).x)                                                              \
                 : "r"(address), "r"(pitch)                                                        \
                 : "memory")
#endif

#define WMMA_STORE(layout, sums, address, pitch)                                                   \
    asm volatile("wmma.store.d.sync.aligned" layout WMMA_SHAPE ".shared.f32"                       \
                 " [%8], {%0, %1, %2, %3, %4, %5, %6, %7}, %9;"                                    \
                 :                                                                                 \
                 : EIGHT("f", (sums).x), "r"(address), "r"(pitch)                                  \
                 : "memory")

BV_INLINE uint32_t local_address(const void *at) { return (uint32_t)__cvta_generic_to_shared(at); }

/* Tensor cores would truncate a float32. */
BV_INLINE factor_fragment rounded(factor_fragment f) {
#if TF32
    BV_UNROLL
    for (int i = 0; i < 4; i++)
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(f.x[i]) : "f"(bv_bits_float(f.x[i])));
#endif
    return f;
}

BV_INLINE factor_fragment load_a(const void *first, int pitch) {
    factor_fragment f;
    WMMA_LOAD("a", A_LAYOUT, f, local_address(first), pitch);
    return rounded(f);
}

BV_INLINE factor_fragment load_b(const void *first, int pitch) {
    factor_fragment f;
    WMMA_LOAD("b", B_LAYOUT, f, local_address(first), pitch);
    return rounded(f);
}

BV_INLINE void multiply_fragments(factor_fragment a, factor_fragment b, sum_fragment *sums) {
#if TF32 || BF16
    asm volatile("wmma.mma.sync.aligned" A_LAYOUT B_LAYOUT WMMA_SHAPE ".f32" WMMA_TYPE WMMA_TYPE
                 ".f32"
                 " {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, {%12, %13, %14, %15},"
                 " {%0, %1, %2, %3, %4, %5, %6, %7};"
                 : EIGHT("+f", sums->x)
                 : FOUR("r", a.x), FOUR("r", b.x));
#else
    asm volatile("wmma.mma.sync.aligned" A_LAYOUT B_LAYOUT WMMA_SHAPE ".f32.f32"
                 " {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11, %12, %13, %14, %15},"
                 " {%16, %17, %18, %19, %20, %21, %22, %23}, {%0, %1, %2, %3, %4, %5, %6, %7};"
                 : EIGHT("+f", sums->x)
                 : EIGHT("r", a.x), EIGHT("r", b.x));
#endif
}

BV_INLINE void store_sums(float *first, int pitch, bool by_rows, sum_fragment sums) {
    if (by_rows)
        WMMA_STORE(".row", sums, local_address(first), pitch);
    else
        WMMA_STORE(".col", sums, local_address(first), pitch);
}

/* Starts a copy of 16 bytes to local memory, or unless they `exist`, of zeros without a read. */
BV_INLINE void start_copy(uint4 *to, const uint4 *from, bool exist) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(local_address(to)), "l"(__cvta_generic_to_global(from)), "r"(exist ? 16 : 0)
                 : "memory");
}

/* The thread's own. Others see them after sync_group. */
BV_INLINE void finish_copies(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else /* A thread has half a row of the sums, and reads the factors where they lie. */

typedef struct factor_fragment {
    LOCAL const char *first;
    int pitch;
} factor_fragment;

/* What breaks the rules of alignment gives NaN. */
BV_INLINE bool is_well_placed(LOCAL const void *first, int pitch_bytes) {
    return (uint64_t)first % 32 == 0 && pitch_bytes % 16 == 0;
}

BV_INLINE factor_fragment load_a(LOCAL const void *first, int pitch) {
    const factor_fragment f = {(LOCAL const char *)first, pitch};
    return f;
}

BV_INLINE factor_fragment load_b(LOCAL const void *first, int pitch) {
    return load_a(first, pitch);
}

/* TF32 is rounded to nearest, with ties away from zero. */
BV_INLINE float factor_at(factor_fragment f, bool by_rows, int row, int column) {
    const int i = by_rows ? row * f.pitch + column : column * f.pitch + row;
    if (!TF32) {
        const uint16_t bits = ((LOCAL const uint16_t *)f.first)[i];
        return BF16 ? bv_from_bf16(bits) : from_f16(bits);
    }
    const float x = ((LOCAL const float *)f.first)[i];
    return x != x ? x : bv_bits_float((bv_float_bits(x) + 0x1000) & 0xffffe000);
}

BV_INLINE int row_of_sums(void) { return thread_in_group() % FRAGMENT_THREADS / 2; }
BV_INLINE int column_of_sum(int i) { return thread_in_group() % 2 * (FRAGMENT_SIDE / 2) + i; }

BV_INLINE void multiply_fragments(factor_fragment a, factor_fragment b, sum_fragment *sums) {
    const bool is_good = is_well_placed(a.first, a.pitch * FACTOR_BYTES) &&
                         is_well_placed(b.first, b.pitch * FACTOR_BYTES);
    BV_ROLLED
    for (int k = 0; k < FRAGMENT_DEPTH; k++) {
        const float x = is_good ? factor_at(a, A_BY_ROWS, row_of_sums(), k) : bv_bits_float(~0U);
        BV_ROLLED
        for (int i = 0; i < BV_COUNT(sums->x); i++)
            sums->x[i] = fmaf(x, factor_at(b, B_BY_ROWS, k, column_of_sum(i)), sums->x[i]);
    }
}

BV_INLINE void store_sums(LOCAL float *first, int pitch, bool by_rows, sum_fragment sums) {
    BV_ROLLED
    for (int i = 0; i < BV_COUNT(sums.x); i++)
        first[by_rows ? row_of_sums() * pitch + column_of_sum(i)
                      : column_of_sum(i) * pitch + row_of_sums()] =
            is_well_placed(first, pitch * 4) ? sums.x[i] : bv_bits_float(~0U);
}

BV_INLINE void start_copy(LOCAL uint4 *to, GLOBAL const uint4 *from, bool exist) {
    *to = make_uint4(0, 0, 0, 0);
    if (exist)
        *to = *from;
}

BV_INLINE void finish_copies(void) {}

#endif

#endif
