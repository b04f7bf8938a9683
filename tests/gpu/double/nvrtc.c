/* The NVRTC of CUDA MAJOR, under NVIDIA's own declarations. */
#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

#if MAJOR == 13
static const int architectures[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};
#else
static const int architectures[] = {50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90};
#endif
enum { ARCHITECTURE_COUNT = sizeof architectures / sizeof *architectures };

static int compile(program *p, int count, const char *const *options) {
    const char *target = target_among(count, options);
    double_controls.last_compiler = MAJOR;
    for (int i = 0; target && i < ARCHITECTURE_COUNT; i++)
        if (strtol(strchr(target, '_') + 1, NULL, 10) == architectures[i])
            return compile_program(p, count, options);
    return NVRTC_ERROR_INVALID_OPTION;
}

/* The real one gives no machine code for a virtual architecture. */
static int code_of(nvrtcProgram prog, bool as_ptx, size_t *size, char *bytes) {
    const program *p = (program *)prog;
    return is_ptx(p) == as_ptx ? program_binary(p, size, bytes) : INVALID_VALUE;
}

const char *nvrtcGetErrorString(nvrtcResult result) { return describe_error(result); }
nvrtcResult nvrtcVersion(int *major, int *minor) { SERVE((*major = MAJOR, *minor = 0)); }
nvrtcResult nvrtcCreateProgram(nvrtcProgram *prog, const char *src, const char *name,
                               int numHeaders, const char *const *headers,
                               const char *const *includeNames) {
    SERVE(create_program((program **)prog, src));
}
nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char *const *options) {
    SERVE(compile((program *)prog, numOptions, options));
}
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t *logSizeRet) {
    SERVE(program_log((program *)prog, logSizeRet, NULL));
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char *log) {
    SERVE(program_log((program *)prog, NULL, log));
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t *cubinSizeRet) {
    SERVE(code_of(prog, false, cubinSizeRet, NULL));
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char *cubin) {
    SERVE(code_of(prog, false, NULL, cubin));
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram *prog) { SERVE(destroy_program((program **)prog)); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram prog, size_t *ptxSizeRet) {
    SERVE(code_of(prog, true, ptxSizeRet, NULL));
}
nvrtcResult nvrtcGetPTX(nvrtcProgram prog, char *ptx) { SERVE(code_of(prog, true, NULL, ptx)); }
nvrtcResult nvrtcGetNumSupportedArchs(int *numArchs) { SERVE((*numArchs = ARCHITECTURE_COUNT, 0)); }
nvrtcResult nvrtcGetSupportedArchs(int *supportedArchs) {
    SERVE((memcpy(supportedArchs, architectures, sizeof architectures), 0));
}
