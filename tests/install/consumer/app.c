/* Prints the product of [1, 2, 3] with two rows of int8 weights. It is valid as C and as C++. */
#include <bevel/bevel.h>
#include <stdio.h>

int main(void) {
    const int8_t codes[] = {2, 4, 6, -2, 0, 8};
    const float inputs[] = {1, 2, 3};
    float outputs[2];
    const int64_t weight_shape[] = {2, 3}, x_shape[] = {1, 3}, out_shape[] = {1, 2};
    const bevel_tensor weight = bevel_dense(codes, BEVEL_INT8, 2, weight_shape);
    const bevel_tensor x = bevel_dense(inputs, BEVEL_FLOAT32, 2, x_shape);
    const bevel_tensor out = bevel_dense(outputs, BEVEL_FLOAT32, 2, out_shape);
    const bevel_quantization halves = bevel_per_tensor(0.5f, 0);

    bevel_context *context = NULL;
    bevel_linear *linear = NULL;
    const bool failed = bevel_context_create(NULL, &context) ||
                        bevel_linear_create(context, &weight, &halves, NULL, &linear) ||
                        bevel_linear_dynamic(context, linear, &x, NULL, &out);
    if (failed)
        fprintf(stderr, "%s\n", bevel_context_message(context));
    else
        printf("%.2f %.2f\n", outputs[0], outputs[1]);
    bevel_linear_destroy(linear);
    bevel_context_destroy(context);
    return failed;
}
