#include "gpu/drivers/nvrtc.h"

#include <stdio.h>

#include "gpu/drivers/cuda_hip.h"
#include "os/libraries.h"
#include "os/process.h"

#define AS_FIELD(name, result, parameters)                                                         \
    result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
#define AS_SYMBOL(field, cuda, hip, parameters) {#cuda, &n->to_cubin.call.field},
#define AS_OWN_SYMBOL(name, result, parameters) {#name, &n->name},
#define CALL(n, name, ...) bv_compiler_outcome(&(n)->to_cubin, #name, (n)->name(__VA_ARGS__))

enum { MOST_ARCHITECTURES = 128 };
/* __grid_constant__ and parameters past 4 KiB both need Volta, and these versions. */
enum { VOLTA = 70, WITH_GRID_CONSTANT = 11070, WITH_LARGE_PARAMETERS = 12010 };

typedef struct nvrtc {
    bool was_sought;
    int version; /* as the driver's; 0 if it is absent */
    bv_compiler to_cubin, to_ptx;
    BV_NVRTC_FUNCTIONS(AS_FIELD)
} nvrtc;

/* A driver takes code from its own major version and the one before. The first is whichever is
 * found first, and the other is loaded only for a device that the first does not know. */
static nvrtc first, other;
static int driver_version;

static void name_file(int major, char file[32]) {
    snprintf(file, 32, major == 11 ? "libnvrtc.so.%d.2" : "libnvrtc.so.%d", major);
}

static bool load(nvrtc *n, const char *const *files, char reason[BV_REASON_SIZE]) {
    const bv_symbol symbols[] = {BV_COMPILER_FUNCTIONS(AS_SYMBOL)
                                     BV_NVRTC_FUNCTIONS(AS_OWN_SYMBOL)};
    const char *home = bv_os_trusted_variable("CUDA_HOME");
    char folder[BV_PATH_SIZE], builtins[64];
    snprintf(folder, sizeof folder, "%s/lib64", home && *home ? home : "/usr/local/cuda");
    n->was_sought = true;
    if (!bv_load_library(files, folder, symbols, BV_COUNT(symbols), reason))
        return false;
    n->to_cubin.words = n->nvrtcGetErrorString;
    n->to_ptx = n->to_cubin;
    n->to_ptx.call.binary_size = n->nvrtcGetPTXSize;
    n->to_ptx.call.binary = n->nvrtcGetPTX;
    int major, minor;
    const bv_outcome outcome =
        bv_compiler_outcome(&n->to_cubin, bv_cuda.name.compiler_version,
                            n->to_cubin.call.compiler_version(&major, &minor));
    if (outcome.failed)
        return bv_explain_absence(outcome, reason);
    n->version = 1000 * major + 10 * minor;
    /* NVRTC opens this library by name alone, and so misses the one beside it unless that folder is
     * on the loader's path. If there is none, NVRTC's own message says so later. */
    void *function;
    memcpy((void *)&function, (void *)&n->nvrtcGetErrorString, sizeof function);
    snprintf(builtins, sizeof builtins, "libnvrtc-builtins.so.%d.%d", major, minor);
    bv_os_load_beside(function, builtins);
    return true;
}

bool bv_nvrtc_start(int version, char reason[BV_REASON_SIZE]) {
    char files[2][32];
    driver_version = version;
    name_file(version / 1000, files[0]);
    name_file(version / 1000 - 1, files[1]);
    return load(&first, (const char *[]){files[0], files[1], NULL}, reason);
}

static void seek_other(void) {
    char file[32], reason[BV_REASON_SIZE];
    const int major = driver_version / 1000;
    name_file(first.version / 1000 == major ? major - 1 : major, file);
    load(&other, (const char *[]){file, NULL}, reason);
}

/* The latest architecture that it knows, up to `most`; or 0. */
static bv_outcome find_latest(const nvrtc *n, int most, int *latest) {
    int count = 0, known[MOST_ARCHITECTURES];
    *latest = 0;
    if (n->version)
        BV_PASS_ON(CALL(n, nvrtcGetNumSupportedArchs, &count));
    if (count < 1 || count > MOST_ARCHITECTURES)
        return BV_DONE;
    BV_PASS_ON(CALL(n, nvrtcGetSupportedArchs, known));
    for (int i = 0; i < count; i++)
        if (known[i] <= most && known[i] > *latest)
            *latest = known[i];
    return BV_DONE;
}

static void adopt(bv_gpu *gpu, nvrtc *n, int architecture, bool as_ptx) {
    gpu->handle = as_ptx ? &n->to_ptx : &n->to_cubin;
    gpu->compute_capability = architecture;
    snprintf(gpu->target, sizeof gpu->target, "--gpu-architecture=%s_%d", as_ptx ? "compute" : "sm",
             architecture);
    gpu->most_parameter_bytes = architecture < VOLTA || n->version < WITH_GRID_CONSTANT ? 0
                                : bv_min(n->version, driver_version) < WITH_LARGE_PARAMETERS
                                    ? 4096
                                    : BV_MOST_PARAMETER_BYTES;
}

/* Machine code loads under any driver of the compiler's major version. PTX serves a GPU that is
 * newer than the compiler, but only under a driver that is no older. */
bv_outcome bv_nvrtc_choose(bv_gpu *gpu, int compute_capability) {
    nvrtc *const both[] = {&first, &other};
    for (int i = 0; i < BV_COUNT(both); i++) {
        int latest;
        if (!both[i]->was_sought)
            seek_other();
        BV_PASS_ON(find_latest(both[i], compute_capability, &latest));
        if (latest == compute_capability) {
            adopt(gpu, both[i], latest, false);
            break;
        }
        if (latest > gpu->compute_capability && both[i]->version <= driver_version)
            adopt(gpu, both[i], latest, true);
    }
    return BV_DONE;
}
