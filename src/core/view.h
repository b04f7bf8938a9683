/* Callers' tensors, checked. */
#ifndef BEVEL_CORE_VIEW_H
#define BEVEL_CORE_VIEW_H

#include "bevel/core.h"
#include "core/types.h"

typedef struct bv_view {
    const char *name; /* of the argument, for messages */
    char *data;
    bv_type type;
    bool on_gpu; /* then `data` is an address there */
    int ndim;
    int64_t count;
    int64_t shape[BEVEL_MAX_DIMS];
    int64_t strides[BEVEL_MAX_DIMS]; /* in bytes */
} bv_view;

/* Checks that `tensor` is where the call runs, has one of `types` and has sizes that do not
 * overflow. */
bevel_status bv_view_of(bevel_context *context, const bevel_tensor *tensor, const char *name,
                        unsigned types, bv_view *view);

/* Likewise, but in a call on a GPU the tensor may be on the host instead. */
bevel_status bv_view_here_or_on_host(bevel_context *context, const bevel_tensor *tensor,
                                     const char *name, unsigned types, bv_view *view);

/* A dense view without data, if the sizes do not overflow. */
bevel_status bv_view_of_shape(bevel_context *context, const char *name, bv_type type, int ndim,
                              const int64_t *shape, bv_view *view);

/* `order` lists the axes from the slowest to the fastest. NULL stands for C order. */
void bv_set_dense_strides(bv_view *view, const int *order);

/* For messages. */
typedef struct bv_text {
    char letters[200];
    size_t length;
} bv_text;

bv_text bv_shape_text(int ndim, const int64_t *shape);
bv_text bv_type_name(bv_type type);

bevel_dtype bv_dtype_of(bv_type type);

/* Checks a type that is not a tensor's. */
bevel_status bv_type_of(bevel_context *context, bevel_dtype dtype, const char *name, unsigned types,
                        bv_type *type);

/* `meaning` names the dimensions for the message, as in "[N, K]". */
bevel_status bv_expect_ndim(bevel_context *context, const bv_view *view, int ndim,
                            const char *meaning);
bevel_status bv_expect_shape(bevel_context *context, const bv_view *view, int ndim,
                             const int64_t *shape, const char *meaning);

/* Turns an axis that may count from the end into one in [0, ndim). */
bevel_status bv_resolve_axis(bevel_context *context, const bv_view *view, int axis, int *resolved);

/* The shape of `like`, over dense memory of another type. */
bv_view bv_dense_view(const bv_view *like, bv_type type, void *data);

/* In C order without gaps, and aligned to its element size. */
bool bv_is_dense(const bv_view *view);

#endif
