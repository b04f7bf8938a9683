/* Calls that come straight from torch's own stack of boxed values. The stable C interface allocates
 * a handle for each argument, and moves the tensors out of lists that their caller still uses. This
 * way borrows them instead. It depends on the layout of C++ classes, so it is open only under the
 * versions of torch whose headers boxed.c was checked against. */
#ifndef BEVEL_BOXED_H
#define BEVEL_BOXED_H

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

struct served_operator;
struct ivalue_vector;

/* For torch_abi_load. */
void boxed_load(void *library);
bool boxed_is_loaded(void);

/* A handle that lasts as long as the torch.Tensor does. 0 for any other object, or if not loaded.
 */
uint64_t boxed_tensor_in(PyObject *object);

/* Whether `op` can be called so. */
bool boxed_is_possible(const struct served_operator *op);
/* Adds the kernel of such an operator to a library of the stable interface. */
void boxed_add_kernel(void *library, const struct served_operator *op);
/* As request_serve. */
void boxed_serve(struct served_operator *op, struct ivalue_vector *stack);

#endif
