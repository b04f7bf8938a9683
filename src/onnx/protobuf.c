#include "onnx/protobuf.h"

#include "memory/failures.h"

enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 }; /* wire types */

enum {
    MOST_DEPTH = 4 * BV_MOST_NESTING + 8, /* a subgraph is three messages deeper than its parent */
    MOST_DECODED_BYTES = 1 << 30,         /* two bytes of a file can make hundreds */
};

typedef BV_PROTO_LIST(char) any_list;

bevel_status bv_proto_take(bv_proto_file *file, int64_t count, int64_t item_size, void *pointer) {
    const int64_t bytes = bv_product(count, item_size);
    void *memory;
    if (bytes > MOST_DECODED_BYTES - file->memory.in_use)
        return BV_FAIL(file->context, BEVEL_ERROR_OVERFLOW,
                       "the graph is too large: it takes over 1 GiB without its weights");
    BV_TRY(bv_check_network_memory(file->context, file->network, file->memory.in_use, bytes));
    BV_TRY(bv_take_from(file->context, &file->memory, count, item_size, &memory));
    memset(memory, 0, bytes);
    memcpy(pointer, &memory, sizeof memory);
    return BEVEL_OK;
}

bevel_status bv_proto_append(bv_proto_file *file, void *list, int64_t item_size, void *pointer) {
    const int64_t first_room = bv_max(BV_CACHE_LINE / item_size, 1);
    any_list l;
    memcpy(&l, list, sizeof l);
    const int64_t rooms = l.count / first_room;
    if (l.count % first_room == 0 && !(rooms & (rooms - 1))) {
        char *larger;
        BV_TRY(bv_proto_take(file, bv_max(2 * l.count, first_room), item_size, &larger));
        l.items = l.count > 0 ? memcpy(larger, l.items, l.count * item_size) : larger;
    }
    const char *item = l.items + l.count++ * item_size;
    memcpy(list, &l, sizeof l);
    memcpy(pointer, &item, sizeof item);
    return BEVEL_OK;
}

/* ---- Bytes ---- */

static bevel_status read_file(bv_proto_file *file, int64_t offset, int64_t bytes, void *to) {
    const bv_error error = bv_os_read(file->descriptor, offset, bytes, to);
    return bv_check_read(file->context, error, "read it");
}

static bevel_status move_window(bv_proto_file *file, int64_t begin, int64_t end) {
    if (begin >= file->window_begin && end <= file->window_end)
        return BEVEL_OK;
    file->window_begin = begin;
    file->window_end = bv_min(begin + BV_PROTO_WINDOW_BYTES, file->bytes);
    return read_file(file, begin, file->window_end - begin, file->window);
}

static bevel_status read_span(bv_proto_file *file, bv_proto_span span, void *to) {
    const int64_t bytes = span.end - span.begin;
    if (bytes > BV_PROTO_WINDOW_BYTES)
        return read_file(file, span.begin, bytes, to);
    BV_TRY(move_window(file, span.begin, span.end));
    memcpy(to, file->window + (span.begin - file->window_begin), bytes);
    return BEVEL_OK;
}

static bevel_status refuse_bytes(bv_proto_file *file, int64_t at, const char *fault) {
    return BV_FAIL(file->context, BEVEL_ERROR_VALUE,
                   "the file is damaged, or is not an ONNX model: at byte %" PRId64 ", %s", at,
                   fault);
}

static bevel_status refuse_overrun(bv_proto_file *file, bv_proto_span span, uint64_t bytes) {
    if (span.end < file->bytes || bytes > INT32_MAX) /* protobuf's limit */
        return refuse_bytes(file, span.begin, "a field runs past the end of its message");
    return BV_FAIL(file->context, BEVEL_ERROR_VALUE,
                   "the file is truncated, as an unfinished download is: it has %" PRId64
                   " bytes of at least %" PRId64,
                   file->bytes, span.begin + (int64_t)bytes);
}

bevel_status bv_proto_varint(bv_proto_file *file, bv_proto_span *span, uint64_t *value) {
    BV_TRY(move_window(file, span->begin, bv_min(span->begin + 10, span->end)));
    *value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        if (span->begin == span->end)
            return refuse_overrun(file, *span, 1);
        const uint8_t byte = file->window[span->begin++ - file->window_begin];
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return BEVEL_OK;
    }
    return refuse_bytes(file, span->begin, "a number has more than ten bytes");
}

/* ---- Fields ---- */

typedef struct wire_field {
    uint64_t number;
    int type;
    bv_proto_span payload;
} wire_field;

static bevel_status next_field(bv_proto_file *file, bv_proto_span *span, wire_field *field) {
    const int64_t start = span->begin;
    uint64_t tag, value;
    BV_TRY(bv_proto_varint(file, span, &tag));
    *field = (wire_field){tag >> 3, (int)(tag & 7), {span->begin}};
    if (field->number == 0 || (field->type > DELIMITED && field->type != FIXED32))
        return refuse_bytes(file, start,
                            tag ? "a field has no valid tag"
                                : "there are zeros, as an unfinished download may leave");
    uint64_t bytes = field->type == FIXED64 ? 8 : field->type == FIXED32 ? 4 : 0;
    if (bytes == 0)
        BV_TRY(bv_proto_varint(file, span, field->type == VARINT ? &value : &bytes));
    if (bytes > (uint64_t)(span->end - span->begin))
        return refuse_overrun(file, *span, bytes);
    if (field->type == DELIMITED)
        field->payload.begin = span->begin;
    field->payload.end = span->begin += (int64_t)bytes;
    return BEVEL_OK;
}

