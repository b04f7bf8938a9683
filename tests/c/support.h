#ifndef BEVEL_TESTS_SUPPORT_H
#define BEVEL_TESTS_SUPPORT_H

/* cmocka.h needs these first. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bevel/bevel.h"
#include "system.h"

/* A pointer to a dense view of `data`, with the sizes listed. */
#define TENSOR(data, dtype, ...)                                                                   \
    ((bevel_tensor[]){bevel_dense(data, dtype, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), \
                                  (int64_t[]){__VA_ARGS__})})
#define PER_TENSOR(scale, zero_point) ((bevel_quantization[]){bevel_per_tensor(scale, zero_point)})

#define assert_ok(call) assert_int_equal(call, BEVEL_OK)

/* The call gives `status`, and a message that holds `words`. */
#define assert_refused(context, call, status, words)                                               \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        if (!strstr(bevel_context_message(context), words))                                        \
            fail_msg("'%s' does not hold '%s'", bevel_context_message(context), words);            \
    } while (0)

static inline bevel_context *new_context(const char *isa, int32_t threads) {
    bevel_context_options options = bevel_context_defaults();
    options.isa = isa;
    options.threads = threads;
    bevel_context *context = NULL;
    assert_ok(bevel_context_create(&options, &context));
    return context;
}

/* Give a group's tests a context as their state. */
static inline int open_group(void **state) {
    *state = new_context(NULL, 2);
    return 0;
}

static inline int close_group(void **state) {
    bevel_context_destroy(*state);
    return 0;
}

static inline int remove_entry(const char *path, const struct stat *status, int kind,
                               struct FTW *place) {
    return kind == FTW_DP ? rmdir(path) : remove(path);
}

/* Runs a group in a temporary working folder, so that tests may leave files there. */
#define RUN_TESTS(tests, open, close)                                                              \
    run_in_temporary_folder(tests, sizeof(tests) / sizeof *(tests), open, close)

static inline int run_in_temporary_folder(const struct CMUnitTest *tests, size_t count,
                                          CMFixtureFunction open, CMFixtureFunction close) {
    char folder[LONGEST_PATH];
    if (!make_temporary_folder(folder) || chdir(folder) != 0) {
        perror(folder);
        return EXIT_FAILURE;
    }
    const int failures = _cmocka_run_group_tests("tests", tests, count, open, close);
    const bool is_removed =
        chdir("/") == 0 && nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0;
    return is_removed ? failures : EXIT_FAILURE;
}

#endif
