#include "core/device.h"

#include <stdio.h>

#include "bevel/gpu.h"
#include "core/context.h"

const char *bevel_device_type_name(int32_t type) {
    return type == BEVEL_DEVICE_CPU      ? "cpu"
           : type == BEVEL_DEVICE_CUDA   ? "cuda"
           : type == BEVEL_DEVICE_HIP    ? "hip"
           : type == BEVEL_DEVICE_OPENCL ? "opencl"
                                         : NULL;
}

bv_device_name bv_name_of(bevel_device device) {
    bv_device_name name = {"the CPU"};
    if (!bevel_device_type_name(device.type))
        snprintf(name.text, sizeof name.text, "a device of DLPack type %d", device.type);
    else if (device.type != BEVEL_DEVICE_CPU)
        snprintf(name.text, sizeof name.text, "%s:%d", bevel_device_type_name(device.type),
                 device.id);
    return name;
}

bevel_status bv_place_view(bevel_context *context, bevel_device device, bool host_will_do,
                           bv_view *view) {
    const bv_call *call = context->call;
    const bevel_device host = {BEVEL_DEVICE_CPU, 0}, here = call->gpu ? call->gpu->device : host;
    device = bv_plain_device(device);
    view->on_gpu = device.type != BEVEL_DEVICE_CPU;
    if (!view->on_gpu && (!call->gpu || host_will_do))
        return BEVEL_OK;
    if (!call->leader)
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "%s is on %s, but this operator runs only on the CPU", view->name,
                       bv_name_of(device).text);
    if (call->gpu && (!view->on_gpu || bv_same_device(device, here))) {
        BV_TRY(call->gpu->locate(context, view));
        if (view->on_gpu)
            return BEVEL_OK;
    }
    return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                   "%s is on %s, but %s is on %s: move them to one device", view->name,
                   bv_name_of(device).text, call->leader, bv_name_of(here).text);
}
