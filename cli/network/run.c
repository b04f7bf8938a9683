/* `bevel run`: outputs and the profile go to standard output, and all else to standard error. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "arrays.h"
#include "options.h"

enum { MOST_RUNS = 1 << 20 };

static const char usage[] =
    "usage: bevel run MODEL [INPUT...] [OPTIONS]\n"
    "\n"
    "Runs an ONNX file or Bevel's own, prints the start of each output, and then times it.\n"
    "An INPUT is NAME=FILE.npy, or FILE.npy if there is only one, or a safetensors file that has\n"
    "them by name. Without any, inputs are generated.\n"
    "\n"
    "  --output WHERE   write NAME=FILE.npy, or FILE.npy, or all to FILE.safetensors; repeatable\n"
    "  --shape WHAT     generate INPUT=1x3x224x224, or with SIZE=8 set a dynamic size (1);\n"
    "                   repeatable\n"
    "  --seconds S      time for so long, or with 0 not at all (1)\n"
    "  --profile        print the time of each node, and of each kind\n"
    "  --skip-padding   skip the tokens that an attention mask hides\n"
    "  --threads N      use N threads\n"
    "  --isa TIER       use this tier alone\n";

typedef struct arguments {
    const char *model, *isa;
    word_list inputs, outputs, shapes;
    int32_t threads;
    double seconds;
    bool profiles;
    bevel_network_options options;
} arguments;

static void read_option(const char *option, const char *value, arguments *a) {
    if (strcmp(option, "--output") == 0 && *value)
        a->outputs.words[a->outputs.count++] = value;
    else if (strcmp(option, "--shape") == 0 && *value)
        a->shapes.words[a->shapes.count++] = value;
    else if (strcmp(option, "--seconds") == 0)
        a->seconds = read_seconds(option, value);
    else if (strcmp(option, "--profile") == 0 && !*value)
        a->profiles = true;
    else if (strcmp(option, "--skip-padding") == 0 && !*value)
        a->options.skip_padding = true;
    else if (strcmp(option, "--threads") == 0)
        a->threads = (int32_t)read_count(option, value, BEVEL_MAX_THREADS);
    else if (strcmp(option, "--isa") == 0)
        a->isa = value;
    else
        refuse_word(option, "is not an option of run, or not in that form");
}

/* Its lists share one allocation. */
static arguments read_arguments(char **words) {
    static const char *const flags[] = {"--profile", "--skip-padding", NULL};
    int64_t count = 0;
    while (words[count])
        count++;
    const char **room = allocate_or_give_up(3 * count, sizeof *room), *word, *value;
    arguments a = {.inputs.words = room,
                   .outputs.words = room + count,
                   .shapes.words = room + 2 * count,
                   .seconds = 1,
                   .options = bevel_network_defaults()};
    while ((word = next_word(&words, usage, flags, &value)))
        if (value)
            read_option(word, value, &a);
        else
            *(a.model ? &a.inputs.words[a.inputs.count++] : &a.model) = word;
    if (!a.model)
        refuse_word("run", "needs a model");
    if (a.inputs.count > 0 && a.shapes.count > 0)
        refuse_word("--shape", "is for generated inputs, and not for files");
    return a;
}

/* ---- Timing ---- */

