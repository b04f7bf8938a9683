/* The dialect of GPU kernels: what C99, OpenCL C 1.2 and C++ have in common, and this header.
 *
 * A kernel is a BV_INLINE function. The launcher defines THREADS, the size of a group, and WAVE,
 * both powers of two with WAVE <= THREADS, and adds an entry point that calls it. Any number of
 * groups must give the same result, so a kernel loops over the grid. */
#ifndef BEVEL_GPU_DIALECT_H
#define BEVEL_GPU_DIALECT_H

/* Macros, since some run-time compilers have these names already and some do not. */
#define int8_t signed char
#define uint8_t unsigned char
#define int16_t short
#define uint16_t unsigned short
#define int32_t int
#define uint32_t unsigned int
#define int64_t long
#define uint64_t unsigned long

#define BV_UNROLL _Pragma("unroll")
#define BV_ROLLED _Pragma("unroll 1") /* where unrolling would only cost registers */
#define BV_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

// NOLINTBEGIN(bugprone-macro-parentheses): some of these paste declarations
#ifdef __OPENCL_VERSION__

#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define HAS_FLOAT64
#endif

#define BV_INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define RESTRICT            /* inlined, it becomes an intrinsic that Oclgrind cannot run */
#define BV_UNROLL_BY(count) /* a compiler that declines it warns on stderr */

/* A pointer travels as a buffer and an offset. */
#define ENTRY __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define RESIDENT_ENTRY(groups) ENTRY
#define POINTER_PARAMETER(name) __global char *name, int64_t name##_offset
#define POINTER(name) (__global void *)(name + name##_offset)
#define DECLARE_LOCAL(name, bytes) __local uint4 name[(bytes) / 16] __attribute__((aligned(128)))
#define LOCAL_POINTER(name) (__local void *)name

#define make_float2(x, y) ((float2)(x, y))
#define make_float4(x, y, z, w) ((float4)(x, y, z, w))
#define make_uint2(x, y) ((uint2)(x, y))
#define make_uint4(x, y, z, w) ((uint4)(x, y, z, w))
#define fabsf fabs
#define floorf floor
#define fmaf fma
#define fmaxf fmax
#define fminf fmin
#define rintf rint
#define sqrtf sqrt

BV_INLINE int thread_in_group(void) { return (int)get_local_id(0); }
BV_INLINE int64_t group_index(void) { return (int64_t)get_group_id(0); }
BV_INLINE int64_t group_count(void) { return (int64_t)get_num_groups(0); }
BV_INLINE void sync_group(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }

BV_INLINE void sync_wave(void) { sync_group(); }

BV_INLINE int count_bits(uint32_t bits) { return (int)popcount(bits); }
BV_INLINE void add_local(LOCAL uint32_t *to, uint32_t n) { atomic_add(to, n); }
BV_INLINE uint32_t fetch_add(GLOBAL uint32_t *to, uint32_t n) { return atomic_add(to, n); }

BV_INLINE void raise_to(GLOBAL uint32_t *to, uint32_t n) { atomic_max(to, n); }
/* 64-bit atomics are an extension. Two words and a carry are right once the kernel has ended. */
BV_INLINE void add_wide(GLOBAL uint64_t *to, uint64_t n) {
    const uint32_t low = (uint32_t)n, before = atomic_add((GLOBAL uint32_t *)to, low);
    atomic_add((GLOBAL uint32_t *)to + 1, (uint32_t)(n >> 32) + (before + low < before));
}
BV_INLINE void set_bits(GLOBAL uint64_t *to, uint32_t bits) {
    atomic_or((GLOBAL uint32_t *)to, bits);
}

BV_INLINE float from_f16(uint16_t bits) { return vload_half(0, (const half *)&bits); }
BV_INLINE uint16_t to_f16(float x) {
    uint16_t bits;
    vstore_half_rte(x, 0, (half *)&bits);
    return bits;
}

BV_INLINE uint32_t read_lane(uint32_t value, int lane, LOCAL uint32_t *exchange) {
    exchange[thread_in_group()] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    value = exchange[(thread_in_group() & -WAVE) + (lane & (WAVE - 1))];
    barrier(CLK_LOCAL_MEM_FENCE);
    return value;
}

#else /* CUDA and HIP */

/* So that headers of the host's need no mark on each function. NVRTC has a flag for it. */
#ifdef __HIP__
#pragma clang force_cuda_host_device begin
#endif

#define HAS_FLOAT64
#define BV_INLINE static __device__ inline __attribute__((always_inline))
#define GLOBAL
#define LOCAL
#define RESTRICT __restrict__
#define BV_PRAGMA(words) _Pragma(#words)
#define BV_UNROLL_BY(count) BV_PRAGMA(unroll count)

