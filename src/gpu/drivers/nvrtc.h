/* Which NVRTC compiles for a device, and to what. Both run while the back end starts. */
#ifndef BEVEL_GPU_NVRTC_H
#define BEVEL_GPU_NVRTC_H

#include "gpu/driver.h"

/* For a driver of that version, as 13000. False, with the reason, if there is no NVRTC. */
bool bv_nvrtc_start(int driver_version, char reason[BV_REASON_SIZE]);

/* As bv_vendor's choose_compiler. */
bv_outcome bv_nvrtc_choose(bv_gpu *gpu, int compute_capability);

#endif
