#include "deform/gpu/tensor_cores.h"

#include "gpu_sources/deform_tensor_cores.h"
#include "os/process.h"

enum { LOCAL_BYTES = 2 * BV_TENSOR_STAGE_CHUNKS * 16 };

bool bv_gpu_has_tensor_cores(const bevel_context *context) {
    if (bv_gpu_local_bytes(context) < LOCAL_BYTES ||
        bv_gpu_info(context)->most_threads < BV_TENSOR_THREADS)
        return false;
    if (bv_gpu_compute_capability(context) >= 80)
        return true;
    const char *emulates = bv_os_variable("BEVEL_GPU_EMULATE_TENSOR_CORES");
    return emulates && *emulates == '1';
}

bevel_status bv_multiply_on_tensor_cores(bevel_context *context, int product,
                                         const bv_gpu_sampler *sampler, const bv_deform_product *p,
                                         const void *first, const void *second, const float *bias,
                                         void *result, bv_product_result to, int64_t tiles) {
    const bv_type type = sampler->image.shape.type;
    return bv_gpu_launch(
        context,
        &(bv_launch){
            bv_deform_tensor_cores_source,
            "deform_tensor_product",
            {{"PRODUCT", product},
             {"TF32", type == BV_F32},
             {"BF16", type == BV_BF16},
             {"A_BY_ROWS", product != BV_WEIGHT_GRADIENT},
             {"B_BY_ROWS", product != BV_CONV_OUTPUT}},
            .threads = BV_TENSOR_THREADS,
            .fewest_threads = BV_TENSOR_THREADS,
            .resident_groups = 2,
            .local_bytes = LOCAL_BYTES,
            .groups = tiles,
            .arguments = {bv_pointer(first), bv_pointer(second), bv_pointer(sampler->samples),
                          bv_record(bv_sample_layout, &sampler->sampling),
                          bv_record(bv_deform_product, p), bv_pointer(bias), bv_pointer(result),
                          bv_record(bv_product_result, &to), bv_integer(tiles)}});
}