/* Converts as C's void pointer does. */
struct any_pointer {
    void *address;
    template <class element> __device__ operator element *() const { return (element *)address; }
};

#define ENTRY extern "C" __global__ __launch_bounds__(THREADS) void
#define POINTER_PARAMETER(name) void *name
#define POINTER(name) (any_pointer{name})
#define DECLARE_LOCAL(name, bytes) __shared__ uint4 name[(bytes) / 16] __attribute__((aligned(128)))
#define LOCAL_POINTER(name) (any_pointer{name})

#ifdef __CUDA_ARCH__
#define RESIDENT_ENTRY(groups) extern "C" __global__ __launch_bounds__(THREADS, groups) void
#define DECLARE_DYNAMIC_LOCAL(name, bytes)                                                         \
    extern __shared__ uint4 name[] __attribute__((aligned(128)))
#else
#define RESIDENT_ENTRY(groups) ENTRY
#define DECLARE_DYNAMIC_LOCAL DECLARE_LOCAL
#endif

/* The plain address of a parameter would be that of a copy for each thread. */
template <int bytes> struct table_of { uint4 words[bytes / 16]; };
#ifdef __CUDACC_RTC__
#define TABLE_PARAMETER(name, bytes) const __grid_constant__ table_of<bytes> name
#define TABLE_POINTER(name, offset) (any_pointer{(void *)&name})
#else
#define TABLE_PARAMETER(name, bytes) table_of<bytes> name
#define TABLE_POINTER(name, offset)                                                                \
    (any_pointer{(char *)__builtin_amdgcn_kernarg_segment_ptr() + offset})
#endif

BV_INLINE int thread_in_group(void) { return (int)threadIdx.x; }
BV_INLINE int64_t group_index(void) { return blockIdx.x; }
BV_INLINE int64_t group_count(void) { return gridDim.x; }
BV_INLINE void sync_group(void) { __syncthreads(); }

BV_INLINE void sync_wave(void) {
#ifdef __AMDGCN__
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
    __syncwarp();
#endif
}

BV_INLINE int count_bits(uint32_t bits) { return (int)__popc(bits); }
BV_INLINE void add_local(uint32_t *to, uint32_t n) { atomicAdd(to, n); }
BV_INLINE uint32_t fetch_add(uint32_t *to, uint32_t n) { return atomicAdd(to, n); }

BV_INLINE void raise_to(uint32_t *to, uint32_t n) { atomicMax(to, n); }
BV_INLINE void add_wide(uint64_t *to, uint64_t n) {
    atomicAdd((unsigned long long *)to, (unsigned long long)n);
}
BV_INLINE void set_bits(uint64_t *to, uint32_t bits) {
    atomicOr((unsigned long long *)to, (unsigned long long)bits);
}

#ifdef __CUDA_ARCH__ /* cuda_fp16.h is not part of NVRTC */
BV_INLINE float from_f16(uint16_t bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
BV_INLINE uint16_t to_f16(float x) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#else
BV_INLINE float from_f16(uint16_t bits) { return (float)__builtin_bit_cast(_Float16, bits); }
BV_INLINE uint16_t to_f16(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
#endif

BV_INLINE uint32_t read_lane(uint32_t value, int lane, uint32_t *exchange) {
#ifdef __CUDACC_RTC__
    return __shfl_sync(0xffffffffU, value, lane & (WAVE - 1));
#else
    return __shfl(value, lane & (WAVE - 1));
#endif
}

#endif
// NOLINTEND(bugprone-macro-parentheses)

#include "core/integers.h"

/* sync_group and read_lane must be reached by every thread of the group. read_lane gives the
 * `value` of that lane of the thread's wave, and needs THREADS words of `exchange` where the
 * hardware has no shuffle. sync_wave must be reached by every thread of the wave, and orders their
 * use of memory. A kernel that calls it is launched with bv_gpu_group_of_waves. */

/* What follows from the result is computed here, and not kept in registers from before a loop. */
BV_INLINE int afresh(int x) {
#ifdef __CUDA_ARCH__
    asm volatile("" : "+r"(x));
#endif
    return x;
}

BV_INLINE int lane_in_wave(void) { return thread_in_group() & (WAVE - 1); }
BV_INLINE int64_t thread_index(void) { return group_index() * THREADS + thread_in_group(); }
BV_INLINE int64_t thread_count(void) { return group_count() * THREADS; }
BV_INLINE int64_t wave_count(void) { return group_count() * (THREADS / WAVE); }
BV_INLINE int64_t wave_index(void) {
    return group_index() * (THREADS / WAVE) + (THREADS > WAVE ? thread_in_group() / WAVE : 0);
}

#endif