static bool has_wire_type(const bv_proto_field *field, int wire_type) {
    static const unsigned allowed[] = {[BV_PROTO_INT] = 1 << VARINT,
                                       [BV_PROTO_FLOAT] = 1 << FIXED32,
                                       [BV_PROTO_TEXT] = 1 << DELIMITED,
                                       [BV_PROTO_MESSAGE] = 1 << DELIMITED,
                                       [BV_PROTO_INTS] = 1 << VARINT | 1 << DELIMITED,
                                       [BV_PROTO_FLOATS] = 1 << FIXED32 | 1 << DELIMITED,
                                       [BV_PROTO_TEXTS] = 1 << DELIMITED,
                                       [BV_PROTO_MESSAGES] = 1 << DELIMITED,
                                       [BV_PROTO_SPANS] = ~0U};
    return allowed[field->type] >> wire_type & 1;
}

static bevel_status read_text(bv_proto_file *file, bv_proto_span span, const char **text) {
    char *letters;
    BV_TRY(bv_proto_take(file, span.end - span.begin + 1, 1, &letters));
    *text = letters;
    return read_span(file, span, letters);
}

static bevel_status read_numbers(bv_proto_file *file, bv_proto_span span, bool floats, void *list) {
    if (floats && (span.end - span.begin) % 4 != 0)
        return refuse_bytes(file, span.begin, "a list of floats ends in part of one");
    while (span.begin < span.end) {
        void *item;
        BV_TRY(bv_proto_append(file, list, floats ? 4 : 8, &item));
        BV_TRY(floats ? read_span(file, (bv_proto_span){span.begin, span.begin + 4}, item)
                      : bv_proto_varint(file, &span, item));
        span.begin += floats ? 4 : 0;
    }
    return BEVEL_OK;
}

static void clear_texts(const bv_proto_schema *schema, char *message) {
    for (const bv_proto_field *field = schema->fields; field->number; field++)
        if (field->type == BV_PROTO_TEXT)
            *(const char **)(message + field->offset) = "";
}

static bevel_status decode(bv_proto_file *file, bv_proto_span span, const bv_proto_schema *schema,
                           int depth, char *message);

// NOLINTBEGIN(misc-no-recursion): at most MOST_DEPTH deep

/* A message that occurs again is merged with the first. */
static bevel_status decode_single(bv_proto_file *file, bv_proto_span span,
                                  const bv_proto_schema *schema, int depth, void *pointer) {
    char *message;
    memcpy(&message, pointer, sizeof message);
    if (!message) {
        BV_TRY(bv_proto_take(file, 1, schema->size, &message));
        clear_texts(schema, message);
        memcpy(pointer, &message, sizeof message);
    }
    return decode(file, span, schema, depth, message);
}

static bevel_status decode_field(bv_proto_file *file, bv_proto_span span,
                                 const bv_proto_field *field, int depth, void *member) {
    void *item;
    switch (field->type) {
    case BV_PROTO_INT:
        return bv_proto_varint(file, &span, member);
    case BV_PROTO_FLOAT:
        return read_span(file, span, member);
    case BV_PROTO_TEXT:
        return read_text(file, span, member);
    case BV_PROTO_MESSAGE:
        return decode_single(file, span, field->schema, depth + 1, member);
    case BV_PROTO_INTS:
    case BV_PROTO_FLOATS:
        return read_numbers(file, span, field->type == BV_PROTO_FLOATS, member);
    case BV_PROTO_TEXTS:
        BV_TRY(bv_proto_append(file, member, sizeof(char *), &item));
        return read_text(file, span, item);
    case BV_PROTO_MESSAGES:
        BV_TRY(bv_proto_append(file, member, field->schema->size, &item));
        clear_texts(field->schema, item);
        return decode(file, span, field->schema, depth + 1, item);
    default:
        BV_TRY(bv_proto_append(file, member, sizeof span, &item));
        *(bv_proto_span *)item = span;
        return BEVEL_OK;
    }
}

static bevel_status decode_fields(bv_proto_file *file, bv_proto_span span,
                                  const bv_proto_schema *schema, int depth, char *message) {
    bv_proto_header *header = (bv_proto_header *)message;
    header->bytes += span.end - span.begin;
    while (span.begin < span.end) {
        wire_field found;
        BV_TRY(next_field(file, &span, &found));
        const bv_proto_field *field = schema->fields;
        while (field->number && (uint64_t)field->number != found.number)
            field++;
        if (!field->number)
            continue;
        if (!has_wire_type(field, found.type))
            return refuse_bytes(file, found.payload.begin, "a field has the wrong wire type");
        header->fields |= 1U << field->number;
        BV_TRY(decode_field(file, found.payload, field, depth, message + field->offset));
    }
    return BEVEL_OK;
}

static bevel_status decode(bv_proto_file *file, bv_proto_span span, const bv_proto_schema *schema,
                           int depth, char *message) {
    if (depth > MOST_DEPTH)
        return BV_FAIL(file->context, BEVEL_ERROR_OVERFLOW, "subgraphs nest more than %d deep",
                       BV_MOST_NESTING);
    const bevel_status status = decode_fields(file, span, schema, depth, message);
    const bool is_outermost = schema->noun && depth == 2; /* the model, its graph, then this */
    const char *name = is_outermost ? *(const char **)(message + schema->fields->offset) : "";
    return *name ? bv_blame(file->context, status, schema->noun, name) : status;
}

// NOLINTEND(misc-no-recursion)

bevel_status bv_proto_decode(bv_proto_file *file, const bv_proto_schema *schema, void *pointer) {
    memset(pointer, 0, sizeof(void *));
    return decode_single(file, (bv_proto_span){0, file->bytes}, schema, 0, pointer);
}
