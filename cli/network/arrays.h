/* The arrays that the commands for networks read, generate and write. Any failure ends the program.
 */
#pragma once

#include "cli.h"

/* ---- npy.c ---- */

/* A tensor with memory of its own. It points into itself, so it stays where it was made. */
typedef struct owned_array {
    bevel_tensor tensor; /* whose data is to be freed */
    int64_t shape[BEVEL_MAX_DIMS], strides[BEVEL_MAX_DIMS];
} owned_array;

/* It saturates. */
int64_t bytes_of(const bevel_tensor *tensor);

/* Whether the file exists and begins as NumPy's do. */
bool is_npy_file(const char *path);
void read_npy(const char *path, owned_array *array);
/* Of a dense tensor. The file changes in one step. */
void write_npy(const char *path, const bevel_tensor *tensor);

/* ---- inputs.c ---- */

typedef struct word_list {
    const char **words;
    int64_t count;
} word_list;

/* A word is "NAME=REST", where NAME is a port's, or just REST. Gives that port, or else the only
 * one, or NULL. */
const bevel_port *port_of_word(const char *word, const bevel_port *ports, int64_t count,
                               const char **rest);

typedef struct input_set {
    bevel_named_tensor *tensors;
    owned_array *arrays;
    bevel_file *file;
    int64_t count;
    word_list paths; /* that they came from */
} input_set;

input_set read_inputs(bevel_context *context, const bevel_network *network, word_list files);
/* `shapes` has words such as "image=1x3x224x224" or "batch=8". */
input_set generate_inputs(const bevel_network *network, word_list shapes);
void free_inputs(const input_set *inputs);

/* ---- outputs.c ---- */

/* Refuses, before any work, a place whose writing would lose something. */
void check_destinations(bevel_context *context, const bevel_network *network, word_list places,
                        const char *model, word_list inputs);
void write_outputs(bevel_context *context, const bevel_network *network, word_list places,
                   const bevel_named_tensor *outputs);

/* A line with its name, type, shape and first few values. */
void print_array(FILE *stream, const bevel_named_tensor *array, bool with_values);

/* ---- inspect.c ---- */

void print_summary(bevel_context *context, const bevel_network *network);
