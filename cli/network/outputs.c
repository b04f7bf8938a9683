#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>

#include "arrays.h"

enum { PRINTED_VALUES = 6 };

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* A .npy file takes one output, which this gives. A safetensors file takes that, or with NULL all.
 */
static const bevel_port *destination_of(const bevel_network *network, const char *word,
                                        const char **path) {
    int64_t count;
    const bevel_port *ports = bevel_network_outputs(network, &count);
    const bevel_port *port = port_of_word(word, ports, count, path);
    const char *sign = strchr(word, '=');
    struct stat facts;
    if (*path == word && sign && !strchr(sign, '/') && !memchr(word, '/', sign - word) &&
        stat(word, &facts) != 0)
        give_up("'%s' names no output: `bevel inspect` lists them", word);
    if (!ends_with(*path, ".npy") && !ends_with(*path, ".safetensors"))
        give_up("the name '%s' ends with neither .npy nor .safetensors", *path);
    if (!port && ends_with(*path, ".npy"))
        give_up("say which output '%s' is for, as in %s=%s", *path, ports[0].name, *path);
    return port;
}

/* Saving keeps a safetensors file's other arrays, and refuses a file that it cannot read. */
static void check_is_plain(bevel_context *context, const char *path) {
    bevel_file_options options = bevel_file_defaults();
    options.mode = BEVEL_FILE_READ_ONLY;
    bevel_file *file;
    int64_t count;
    bevel_file_open(context, path, &options, &file);
    const bevel_metadata *metadata = bevel_file_metadata(file, &count);
    for (int64_t i = 0; i < count; i++)
        if (strncmp(metadata[i].key, "bevel.", strlen("bevel.")) == 0)
            give_up("'%s' is a %s file, so no output may go there", path, metadata[i].key);
    bevel_file_close(file);
}

void check_destinations(bevel_context *context, const bevel_network *network, word_list places,
                        const char *model, word_list inputs) {
    for (int64_t i = 0; i < places.count; i++) {
        const char *path, *other;
        struct stat facts;
        destination_of(network, places.words[i], &path);
        for (int64_t j = -1; j < inputs.count; j++)
            if (are_same_file(path, j < 0 ? model : inputs.words[j]))
                give_up("'%s' is %s, so no output may go there", path,
                        j < 0 ? "the model" : "an input");
        if (!ends_with(path, ".npy")) {
            check_is_plain(context, path);
            continue;
        }
        if (stat(path, &facts) == 0 && (!S_ISREG(facts.st_mode) || facts.st_size > 0) &&
            !is_npy_file(path))
            give_up("'%s' is not a .npy file, and writing would destroy it", path);
        for (int64_t j = 0; j < i; j++) {
            destination_of(network, places.words[j], &other);
            if (are_same_file(path, other))
                give_up("'%s' can hold only one output", path);
        }
    }
}

void write_outputs(bevel_context *context, const bevel_network *network, word_list places,
                   const bevel_named_tensor *outputs) {
    int64_t count;
    const bevel_port *ports = bevel_network_outputs(network, &count);
    for (int64_t i = 0; i < places.count; i++) {
        const char *path;
        const bevel_port *port = destination_of(network, places.words[i], &path);
        const bevel_named_tensor *first = port ? &outputs[port - ports] : outputs;
        if (ends_with(path, ".npy"))
            write_npy(path, &first->tensor);
        else
            must(context, bevel_file_save(context, path, first, port ? 1 : count, NULL, 0));
    }
}

/* ---- Printing ---- */

static double float_of(bevel_dtype dtype, uint64_t bits) {
    const union {
        uint64_t bits;
        float narrow;
        double wide;
    } word = {dtype.code == BEVEL_CODE_BFLOAT ? bits << 16 : bits};
    if (dtype.bits > 16 || dtype.code == BEVEL_CODE_BFLOAT)
        return dtype.bits == 64 ? word.wide : (double)word.narrow;
    const int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    const double size = exponent == 31 ? (fraction ? (double)NAN : (double)INFINITY)
                        : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                       : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

static void print_element(FILE *stream, const bevel_tensor *tensor, int64_t index) {
    const int size = tensor->dtype.bits / 8, spare = 64 - tensor->dtype.bits;
    uint64_t bits = 0;
    memcpy(&bits, (const char *)tensor->data + index * size, size);
    if (tensor->dtype.code == BEVEL_CODE_INT)
        fprintf(stream, " %" PRId64, (int64_t)(bits << spare) >> spare);
    else if (tensor->dtype.code == BEVEL_CODE_UINT || tensor->dtype.code == BEVEL_CODE_BOOL)
        fprintf(stream, " %" PRIu64, bits);
    else
        fprintf(stream, " %g", float_of(tensor->dtype, bits));
}

void print_array(FILE *stream, const bevel_named_tensor *array, bool with_values) {
    static const char *const words[] = {"int", "uint", "float", "", "bfloat"};
    const bevel_tensor *tensor = &array->tensor;
    print_safely(stream, array->name);
    if (tensor->dtype.code == BEVEL_CODE_BOOL)
        fputs(": bool [", stream);
    else
        fprintf(stream, ": %s%d [", words[tensor->dtype.code], tensor->dtype.bits);
    for (int d = 0; d < tensor->ndim; d++)
        fprintf(stream, "%s%" PRId64, d ? ", " : "", tensor->shape[d]);
    fputs("]", stream);
    const int64_t count = with_values ? bytes_of(tensor) / (tensor->dtype.bits / 8) : 0;
    for (int64_t i = 0; i < count && i < PRINTED_VALUES; i++)
        print_element(stream, tensor, i);
    fputs(count > PRINTED_VALUES ? " ...\n" : "\n", stream);
}
