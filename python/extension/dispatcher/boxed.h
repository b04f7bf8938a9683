/* Calls that come straight from torch's own stack of boxed values. The stable C interface allocates
 * a handle for each argument, and moves the tensors out of lists that their caller still uses. This
 * way borrows them instead. It depends on the layout of C++ classes, so it is open only under the
 * versions of torch whose headers boxed.c was checked against. */
#ifndef BEVEL_BOXED_H
#define BEVEL_BOXED_H

#include <stdbool.h>

struct served_operator;
struct ivalue_vector;

/* For torch_abi_load. */
void boxed_load(void *library);

/* Whether `op` can be called so. */
bool boxed_is_possible(const struct served_operator *op);
/* Adds the kernel of such an operator to a library of the stable interface. */
void boxed_add_kernel(void *library, const struct served_operator *op);
/* As request_serve. */
void boxed_serve(struct served_operator *op, struct ivalue_vector *stack);

#endif
