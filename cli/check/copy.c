/* bevel_copy between layouts, against a walk over the indices. */
#include <string.h>

#include "check.h"

/* A view of `memory` with its dimensions in any order and direction, at any byte. */
static bevel_tensor draw_layout(fixture *f, const bevel_tensor *like, int64_t *strides) {
    const bevel_tensor *memory = random_bytes(f, like->dtype, SHAPE(element_count(like) + 1));
    const int64_t size = like->dtype.bits / 8, first = draw(f, 0, like->ndim);
    bevel_tensor view = *like;
    view.data = (char *)memory->data + (draw(f, 0, 2) ? 0 : draw(f, 0, size));
    view.strides = strides;
    for (int64_t i = 0, stride = 1; i < like->ndim; i++) {
        const int64_t d = (first + i) % like->ndim;
        strides[d] = draw(f, 0, 1) ? stride : -stride;
        if (strides[d] < 0)
            view.data = (char *)view.data + stride * (like->shape[d] - 1) * size;
        stride *= like->shape[d];
    }
    return view;
}

static const char *element_at(const bevel_tensor *view, int64_t i) {
    int64_t offset = 0;
    for (int d = view->ndim - 1; d >= 0; i /= view->shape[d--])
        offset += i % view->shape[d] * view->strides[d];
    return (const char *)view->data + offset * (view->dtype.bits / 8);
}

static void check_copy(trial *t) {
    fixture *f = &t->data;
    const bevel_dtype types[] = {BEVEL_UINT8, BEVEL_FLOAT16, BEVEL_INT32, BEVEL_INT64};
    const int ndim = t->index % 3 ? (int)draw(f, 0, 3) : 7;
    int64_t shape[BEVEL_MAX_DIMS], from_strides[BEVEL_MAX_DIMS], to_strides[BEVEL_MAX_DIMS];
    for (int d = 0; d < ndim; d++)
        shape[d] = draw(f, 1, ndim > 3 ? 3 : 12);
    const bevel_tensor like = bevel_dense(NULL, types[t->index % COUNT(types)], ndim, shape);
    const bevel_tensor from = draw_layout(f, &like, from_strides),
                       to = draw_layout(f, &like, to_strides);
    describe(t, "trial %d: %d dimensions of %d bits", t->index, ndim, like.dtype.bits);
    finish(t, bevel_copy(t->tier, placed(t, &from), placed(t, &to)));

    const bevel_tensor *actual = blank_like(f, &like), *expected = blank_like(f, &like);
    for (int64_t i = 0, size = like.dtype.bits / 8; i < element_count(&like); i++) {
        memcpy((char *)actual->data + i * size, element_at(&to, i), size);
        memcpy((char *)expected->data + i * size, element_at(&from, i), size);
    }
    expect_same(t, actual, expected);
}

const check copy_checks[] = {{"copy", 12, check_copy, .gpu_trials = 24}, {0}};
