/* The header is read twice: once to count what it holds, and once into memory of that size. */
#include "io/header.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/json.h"
#include "memory/failures.h"

typedef struct parser {
    bevel_context *context;
    const char *path, *text;
    bv_json_reader json;
    const char *entry; /* the name of the one being read, or NULL */
    int64_t tensor_count, metadata_count, size_count;
    const char *seal; /* or NULL */
    int64_t seal_end; /* the place of its closing quote in the text */
    /* NULL while counting. */
    bevel_named_tensor *tensors;
    bevel_metadata *metadata;
    int64_t *sizes;
    bv_file_extent *extents;
} parser;

/* A fault of syntax comes first, since what was read after it means nothing. */
__attribute__((cold, format(printf, 2, 3))) static void record_damage(const parser *p,
                                                                      const char *format, ...) {
    char cause[BV_MESSAGE_SIZE / 2], place[128] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (p->json.expected)
        snprintf(cause, sizeof cause, "expected %s at byte %td of the header", p->json.expected,
                 p->json.at - p->text);
    if (p->entry && strcmp(p->entry, BV_METADATA_NAME) == 0)
        snprintf(place, sizeof place, "metadata: ");
    else if (p->entry)
        snprintf(place, sizeof place, "tensor '%.100s': ", p->entry);
    bv_record_failure(p->context, "'%s' is damaged: %s%s", bv_path_tail(p->path), place, cause);
}

#define DAMAGED(p, ...) (record_damage(p, __VA_ARGS__), BEVEL_ERROR_VALUE)

static bevel_status check_syntax(const parser *p) {
    return p->json.expected ? DAMAGED(p, "bad JSON") : BEVEL_OK;
}

static bevel_status read_metadata(parser *p) {
    if (bv_json_accept(&p->json, "null"))
        return BEVEL_OK;
    for (int64_t i = 0; bv_json_next(&p->json, '{', i); i++, p->metadata_count++) {
        const char *key = bv_json_key(&p->json), *value = bv_json_string(&p->json);
        if (p->metadata)
            p->metadata[p->metadata_count] = (bevel_metadata){key, value};
    }
    return check_syntax(p);
}

/* Gives the length of the array, or `most` + 1 as soon as it proves longer. */
static int read_counts(bv_json_reader *json, int most, int64_t *counts) {
    int length = 0;
    for (; bv_json_next(json, '[', length); length++) {
        if (length == most)
            return most + 1;
        counts[length] = bv_json_count(json);
    }
    return length;
}

typedef struct description {
    const char *type_name, *checksum;
    int ndim;
    int64_t shape[BEVEL_MAX_DIMS], offsets[2];
} description;

/* Other fields are skipped, as the format's own reader does. */
static bevel_status read_fields(parser *p, description *tensor) {
    enum { DTYPE, SHAPE, OFFSETS, REQUIRED, CHECKSUM = REQUIRED, SEAL, FIELDS };
    static const char *const names[] = {"dtype", "shape", "data_offsets", BV_CHECKSUM_FIELD,
                                        BV_SEAL_FIELD};
    bool seen[FIELDS + 1] = {false};
    for (int64_t i = 0; bv_json_next(&p->json, '{', i); i++) {
        const char *key = bv_json_key(&p->json);
        int field = 0;
        while (field < FIELDS && strcmp(key, names[field]) != 0)
            field++;
        if (field < FIELDS && seen[field])
            return DAMAGED(p, "%s appears twice", key);
        seen[field] = true;
        if (field == DTYPE)
            tensor->type_name = bv_json_string(&p->json);
        if (field == SHAPE &&
            (tensor->ndim = read_counts(&p->json, BEVEL_MAX_DIMS, tensor->shape)) > BEVEL_MAX_DIMS)
            return DAMAGED(p, "its shape has more than %d dimensions", BEVEL_MAX_DIMS);
        if (field == OFFSETS && read_counts(&p->json, 2, tensor->offsets) != 2)
            return DAMAGED(p, "data_offsets is not a pair");
        if (field == CHECKSUM)
            tensor->checksum = bv_json_string(&p->json);
        if (field == SEAL) {
            p->seal = bv_json_string(&p->json);
            p->seal_end = p->json.at - 1 - p->text;
        }
        if (field == FIELDS)
            bv_json_skip_value(&p->json);
    }
    for (int field = 0; field < REQUIRED; field++)
        if (!seen[field])
            return DAMAGED(p, "%s is missing", names[field]);
    return check_syntax(p);
}

