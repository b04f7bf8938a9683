#include <dlpack/dlpack.h>

#include "support.h"

#define assert_same_field(ours, theirs)                                                            \
    assert_int_equal(offsetof(bevel_tensor, ours), offsetof(DLTensor, theirs))

static void a_tensor_is_laid_out_as_dlpack(void **state) {
    assert_int_equal(sizeof(bevel_tensor), sizeof(DLTensor));
    assert_same_field(data, data);
    assert_same_field(device.type, device.device_type);
    assert_same_field(device.id, device.device_id);
    assert_same_field(ndim, ndim);
    assert_same_field(dtype.code, dtype.code);
    assert_same_field(dtype.bits, dtype.bits);
    assert_same_field(dtype.lanes, dtype.lanes);
    assert_same_field(shape, shape);
    assert_same_field(strides, strides);
    assert_same_field(byte_offset, byte_offset);
    const int ours[] = {BEVEL_DEVICE_CPU, BEVEL_CODE_INT, BEVEL_CODE_UINT, BEVEL_CODE_FLOAT,
                        BEVEL_CODE_BFLOAT};
    const int theirs[] = {kDLCPU, kDLInt, kDLUInt, kDLFloat, kDLBfloat};
    assert_memory_equal(ours, theirs, sizeof ours);
}

static void bad_tensors_are_refused_before_anything_is_written(void **state) {
    bevel_context *context = *state;
    float values[6] = {0};
    uint8_t codes[6] = {9, 9, 9, 9, 9, 9};
    const bevel_tensor *good = TENSOR(values, BEVEL_FLOAT32, 2, 3);
    const struct {
        bevel_tensor x;
        bevel_status status;
        const char *words;
    } cases[] = {
        {*TENSOR(values, BEVEL_INT32, 2, 3), BEVEL_ERROR_TYPE,
         "x has type int32, expected float32, float64, float16 or bfloat16"},
        {*TENSOR(values, ((bevel_dtype){BEVEL_CODE_FLOAT, 32, 4}), 2, 3), BEVEL_ERROR_TYPE,
         "float32x4"},
        {*TENSOR(values, BEVEL_FLOAT32, 2, 2), BEVEL_ERROR_VALUE,
         "out has shape [2, 3], expected [2, 2]"},
        {*TENSOR(values, BEVEL_FLOAT32, 6), BEVEL_ERROR_VALUE, "expected 1 dimension"},
        {*TENSOR(values, BEVEL_FLOAT32, 2, -3), BEVEL_ERROR_VALUE, "size -3 in dimension 1"},
        {*TENSOR(values, BEVEL_FLOAT32, INT64_MAX, 4), BEVEL_ERROR_OVERFLOW, "overflows"},
        {*TENSOR(values, BEVEL_FLOAT32, 0, INT64_MAX, INT64_MAX), BEVEL_ERROR_OVERFLOW,
         "overflows"},
        {*TENSOR(NULL, BEVEL_FLOAT32, 2, 3), BEVEL_ERROR_VALUE, "x.data is NULL"},
        {bevel_dense(values, BEVEL_FLOAT32, 2, NULL), BEVEL_ERROR_VALUE, "x.shape is NULL"},
        {bevel_dense(values, BEVEL_FLOAT32, 17, good->shape), BEVEL_ERROR_VALUE, "17 dimensions"},
        {{values, good->device, 2, BEVEL_FLOAT32, good->shape, (int64_t[]){INT64_MIN, 1}, 0},
         BEVEL_ERROR_OVERFLOW,
         "stride"},
    };
    bevel_tensor *out = TENSOR(codes, BEVEL_UINT8, 2, 3);
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++)
        assert_refused(context, bevel_quantize(context, &cases[i].x, PER_TENSOR(1, 0), out),
                       cases[i].status, cases[i].words);
    assert_refused(context, bevel_quantize(context, NULL, PER_TENSOR(1, 0), out), BEVEL_ERROR_VALUE,
                   "x is NULL");
    out->device.type = kDLCUDA;
    assert_refused(context, bevel_quantize(context, good, PER_TENSOR(1, 0), out),
                   BEVEL_ERROR_DEVICE, "out is on cuda:0, but x is on the CPU");
    out->device = good->device;
    out->strides = (int64_t[]){1, 1};
    assert_refused(context, bevel_quantize(context, good, PER_TENSOR(1, 0), out), BEVEL_ERROR_VALUE,
                   "overlap");
    assert_memory_equal(codes, "\t\t\t\t\t\t", sizeof codes);

    out->strides = NULL;
    assert_ok(bevel_quantize(context, good, PER_TENSOR(1, 0), out));
    assert_string_equal(bevel_context_message(context), "");
}

static void strides_and_offsets_are_followed(void **state) {
    const float values[] = {0, 1, 2, 3, 4, 5};
    char unaligned[sizeof values + 1];
    memcpy(unaligned + 1, values, sizeof values);
    bevel_tensor *x = TENSOR(unaligned, BEVEL_FLOAT32, 3, 2);
    x->byte_offset = 1 + 2 * sizeof(float);
    x->strides = (int64_t[]){-1, 3};
    uint8_t codes[9] = {9, 9, 9, 9, 9, 9, 9, 9, 9};
    bevel_tensor *out = TENSOR(codes, BEVEL_UINT8, 3, 2);
    out->strides = (int64_t[]){3, 2};
    assert_ok(bevel_quantize(*state, x, PER_TENSOR(1, 0), out));
    assert_memory_equal(codes, ((uint8_t[]){2, 9, 5, 1, 9, 4, 0, 9, 3}), sizeof codes);
}

static void an_output_may_overlap_its_input(void **state) {
    enum { COUNT = 100000 };
    static float memory[COUNT];
    for (int i = 0; i < COUNT; i++)
        ((uint8_t *)memory)[i] = (uint8_t)i;
    assert_ok(bevel_dequantize(*state, TENSOR(memory, BEVEL_UINT8, COUNT), PER_TENSOR(1, 0),
                               TENSOR(memory, BEVEL_FLOAT32, COUNT)));
    for (int i = 0; i < COUNT; i++)
        assert_int_equal((int)memory[i], i % 256);
}

static void an_empty_tensor_needs_no_memory(void **state) {
    assert_ok(bevel_quantize(*state, TENSOR(NULL, BEVEL_FLOAT16, 3, 0), PER_TENSOR(1, 0),
                             TENSOR(NULL, BEVEL_INT8, 3, 0)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tensor_is_laid_out_as_dlpack),
        cmocka_unit_test(bad_tensors_are_refused_before_anything_is_written),
        cmocka_unit_test(strides_and_offsets_are_followed),
        cmocka_unit_test(an_output_may_overlap_its_input),
        cmocka_unit_test(an_empty_tensor_needs_no_memory),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
