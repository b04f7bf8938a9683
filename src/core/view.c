#include "core/view.h"

#include <stdio.h>

#include "core/context.h"

static void append(bv_text *to, const char *more) {
    const size_t length = strnlen(more, sizeof to->letters - 1 - to->length);
    memcpy(to->letters + to->length, more, length);
    to->length += length;
    to->letters[to->length] = '\0';
}

static void append_number(bv_text *to, int64_t number) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, number);
    append(to, digits);
}

static void append_dtype(bv_text *to, int code, int bits) {
    static const char *const kinds[] = {"int",    "uint",    "float", "handle",
                                        "bfloat", "complex", "bool"};
    append(to, code < BV_COUNT(kinds) ? kinds[code] : "unknown");
    if (code != BEVEL_CODE_BOOL)
        append_number(to, bits);
}

bv_text bv_shape_text(int ndim, const int64_t *shape) {
    bv_text result = {0};
    append(&result, "[");
    for (int d = 0; d < ndim; d++) {
        append(&result, d ? ", " : "");
        append_number(&result, shape[d]);
    }
    append(&result, "]");
    return result;
}

static const struct {
    bv_type type;
    uint8_t code, bits;
} known_types[] = {
    {BV_F32, BEVEL_CODE_FLOAT, 32}, {BV_F64, BEVEL_CODE_FLOAT, 64},
    {BV_F16, BEVEL_CODE_FLOAT, 16}, {BV_BF16, BEVEL_CODE_BFLOAT, 16},
    {BV_U8, BEVEL_CODE_UINT, 8},    {BV_I8, BEVEL_CODE_INT, 8},
    {BV_I16, BEVEL_CODE_INT, 16},   {BV_I32, BEVEL_CODE_INT, 32},
    {BV_I64, BEVEL_CODE_INT, 64},   {BV_BOOL, BEVEL_CODE_BOOL, 8},
    {BV_U16, BEVEL_CODE_UINT, 16},  {BV_U32, BEVEL_CODE_UINT, 32},
    {BV_U64, BEVEL_CODE_UINT, 64},
};

bevel_dtype bv_dtype_of(bv_type type) {
    int i = 0;
    while (known_types[i].type != type)
        i++;
    return bevel_dtype_of(known_types[i].code, known_types[i].bits);
}

bv_text bv_type_name(bv_type type) {
    bv_text name = {0};
    append_dtype(&name, bv_dtype_of(type).code, bv_dtype_of(type).bits);
    return name;
}

static bevel_status refuse_type(bevel_context *context, bevel_dtype dtype, const char *name,
                                unsigned types) {
    bv_text given = {0}, expected = {0};
    append_dtype(&given, dtype.code, dtype.bits);
    if (dtype.lanes != 1) {
        append(&given, "x");
        append_number(&given, dtype.lanes);
    }
    for (int i = 0; i < BV_COUNT(known_types); i++) {
        if (!(types & known_types[i].type))
            continue;
        types &= ~(unsigned)known_types[i].type;
        append(&expected, expected.length == 0 ? "" : types ? ", " : " or ");
        append_dtype(&expected, known_types[i].code, known_types[i].bits);
    }
    return BV_FAIL(context, BEVEL_ERROR_TYPE, "%s has type %s, expected %s", name, given.letters,
                   expected.letters);
}

bevel_status bv_type_of(bevel_context *context, bevel_dtype dtype, const char *name, unsigned types,
                        bv_type *type) {
    for (int i = 0; i < BV_COUNT(known_types) && dtype.lanes == 1; i++) {
        *type = known_types[i].type;
        if (known_types[i].code == dtype.code && known_types[i].bits == dtype.bits && types & *type)
            return BEVEL_OK;
    }
    return refuse_type(context, dtype, name, types);
}

void bv_set_dense_strides(bv_view *view, const int *order) {
    int64_t stride = bv_type_size(view->type);
    for (int place = view->ndim - 1; place >= 0; place--) {
        const int d = order ? order[place] : place;
        view->strides[d] = stride;
        stride *= view->shape[d];
    }
}

static bevel_status read_shape(bevel_context *context, const bevel_tensor *tensor, bv_view *view) {
    if (tensor->ndim < 0 || tensor->ndim > BEVEL_MAX_DIMS)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has %d dimensions, expected 0 to %d",
                       view->name, tensor->ndim, BEVEL_MAX_DIMS);
    if (tensor->ndim > 0 && !tensor->shape)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s.shape is NULL", view->name);
    view->ndim = tensor->ndim;
    /* Zeros are left out, so that the product of any of the sizes is safe to form. */
    int64_t bound = 1;
    bool empty = false;
    for (int d = 0; d < view->ndim; d++) {
        view->shape[d] = tensor->shape[d];
        if (view->shape[d] < 0)
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "%s has the negative size %" PRId64 " in dimension %d", view->name,
                           view->shape[d], d);
        empty |= view->shape[d] == 0;
        bound = bv_product(bound, bv_max(view->shape[d], 1));
    }
    if (bound > BV_MAX_BYTES / 8)
        return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                       "%s has shape %s, which overflows 2^57 elements", view->name,
                       bv_shape_text(view->ndim, tensor->shape).letters);
    view->count = empty ? 0 : bound;
    return BEVEL_OK;
}

