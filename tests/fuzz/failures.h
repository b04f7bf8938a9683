/* The linker sends the library's requests for resources through failures.c, which asks the test
 * whether each one fails. */
#ifndef BEVEL_TESTS_FAILURES_H
#define BEVEL_TESTS_FAILURES_H

#include <stdbool.h>
#include <stdint.h>

/* SCRATCH is a piece of the context's stack, and STACK one of another: a graph's or a plan's. */
typedef enum need { ALLOCATION, SCRATCH, STACK, MAPPING, THREAD, NEEDS } need;

/* The test defines it. `filled` is the bytes of a piece of a stack, or 0 for scratch that is not
 * zeroed and so may stay untouched. */
bool fails(need request, int64_t filled);

/* A leaked descriptor would change this. */
int sum_of_free_descriptors(void);

#endif
