/* Classifies a photograph with an ImageNet network, such as ResNet-50 exported from timm.
 *
 *     classify MODEL PHOTO.ppm [LABELS.txt]
 *
 * The photograph is a binary PPM, which any converter writes. LABELS has a line for each class. */
#include <bevel/bevel.h>
#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SHOWN = 5, USUAL_SIDE = 224, LONGEST_SIDE = 20000 };

static bevel_context *context;

static void require(bool holds, const char *subject, const char *problem) {
    if (!holds) {
        fprintf(stderr, "classify: %s%s\n", subject, problem);
        exit(EXIT_FAILURE);
    }
}

static void check(bevel_status status) {
    require(status == BEVEL_OK, "", bevel_context_message(context));
}

/* A number of a PPM's header, and the one space after it. */
static int64_t read_number(FILE *file) {
    int letter = getc(file);
    for (bool in_comment = false; letter != EOF && (in_comment || !isdigit(letter));
         letter = getc(file))
        in_comment = letter == '#' || (in_comment && letter != '\n');
    int64_t number = 0;
    for (; isdigit(letter) && number <= LONGEST_SIDE; letter = getc(file))
        number = 10 * number + letter - '0';
    return number <= LONGEST_SIDE ? number : 0;
}

/* The central square, as [1, 3, side, side]. It is a view of the pixels, which are to be freed. */
static bevel_tensor read_photograph(const char *path, int64_t shape[4], int64_t strides[4]) {
    FILE *file = fopen(path, "rb");
    require(file, path, " cannot be opened");
    char magic[2];
    require(fread(magic, 2, 1, file) && !memcmp(magic, "P6", 2), path, " is not a binary PPM");
    const int64_t width = read_number(file), height = read_number(file);
    require(width && height && read_number(file) == 255, path, " is vast, or not of 8 bits");
    uint8_t *pixels = malloc(3 * width * height);
    require(pixels && fread(pixels, 3 * width * height, 1, file), path, " is truncated");
    fclose(file);

    const int64_t side = ((width < height ? width : height) * 7 + 7) / 8; /* as in training */
    memcpy(shape, (int64_t[]){1, 3, side, side}, 4 * sizeof *shape);
    memcpy(strides, (int64_t[]){0, 1, 3 * width, 3}, 4 * sizeof *strides);
    bevel_tensor square = bevel_dense(pixels, BEVEL_UINT8, 4, shape);
    square.strides = strides;
    square.byte_offset = 3 * ((height - side) / 2 * width + (width - side) / 2);
    return square;
}

static void add_node(bevel_graph *graph, bevel_node node, const bevel_attribute *attributes,
                     int attribute_count) {
    node.attributes = attributes;
    node.attribute_count = attribute_count;
    check(bevel_graph_add_node(context, graph, &node));
}

