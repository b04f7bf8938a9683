#include "support.h"

#include <stdlib.h>
#include <unistd.h>

static const float weights[3][2] = {{1, 2}, {10, 20}, {100, 200}};

static void tables_come_back_from_a_file(void **state) {
    bevel_context *context = *state;
    const char path[] = "tables.safetensors";
    uint8_t packed[3][5];
    const int64_t float_shape[] = {3, 2}, packed_shape[] = {3, 5};
    bevel_table saved[] = {bevel_float_table(bevel_dense(weights, BEVEL_FLOAT32, 2, float_shape)),
                           bevel_packed_table(bevel_dense(packed, BEVEL_UINT8, 2, packed_shape), 4,
                                              BEVEL_LAYOUT_FBGEMM, 2)};
    assert_ok(bevel_table_write(context, &saved[1], NULL, &saved[0].rows));
    assert_refused(context, bevel_tables_save(context, path, saved, 2, NULL, 0, NULL, 0),
                   BEVEL_ERROR_VALUE, "name is NULL");
    saved[0].name = "floats";
    saved[1].name = "codes";
    assert_ok(bevel_tables_save(context, path, saved, 2, NULL, 0, NULL, 0));

    bevel_file *file;
    bevel_table loaded[2] = {bevel_float_table((bevel_tensor){0})};
    int64_t count;
    assert_ok(bevel_file_open(context, path, NULL, &file));
    assert_ok(bevel_file_tables(context, file, loaded, 2, &count));
    assert_int_equal(count, 2);
    for (int i = 0; i < 2; i++) {
        const int64_t ids[] = {0, 2}, offsets[] = {0, 2};
        float sum[2] = {0};
        assert_string_equal(loaded[i].name, saved[i].name);
        assert_ok(bevel_embedding_bag(context, &loaded[i], TENSOR(ids, BEVEL_INT64, 2),
                                      TENSOR(offsets, BEVEL_INT64, 2), BEVEL_POOL_SUM,
                                      TENSOR(sum, BEVEL_FLOAT32, 1, 2)));
        assert_float_equal(sum[0], 101, 0);
        assert_float_equal(sum[1], 202, i * 0.05);
    }
    bevel_file_close(file);
}

/* Enough ids for every thread, in one bag of one row, which is cut into pieces both ways. */
static void one_hot_row(void **state) {
    enum { IDS = 100000 };
    static int32_t ids[IDS];
    bevel_context *context = *state;
    float rows[2] = {1, 2}, out = 0, sums[1] = {0};
    const float grad = 1;
    const int32_t length = IDS;
    int64_t distinct[1] = {-1}, bad;
    const int64_t shape[] = {2, 1};
    const bevel_table table = bevel_float_table(bevel_dense(rows, BEVEL_FLOAT32, 2, shape));
    bevel_feature feature = bevel_feature_of(0, 0, BEVEL_POOL_SUM);
    feature.name = "clicks";
    bevel_collection collection = bevel_collection_of(&table, 1, &feature, 1);
    const bevel_batch batch =
        bevel_batch_of(1, TENSOR(ids, BEVEL_INT32, IDS), TENSOR(&length, BEVEL_INT32, 1));
    const bevel_optimizer sgd = bevel_optimizer_of(BEVEL_SGD, 1);
    const bevel_tensor *grad_out = TENSOR(&grad, BEVEL_FLOAT32, 1, 1);
    ids[70000] = ids[90000] = 2;
    assert_refused(context,
                   bevel_embedding_step(context, &collection, &batch, grad_out, &sgd, NULL),
                   BEVEL_ERROR_INDEX, "position 70000 of feature 'clicks' is 2");

    collection.on_bad_id = BEVEL_BAD_ID_SKIP;
    assert_ok(bevel_embedding_lookup(context, &collection, &batch,
                                     TENSOR(&out, BEVEL_FLOAT32, 1, 1), &bad));
    assert_true(out == IDS - 2 && bad == 2);
    bevel_row_gradients gradients = {TENSOR(distinct, BEVEL_INT64, 1),
                                     TENSOR(sums, BEVEL_FLOAT32, 1, 1), 0};
    assert_ok(bevel_embedding_backward(context, &collection, &batch, grad_out, &gradients, NULL));
    assert_true(gradients.count == 1 && distinct[0] == 0 && sums[0] == IDS - 2);
    assert_ok(bevel_embedding_step(context, &collection, &batch, grad_out, &sgd, NULL));
    assert_true(rows[0] == 3 - IDS && rows[1] == 2);

    ids[0] = 1;
    assert_refused(
        context, bevel_embedding_backward(context, &collection, &batch, grad_out, &gradients, NULL),
        BEVEL_ERROR_VALUE, "2 distinct rows, but room for 1");
    feature.key = 1;
    assert_refused(context,
                   bevel_embedding_step(context, &collection, &batch, grad_out, &sgd, NULL),
                   BEVEL_ERROR_VALUE, "feature 'clicks': table 0 and key 1");
}

static void the_size_of_a_feature_is_checked_before_it_leads_to_the_next(void **state) {
    const bevel_table table = bevel_float_table(*TENSOR(weights, BEVEL_FLOAT32, 3, 2));
    const bevel_feature features[] = {{.size = (size_t)1 << 40}, {0}};
    const bevel_collection collection = bevel_collection_of(&table, 1, features, 2);
    const bevel_batch batch = bevel_batch_of(1, TENSOR(NULL, BEVEL_INT32, 0, 1), NULL);
    bevel_shape shape;
    assert_refused(*state, bevel_embedding_output_shape(*state, &collection, &batch, &shape),
                   BEVEL_ERROR_VALUE, "feature.size");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tables_come_back_from_a_file), cmocka_unit_test(one_hot_row),
        cmocka_unit_test(the_size_of_a_feature_is_checked_before_it_leads_to_the_next)};
    return RUN_TESTS(tests, open_group, close_group);
}
