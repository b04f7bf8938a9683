#include "os/process.h"

#include <stdlib.h>

#include "os/windows/system.h"

int64_t bv_os_process_id(void) { return GetCurrentProcessId(); }

const char *bv_os_variable(const char *name) { return getenv(name); }

/* Those of one processor group, unless the process has spread over several and so has no mask. */
int bv_os_usable_cpus(void) {
    DWORD_PTR allowed, all;
    if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed)
        return __builtin_popcountll(allowed);
    return (int)max(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), 1);
}

bv_arm_features bv_os_arm_features(void) {
    enum { DOT_PRODUCT = 43 }; /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE */
    return (bv_arm_features){.dot_product = IsProcessorFeaturePresent(DOT_PRODUCT)};
}
