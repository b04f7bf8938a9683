/* Seeded tensors for checks and benchmarks. They live until the fixture is cleared. */
#ifndef BEVEL_CLI_FIXTURE_H
#define BEVEL_CLI_FIXTURE_H

#include "cli.h"

enum { MOST_FIXTURE_TENSORS = 32 };

typedef struct fixture {
    uint64_t random_state;
    /* Which end of each tensor touches an unreadable page. */
    enum { GUARD_AFTER, GUARD_BEFORE } guard;
    int count;
    struct fixture_tensor {
        bevel_tensor tensor;
        int64_t shape[BEVEL_MAX_DIMS];
        char *mapping;
        size_t mapped;
    } tensors[MOST_FIXTURE_TENSORS];
} fixture;

/* The `ndim, shape` arguments for the sizes listed. */
#define SHAPE(...) COUNT(((int64_t[]){__VA_ARGS__})), ((const int64_t[]){__VA_ARGS__})

/* From `low` to `high`, both included. */
int64_t draw(fixture *f, int64_t low, int64_t high);
float draw_float(fixture *f, float low, float high);
bevel_dtype draw_index_type(fixture *f);
bevel_dtype draw_code_type(fixture *f);

/* Every byte is 0xa5. */
bevel_tensor *blank(fixture *f, bevel_dtype dtype, int ndim, const int64_t *shape);
bevel_tensor *blank_like(fixture *f, const bevel_tensor *like);
bevel_tensor *random_bytes(fixture *f, bevel_dtype dtype, int ndim, const int64_t *shape);
/* Bell-shaped about the middle code, like trained weights, and reaching both ends. */
bevel_tensor *random_weights(fixture *f, bevel_dtype dtype, int ndim, const int64_t *shape);
bevel_tensor *random_floats(fixture *f, float low, float high, int ndim, const int64_t *shape);

/* For int32, int64, float64, float32 and bfloat16, which set_value truncates to. */
double value_at(const bevel_tensor *tensor, int64_t i);
void set_value(const bevel_tensor *tensor, int64_t i, double value);

int64_t element_count(const bevel_tensor *tensor);
size_t byte_count(const bevel_tensor *tensor);

void clear_fixture(fixture *f);

#endif