static bevel_status check_size(const parser *p, const description *tensor, bevel_dtype dtype) {
    int64_t bound = 1; /* without the zeros, as in a view */
    bool empty = false;
    for (int d = 0; d < tensor->ndim; d++) {
        bound = bv_product(bound, bv_max(tensor->shape[d], 1));
        empty |= tensor->shape[d] == 0;
    }
    if (bound > BV_MAX_BYTES / 8)
        return DAMAGED(p, "its shape overflows 2^57 elements");
    const int64_t bytes = empty ? 0 : bound * (dtype.bits / 8);
    if (tensor->offsets[1] - tensor->offsets[0] == bytes)
        return BEVEL_OK;
    return DAMAGED(p,
                   "its shape and type need %" PRId64 " bytes, but data_offsets is [%" PRId64
                   ", %" PRId64 "]",
                   bytes, tensor->offsets[0], tensor->offsets[1]);
}

static bevel_status read_tensor(parser *p) {
    description tensor = {.type_name = ""};
    bevel_dtype dtype;
    BV_TRY(read_fields(p, &tensor));
    if (!bv_format_type_named(tensor.type_name, &dtype))
        return BV_FAIL(p->context, BEVEL_ERROR_TYPE,
                       "'%s': tensor '%.100s' has the type '%.20s', which Bevel does not take",
                       bv_path_tail(p->path), p->entry, tensor.type_name);
    BV_TRY(check_size(p, &tensor, dtype));
    if (p->tensors) {
        int64_t *shape =
            memcpy(p->sizes + p->size_count, tensor.shape, tensor.ndim * sizeof *shape);
        bevel_named_tensor *named = &p->tensors[p->tensor_count];
        *named = (bevel_named_tensor){p->entry, bevel_dense(NULL, dtype, tensor.ndim, shape)};
        named->tensor.byte_offset = tensor.offsets[0];
        p->extents[p->tensor_count] = (bv_file_extent){
            tensor.offsets[0], tensor.offsets[1], p->entry, tensor.checksum != NULL,
            tensor.checksum ? strtoull(tensor.checksum, NULL, 16) : 0};
    }
    p->tensor_count++;
    p->size_count += tensor.ndim;
    return BEVEL_OK;
}

static bevel_status read_entries(parser *p, int64_t length, char *strings) {
    p->json = (bv_json_reader){.at = p->text, .end = p->text + length, .strings = strings};
    p->tensor_count = p->metadata_count = p->size_count = 0;
    bool has_metadata = false;
    for (int64_t i = 0; bv_json_next(&p->json, '{', i); i++) {
        const char *name = bv_json_key(&p->json);
        BV_TRY(check_syntax(p));
        const bool is_metadata = strcmp(name, BV_METADATA_NAME) == 0;
        if (is_metadata && has_metadata)
            return DAMAGED(p, BV_METADATA_NAME " appears twice");
        has_metadata |= is_metadata;
        p->entry = name;
        BV_TRY(is_metadata ? read_metadata(p) : read_tensor(p));
        p->entry = NULL;
    }
    bv_json_end(&p->json);
    return check_syntax(p);
}

static int compare_extents(const void *left, const void *right) {
    const bv_file_extent *a = left, *b = right;
    return a->begin != b->begin ? (a->begin > b->begin) - (a->begin < b->begin)
                                : (a->end > b->end) - (a->end < b->end);
}

