#include "os/process.h"

#include <sys/param.h>
#include <sys/sysctl.h>

/* 0 if the system has no such name. */
static int system_number(const char *name) {
    int value;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 ? value : 0;
}

/* The performance cores, since a call ends with its slowest task. */
int bv_os_usable_cpus(void) {
    const int fast = system_number("hw.perflevel0.logicalcpu");
    return fast > 0 ? fast : MAX(system_number("hw.activecpu"), 1);
}

bv_arm_features bv_os_arm_features(void) {
    return (bv_arm_features){.dot_product = system_number("hw.optional.arm.FEAT_DotProd"),
                             .i8mm = system_number("hw.optional.arm.FEAT_I8MM")};
}
