// Compiles PROGRAM, in the dialect of CUDA or HIP, for the host. It includes no library's headers,
// as a run-time compiler has none.
#include "kernel.h"

static const scheduler *now;
static const char *parameters;

// NOLINTBEGIN(bugprone-reserved-identifier): the vendors' names
struct coordinate {
    unsigned x;
};
#define threadIdx (coordinate{now->thread})
#define blockIdx (coordinate{now->group})
#define gridDim (coordinate{now->groups})

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __grid_constant__
#define __builtin_amdgcn_kernarg_segment_ptr() parameters
#define __shared__ static __attribute__((section("shared")))
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared[] __attribute__((weak, visibility("hidden")));

template <class lane> struct alignas(2 * sizeof(lane)) two_of { lane x, y; };
template <class lane> struct alignas(4 * sizeof(lane)) four_of { lane x, y, z, w; };
using float2 = two_of<float>;
using float4 = four_of<float>;
using uint2 = two_of<unsigned>;
using uint4 = four_of<unsigned>;
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

extern "C" {
float fabsf(float), floorf(float), fmaf(float, float, float), fmaxf(float, float),
    fminf(float, float), rintf(float), sqrtf(float);
double fabs(double), floor(double), fma(double, double, double), rint(double), sqrt(double);
}

inline void __syncthreads() { now->sync_group(); }
inline unsigned __shfl(unsigned value, int lane) { return now->shuffle(value, lane); }
inline unsigned __shfl_sync(unsigned mask, unsigned value, int lane) { return __shfl(value, lane); }
inline void __syncwarp() { now->shuffle(0, 0); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned)((unsigned long)a * b >> 32); }

// NOLINTEND(bugprone-reserved-identifier)

// One thread runs at a time.
template <class word> word atomicAdd(word *to, word n) { return (*to += n) - n; }
template <class word> void atomicOr(word *to, word n) { *to |= n; }
template <class word> void atomicMax(word *to, word n) { *to = *to > n ? *to : n; }

#include PROGRAM

template <class type> constexpr unsigned long advance(unsigned long &end) {
    end = (end + alignof(type) - 1) / alignof(type) * alignof(type) + sizeof(type);
    return end - sizeof(type);
}

template <class... types> constexpr unsigned long bytes_of(void (*)(types...)) {
    unsigned long end = 0;
    (advance<types>(end), ...);
    return end;
}

// Braces evaluate their arguments from left to right.
struct in_order {
    template <class... types> explicit in_order(void (*entry)(types...), const types &...values) {
        entry(values...);
    }
};

template <class... types> void unpack(void (*entry)(types...), const char *packed) {
    unsigned long end = 0;
    in_order{entry, *reinterpret_cast<const types *>(packed + advance<types>(end))...};
}

static void run(const scheduler *s, const char *packed) {
    now = s;
    parameters = packed;
    unpack(bevel_entry, packed);
}

extern "C" const kernel double_kernel = {run, bytes_of(bevel_entry), THREADS, __start_shared,
                                         __stop_shared};
