#include "trial.h"

/* Each table ends with a case without a name. */
extern const operator_case memory_cases[], quantized_cases[], quantized_layer_cases[],
    quantized_operator_cases[], deform_cases[], jagged_cases[], jagged_arithmetic_cases[],
    random_cases[], embedding_cases[], model_cases[], network_cases[], int8_linear_cases[],
    int8_conv_cases[];

const operator_case *case_at(int index) {
    static const operator_case *const families[] = {
        memory_cases,    quantized_cases, quantized_layer_cases,   quantized_operator_cases,
        deform_cases,    jagged_cases,    jagged_arithmetic_cases, random_cases,
        embedding_cases, model_cases,     network_cases,           int8_linear_cases,
        int8_conv_cases};
    for (int family = 0; family < COUNT(families); family++)
        for (const operator_case *c = families[family]; c->name; c++)
            if (index-- == 0)
                return c;
    return NULL;
}
