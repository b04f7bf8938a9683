/* FBGEMM's operators on embedding tables. */
#include "fbgemm_tables.h"

#include <stdlib.h>
#include <string.h>

#include "short_lists.h"

enum { PLACED_ON_HOST = 3, BOUNDS_WARNING = 1, BOUNDS_IGNORE = 2 };
enum { SCALE_BYTES = 4 };

/* The arguments of the lookup that matter on a CPU. */
enum {
    WEIGHTS = 0,
    PLACEMENTS = 2,
    TABLE_STARTS,
    TABLE_TYPES,
    COLUMN_STARTS,
    TOTAL_WIDTH,
    FIRST_MAX_WIDTH, /* of the tables of each type */
    IDS = 12,
    OFFSETS,
    POOLING,
    ID_WEIGHTS,
    OUTPUT_TYPE,
    ROW_ALIGNMENT = 19,
    MAX_FLOAT8_WIDTH,
};

typedef struct table_layout {
    int64_t shape[2], strides[2];
} table_layout;

/* A table that starts at `memory`, with as many rows as fit in `bytes`. */
static bevel_table table_in(request *r, const char *memory, int64_t bytes, int64_t type,
                            int64_t dim, int64_t alignment, table_layout *layout) {
    static const int bits_of[] = {[SPARSE_FP32] = 32,
                                  [SPARSE_FP16] = 16,
                                  [SPARSE_INT8] = 8,
                                  [SPARSE_INT4] = 4,
                                  [SPARSE_INT2] = 2};
    if (!request_covers(r, type >= 0 && type <= SPARSE_INT2 && dim >= 1 &&
                               dim <= BEVEL_MAX_TABLE_DIM && dim * bits_of[type] % 8 == 0))
        return (bevel_table){0};
    const int bits = bits_of[type], element_bytes = bits > 8 ? bits / 8 : 1;
    const int64_t row_bytes = dim * bits / 8 + (bits > 8 ? 0 : SCALE_BYTES);
    const int64_t stride = (row_bytes + alignment - 1) / alignment * alignment;
    request_covers(r, stride % element_bytes == 0);
    *layout =
        (table_layout){{bytes / stride, row_bytes / element_bytes}, {stride / element_bytes, 1}};
    bevel_tensor rows = bevel_dense(
        memory, bits > 8 ? bevel_dtype_of(BEVEL_CODE_FLOAT, bits) : BEVEL_UINT8, 2, layout->shape);
    rows.strides = layout->strides;
    return bits > 8 ? bevel_float_table(rows)
                    : bevel_packed_table(rows, bits, BEVEL_LAYOUT_FBGEMM, dim);
}

static int64_t unpooled_width(const slot *args) {
    int64_t width = slot_integer_or(args[MAX_FLOAT8_WIDTH], 0);
    for (int i = FIRST_MAX_WIDTH; i < IDS; i++)
        width = (int64_t)args[i] > width ? (int64_t)args[i] : width;
    return width;
}

