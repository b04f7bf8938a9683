/* Builds a small convolutional network that tells which way stripes run, saves it as Bevel's own
 * file, opens that, and runs it on pictures that it draws.
 *
 *     build_network FILE */
#include <bevel/bevel.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { WAYS = 4, SIDE = 64 };

static const char *const ways[WAYS] = {"horizontal", "vertical", "rising", "falling"};
static const int steps[WAYS][2] = {{0, 1}, {1, 0}, {-1, 1}, {1, 1}}; /* along them: down, right */

static bevel_context *context;

static void check(bevel_status status) {
    if (status != BEVEL_OK) {
        fprintf(stderr, "build_network: %s\n", bevel_context_message(context));
        exit(EXIT_FAILURE);
    }
}

static void add_constant(bevel_graph *graph, const char *name, const float *values, int32_t ndim,
                         const int64_t *shape) {
    const bevel_tensor tensor = bevel_dense(values, BEVEL_FLOAT32, ndim, shape);
    check(bevel_graph_add_constant(context, graph, name, &tensor));
}

/* `second` may be NULL. */
static void add_node(bevel_graph *graph, const char *kind, const char *first, const char *second,
                     const char *output) {
    const char *const inputs[] = {first, second};
    const bevel_node node = bevel_node_of(kind, inputs, second ? 2 : 1, &output, 1);
    check(bevel_graph_add_node(context, graph, &node));
}

/* Each filter is a difference along one way, and the way with the least change wins. */
static bevel_network *build(void) {
    float filters[WAYS][3][3] = {0}, votes[WAYS][WAYS] = {0};
    for (int way = 0; way < WAYS; way++) {
        filters[way][1 + steps[way][0]][1 + steps[way][1]] = 1;
        filters[way][1 - steps[way][0]][1 - steps[way][1]] = -1;
        votes[way][way] = -20;
    }
    const bevel_port pictures = {"pictures", BEVEL_FLOAT32, 4, (int64_t[]){-1, 1, SIDE, SIDE},
                                 (const char *[]){"batch", NULL, NULL, NULL}};
    const bevel_port odds = {"odds", BEVEL_FLOAT32, 2, (int64_t[]){-1, WAYS}, pictures.size_names};
    bevel_graph *graph;
    bevel_network *network;
    check(bevel_graph_create(context, NULL, &graph));
    check(bevel_graph_add_input(context, graph, &pictures));
    add_constant(graph, "filters", (float *)filters, 4, (int64_t[]){WAYS, 1, 3, 3});
    add_constant(graph, "votes", (float *)votes, 2, (int64_t[]){WAYS, WAYS});
    add_node(graph, "Conv", "pictures", "filters", "changes");
    add_node(graph, "Relu", "changes", NULL, "rises");
    add_node(graph, "GlobalAveragePool", "rises", NULL, "means");
    add_node(graph, "Flatten", "means", NULL, "features");
    add_node(graph, "MatMul", "features", "votes", "logits");
    add_node(graph, "Softmax", "logits", NULL, "odds");
    check(bevel_graph_add_output(context, graph, &odds));
    check(bevel_graph_finish(context, graph, &network));
    return network;
}

/* Gives how many of the ways it recognises. */
static int try_on_stripes(const bevel_network *network) {
    static float pictures[WAYS][SIDE][SIDE];
    for (int way = 0; way < WAYS; way++)
        for (int y = 0; y < SIDE; y++)
            for (int x = 0; x < SIDE; x++)
                pictures[way][y][x] = sinf(0.6F * (float)(y * steps[way][1] - x * steps[way][0]));
    const int64_t shape[] = {WAYS, 1, SIDE, SIDE};
    const bevel_named_tensor input = {"pictures", bevel_dense(pictures, BEVEL_FLOAT32, 4, shape)};
    const bevel_named_tensor *outputs;
    check(bevel_network_run(context, network, &input, 1, &outputs));
    const float(*odds)[WAYS] = outputs[0].tensor.data;
    int recognised = 0;
    for (int way = 0; way < WAYS; way++) {
        printf("%-10s stripes: %.2f%% %s\n", ways[way], 100 * (double)odds[way][way], ways[way]);
        recognised += odds[way][way] > 0.99F;
    }
    return recognised;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: build_network FILE\n", stderr);
        return EXIT_FAILURE;
    }
    check(bevel_context_create(NULL, &context));
    bevel_network *network = build();
    check(bevel_network_save(context, network, argv[1]));
    bevel_network_close(network);

    char summary[1024];
    check(bevel_network_open(context, argv[1], NULL, &network));
    check(bevel_network_summary(context, network, summary, sizeof summary, NULL));
    fputs(summary, stdout);
    const int recognised = try_on_stripes(network);
    bevel_network_close(network);
    bevel_context_destroy(context);
    return recognised == WAYS ? EXIT_SUCCESS : EXIT_FAILURE;
}
