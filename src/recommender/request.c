/* Requests, in memory and in files. docs/formats.md lists what a file holds. */
#include "recommender/request.h"

#include "io/file.h"
#include "memory/prefault.h"
#include "recommender/entries.h"

#define KEY "bevel.batch"
static const char version[] = "1";

bevel_status bv_read_request(bevel_context *context, const bevel_request *given,
                             bv_model_request *r) {
    bevel_request request = bevel_request_of(NULL, NULL, NULL);
    BV_TRY(bv_require(context, given, "request"));
    BV_TRY(bv_read_options(context, given, "request", &request));
    BV_TRY(bv_read_batch(context, request.batch, false, &r->batch));
    if (request.dense) {
        BV_TRY(bv_view_of(context, request.dense, "dense", BV_FLOATS, &r->dense));
        BV_TRY(bv_expect_ndim(context, &r->dense, 2, "[samples, features]"));
    }
    r->dense_tensor = request.dense;
    r->samples = request.dense            ? r->dense.shape[0]
                 : r->batch.inverse.name  ? r->batch.samples
                 : r->batch.key_count > 0 ? bv_bags_of(&r->batch, 0)
                                          : 0;
    r->keys = request.keys;
    for (int64_t i = 0; i < r->batch.key_count; i++)
        BV_TRY(bv_require(context, r->keys ? r->keys[i] : NULL, "a key's name"));
    if (r->batch.inverse.name && r->batch.samples != r->samples)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "dense has %" PRId64 " samples, but inverse_indices has %" PRId64,
                       r->samples, r->batch.samples);
    return BEVEL_OK;
}

static bv_entry_name key_of(int64_t index) { return bv_make_name(KEY ".keys.%" PRId64, index); }

/* ---- Saving ---- */

static bevel_tensor tensor_of(const bv_indices *indices, int ndim, const int64_t *shape) {
    return bevel_dense(indices->data, indices->wide ? BEVEL_INT64 : BEVEL_INT32, ndim, shape);
}

static bool belongs_to_batch(const bevel_file *old, const char *name, bool is_tensor) {
    static const char *const optional[] = {"weights", "stride_per_key", "inverse_indices"};
    for (int i = 0; i < BV_COUNT(optional) && is_tensor; i++)
        if (strcmp(name, optional[i]) == 0)
            return true;
    return !is_tensor && bv_starts_with(name, KEY);
}

/* However the caller gave the bags, a file has flat ids and lengths. */
static bevel_status save(bevel_context *context, const char *path, const bv_model_request *r) {
    const bv_keyed_batch *b = &r->batch;
    bv_indices lengths, strides;
    BV_TRY(
        bv_take_indices(context, "lengths", b->bags.segments, b->ids.count > INT32_MAX, &lengths));
    BV_TRY(bv_take_indices(context, "stride_per_key", b->key_count, true, &strides));
    for (int64_t i = 0; i < lengths.count; i++)
        bv_set_index(&lengths, i,
                     bv_segment_start(&b->bags, i + 1) - bv_segment_start(&b->bags, i));
    bool even = true;
    for (int64_t key = 0; key < b->key_count; key++) {
        bv_set_index(&strides, key, bv_bags_of(b, key));
        even &= bv_index_at(&strides, key) == bv_index_at(&strides, 0);
    }

    const int64_t inverse_shape[] = {b->key_count, r->samples}, no_dense[] = {r->samples, 0};
    const struct {
        const char *name;
        bool present;
        bevel_tensor tensor;
    } tensors[] = {
        {"dense", true,
         r->dense_tensor ? *r->dense_tensor : bevel_dense(NULL, BEVEL_FLOAT32, 2, no_dense)},
        {"ids", true, tensor_of(&b->ids, 1, &b->ids.count)},
        {"lengths", true, tensor_of(&lengths, 1, &lengths.count)},
        {"weights", b->weighted, bevel_dense(b->weights, BEVEL_FLOAT32, 1, &b->ids.count)},
        {"stride_per_key", !even, tensor_of(&strides, 1, &strides.count)},
        {"inverse_indices", b->inverse.name != NULL, tensor_of(&b->inverse, 2, inverse_shape)},
    };
    bv_file_entries e;
    BV_TRY(bv_take_entries(context, BV_COUNT(tensors), 2 + b->key_count, &e));
    for (int i = 0; i < BV_COUNT(tensors); i++)
        if (tensors[i].present)
            bv_put_tensor(&e, bv_make_name("%s", tensors[i].name), &tensors[i].tensor);
    bv_put_text(&e, bv_make_name(KEY), version);
    bv_put_number(&e, bv_make_name(KEY ".keys"), b->key_count);
    for (int64_t key = 0; key < b->key_count; key++)
        bv_put_text(&e, key_of(key), r->keys[key]);
    static const bv_save_rules rules = {BV_FILE_OF_BATCH, belongs_to_batch, NULL};
    const bv_file_contents contents = bv_contents_of(&e);
    return bv_save(context, path, &contents, &rules);
}

