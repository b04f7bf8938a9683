/* What the tests of a back end's host side share. They run against its driver's double. */
#pragma once

#include "../../c/support.h"
#include "../double/controls.h"
#include "gpu/gpu.h"

enum { COUNT = 1000 };

extern bevel_device roomy, cramped;
extern const bevel_device host;
extern controls *driver;

#define ON(device, data, dtype, ...)                                                               \
    ((bevel_tensor[]){bevel_dense_on(device, data, dtype, BV_COUNT(((int64_t[]){__VA_ARGS__})),    \
                                     (int64_t[]){__VA_ARGS__})})
#define STREAM(number) ((void *)(number)) // NOLINT(performance-no-int-to-ptr)

/* An operator as the families write them: out = x + 1, where a negative x is a fault. */
bevel_status add_one(bevel_context *context, const bevel_tensor *x, const bevel_tensor *out);
bevel_status add_one_as(bevel_context *context, const bevel_tensor *x, const bevel_tensor *out,
                        bv_launch launch);

/* COUNT numbers on a device, from 0. */
typedef struct numbers {
    bevel_buffer *buffer;
    bevel_tensor tensor;
} numbers;

numbers new_numbers(bevel_context *context, bevel_device device);
void set_element(bevel_context *context, numbers n, int index, int64_t value);
/* They count up from `first`. It destroys them. */
void expect_from(bevel_context *context, numbers n, int64_t first);

/* Of a child that does the work, or -1 if it is killed. */
int exit_status_of(int (*work)(int), int argument);

/* Each gives its number of failures. */
int test_startup(void);
int test_launches(void);
int test_streams(void);
int test_graphs(void);
int test_memory(void);
