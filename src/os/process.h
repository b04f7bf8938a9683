/* The process and the processors that it runs on. */
#pragma once

#include "os/error.h"

int64_t bv_os_process_id(void);

/* The processors that this process can keep busy: its affinity mask, cut to its cgroup's quota. */
int bv_os_usable_cpus(void);

/* The processor that runs this thread, or -1 if that is unknown. */
int bv_os_current_cpu(void);

/* Moves this thread to any other processor that it may use. It is not pinned there. */
void bv_os_leave_cpu(int cpu);

typedef struct bv_arm_features {
    bool dot_product, i8mm;
} bv_arm_features;

bv_arm_features bv_os_arm_features(void);
