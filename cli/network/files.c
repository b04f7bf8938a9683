/* `bevel convert` and `bevel inspect`. */
#include <stdlib.h>

#include "options.h"

static const char convert_usage[] =
    "usage: bevel convert MODEL OUT\n"
    "\n"
    "Writes a network as Bevel's own safetensors file, fused and packed, which opens at once on\n"
    "any processor. It replaces another such file, but no other kind.\n";

static const char inspect_usage[] =
    "usage: bevel inspect MODEL\n"
    "\n"
    "Prints a network's inputs, outputs and weights, and what was fused and what was not; or the\n"
    "operators that keep it from opening. Bevel's own file is held to all of its checksums.\n";

static void read_paths(char **words, const char *command, const char *usage, int count,
                       const char **paths) {
    const char *word, *value;
    int given = 0;
    while ((word = next_word(&words, usage, (const char *[]){NULL}, &value))) {
        if (value || given == count)
            refuse_word(word, value ? "is not an option here" : "is one file too many");
        paths[given++] = word;
    }
    if (given < count)
        refuse_word(command, count == 1 ? "needs a model" : "needs a model and a file to write");
}

int run_convert(char **words) {
    const char *paths[2];
    read_paths(words, "convert", convert_usage, 2, paths);
    bevel_context *context = open_context(NULL, 0);
    bevel_network *network;
    must(context, bevel_network_open(context, paths[0], NULL, &network));
    must(context, bevel_network_save(context, network, paths[1]));
    bevel_network_close(network);
    bevel_context_destroy(context);
    return EXIT_SUCCESS;
}

int run_inspect(char **words) {
    const char *path;
    read_paths(words, "inspect", inspect_usage, 1, &path);
    bevel_context *context = open_context(NULL, 0);
    bevel_network_options options = bevel_network_defaults();
    options.verify = true;
    bevel_network *network;
    int64_t length;
    must(context, bevel_network_open(context, path, &options, &network));
    must(context, bevel_network_summary(context, network, NULL, 0, &length));
    char *text = allocate_or_give_up(length + 1, 1);
    must(context, bevel_network_summary(context, network, text, length + 1, NULL));
    fputs(text, stdout);
    finish_printing();
    free(text);
    bevel_network_close(network);
    bevel_context_destroy(context);
    return EXIT_SUCCESS;
}