static bevel_status check_coverage(parser *p, int64_t data_bytes) {
    qsort(p->extents, p->tensor_count, sizeof *p->extents, compare_extents);
    int64_t covered = 0;
    for (int64_t i = 0; i < p->tensor_count; i++) {
        const bv_file_extent *next = &p->extents[i];
        p->entry = next->name;
        if (next->begin < covered)
            return DAMAGED(p, "it overlaps tensor '%.100s'", next[-1].name);
        if (next->begin > covered)
            return DAMAGED(p, "a hole of %" PRId64 " bytes comes before it", next->begin - covered);
        if (next->end > data_bytes)
            return DAMAGED(
                p, "it ends at byte %" PRId64 " of the data, but the file is truncated at %" PRId64,
                next->end, data_bytes);
        covered = next->end;
    }
    p->entry = NULL;
    if (covered < data_bytes)
        return DAMAGED(p, "its last %" PRId64 " bytes belong to no tensor", data_bytes - covered);
    return BEVEL_OK;
}

/* Lays the arrays out in one allocation. `strings` comes last, since it alone is unaligned. */
static bevel_status allocate(parser *p, int64_t string_bytes, bv_file_header *header,
                             char **strings) {
    const int64_t tensors = p->tensor_count, entries = p->metadata_count;
    const size_t bytes = tensors * sizeof *p->tensors + entries * sizeof *p->metadata +
                         (tensors + entries) * sizeof(bv_name_pointer) +
                         p->size_count * sizeof *p->sizes + tensors * sizeof *p->extents;
    BV_TRY(bv_allocate(p->context, (int64_t)bytes + string_bytes + 1, &header->tensors));
    header->tensor_count = tensors;
    header->metadata_count = entries;
    p->tensors = header->tensors;
    p->metadata = header->metadata = (bevel_metadata *)(p->tensors + tensors);
    header->tensor_index = (bv_name_pointer *)(p->metadata + entries);
    header->metadata_index = header->tensor_index + tensors;
    p->sizes = (int64_t *)(header->metadata_index + entries);
    p->extents = header->extents = (bv_file_extent *)(p->sizes + p->size_count);
    *strings = (char *)(p->extents + tensors);
    return BEVEL_OK;
}

static bevel_status check_seal(const parser *p, char *text, int64_t length,
                               bv_file_header *header) {
    char lead[BV_SEAL_LEAD_SIZE];
    bv_seal_lead(length, lead);
    if (p->seal && !bv_starts_with(p->seal, BV_SEAL_VERSION))
        return BV_FAIL(p->context, BEVEL_ERROR_VALUE,
                       "'%s' has checksums in format %.*s: load it with a later Bevel",
                       bv_path_tail(p->path), (int)bv_min((int64_t)strcspn(p->seal, " "), 20),
                       p->seal);
    header->has_checksums = p->seal && bv_starts_with(p->seal, lead);
    if (!header->has_checksums)
        return BEVEL_OK;
    char digits[BV_CHECKSUM_DIGITS + 1];
    memset(text + p->seal_end - BV_CHECKSUM_DIGITS, '0', BV_CHECKSUM_DIGITS);
    snprintf(digits, sizeof digits, "%016" PRIx64, bv_checksum(p->context, text, 0, length));
    return strcmp(p->seal + strlen(lead), digits) == 0
               ? BEVEL_OK
               : DAMAGED(p, "its header does not match its checksum");
}

bevel_status bv_header_parse(bevel_context *context, const char *path, char *text, int64_t length,
                             int64_t data_bytes, bool verifies, bv_file_header *header) {
    parser p = {.context = context, .path = path, .text = text};
    char *strings;
    *header = (bv_file_header){0};
    BV_TRY(bv_scratch_take(context, length, 1, &strings));
    BV_TRY(read_entries(&p, length, strings));
    BV_TRY(allocate(&p, p.json.strings - strings, header, &strings));
    BV_TRY(read_entries(&p, length, strings));

    const char *twice =
        bv_index_names(p.tensors, p.tensor_count, sizeof *p.tensors, header->tensor_index);
    if (twice)
        return DAMAGED(&p, "tensor '%.100s' appears twice", twice);
    twice =
        bv_index_names(p.metadata, p.metadata_count, sizeof *p.metadata, header->metadata_index);
    if (twice)
        return DAMAGED(&p, "the metadata key '%.100s' appears twice", twice);
    BV_TRY(check_coverage(&p, data_bytes));
    return verifies ? check_seal(&p, text, length, header) : BEVEL_OK;
}