bevel_status bevel_request_save(bevel_context *context, const char *path,
                                const bevel_request *request) {
    bv_model_request r;
    BV_CALL(context);
    BV_TRY(bv_read_request(context, request, &r));
    return save(context, path, &r);
}

/* ---- Opening ---- */

typedef struct open_request {
    bevel_request request;
    bevel_batch batch;
    bevel_allocator allocator;
    bevel_file *file;
    const char *keys[];
} open_request;

static bevel_status describe(bevel_context *context, int64_t key_count, open_request *r) {
    r->batch = bevel_batch_of(key_count, NULL, NULL);
    r->request = bevel_request_of(NULL, r->keys, &r->batch);
    for (int64_t key = 0; key < key_count; key++)
        BV_TRY(bv_get_text(context, r->file, key_of(key), &r->keys[key]));
    BV_TRY(bv_get_tensor(context, r->file, bv_make_name("dense"), &r->request.dense));
    BV_TRY(bv_get_tensor(context, r->file, bv_make_name("ids"), &r->batch.ids));
    BV_TRY(bv_get_tensor(context, r->file, bv_make_name("lengths"), &r->batch.lengths));
    r->batch.weights = bevel_file_find(r->file, "weights");
    r->batch.stride_per_key = bevel_file_find(r->file, "stride_per_key");
    r->batch.inverse_indices = bevel_file_find(r->file, "inverse_indices");
    bv_model_request checked;
    return bv_read_request(context, &r->request, &checked);
}

/* Checking the lengths takes as much memory again as the file, so one that was too large to be
 * copied is refused. The message names the largest tensor. */
static bevel_status check_size(bevel_context *context, const bevel_file *file) {
    int64_t count, largest = -1;
    const bevel_named_tensor *tensors = bevel_file_tensors(file, &count);
    const char *name = NULL;
    for (int64_t i = 0; i < count; i++) {
        const int64_t bytes = bv_dense_bytes(&tensors[i].tensor);
        name = bytes > largest ? tensors[i].name : name;
        largest = bv_max(largest, bytes);
    }
    const int64_t needed =
        (1 + bevel_file_is_mapped(file)) * bevel_region_bytes(bevel_file_region(file));
    return bv_blame(context, bv_check_memory(context, needed, ": split the batch"),
                    "it is too large, above all tensor", name);
}

static bevel_status load(bevel_context *context, bevel_file **file, open_request **made) {
    int64_t key_count, entry_count;
    BV_TRY(bv_check_file_kind(context, *file, BV_FILE_OF_BATCH, version));
    bevel_file_metadata(*file, &entry_count);
    BV_TRY(bv_get_number(context, *file, bv_make_name(KEY ".keys"), 0, entry_count, &key_count));
    BV_TRY(bv_allocate(context, (int64_t)(sizeof **made + key_count * sizeof(char *)), made));
    **made = (open_request){.allocator = context->allocator, .file = *file};
    *file = NULL;
    BV_TRY(check_size(context, (*made)->file));
    BV_TRY(bevel_file_verify(context, (*made)->file, NULL));
    return describe(context, key_count, *made);
}

bevel_status bevel_request_open(bevel_context *context, const char *path,
                                const bevel_request **request) {
    if (request)
        *request = NULL;
    bevel_file *file;
    open_request *made = NULL;
    BV_CALL(context);
    BV_TRY(bv_require(context, request, "request"));
    BV_TRY(bevel_file_open(context, path, NULL, &file));
    const bevel_status status = bv_blame_file(context, load(context, &file, &made), path);
    bevel_file_close(file);
    if (status == BEVEL_OK)
        *request = &made->request;
    else
        bevel_request_close((const bevel_request *)made);
    return status;
}

void bevel_request_close(const bevel_request *request) {
    if (!request)
        return;
    const int cause = errno;
    open_request *opened = (open_request *)request;
    bevel_file_close(opened->file);
    opened->allocator.release(opened->allocator.user, opened);
    errno = cause;
}
