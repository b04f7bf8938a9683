#ifndef BEVEL_TESTS_PROMISE_H
#define BEVEL_TESTS_PROMISE_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* Aborts, which is what libFuzzer takes for a finding. */
#define PROMISE(condition) (void)((condition) || broken_promise(__FILE__, __LINE__, #condition))

static inline bool broken_promise(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: a promise is broken: %s\n", file, line, condition);
    abort();
}

#endif
