// Holds Bevel's own declarations of the drivers against the vendors' headers. Compiling is the
// test.
#include <cuda.h>
#include <nvrtc.h>

#include <CL/cl.h>
#include <CL/cl_ext.h>
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <type_traits>

#include "bevel/gpu.h"
#include "gpu/drivers/cuda_hip_api.h"
#include "gpu/drivers/opencl_api.h"

// NOLINTBEGIN(bugprone-sizeof-expression): the sizes of pointers are meant
template <class type> constexpr unsigned long size_of() {
    if constexpr (std::is_void_v<type> || std::is_function_v<type>)
        return 0;
    else
        return sizeof(type);
}

// Both go in the same register. Where ours points at a number or a pointer, theirs does too.
template <class ours, class theirs> constexpr bool passes_as() {
    using target = std::remove_pointer_t<ours>;
    if constexpr (sizeof(ours) != sizeof(theirs) || !std::is_scalar_v<theirs> ||
                  std::is_floating_point_v<theirs>)
        return false;
    else if constexpr (std::is_pointer_v<ours> && !std::is_void_v<target>)
        return std::is_pointer_v<theirs> &&
               size_of<target>() == size_of<std::remove_pointer_t<theirs>>();
    else
        return std::is_pointer_v<ours> || !std::is_pointer_v<theirs>;
}

// NOLINTEND(bugprone-sizeof-expression)

template <class our_result, class... ours, class their_result, class... theirs>
constexpr bool matches(our_result (*)(ours...), their_result (*)(theirs...)) {
    if constexpr (sizeof...(ours) == sizeof...(theirs))
        return passes_as<our_result, their_result>() && (passes_as<ours, theirs>() && ...);
    else
        return false;
}

static_assert(!matches(static_cast<int (*)(void **, int)>(nullptr), cuMemAlloc_v2));
static_assert(!matches(static_cast<int (*)(int *, size_t)>(nullptr), cuMemAlloc_v2));
static_assert(!matches(static_cast<int (*)(void **)>(nullptr), cuMemAlloc_v2));

// NOLINTBEGIN(bugprone-macro-parentheses): these paste declarations
#define CHECK_ONE(name, result, parameters)                                                        \
    static_assert(matches(static_cast<result(*) parameters>(nullptr), name), #name);
// NOLINTEND(bugprone-macro-parentheses)
#define CHECK_TWINS(field, cuda, hip, parameters)                                                  \
    CHECK_ONE(cuda, int, parameters) CHECK_ONE(hip, int, parameters)

BV_DRIVER_FUNCTIONS(CHECK_TWINS)
BV_COMPILER_FUNCTIONS(CHECK_TWINS)
BV_CUDA_FUNCTIONS(CHECK_ONE)
BV_NVRTC_FUNCTIONS(CHECK_ONE)
BV_HIP_FUNCTIONS(CHECK_ONE)
BV_HIPRTC_FUNCTIONS(CHECK_ONE)
BV_OPENCL_FUNCTIONS(CHECK_ONE)

template <class type> constexpr long as_number(type value) {
    if constexpr (std::is_pointer_v<type>)
        return 0;
    else
        return value;
}

// The markers of a launch's parameters are pointers, which only the doubles can compare.
#define CHECK_VALUE(name, value)                                                                   \
    static_assert(std::is_pointer_v<decltype(name)> || as_number(name) == (value), #name);
#define CHECK_VALUES(field, cuda, cuda_value, hip, hip_value)                                      \
    CHECK_VALUE(cuda, cuda_value) CHECK_VALUE(hip, hip_value)

BV_DRIVER_CONSTANTS(CHECK_VALUES)
BV_CUDA_CONSTANTS(CHECK_VALUE)
BV_OPENCL_CONSTANTS(CHECK_VALUE)
BV_OPENCL_ERRORS(CHECK_VALUE)

static_assert(offsetof(hipDeviceProp_t, gcnArchName) == BV_HIP_ARCHITECTURE_AT);
static_assert(sizeof(hipDeviceProp_t) <= BV_HIP_PROPERTIES_ROOM);

#define CHECK_ADVICE(ours, cuda, hip) CHECK_VALUE(cuda, ours) CHECK_VALUE(hip, ours)

CHECK_ADVICE(BEVEL_ADVISE_READ_MOSTLY, CU_MEM_ADVISE_SET_READ_MOSTLY, hipMemAdviseSetReadMostly)
CHECK_ADVICE(BEVEL_ADVISE_NOT_READ_MOSTLY, CU_MEM_ADVISE_UNSET_READ_MOSTLY,
             hipMemAdviseUnsetReadMostly)
CHECK_ADVICE(BEVEL_ADVISE_PREFERRED, CU_MEM_ADVISE_SET_PREFERRED_LOCATION,
             hipMemAdviseSetPreferredLocation)
CHECK_ADVICE(BEVEL_ADVISE_NOT_PREFERRED, CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION,
             hipMemAdviseUnsetPreferredLocation)
CHECK_ADVICE(BEVEL_ADVISE_ACCESSED_BY, CU_MEM_ADVISE_SET_ACCESSED_BY, hipMemAdviseSetAccessedBy)
CHECK_ADVICE(BEVEL_ADVISE_NOT_ACCESSED_BY, CU_MEM_ADVISE_UNSET_ACCESSED_BY,
             hipMemAdviseUnsetAccessedBy)
