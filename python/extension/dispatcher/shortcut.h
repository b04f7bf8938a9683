#ifndef BEVEL_SHORTCUT_H
#define BEVEL_SHORTCUT_H

#include "request.h"

/* A Python function that runs the kernel of `op`, and passes what that does not serve to
 * `dispatch`. `defaults` is a tuple with an item for each argument. Unless it `counts`, a call
 * that it serves is not added to those of `op`. NULL with an exception. */
PyObject *shortcut_to(served_operator *op, PyObject *defaults, PyObject *dispatch, bool counts);

#endif
