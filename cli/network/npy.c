/* NumPy's .npy files: a magic string, a version, the header's length, a Python dict, and data. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "arrays.h"

static const char magic[6] = {'\x93', 'N', 'U', 'M', 'P', 'Y'};
static const char letter_of_code[] = "iuf   b"; /* by DLPack's code */

enum { LONGEST_HEADER = 10000 /* as in NumPy */, ALIGNMENT = 64 };

int64_t bytes_of(const bevel_tensor *tensor) {
    int64_t bytes = tensor->dtype.bits / 8;
    for (int d = 0; d < tensor->ndim; d++)
        if (__builtin_mul_overflow(bytes, tensor->shape[d], &bytes))
            bytes = INT64_MAX;
    return bytes;
}

bool is_npy_file(const char *path) {
    struct stat facts;
    char start[sizeof magic];
    FILE *file = stat(path, &facts) == 0 && S_ISREG(facts.st_mode) ? fopen(path, "rb") : NULL;
    const bool is_npy =
        file && fread(start, sizeof start, 1, file) == 1 && memcmp(start, magic, sizeof magic) == 0;
    if (file)
        fclose(file);
    return is_npy;
}

/* ---- Reading ---- */

typedef struct npy_header {
    const char *path, *at; /* in its text, which ends with NUL */
    bool is_big_endian, is_fortran;
} npy_header;

static bool accept(npy_header *h, const char *word) {
    h->at += strspn(h->at, " \n");
    const bool is_next = strncmp(h->at, word, strlen(word)) == 0;
    h->at += is_next ? strlen(word) : 0;
    return is_next;
}

static void expect(npy_header *h, const char *word) {
    if (!accept(h, word))
        give_up("'%s' has a bad header: expected %s at \"%.20s\"", h->path, word, h->at);
}

static void read_type(npy_header *h, bevel_dtype *dtype) {
    if (!accept(h, "'"))
        give_up("'%s' has a structured type, expected numbers or booleans", h->path);
    const char *name = h->at;
    const int length = (int)strcspn(name, "'");
    const char *letter = length == 3 && name[1] != ' ' ? strchr(letter_of_code, name[1]) : NULL;
    if (!letter || !strchr("<>|=", name[0]) ||
        !strchr(*letter == 'b'   ? "1"
                : *letter == 'f' ? "248"
                                 : "1248",
                name[2]))
        give_up("'%s' has type '%.*s', expected booleans, integers or floats of up to 64 bits",
                h->path, length < 20 ? length : 20, name);
    *dtype = bevel_dtype_of((uint8_t)(letter - letter_of_code), (uint8_t)(8 * (name[2] - '0')));
    h->is_big_endian = name[0] == '>';
    h->at += length;
    expect(h, "'");
}

static void read_shape(npy_header *h, owned_array *array) {
    expect(h, "(");
    for (array->tensor.ndim = 0; !accept(h, ")"); accept(h, ",")) {
        const size_t digits = strspn(h->at, "0123456789");
        if (digits < 1 || digits > 18 || array->tensor.ndim == BEVEL_MAX_DIMS)
            give_up("'%s' has a bad header: expected up to %d sizes at \"%.20s\"", h->path,
                    BEVEL_MAX_DIMS, h->at);
        array->shape[array->tensor.ndim++] = strtoll(h->at, NULL, 10);
        h->at += digits + (h->at[digits] == 'L'); /* from Python 2 */
    }
}

static void parse_header(npy_header *h, owned_array *array) {
    enum { TYPE = 1, ORDER = 2, SHAPE = 4 };
    int seen = 0;
    expect(h, "{");
    for (; !accept(h, "}"); accept(h, ",")) {
        const int key = accept(h, "'descr'")           ? TYPE
                        : accept(h, "'fortran_order'") ? ORDER
                        : accept(h, "'shape'")         ? SHAPE
                                                       : 0;
        if (!key)
            give_up("'%s' has a bad header: expected a key at \"%.20s\"", h->path, h->at);
        seen |= key;
        expect(h, ":");
        if (key == TYPE)
            read_type(h, &array->tensor.dtype);
        else if (key == SHAPE)
            read_shape(h, array);
        else if (!(h->is_fortran = accept(h, "True")))
            expect(h, "False");
    }
    if (seen != (TYPE | ORDER | SHAPE))
        give_up("'%s' has a bad header: it lacks descr, fortran_order or shape", h->path);
}

