#include <stdlib.h>
#include <string.h>

#include "arrays.h"
#include "options.h"

/* What follows "NAME=", or NULL. */
static const char *after_name(const char *word, const char *name) {
    const size_t length = name ? strlen(name) : 0;
    return name && strncmp(word, name, length) == 0 && word[length] == '=' ? word + length + 1
                                                                           : NULL;
}

const bevel_port *port_of_word(const char *word, const bevel_port *ports, int64_t count,
                               const char **rest) {
    for (int64_t i = 0; i < count; i++)
        if ((*rest = after_name(word, ports[i].name)))
            return &ports[i];
    *rest = word;
    return count == 1 ? ports : NULL;
}

static input_set new_inputs(int64_t most) {
    return (input_set){.tensors = allocate_or_give_up(most, sizeof(bevel_named_tensor)),
                       .arrays = allocate_or_give_up(most, sizeof(owned_array)),
                       .paths.words = allocate_or_give_up(most, sizeof(char *))};
}

void free_inputs(const input_set *inputs) {
    for (int64_t i = 0; i < inputs->count; i++)
        free(inputs->arrays[i].tensor.data);
    free(inputs->tensors);
    free(inputs->arrays);
    free(inputs->paths.words);
    bevel_file_close(inputs->file);
}

/* ---- From files ---- */

/* The file may hold other arrays too. */
static void read_safetensors(bevel_context *context, const char *path, const bevel_port *ports,
                             int64_t port_count, input_set *inputs) {
    bevel_file *file;
    must(context, bevel_file_open(context, path, NULL, &file));
    if (inputs->file)
        refuse_word(path, "is one safetensors file too many");
    inputs->file = file;
    for (int64_t i = 0; i < port_count; i++) {
        const bevel_tensor *tensor = bevel_file_find(file, ports[i].name);
        if (tensor)
            inputs->tensors[inputs->count++] = (bevel_named_tensor){ports[i].name, *tensor};
    }
}

input_set read_inputs(bevel_context *context, const bevel_network *network, word_list files) {
    int64_t port_count;
    const bevel_port *ports = bevel_network_inputs(network, &port_count);
    input_set inputs = new_inputs(port_count + files.count);
    for (int64_t i = 0; i < files.count; i++) {
        const char *path, *sign = strchr(files.words[i], '=');
        const bevel_port *port = port_of_word(files.words[i], ports, port_count, &path);
        inputs.paths.words[inputs.paths.count++] = path;
        if (path == files.words[i] && sign && !is_npy_file(path) && is_npy_file(sign + 1))
            give_up("'%s' names no input: `bevel inspect` lists them", path);
        if (!is_npy_file(path)) {
            read_safetensors(context, path, ports, port_count, &inputs);
            continue;
        }
        if (!port)
            give_up("say which input '%s' is, as in %s=%s", path,
                    port_count ? ports[0].name : "NAME", path);
        owned_array *array = &inputs.arrays[inputs.count];
        read_npy(path, array);
        inputs.tensors[inputs.count++] = (bevel_named_tensor){port->name, array->tensor};
    }
    return inputs;
}

/* ---- Generated ---- */

static int32_t read_sizes(const char *word, const char *text, int32_t most, int64_t *sizes) {
    int32_t count = 0;
    for (const char *at = text; *at; at += (*at == 'x' || *at == ',') && at[1]) {
        const size_t digits = strspn(at, "0123456789");
        if (digits < 1 || digits > 18 || count == most)
            refuse_word(word,
                        "is neither INPUT=2x3x4 nor SIZE=2, with a name that the network has");
        sizes[count++] = strtoll(at, NULL, 10);
        at += digits;
    }
    return count;
}

/* Whether the word names a dynamic size, which it then gives to every input that has it. */
static bool apply_named_size(const char *word, const bevel_port *ports, const input_set *inputs) {
    bool is_size = false;
    for (int64_t i = 0; i < inputs->count; i++)
        for (int d = 0; d < ports[i].ndim; d++) {
            const char *size = after_name(word, ports[i].size_names[d]);
            if (size && ports[i].shape[d] < 0)
                is_size |= read_sizes(word, size, 1, &inputs->arrays[i].shape[d]) == 1;
        }
    return is_size;
}

/* Floats are spread over [-1, 1). Masks hide nothing, and other integers index any table. */
static void fill(const bevel_port *port, owned_array *array) {
    bevel_tensor *tensor = &array->tensor;
    const bool is_float =
        port->dtype.code == BEVEL_CODE_FLOAT || port->dtype.code == BEVEL_CODE_BFLOAT;
    tensor->dtype = is_float ? BEVEL_FLOAT32 : port->dtype;
    const int64_t bytes = bytes_of(tensor), size = tensor->dtype.bits / 8;
    if (bytes > bevel_memory_available())
        give_up("the input '%s' would not fit in memory", port->name);
    tensor->data = allocate_or_give_up(bytes, 1);
    const bool is_mask = strstr(port->name, "mask") || port->dtype.code == BEVEL_CODE_BOOL;
    for (int64_t i = 0; i < bytes / size; i++)
        if (is_float)
            ((float *)tensor->data)[i] =
                is_mask ? 1 : (float)((uint32_t)i * 2654435761U >> 8) * 0x1p-23F - 1;
        else
            ((char *)tensor->data)[i * size] = (char)is_mask;
}

input_set generate_inputs(const bevel_network *network, word_list shapes) {
    int64_t count;
    const bevel_port *ports = bevel_network_inputs(network, &count);
    input_set inputs = new_inputs(count);
    inputs.count = count;
    for (int64_t i = 0; i < count; i++) {
        owned_array *array = &inputs.arrays[i];
        array->tensor = bevel_dense(NULL, ports[i].dtype, ports[i].ndim, array->shape);
        for (int d = 0; d < ports[i].ndim; d++)
            array->shape[d] = ports[i].shape[d] < 0 ? 1 : ports[i].shape[d];
    }
    for (int64_t i = 0; i < shapes.count; i++) {
        const char *word = shapes.words[i], *sizes;
        const bevel_port *port = port_of_word(word, ports, count, &sizes);
        if (sizes == word && apply_named_size(word, ports, &inputs))
            continue;
        if (!port)
            refuse_word(word, "names no input and no dynamic size: `bevel inspect` lists them");
        owned_array *array = &inputs.arrays[port - ports];
        array->tensor.ndim = read_sizes(word, sizes, BEVEL_MAX_DIMS, array->shape);
    }
    for (int64_t i = 0; i < count; i++) {
        if (inputs.arrays[i].tensor.ndim < 0)
            give_up("the input '%s' may have any shape: give it one with --shape", ports[i].name);
        fill(&ports[i], &inputs.arrays[i]);
        inputs.tensors[i] = (bevel_named_tensor){ports[i].name, inputs.arrays[i].tensor};
    }
    return inputs;
}
