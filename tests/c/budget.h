/* An allocator that counts its blocks, and refuses one. */
#ifndef BEVEL_TESTS_BUDGET_H
#define BEVEL_TESTS_BUDGET_H

#include "support.h"

typedef struct budget {
    int left; /* before the refusal, and negative after it */
    int made, live;
} budget;

static inline void *allocate_from(void *user, size_t bytes) {
    budget *b = user;
    if (b->left-- == 0)
        return NULL;
    b->made++;
    b->live++;
    return allocate_aligned(bytes);
}

static inline void release_to(void *user, void *memory) {
    ((budget *)user)->live--;
    free_aligned(memory);
}

/* On two threads, with no limit until the test sets one. */
static inline bevel_context *counting_context(budget *b) {
    *b = (budget){.left = INT32_MAX};
    bevel_context_options options = bevel_context_defaults();
    options.threads = 2;
    options.allocator = &(bevel_allocator){allocate_from, release_to, b};
    bevel_context *context;
    assert_ok(bevel_context_create(&options, &context));
    return context;
}

#endif