static int compare_starts(const void *left, const void *right) {
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

int64_t *fbgemm_sorted_starts(request *r, const bevel_tensor *starts) {
    int64_t *sorted = request_elements(r, starts), rising = 1;
    while (sorted && rising < starts->shape[0] && sorted[rising - 1] <= sorted[rising])
        rising++;
    if (sorted && rising < starts->shape[0])
        qsort(sorted, starts->shape[0], sizeof *sorted, compare_starts);
    return sorted;
}

int64_t fbgemm_next_start(const int64_t *sorted, int64_t count, int64_t start, int64_t otherwise) {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
        const int64_t middle = low + (high - low) / 2;
        if (sorted[middle] <= start)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count ? sorted[low] : otherwise;
}

/* Each feature gets a table of its own. FBGEMM passes no numbers of rows, so a table is taken to
 * reach the start of the next in memory. */
static bevel_collection read_collection(request *r, const slot *args, bevel_pooling pooling) {
    const bevel_tensor *memory = request_tensor(r, args[WEIGHTS], 1),
                       *placements = request_tensor(r, args[PLACEMENTS], 1),
                       *starts = request_tensor(r, args[TABLE_STARTS], 1),
                       *types = request_tensor(r, args[TABLE_TYPES], 1),
                       *columns = request_tensor(r, args[COLUMN_STARTS], 1);
    const int64_t count = starts->shape[0], size = memory->shape[0],
                  alignment = slot_integer_or(args[ROW_ALIGNMENT], 1);
    request_covers(r, count > 0 && has_dtype(memory, BEVEL_UINT8) && size > 0 &&
                          memory->strides[0] == 1 && alignment > 0 && alignment <= INT32_MAX);
    if (pooling != BEVEL_POOL_NONE)
        request_covers(r, has_dtype(columns, BEVEL_INT32) && columns->shape[0] == count + 1 &&
                              request_element(r, columns, 0) == 0 &&
                              request_element(r, columns, count) == (int64_t)args[TOTAL_WIDTH]);
    for (int64_t i = 0; i < count && r->outcome == SERVED; i++)
        request_covers(r, request_element(r, placements, i) == PLACED_ON_HOST);
    table_layout *layouts = request_allocate(r, count, sizeof *layouts);
    bevel_table *tables = request_allocate(r, count, sizeof *tables);
    bevel_feature *features = request_allocate(r, count, sizeof *features);
    const int64_t *sorted = fbgemm_sorted_starts(r, starts);
    for (int64_t i = 0; i < count && sorted && r->outcome == SERVED; i++) {
        const int64_t start = request_element(r, starts, i),
                      dim = pooling == BEVEL_POOL_NONE ? unpooled_width(args)
                                                       : request_element(r, columns, i + 1) -
                                                             request_element(r, columns, i);
        const int64_t end = fbgemm_next_start(sorted, count, start, size);
        if (!request_requires(r, start >= 0 && start <= end && end <= size,
                              "a table starts outside dev_weights"))
            break;
        tables[i] = table_in(r, (const char *)memory->data + start, end - start,
                             request_element(r, types, i), dim, alignment, &layouts[i]);
        features[i] = bevel_feature_of(i, i, pooling);
        features[i].pruned = true;
    }
    bevel_collection collection = bevel_collection_of(tables, count, features, count);
    collection.rounds_as_fbgemm = true;
    return collection;
}

bevel_pooling fbgemm_pooling(request *r, slot mode) {
    static const bevel_pooling poolings[] = {BEVEL_POOL_SUM, BEVEL_POOL_MEAN, BEVEL_POOL_NONE};
    return poolings[request_covers(r, mode <= POOLING_NONE) ? mode : 0];
}

bevel_dtype fbgemm_output_type(request *r, slot type) {
    request_covers(r, type == SPARSE_FP32 || type == SPARSE_FP16 || type == SPARSE_BF16);
    return type == SPARSE_FP32   ? BEVEL_FLOAT32
           : type == SPARSE_FP16 ? BEVEL_FLOAT16
                                 : BEVEL_BFLOAT16;
}

static void int_nbit_split_embedding_codegen_lookup_function(request *r, const slot *args) {
    const bevel_pooling pooling = fbgemm_pooling(r, args[POOLING]);
    const bool pooled = pooling != BEVEL_POOL_NONE;
    const bevel_collection collection = read_collection(r, args, pooling);
    bevel_batch batch =
        bevel_batch_of(collection.feature_count, request_tensor(r, args[IDS], 1), NULL);
    batch.offsets = request_tensor(r, args[OFFSETS], 1);
    const bevel_tensor *weights = request_optional_tensor(r, args[ID_WEIGHTS], 1);
    batch.weights = weights && weights->shape[0] > 0 && pooled ? weights : NULL;
    const int64_t ids = batch.ids->shape[0], bags = batch.offsets->shape[0] - 1;
    /* FBGEMM passes over the ids, weights and offsets that are in no bag. */
    if (!request_covers(r, r->outcome == SERVED && bags % batch.keys == 0 &&
                               request_element(r, batch.offsets, 0) <= 0 &&
                               request_element(r, batch.offsets, bags) >= ids &&
                               (!batch.weights || weights->shape[0] <= ids)))
        return;
    const int64_t shape[] = {pooled ? bags / batch.keys : ids,
                             pooled ? (int64_t)args[TOTAL_WIDTH] : unpooled_width(args)};
    const bevel_tensor *out =
        request_output(r, 0, 2, shape, fbgemm_output_type(r, args[OUTPUT_TYPE]));
    REQUEST_RUN(r, bevel_embedding_lookup(r->context, &collection, &batch, out, NULL));
}

void fbgemm_guard_batch(request *r, slot table_starts, slot ids, slot given_offsets, slot weights) {
    const integer_list offsets = guard_list(r, given_offsets, "offsets");
    const int64_t keys = count_of(request_outline(r, table_starts));
    const int64_t weight_count = weights ? count_of(request_outline(r, weights)) : 0;
    request_covers(r, keys > 0);
    request_requires(r, offsets.count > 0 && keys > 0 && (offsets.count - 1) % keys == 0,
                     "offsets does not have as many bags for each feature, and one more entry");
    guard_offsets(r, offsets, count_of(request_outline(r, ids)));
    request_requires(r, weight_count == 0 || weight_count >= last_of(offsets),
                     "there are fewer weights than ids");
}

/* FBGEMM checks the ids itself, against the start of the next table. */
static void guard_int_nbit_split_embedding_codegen_lookup_function(request *r, const slot *args) {
    fbgemm_guard_batch(r, args[TABLE_STARTS], args[IDS], args[OFFSETS],
                       request_present(args[ID_WEIGHTS]));
}
FBGEMM_OPERATOR(int_nbit_split_embedding_codegen_lookup_function, "TTTTTTnnnnnnTTn?Tn?T?T?n?n?n?n",
                "T");

/* With a variable batch, checks all the offsets and gives those at which the keys start. */
static bevel_tensor key_offsets(request *r, const bevel_tensor *offsets,
                                const bevel_tensor *first_bags) {
    int64_t total;
    REQUEST_TRY(r, bevel_offsets_total(r->context, offsets, &total));
    int64_t *starts = request_elements(r, first_bags);
    const int64_t keys = first_bags->shape[0] - 1;
    request_covers(r, request_element(r, first_bags, keys) == offsets->shape[0] - 1);
    for (int64_t key = 0; key <= keys && starts; key++)
        starts[key] = request_element(r, offsets, starts[key]);
    return bevel_dense(starts, BEVEL_INT64, 1, first_bags->shape);
}

/* A batch with a fault goes to FBGEMM, whose modes say how to raise, repair, count and log. */
static void bounds_check_indices(request *r, const slot *args) {
    const bevel_tensor *rows = request_tensor(r, args[0], 1), *ids = request_tensor(r, args[1], 1),
                       *offsets = request_tensor(r, args[2], 1),
                       *warnings = request_tensor(r, args[4], 1),
                       *weights = request_optional_tensor(r, args[5], ANY_DIMS),
                       *first_bags = request_optional_tensor(r, args[6], 1);
    const slot mode = args[3];
    request_covers(r, mode <= BOUNDS_IGNORE && has_dtype(warnings, BEVEL_INT64) &&
                          warnings->shape[0] == 1);
    request_covers(r, !weights || weights->shape[0] == 0 || weights->shape[0] == ids->shape[0]);
    request_covers(r, !first_bags || first_bags->shape[0] == rows->shape[0] + 1);
    const bevel_tensor bounds = first_bags ? key_offsets(r, offsets, first_bags) : *offsets;
    if (r->outcome == SERVED && (first_bags || !short_ids_are_in_bounds(ids, offsets, rows)))
        REQUEST_TRY(r, bevel_check_bounds(r->context, ids, &bounds, rows, NULL));
    void *count = mode == BOUNDS_WARNING ? request_writable(r, args[4]) : NULL;
    if (count)
        memset(count, 0, sizeof(int64_t));
}

static void guard_bounds_check_indices(request *r, const slot *args) {
    const int64_t keys = count_of(request_outline(r, args[0])),
                  offsets = count_of(request_outline(r, args[2]));
    request_requires(r, keys > 0 && offsets > 0, "rows_per_table or offsets is empty");
    request_requires(r, args[3] != BOUNDS_WARNING || count_of(request_outline(r, args[4])) > 0,
                     "warning is empty");
    if (!request_present(args[6]))
        return;
    const integer_list first_bags = guard_list(r, request_present(args[6]), "B_offsets");
    request_requires(r, first_bags.count > keys, "B_offsets lacks a feature's end");
    guard_offsets(r, first_bags, offsets - 1);
}
FBGEMM_OPERATOR(bounds_check_indices, "TTTnT?T?Tn?Tnnnn", "");
