#include "fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A 64-bit linear congruential step, of which only the high bits are used. */
static uint32_t next_random(fixture *f) {
    f->random_state = f->random_state * UINT64_C(6364136223846793005) + 1442695040888963407U;
    const uint32_t high = (uint32_t)(f->random_state >> 32);
    return (high ^ high >> 15) * 0x2c1b3c6dU;
}

int64_t draw(fixture *f, int64_t low, int64_t high) {
    return low + (int64_t)((uint64_t)(high - low + 1) * next_random(f) >> 32);
}

float draw_float(fixture *f, float low, float high) {
    return low + (high - low) * (float)(next_random(f) >> 8) * 0x1p-24F;
}

bevel_dtype draw_index_type(fixture *f) { return draw(f, 0, 1) ? BEVEL_INT32 : BEVEL_INT64; }

bevel_dtype draw_code_type(fixture *f) { return draw(f, 0, 1) ? BEVEL_UINT8 : BEVEL_INT8; }

double value_at(const bevel_tensor *tensor, int64_t i) {
    if (tensor->dtype.code == BEVEL_CODE_INT)
        return tensor->dtype.bits == 64 ? (double)((const int64_t *)tensor->data)[i]
                                        : ((const int32_t *)tensor->data)[i];
    if (tensor->dtype.bits == 64)
        return ((const double *)tensor->data)[i];
    float value;
    const uint32_t bits = tensor->dtype.bits == 32
                              ? ((const uint32_t *)tensor->data)[i]
                              : (uint32_t)((const uint16_t *)tensor->data)[i] << 16;
    memcpy(&value, &bits, sizeof value);
    return value;
}

void set_value(const bevel_tensor *tensor, int64_t i, double value) {
    uint32_t bits;
    memcpy(&bits, &(float){(float)value}, sizeof bits);
    if (tensor->dtype.code == BEVEL_CODE_INT && tensor->dtype.bits == 64)
        ((int64_t *)tensor->data)[i] = (int64_t)value;
    else if (tensor->dtype.code == BEVEL_CODE_INT)
        ((int32_t *)tensor->data)[i] = (int32_t)value;
    else if (tensor->dtype.bits == 64)
        ((double *)tensor->data)[i] = value;
    else if (tensor->dtype.bits == 32)
        ((uint32_t *)tensor->data)[i] = bits;
    else
        ((uint16_t *)tensor->data)[i] = (uint16_t)(bits >> 16);
}

int64_t element_count(const bevel_tensor *tensor) {
    int64_t count = 1;
    for (int d = 0; d < tensor->ndim; d++)
        count *= tensor->shape[d];
    return count;
}

size_t byte_count(const bevel_tensor *tensor) {
    return (size_t)element_count(tensor) * tensor->dtype.bits / 8;
}

bevel_tensor *blank(fixture *f, bevel_dtype dtype, int ndim, const int64_t *shape) {
    struct fixture_tensor *next = &f->tensors[f->count++];
    memcpy(next->shape, shape, ndim * sizeof *shape);
    next->tensor = bevel_dense(NULL, dtype, ndim, next->shape);
    const size_t page = bevel_page_size(), bytes = byte_count(&next->tensor);
    const size_t usable = (bytes + page - 1) / page * page;
    next->mapped = usable + 2 * page;
    next->mapping = mmap(NULL, next->mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (next->mapping == MAP_FAILED ||
        (usable > 0 && mprotect(next->mapping + page, usable, PROT_READ | PROT_WRITE) != 0)) {
        perror("bevel: cannot map a tensor");
        exit(EXIT_FAILURE);
    }
    next->tensor.data = next->mapping + page + (f->guard == GUARD_AFTER ? usable - bytes : 0);
    memset(next->tensor.data, 0xa5, bytes);
    return &next->tensor;
}

bevel_tensor *blank_like(fixture *f, const bevel_tensor *like) {
    return blank(f, like->dtype, like->ndim, like->shape);
}

bevel_tensor *random_bytes(fixture *f, bevel_dtype dtype, int ndim, const int64_t *shape) {
    bevel_tensor *tensor = blank(f, dtype, ndim, shape);
    for (size_t i = 0, count = byte_count(tensor); i < count; i++)
        ((uint8_t *)tensor->data)[i] = (uint8_t)(next_random(f) >> 24);
    return tensor;
}

bevel_tensor *random_weights(fixture *f, bevel_dtype dtype, int ndim, const int64_t *shape) {
    bevel_tensor *tensor = blank(f, dtype, ndim, shape);
    for (size_t i = 0, count = byte_count(tensor); i < count; i++) {
        int64_t sum = 0;
        for (int term = 0; term < 4; term++)
            sum += draw(f, -34, 34);
        sum = sum < -128 ? -128 : sum > 127 ? 127 : sum;
        ((uint8_t *)tensor->data)[i] = (uint8_t)(dtype.code == BEVEL_CODE_UINT ? sum + 128 : sum);
    }
    return tensor;
}

bevel_tensor *random_floats(fixture *f, float low, float high, int ndim, const int64_t *shape) {
    bevel_tensor *tensor = blank(f, BEVEL_FLOAT32, ndim, shape);
    for (int64_t i = 0, count = element_count(tensor); i < count; i++)
        ((float *)tensor->data)[i] = draw_float(f, low, high);
    return tensor;
}

void clear_fixture(fixture *f) {
    for (; f->count > 0; f->count--)
        munmap(f->tensors[f->count - 1].mapping, f->tensors[f->count - 1].mapped);
}
