/* Recommends products to a household, and goes on doing so while another thread applies a delta.
 *
 *     recommend MODEL DELTA NAMES.tsv HOUSEHOLD [PRODUCT...]
 *
 * train_two_tower.py writes the files. The model is a household tower with a table "catalogue", and
 * NAMES.tsv has the id and the name of each row of that. The products are what the household bought
 * last, and are not recommended again. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bevel/bevel.h"

enum { SHOWN = 5, MOST_BOUGHT = 100, MOST_WIDTH = 1024, LINE_SIZE = 256 };

static void require(bool condition, const char *subject, const char *complaint) {
    if (condition)
        return;
    fprintf(stderr, "recommend: %s%s\n", subject, complaint);
    exit(EXIT_FAILURE);
}

static void check(const bevel_context *context, bevel_status status) {
    require(status == BEVEL_OK, bevel_context_message(context), "");
}

/* Each thread has its own. */
static bevel_context *new_context(void) {
    bevel_context_options options = bevel_context_defaults();
    options.threads = 1;
    bevel_context *context;
    check(NULL, bevel_context_create(&options, &context));
    return context;
}

/* ---- Products ---- */

typedef struct product {
    int64_t id;
    char line[LINE_SIZE];
} product;

static product *products;
static int64_t product_count;

static void read_products(const char *path) {
    FILE *file = fopen(path, "r");
    require(file, path, " cannot be opened");
    for (product next; fgets(next.line, sizeof next.line, file); product_count++) {
        require(strchr(next.line, '\n'), path, " has a line that is too long or cut short");
        next.id = bevel_raw_id(next.line, strcspn(next.line, "\t"));
        if ((product_count & (product_count + 1)) == 0) {
            product *grown = realloc(products, 2 * (product_count + 1) * sizeof *products);
            require(grown, path, " does not fit in memory");
            products = grown;
        }
        products[product_count] = next;
    }
    fclose(file);
}

/* -1, which a search ignores, if the first `rows` products lack it. */
static int64_t row_of(int64_t id, int64_t rows) {
    for (int64_t row = 0; row < rows && row < product_count; row++)
        if (products[row].id == id)
            return row;
    return -1;
}

/* ---- Serving ---- */

typedef struct answer {
    int64_t version, rows[SHOWN];
    float scores[SHOWN];
} answer;

/* `ids` are the household's, and then those of the products that it bought. */
static answer recommend(bevel_context *context, const bevel_model *model, const int64_t *ids,
                        int64_t bought) {
    static const char *const keys[] = {"household", "history"};
    const int64_t counts[] = {1, bought}, total = 1 + bought, two = 2;
    const int64_t query_shape[] = {1, bevel_model_describe(model)->outputs}, shape[] = {1, SHOWN};
    int64_t bought_rows[MOST_BOUGHT];
    float vector[MOST_WIDTH];
    answer a;
    const bevel_tensor id_list = bevel_dense(ids, BEVEL_INT64, 1, &total),
                       lengths = bevel_dense(counts, BEVEL_INT64, 1, &two),
                       query = bevel_dense(vector, BEVEL_FLOAT32, 2, query_shape),
                       excluded = bevel_dense(bought_rows, BEVEL_INT64, 1, &bought),
                       scores = bevel_dense(a.scores, BEVEL_FLOAT32, 2, shape),
                       rows = bevel_dense(a.rows, BEVEL_INT64, 2, shape);
    const bevel_batch batch = bevel_batch_of(2, &id_list, &lengths);
    const bevel_request request = bevel_request_of(NULL, keys, &batch);
    bevel_search_options options = bevel_search_defaults();
    options.exclude = &excluded;
    do { /* again if a delta came between the two calls */
        a.version = bevel_model_version(model);
        for (int64_t i = 0; i < bought; i++)
            bought_rows[i] = row_of(ids[1 + i], bevel_model_row_count(model, "catalogue"));
        check(context, bevel_model_score(context, model, &request, &query, NULL));
        check(context,
              bevel_model_search(context, model, "catalogue", &query, &options, &scores, &rows));
    } while (bevel_model_version(model) != a.version);
    return a;
}

static void print(const answer *a) {
    printf("version %d recommends\n", (int)a->version);
    for (int i = 0; i < SHOWN && a->rows[i] >= 0; i++) {
        require(a->rows[i] < product_count, "the list of names", " is shorter than the catalogue");
        printf("%8.3f  %s", (double)a->scores[i], products[a->rows[i]].line);
    }
}

typedef struct update {
    bevel_model *model;
    const char *path;
    atomic_bool is_done;
} update;

static void *apply(void *argument) {
    update *u = argument;
    bevel_context *context = new_context();
    if (bevel_model_apply(context, u->model, u->path) != BEVEL_OK) /* it serves on as it was */
        fprintf(stderr, "recommend: %s\n", bevel_context_message(context));
    bevel_context_destroy(context);
    u->is_done = true;
    return NULL;
}

int main(int argc, char **argv) {
    require(argc >= 5, "usage: ", "recommend MODEL DELTA NAMES.tsv HOUSEHOLD [PRODUCT...]");
    const int64_t bought = argc - 5;
    require(bought <= MOST_BOUGHT, "there are", " too many products");
    int64_t ids[1 + MOST_BOUGHT];
    for (int64_t i = 0; i <= bought; i++)
        ids[i] = bevel_raw_id(argv[4 + i], strlen(argv[4 + i]));
    read_products(argv[3]);

    bevel_context *context = new_context();
    update u = {.path = argv[2]};
    check(context, bevel_model_open(context, argv[1], NULL, &u.model));
    require(bevel_model_describe(u.model)->outputs <= MOST_WIDTH, argv[1], " is too wide");
    const answer before = recommend(context, u.model, ids, bought);
    print(&before);

    pthread_t thread;
    int answered = 0;
    require(pthread_create(&thread, NULL, apply, &u) == 0, "a thread", " cannot be started");
    for (; !u.is_done; answered++)
        recommend(context, u.model, ids, bought);
    pthread_join(thread, NULL);
    printf("%d requests were answered during the delta\n", answered);
    const answer after = recommend(context, u.model, ids, bought);
    print(&after);

    bevel_model_close(u.model);
    bevel_context_destroy(context);
    free(products);
    return after.version == 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}