static int compare_times(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void time_runs(bevel_context *context, const bevel_network *network, const input_set *inputs,
                      double seconds) {
    double *times = allocate_or_give_up(MOST_RUNS, sizeof *times);
    const bevel_named_tensor *outputs;
    int count = 0;
    const double start = seconds_now();
    for (double before = start; count == 0 || (count < MOST_RUNS && before - start < seconds);) {
        must(context,
             bevel_network_run(context, network, inputs->tensors, inputs->count, &outputs));
        times[count] = seconds_now() - before;
        before += times[count++];
    }
    qsort(times, count, sizeof *times, compare_times);
    fprintf(stderr,
            "runs:         %d, on %s with %d thread(s)\n"
            "latency:      median %.4g ms, least %.4g ms, 99th percentile %.4g ms\n",
            count, bevel_context_isa(context), bevel_context_threads(context),
            1e3 * times[count / 2], 1e3 * times[0], 1e3 * times[count - 1 - count / 100]);
    free(times);
}

typedef struct kind_time {
    double seconds; /* first, for compare_times */
    const char *kind;
    int64_t nodes;
} kind_time;

static void print_profile(const bevel_network_node *nodes, const double *seconds, int64_t count,
                          int64_t runs) {
    kind_time *kinds = allocate_or_give_up(count, sizeof *kinds);
    int64_t kind_count = 0;
    double total = 1e-30;
    for (int64_t i = 0; i < count; i++)
        total += seconds[i];
    printf("\n%10s %6s  %-24s %s\n", "ms", "share", "kind", "node");
    for (int64_t i = 0; i < count; i++) {
        printf("%10.4f %5.1f%%  %-24s ", 1e3 * seconds[i] / (double)runs, 100 * seconds[i] / total,
               nodes[i].kind);
        print_safely(stdout, nodes[i].name);
        putchar('\n');
        kind_time *k = kinds;
        while (k->kind && strcmp(k->kind, nodes[i].kind) != 0)
            k++;
        kind_count += !k->kind;
        *k = (kind_time){k->seconds + seconds[i], nodes[i].kind, k->nodes + 1};
    }
    qsort(kinds, kind_count, sizeof *kinds, compare_times);
    printf("\n%10s %6s  %-24s %s\n", "ms", "share", "kind", "nodes");
    for (int64_t i = kind_count - 1; i >= 0; i--)
        printf("%10.4f %5.1f%%  %-24s %" PRId64 "\n", 1e3 * kinds[i].seconds / (double)runs,
               100 * kinds[i].seconds / total, kinds[i].kind, kinds[i].nodes);
    free(kinds);
}

static void profile(bevel_context *context, const bevel_network *network, const input_set *inputs,
                    double seconds) {
    int64_t count, runs = 0;
    const bevel_network_node *nodes = bevel_network_nodes(network, &count);
    const bevel_named_tensor *outputs;
    double *sums = allocate_or_give_up(count, sizeof *sums);
    for (const double start = seconds_now(); runs == 0 || seconds_now() - start < seconds; runs++)
        must(context, bevel_network_profile(context, network, inputs->tensors, inputs->count,
                                            &outputs, sums));
    print_profile(nodes, sums, count, runs);
    free(sums);
}

int run_network(char **words) {
    const double start = seconds_now();
    const arguments a = read_arguments(words);
    bevel_context *context = open_chosen_context(a.isa, a.threads);
    bevel_network *network;
    must(context, bevel_network_open(context, a.model, &a.options, &network));
    const double opened = seconds_now();
    const input_set inputs = a.inputs.count ? read_inputs(context, network, a.inputs)
                                            : generate_inputs(network, a.shapes);
    check_destinations(context, network, a.outputs, a.model, inputs.paths);
    for (int64_t i = 0; i < inputs.count && a.inputs.count == 0; i++) {
        fputs("generated:    ", stderr);
        print_array(stderr, &inputs.tensors[i], false);
    }

    const bevel_named_tensor *outputs;
    int64_t output_count;
    const double ready = seconds_now();
    must(context, bevel_network_run(context, network, inputs.tensors, inputs.count, &outputs));
    const double finished = seconds_now();
    fprintf(stderr, "open:         %.1f ms\nfirst run:    %.1f ms\npeak memory:  %.1f MiB\n",
            1e3 * (opened - start), 1e3 * (finished - ready),
            (double)resident_memory().peak / (1 << 20));
    write_outputs(context, network, a.outputs, outputs);
    bevel_network_outputs(network, &output_count);
    for (int64_t i = 0; i < output_count; i++)
        print_array(stdout, &outputs[i], true);
    finish_printing();

    if (a.seconds > 0)
        time_runs(context, network, &inputs, a.seconds);
    if (a.profiles)
        profile(context, network, &inputs, a.seconds);
    finish_printing();
    free_inputs(&inputs);
    free(a.inputs.words);
    bevel_network_close(network);
    bevel_context_destroy(context);
    return EXIT_SUCCESS;
}
