/* The back ends and their devices, which belong to the process. */
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "gpu/driver.h"
#include "os/process.h"

typedef struct backend {
    const bv_driver *driver;
    bv_mutex lock;
    _Atomic unsigned begun; /* 1 + the fork epoch in which it began to start */
    _Atomic bool started;
    int count;
    bv_gpu *gpus;
    char reason[BV_REASON_SIZE]; /* for a count of 0 */
} backend;

static backend backends[] = {
    {.driver = &bv_cuda_driver}, {.driver = &bv_hip_driver}, {.driver = &bv_opencl_driver}};

int32_t bevel_gpu_backend(int32_t index) {
    return index >= 0 && index < BV_COUNT(backends) ? backends[index].driver->type : 0;
}

static backend *backend_of(int32_t type) {
    for (int i = 0; i < BV_COUNT(backends); i++)
        if (backends[i].driver->type == type)
            return &backends[i];
    return NULL;
}

static bool began_in_a_parent(const backend *b) {
    return b->begun && b->begun != 1 + bv_fork_epoch();
}

bool bv_is_inherited(const bv_gpu *gpu) { return began_in_a_parent(backend_of(gpu->device.type)); }

bv_gpu *bv_next_open_gpu(const bv_gpu *previous) {
    backend *b = previous ? backend_of(previous->device.type) : backends;
    for (int id = previous ? previous->device.id + 1 : 0; b < backends + BV_COUNT(backends);
         b++, id = 0)
        for (; b->started && !began_in_a_parent(b) && id < b->count; id++)
            if (b->gpus[id].is_open)
                return &b->gpus[id];
    return NULL;
}

/* A small grid makes every kernel loop over it, which tests want. */
static void cap_groups(bv_gpu *gpu) {
    const char *text = bv_os_variable("BEVEL_GPU_MAX_GROUPS");
    const int64_t cap = text ? strtoll(text, NULL, 10) : 0;
    if (cap > 0)
        gpu->info.most_groups = bv_min(gpu->info.most_groups, cap);
}

static bool mentions(const char *text, const char *name) {
    while (*text && strncasecmp(text, name, strlen(name)) != 0)
        text++;
    return *text;
}

static void start(backend *b) {
    const char *allowed = bv_os_variable("BEVEL_GPU");
    if (allowed && *allowed && !mentions(allowed, bevel_device_type_name(b->driver->type))) {
        snprintf(b->reason, sizeof b->reason, "BEVEL_GPU is '%.64s'", allowed);
        return;
    }
    const int count = b->driver->start(b->reason);
    if (count > 0 && !(b->gpus = calloc(count, sizeof *b->gpus)))
        snprintf(b->reason, sizeof b->reason, "out of host memory");
    for (int id = 0; id < count && b->gpus; id++) {
        bv_gpu *gpu = &b->gpus[id];
        gpu->driver = b->driver;
        gpu->device = (bevel_device){b->driver->type, id};
        gpu->info = bevel_gpu_no_info();
        gpu->info.model = gpu->model;
        gpu->lock = (bv_mutex){0};
        const bv_outcome outcome = b->driver->describe(gpu);
        if (outcome.failed) {
            snprintf(b->reason, sizeof b->reason, "%s failed for device %d with error %d: %s",
                     outcome.failed, id, outcome.code, outcome.words);
            return;
        }
        cap_groups(gpu);
        b->count = id + 1;
    }
}

static bevel_status started_backend(bevel_context *context, int32_t type, backend **found) {
    backend *b = *found = backend_of(type);
    if (!b)
        return BV_FAIL(context, BEVEL_ERROR_DEVICE, "%s is not a GPU that Bevel has a back end for",
                       bv_name_of((bevel_device){type, 0}).text);
    if (began_in_a_parent(b) && (!b->started || b->count > 0))
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "%s was started before fork(), which no driver survives: spawn the process "
                       "instead",
                       bevel_device_type_name(type));
    if (!b->started) {
        b->begun = 1 + bv_fork_epoch();
        bv_os_lock(&b->lock);
        if (!b->started)
            start(b);
        b->started = true;
        bv_os_unlock(&b->lock);
    }
    if (b->count > 0)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_DEVICE, "%s is not available: %s",
                   bevel_device_type_name(type), b->reason);
}

static bevel_status find_gpu(bevel_context *context, bevel_device device, bv_gpu **gpu) {
    backend *b;
    BV_TRY(started_backend(context, device.type, &b));
    if (device.id < 0 || device.id >= b->count)
        return BV_FAIL(context, BEVEL_ERROR_DEVICE, "there is no %s: the last is %s",
                       bv_name_of(device).text, bv_name_of(b->gpus[b->count - 1].device).text);
    *gpu = &b->gpus[device.id];
    return BEVEL_OK;
}

bevel_status bv_open_gpu(bevel_context *context, bevel_device device, bv_gpu **opened) {
    BV_TRY(find_gpu(context, device, opened));
    bv_gpu *gpu = *opened;
    if (gpu->is_open)
        return BEVEL_OK;
    bv_os_lock(&gpu->lock);
    const bv_outcome outcome = gpu->is_open ? BV_DONE : gpu->driver->open(gpu);
    gpu->is_open = !outcome.failed;
    bv_os_unlock(&gpu->lock);
    return bv_checked(context, gpu, outcome);
}

bevel_status bevel_gpu_count(bevel_context *context, int32_t type, int32_t *count) {
    backend *b;
    BV_CALL(context);
    BV_TRY(bv_require(context, count, "count"));
    *count = 0;
    BV_TRY(started_backend(context, type, &b));
    *count = b->count;
    return BEVEL_OK;
}

bevel_status bevel_gpu_describe(bevel_context *context, bevel_device device, bevel_gpu_info *info) {
    bevel_gpu_info given = bevel_gpu_no_info();
    bv_gpu *gpu;
    BV_CALL(context);
    BV_TRY(bv_require(context, info, "info"));
    BV_TRY(bv_read_options(context, info, "info", &given));
    BV_TRY(find_gpu(context, bv_plain_device(device), &gpu));
    memcpy(info, &gpu->info, given.size);
    info->size = given.size;
    return BEVEL_OK;
}

bevel_status bevel_device_named(bevel_context *context, const char *name, bevel_device *device) {
    BV_CALL(context);
    BV_TRY(bv_require(context, name, "name"));
    BV_TRY(bv_require(context, device, "device"));
    const size_t length = strcspn(name, ":");
    const char *number = name[length] ? name + length + 1 : "0";
    const size_t digits = strspn(number, "0123456789");
    for (int i = 0; i <= BV_COUNT(backends) && digits > 0 && digits < 9 && !number[digits]; i++) {
        const int32_t type = i < BV_COUNT(backends) ? bevel_gpu_backend(i) : BEVEL_DEVICE_CPU;
        const char *known = bevel_device_type_name(type);
        if (strlen(known) == length && strncmp(known, name, length) == 0) {
            *device = bv_plain_device((bevel_device){type, (int32_t)strtol(number, NULL, 10)});
            return BEVEL_OK;
        }
    }
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "device is '%.64s', expected a name such as cpu, cuda:0, hip:0 or opencl:0",
                   name);
}
