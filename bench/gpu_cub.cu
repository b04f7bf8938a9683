// CUB's segmented sum, as a peer for gpu.py. Without `scratch` it only sets `bytes`.
#include <cub/device/device_segmented_reduce.cuh>

extern "C" int segmented_sum(void *scratch, size_t *bytes, const float *values, const int *offsets,
                             int segments, float *sums, cudaStream_t stream) {
    return cub::DeviceSegmentedReduce::Sum(scratch, *bytes, values, sums, segments, offsets,
                                           offsets + 1, stream);
}