bevel_status bv_view_of_shape(bevel_context *context, const char *name, bv_type type, int ndim,
                              const int64_t *shape, bv_view *view) {
    bv_view made = {.name = name, .type = type}; /* `shape` may be the view's own */
    BV_TRY(read_shape(context, &(bevel_tensor){.ndim = ndim, .shape = shape}, &made));
    bv_set_dense_strides(&made, NULL);
    *view = made;
    return BEVEL_OK;
}

static bevel_status read_strides(bevel_context *context, const bevel_tensor *tensor,
                                 bv_view *view) {
    bv_set_dense_strides(view, NULL);
    if (!tensor->strides || view->count == 0)
        return BEVEL_OK;
    const int64_t most = BV_MAX_BYTES / BEVEL_MAX_DIMS;
    for (int d = 0; d < view->ndim; d++) {
        if (view->shape[d] == 1)
            continue; /* never stepped along, and producers put anything there */
        view->strides[d] = bv_product(tensor->strides[d], bv_type_size(view->type));
        const int64_t reach = bv_product(view->strides[d], view->shape[d] - 1);
        if (reach > most || reach < -most)
            return BV_FAIL(context, BEVEL_ERROR_OVERFLOW,
                           "%s has stride %" PRId64 " in dimension %d, which overflows 2^56 bytes",
                           view->name, tensor->strides[d], d);
    }
    return BEVEL_OK;
}

static bevel_status read_view(bevel_context *context, const bevel_tensor *tensor, const char *name,
                              unsigned types, bool host_will_do, bv_view *view) {
    BV_TRY(bv_require(context, tensor, name));
    view->name = name;
    BV_TRY(bv_type_of(context, tensor->dtype, name, types, &view->type));
    BV_TRY(read_shape(context, tensor, view));
    BV_TRY(read_strides(context, tensor, view));
    if (view->count > 0 && !tensor->data)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s.data is NULL", name);
    /* An empty tensor gets an address too, so that no kernel does arithmetic on NULL. */
    static _Alignas(BV_CACHE_LINE) char nothing[1];
    view->data = view->count > 0 ? (char *)tensor->data + tensor->byte_offset : nothing;
    view->on_gpu = false;
    if (tensor->device.type == BEVEL_DEVICE_CPU && !context->call->gpu)
        return BEVEL_OK;
    return bv_place_view(context, tensor->device, host_will_do, view);
}

bevel_status bv_view_of(bevel_context *context, const bevel_tensor *tensor, const char *name,
                        unsigned types, bv_view *view) {
    return read_view(context, tensor, name, types, false, view);
}

bevel_status bv_view_here_or_on_host(bevel_context *context, const bevel_tensor *tensor,
                                     const char *name, unsigned types, bv_view *view) {
    return read_view(context, tensor, name, types, true, view);
}

bevel_status bv_expect_ndim(bevel_context *context, const bv_view *view, int ndim,
                            const char *meaning) {
    if (view->ndim == ndim)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s has shape %s, expected %d dimension%s: %s",
                   view->name, bv_shape_text(view->ndim, view->shape).letters, ndim,
                   ndim == 1 ? "" : "s", meaning);
}

bevel_status bv_expect_shape(bevel_context *context, const bv_view *view, int ndim,
                             const int64_t *shape, const char *meaning) {
    BV_TRY(bv_expect_ndim(context, view, ndim, meaning));
    for (int d = 0; d < ndim; d++)
        if (view->shape[d] != shape[d])
            return BV_FAIL(context, BEVEL_ERROR_VALUE,
                           "%s has shape %s, expected %s (%s): dimension %d differs", view->name,
                           bv_shape_text(ndim, view->shape).letters,
                           bv_shape_text(ndim, shape).letters, meaning, d);
    return BEVEL_OK;
}

bevel_status bv_resolve_axis(bevel_context *context, const bv_view *view, int axis, int *resolved) {
    if (axis < -view->ndim || axis >= view->ndim)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "axis is %d, but %s has shape %s", axis,
                       view->name, bv_shape_text(view->ndim, view->shape).letters);
    *resolved = axis < 0 ? axis + view->ndim : axis;
    return BEVEL_OK;
}

bv_view bv_dense_view(const bv_view *like, bv_type type, void *data) {
    bv_view view = *like;
    view.type = type;
    view.data = data;
    bv_set_dense_strides(&view, NULL);
    return view;
}

bool bv_is_dense(const bv_view *view) {
    int64_t stride = bv_type_size(view->type);
    if (view->count == 0)
        return true;
    if ((uintptr_t)view->data & (uintptr_t)(stride - 1))
        return false;
    for (int d = view->ndim - 1; d >= 0; d--) {
        if (view->shape[d] != 1 && view->strides[d] != stride)
            return false;
        stride *= view->shape[d];
    }
    return true;
}
