/* `bevel inspect`. */
#include <stdlib.h>

#include "arrays.h"
#include "options.h"

static const char usage[] =
    "usage: bevel inspect MODEL\n"
    "\n"
    "Prints a network's inputs, outputs and weights, what was fused and what was not, and in int8\n"
    "each layer's form and the measured error; or the operators that keep it from opening. "
    "Bevel's\n"
    "own file is held to all of its checksums.\n";

static const char *read_path(char **words) {
    const char *word, *value, *path = NULL;
    while ((word = next_word(&words, usage, (const char *[]){NULL}, &value))) {
        if (value || path)
            refuse_word(word, value ? "is not an option here" : "is one file too many");
        path = word;
    }
    if (!path)
        refuse_word("inspect", "needs a model");
    return path;
}

void print_summary(bevel_context *context, const bevel_network *network) {
    int64_t length;
    must(context, bevel_network_summary(context, network, NULL, 0, &length));
    char *text = allocate_or_give_up(length + 1, 1);
    must(context, bevel_network_summary(context, network, text, length + 1, NULL));
    fputs(text, stdout);
    finish_printing();
    free(text);
}

int run_inspect(char **words) {
    const char *path = read_path(words);
    bevel_context *context = open_context(NULL, 0);
    bevel_network_options options = bevel_network_defaults();
    options.verify = true;
    bevel_network *network;
    must(context, bevel_network_open(context, path, &options, &network));
    print_summary(context, network);
    bevel_network_close(network);
    bevel_context_destroy(context);
    return EXIT_SUCCESS;
}
