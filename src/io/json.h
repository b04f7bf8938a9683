/* As much JSON as a header needs, read and written strictly. */
#pragma once

#include "core/base.h"

/* A step that fails sets `expected` and stays at the fault. Later steps then do nothing, and give
 * false, 0 or "". */
typedef struct bv_json_reader {
    const char *at, *end;
    char *strings; /* where the next one is decoded to; none grows, even with its NUL */
    const char *expected;
} bv_json_reader;

/* For loops over an object (`bracket` is '{') or an array ('['): whether item `index` exists. An
 * object's item begins with bv_json_key. */
bool bv_json_next(bv_json_reader *json, char bracket, int64_t index);
const char *bv_json_key(bv_json_reader *json);
const char *bv_json_string(bv_json_reader *json);
/* A whole number from 0 to INT64_MAX. */
int64_t bv_json_count(bv_json_reader *json);
/* Takes `word` if it comes next. */
bool bv_json_accept(bv_json_reader *json, const char *word);
void bv_json_skip_value(bv_json_reader *json);
/* Only white space may be left. */
void bv_json_end(bv_json_reader *json);

/* With NULL for `text` it only measures. */
typedef struct bv_json_writer {
    char *text;
    int64_t length;
} bv_json_writer;

void bv_json_put(bv_json_writer *json, const char *syntax);
void bv_json_put_count(bv_json_writer *json, int64_t count);
void bv_json_put_string(bv_json_writer *json, const char *utf8);

bool bv_is_utf8(const char *text);