/* A second network, which resizes and normalises "pixels" for that input of the first. */
static bevel_network *build_preparation(const bevel_port *input) {
    require(input->ndim == 4, "the network", " takes no image");
    const int64_t size[] = {1, 3, input->shape[2] < 0 ? USUAL_SIDE : input->shape[2],
                            input->shape[3] < 0 ? USUAL_SIDE : input->shape[3]};
    const int64_t by_channel[] = {3, 1, 1}, float32_in_onnx = 1, yes = 1;
    const float as_in_pillow = -0.5F;
    const float means[] = {123.675F, 116.28F, 103.53F}, spreads[] = {58.395F, 57.12F, 57.375F};
    const bevel_named_tensor constants[] = {
        {"size", bevel_dense(size, BEVEL_INT64, 1, (int64_t[]){4})},
        {"means", bevel_dense(means, BEVEL_FLOAT32, 3, by_channel)},
        {"spreads", bevel_dense(spreads, BEVEL_FLOAT32, 3, by_channel)}};
    typedef const char *names[];

    bevel_graph *graph;
    bevel_network *network;
    check(bevel_graph_create(context, NULL, &graph));
    check(bevel_graph_add_input(context, graph,
                                &(bevel_port){"pixels", BEVEL_UINT8, -1, NULL, NULL}));
    for (int i = 0; i < 3; i++)
        check(bevel_graph_add_constant(context, graph, constants[i].name, &constants[i].tensor));
    add_node(graph, bevel_node_of("Cast", (names){"pixels"}, 1, (names){"floats"}, 1),
             &(bevel_attribute){"to", BEVEL_ATTRIBUTE_INTS, 1, &float32_in_onnx}, 1);
    add_node(graph,
             bevel_node_of("Resize", (names){"floats", "", "", "size"}, 4, (names){"small"}, 1),
             (bevel_attribute[]){{"mode", BEVEL_ATTRIBUTE_TEXT, 1, "cubic"},
                                 {"cubic_coeff_a", BEVEL_ATTRIBUTE_FLOATS, 1, &as_in_pillow},
                                 {"exclude_outside", BEVEL_ATTRIBUTE_INTS, 1, &yes},
                                 {"antialias", BEVEL_ATTRIBUTE_INTS, 1, &yes}},
             4);
    add_node(graph, bevel_node_of("Sub", (names){"small", "means"}, 2, (names){"centred"}, 1), NULL,
             0);
    add_node(graph, bevel_node_of("Div", (names){"centred", "spreads"}, 2, (names){"image"}, 1),
             NULL, 0);
    check(bevel_graph_add_output(context, graph,
                                 &(bevel_port){"image", BEVEL_FLOAT32, -1, NULL, NULL}));
    check(bevel_graph_finish(context, graph, &network));
    return network;
}

static void print_label(const char *path, int64_t index) {
    char line[256] = "";
    FILE *file = fopen(path, "r");
    require(file, path, " cannot be opened");
    for (int64_t i = 0; i <= index; i++)
        require(fgets(line, sizeof line, file), path, " has too few lines");
    printf("  %.*s", (int)strcspn(line, "\r\n"), line);
    fclose(file);
}

static void print_best(const bevel_tensor *logits, const char *labels) {
    require(logits->ndim == 2 && logits->shape[0] == 1 && logits->shape[1] >= SHOWN &&
                logits->dtype.code == BEVEL_CODE_FLOAT && logits->dtype.bits == 32,
            "the network", " gives no float32 logits");
    const float *scores = logits->data;
    int64_t shown[SHOWN];
    double total = 0;
    for (int64_t i = 0; i < logits->shape[1]; i++)
        total += exp((double)scores[i]);
    for (int rank = 0; rank < SHOWN; rank++) {
        int64_t best = -1;
        for (int64_t i = 0; i < logits->shape[1]; i++) {
            bool is_better = best < 0 || scores[i] > scores[best];
            for (int earlier = 0; earlier < rank; earlier++)
                is_better &= i != shown[earlier];
            best = is_better ? i : best;
        }
        shown[rank] = best;
        printf("%5.1f%%  class %d", 100 * exp((double)scores[best]) / total, (int)best);
        if (labels)
            print_label(labels, best);
        putchar('\n');
    }
}

int main(int argc, char **argv) {
    require(argc == 3 || argc == 4, "usage: ", "classify MODEL PHOTO.ppm [LABELS.txt]");
    int64_t shape[4], strides[4], input_count;
    const bevel_named_tensor photograph = {"pixels", read_photograph(argv[2], shape, strides)};

    bevel_network *classifier;
    check(bevel_context_create(NULL, &context));
    check(bevel_network_open(context, argv[1], NULL, &classifier));
    const bevel_port *input = bevel_network_inputs(classifier, &input_count);
    require(input_count == 1, "the network", " must have one input");
    bevel_network *preparation = build_preparation(input);

    const bevel_named_tensor *image, *logits;
    check(bevel_network_run(context, preparation, &photograph, 1, &image));
    check(bevel_network_run(context, classifier, &(bevel_named_tensor){input->name, image->tensor},
                            1, &logits));
    print_best(&logits->tensor, argc == 4 ? argv[3] : NULL);

    bevel_network_close(preparation);
    bevel_network_close(classifier);
    bevel_context_destroy(context);
    free(photograph.tensor.data);
    return EXIT_SUCCESS;
}