static void read_exactly(FILE *file, const char *path, void *to, size_t bytes) {
    if (fread(to, 1, bytes, file) != bytes)
        give_up("cannot read '%s': %s", path, ferror(file) ? strerror(errno) : "it is truncated");
}

static void swap_bytes(char *data, int64_t bytes, int size) {
    for (char *element = data; element < data + bytes; element += size)
        for (int i = 0; i < size / 2; i++) {
            const char byte = element[i];
            element[i] = element[size - 1 - i];
            element[size - 1 - i] = byte;
        }
}

void read_npy(const char *path, owned_array *array) {
    struct stat facts;
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &facts) != 0)
        give_up("cannot open '%s': %s", path, strerror(errno));
    uint8_t start[sizeof magic + 2];
    uint32_t length = 0;
    read_exactly(file, path, start, sizeof start);
    const int version = start[sizeof magic];
    if (version < 1 || version > 3)
        give_up("'%s' is in .npy format %d, expected 1 to 3", path, version);
    read_exactly(file, path, &length, version == 1 ? 2 : 4);
    if (length > LONGEST_HEADER)
        give_up("'%s' has a bad header: it is longer than %d bytes", path, LONGEST_HEADER);
    char text[LONGEST_HEADER + 1] = "";
    read_exactly(file, path, text, length);
    npy_header header = {path, text, false, false};
    array->tensor = bevel_dense(NULL, BEVEL_UINT8, 0, array->shape);
    parse_header(&header, array);

    const int64_t bytes = bytes_of(&array->tensor), held = facts.st_size - ftell(file);
    if (bytes != held)
        give_up("'%s' is %s: its shape needs %" PRId64 " bytes of data, and it has %" PRId64, path,
                bytes > held ? "truncated" : "more than one array", bytes, held);
    array->tensor.data = allocate_or_give_up(bytes, 1);
    read_exactly(file, path, array->tensor.data, bytes);
    fclose(file);
    if (header.is_big_endian)
        swap_bytes(array->tensor.data, bytes, array->tensor.dtype.bits / 8);
    if (header.is_fortran && bytes > 0) {
        for (int d = 0; d < array->tensor.ndim; d++)
            array->strides[d] = d == 0 ? 1 : array->strides[d - 1] * array->shape[d - 1];
        array->tensor.strides = array->strides;
    }
}

/* ---- Writing ---- */

static bool write_contents(FILE *file, const void *data) {
    const bevel_tensor *tensor = data;
    char text[128 + 24 * BEVEL_MAX_DIMS];
    int length =
        snprintf(text, sizeof text, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (",
                 letter_of_code[tensor->dtype.code], tensor->dtype.bits / 8);
    for (int d = 0; d < tensor->ndim; d++)
        length += snprintf(text + length, sizeof text - length, "%" PRId64 ",", tensor->shape[d]);
    length += snprintf(text + length, sizeof text - length, ")}");
    const int lead = sizeof magic + 4,
              padded = (lead + length) / ALIGNMENT * ALIGNMENT + ALIGNMENT - lead;
    const size_t bytes = bytes_of(tensor);
    return fprintf(file, "%.6s\1%c%c%c%-*s\n", magic, 0, padded % 256, padded / 256, padded - 1,
                   text) > 0 &&
           (bytes == 0 || fwrite(tensor->data, bytes, 1, file) == 1);
}

void write_npy(const char *path, const bevel_tensor *tensor) {
    if (letter_of_code[tensor->dtype.code] == ' ')
        give_up("'%s' cannot hold bfloat16: write a .safetensors file", path);
    if (!replace_file(path, write_contents, tensor))
        give_up("cannot write '%s': %s", path, strerror(errno));
}
