/* `bevel convert`. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "arrays.h"
#include "options.h"

static const char usage[] =
    "usage: bevel convert MODEL OUT\n"
    "       bevel convert --int8 MODEL OUT [SAMPLE...] [OPTIONS]\n"
    "\n"
    "Writes a network as Bevel's own safetensors file, fused and packed, which opens at once on\n"
    "any processor. It replaces another such file, but no other kind.\n"
    "\n"
    "With --int8, each layer takes the fastest form that keeps the outputs near the float ones. A\n"
    "SAMPLE is a safetensors file of inputs by name, or NAME=FILE.npy for each input, or FILE.npy\n"
    "for the only one. It may be a batch, or several runs' inputs stacked along their first axes.\n"
    "Without samples no error is known, and layers take only forms that withstand outliers.\n"
    "\n"
    "  --max-error E    the most relative error of any output (0.1)\n"
    "  --skip NAME      leave in float the layers whose names begin so; may be repeated\n"
    "  --skip-padding   measure as `bevel run --skip-padding` runs\n"
    "  --threads N      use N threads\n";

typedef struct arguments {
    const char *model, *out;
    word_list samples;
    const char **skip;
    bool is_int8;
    int32_t threads;
    bevel_network_options opening;
    bevel_quantize_options options;
} arguments;

static double read_error(const char *option, const char *text) {
    char *rest;
    const double error = strtod(text, &rest);
    if (rest == text || *rest || !(error >= 0))
        refuse_word(option, "takes a number, 0 or more");
    return error;
}

static arguments read_arguments(char **words) {
    static const char *const flags[] = {"--int8", "--skip-padding", NULL};
    int64_t count = 0;
    while (words[count])
        count++;
    arguments a = {.samples.words = allocate_or_give_up(count, sizeof(char *)),
                   .skip = allocate_or_give_up(count, sizeof(char *)),
                   .opening = bevel_network_defaults(),
                   .options = bevel_quantize_defaults()};
    a.options.skip = a.skip;
    const char *word, *value, *int8_option = NULL;
    while ((word = next_word(&words, usage, flags, &value))) {
        if (!value) {
            *(!a.model ? &a.model : !a.out ? &a.out : &a.samples.words[a.samples.count++]) = word;
        } else if (strcmp(word, "--int8") == 0 && !*value) {
            a.is_int8 = true;
        } else if (strcmp(word, "--threads") == 0) {
            a.threads = (int32_t)read_count(word, value, BEVEL_MAX_THREADS);
        } else if (strcmp(word, "--max-error") == 0) {
            a.options.max_error = read_error(int8_option = word, value);
        } else if (strcmp(word, "--skip") == 0 && *value) {
            a.skip[a.options.skip_count++] = value;
            int8_option = word;
        } else if (strcmp(word, "--skip-padding") == 0 && !*value) {
            a.opening.skip_padding = true;
            int8_option = word;
        } else {
            refuse_word(word, "is not an option here");
        }
    }
    if (!a.out)
        refuse_word("convert", "needs a model and a file to write");
    if (!a.is_int8 && a.samples.count > 0)
        refuse_word(a.samples.words[0], "is one file too many");
    if (!a.is_int8 && int8_option)
        refuse_word(int8_option, "needs --int8");
    return a;
}

/* Saving would refuse most of these too, but only after the work. */
static void check_destination(const arguments *a) {
    const char *slash = strrchr(a->out, '/');
    const size_t length = slash ? slash + 1 - a->out : 0;
    char *folder = memcpy(allocate_or_give_up((int64_t)length + 2, 1), a->out, length);
    folder[length] = '.';
    if (access(folder, W_OK) != 0)
        give_up("'%s' lies in no folder that can be written", a->out);
    free(folder);
    if (are_same_file(a->model, a->out))
        give_up("'%s' is the float model, whose weights would be lost", a->out);
    if (is_npy_file(a->out))
        give_up("'%s' is an array: the file to write comes before the samples", a->out);
}

/* A terminal gets one line that changes, and a log a line for each tenth. */
static bool show_progress(void *user, int64_t done, int64_t total) {
    int *shown = user;
    const bool is_terminal = isatty(STDERR_FILENO);
    const int percent = (int)(is_terminal ? 100 * done / total : 10 * done / total * 10);
    if (percent != *shown)
        fprintf(stderr, "%sconverting:   [%-20.*s] %d%%%s", is_terminal ? "\r" : "", percent / 5,
                "####################", percent, is_terminal && done < total ? "" : "\n");
    *shown = percent;
    return true;
}

/* The words of the first sample: a safetensors file, or an array for each input. */
static word_list first_sample(const bevel_network *network, word_list words) {
    int64_t port_count;
    const bevel_port *ports = bevel_network_inputs(network, &port_count);
    const char *path;
    port_of_word(words.words[0], ports, port_count, &path);
    if (!is_npy_file(path) || port_count == 0)
        words.count = 1;
    else if (port_count < words.count)
        words.count = port_count;
    return words;
}

static bevel_calibration *calibrate(bevel_context *context, const bevel_network *network,
                                    word_list words) {
    bevel_calibration *calibration;
    const bool is_terminal = isatty(STDERR_FILENO);
    must(context, bevel_calibration_create(context, network, &calibration));
    for (int64_t done = 0; done < words.count;) {
        const word_list sample =
            first_sample(network, (word_list){words.words + done, words.count - done});
        const input_set inputs = read_inputs(context, network, sample);
        if (bevel_calibration_add(context, calibration, inputs.tensors, inputs.count) != BEVEL_OK)
            give_up("'%s': %s", sample.words[0], bevel_context_message(context));
        free_inputs(&inputs);
        done += sample.count;
        if (is_terminal)
            fprintf(stderr, "\rreading:      %d%%%s", (int)(100 * done / words.count),
                    done < words.count ? "" : "\n");
    }
    return calibration;
}

static bevel_network *quantize(bevel_context *context, const bevel_network *network,
                               const arguments *a) {
    bevel_network *quantized;
    int shown = -1;
    bevel_calibration *calibration =
        a->samples.count > 0 ? calibrate(context, network, a->samples) : NULL;
    bevel_quantize_options options = a->options;
    options.progress = show_progress;
    options.user = &shown;
    must(context, bevel_network_quantize(context, network, calibration, &options, &quantized));
    bevel_calibration_destroy(calibration);
    return quantized;
}

int run_convert(char **words) {
    const arguments a = read_arguments(words);
    bevel_context *context = open_context(NULL, a.threads);
    bevel_network *network, *quantized = NULL;
    if (a.is_int8)
        check_destination(&a);
    must(context, bevel_network_open(context, a.model, &a.opening, &network));
    if (a.is_int8)
        quantized = quantize(context, network, &a);
    must(context, bevel_network_save(context, quantized ? quantized : network, a.out));
    if (quantized)
        print_summary(context, quantized);
    bevel_network_close(quantized);
    bevel_network_close(network);
    bevel_context_destroy(context);
    free(a.samples.words);
    free(a.skip);
    return EXIT_SUCCESS;
}
