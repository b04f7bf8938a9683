/* Protobuf's wire format, decoded into structs that tables describe. The file is read through a
 * small window, and bulk data is only located, so that it can be read once, to where it belongs. */
#pragma once

#include "network/graph.h"

enum { BV_PROTO_WINDOW_BYTES = 8192 };

typedef struct bv_proto_file {
    bevel_context *context;
    const bevel_network *network; /* whose limit on memory holds for `memory` too */
    bv_scratch memory;            /* of all that is decoded */
    int descriptor;
    int64_t bytes;
    int64_t window_begin, window_end;
    uint8_t window[BV_PROTO_WINDOW_BYTES];
} bv_proto_file;

/* Offsets in the file. */
typedef struct bv_proto_span {
    int64_t begin, end;
} bv_proto_span;

#define BV_PROTO_LIST(type)                                                                        \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        int64_t count;                                                                             \
    }

typedef BV_PROTO_LIST(bv_proto_span) bv_proto_spans;
typedef BV_PROTO_LIST(const char *) bv_proto_texts;

/* What a member of a struct is. */
typedef enum bv_proto_type {
    BV_PROTO_INT,     /* int64_t */
    BV_PROTO_FLOAT,   /* float */
    BV_PROTO_TEXT,    /* const char *, which is "" if absent */
    BV_PROTO_MESSAGE, /* a pointer to its struct, which is NULL if absent */
    /* Lists of those. Numbers may be packed or not. */
    BV_PROTO_INTS,
    BV_PROTO_FLOATS,
    BV_PROTO_TEXTS,
    BV_PROTO_MESSAGES, /* the structs themselves */
    BV_PROTO_SPANS,    /* where the payloads are, whatever their wire type */
} bv_proto_type;

typedef struct bv_proto_field {
    int number; /* below 32 */
    bv_proto_type type;
    size_t offset;
    const struct bv_proto_schema *schema; /* of a message */
} bv_proto_field;

/* A message's struct begins with this. */
typedef struct bv_proto_header {
    uint32_t fields; /* a bit for each number that occurs */
    int64_t bytes;   /* in the file */
} bv_proto_header;

typedef struct bv_proto_schema {
    int64_t size;
    const bv_proto_field *fields; /* up to one with the number 0. Any others are skipped */
    const char *noun;             /* if not NULL, errors blame it, by the text of its first field */
} bv_proto_schema;

/* Decodes the whole file as one message. `pointer` is the address of a pointer to its struct. */
bevel_status bv_proto_decode(bv_proto_file *file, const bv_proto_schema *schema, void *pointer);

/* Takes one varint from the start of the span. */
bevel_status bv_proto_varint(bv_proto_file *file, bv_proto_span *span, uint64_t *value);

/* Zeroed memory that lasts as long as the messages. */
bevel_status bv_proto_take(bv_proto_file *file, int64_t count, int64_t item_size, void *pointer);

/* Adds a zeroed item to a BV_PROTO_LIST, and gives its address. */
bevel_status bv_proto_append(bv_proto_file *file, void *list, int64_t item_size, void *pointer);
