#include "io/json.h"

#include <inttypes.h>
#include <stdio.h>

enum { DEEPEST = 64 };

/* The length of the character at `text`, or 0 if it is not UTF-8: cut short, longer than it need
 * be, a surrogate or past U+10FFFF. */
static int utf8_length(const char *text, int64_t available) {
    const uint8_t *bytes = (const uint8_t *)text, lead = bytes[0];
    if (lead < 0x80)
        return 1;
    const int length = lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
    if (length == 0 || length > available)
        return 0;
    for (int i = 1; i < length; i++)
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
    const int lowest = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    const int highest = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    return bytes[1] >= lowest && bytes[1] <= highest ? length : 0;
}

bool bv_is_utf8(const char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        const int length = utf8_length(text, end - text);
        if (length == 0)
            return false;
        text += length;
    }
    return true;
}

static char *put_utf8(char *to, uint32_t code) {
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *to++ = (char)(leads[more] | code >> 6 * more);
    for (int i = more - 1; i >= 0; i--)
        *to++ = (char)(0x80 | (code >> 6 * i & 0x3f));
    return to;
}

/* ---- Reading ---- */

static bool fail(bv_json_reader *json, const char *expected) {
    if (!json->expected)
        json->expected = expected;
    return false;
}

/* -1 at the end and after a failure. */
static int peek(const bv_json_reader *json) {
    return json->expected || json->at == json->end ? -1 : (uint8_t)*json->at;
}

static bool take(bv_json_reader *json, char letter) {
    const bool found = peek(json) == letter;
    json->at += found;
    return found;
}

static void skip_space(bv_json_reader *json) {
    while (take(json, ' ') || take(json, '\n') || take(json, '\r') || take(json, '\t'))
        ;
}

static bool take_token(bv_json_reader *json, char letter) {
    skip_space(json);
    return take(json, letter);
}

static bool at_digit(const bv_json_reader *json) { return peek(json) >= '0' && peek(json) <= '9'; }

bool bv_json_accept(bv_json_reader *json, const char *word) {
    const int64_t length = (int64_t)strlen(word);
    skip_space(json);
    if (json->expected || json->end - json->at < length || memcmp(json->at, word, length) != 0)
        return false;
    json->at += length;
    return true;
}

bool bv_json_next(bv_json_reader *json, char bracket, int64_t index) {
    const bool is_object = bracket == '{';
    if (index == 0 && !take_token(json, bracket))
        return fail(json, is_object ? "'{'" : "'['");
    if (take_token(json, is_object ? '}' : ']'))
        return false;
    return index == 0 || take(json, ',') || fail(json, is_object ? "',' or '}'" : "',' or ']'");
}

static uint32_t read_hex(bv_json_reader *json) {
    uint32_t unit = 0;
    for (int i = 0; i < 4; i++, json->at++) {
        const int lower = peek(json) | 0x20;
        if (!at_digit(json) && (lower < 'a' || lower > 'f'))
            return fail(json, "four hexadecimal digits");
        unit = unit << 4 | (lower >= 'a' ? lower - 'a' + 10 : lower - '0');
    }
    return unit;
}

/* What follows a backslash. */
static uint32_t read_escape(bv_json_reader *json) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    for (int i = 0; letters[i]; i++)
        if (take(json, letters[i]))
            return meanings[i];
    if (!take(json, 'u'))
        return fail(json, "one of JSON's escapes");
    const uint32_t unit = read_hex(json);
    if (unit == 0)
        return fail(json, "text without NUL");
    if (unit < 0xd800 || unit > 0xdfff)
        return unit;
    const uint32_t low = unit < 0xdc00 && take(json, '\\') && take(json, 'u') ? read_hex(json) : 0;
    if (low < 0xdc00 || low > 0xdfff)
        return fail(json, "a whole surrogate pair");
    return 0x10000 + ((unit - 0xd800) << 10) + (low - 0xdc00);
}

const char *bv_json_string(bv_json_reader *json) {
    char *const text = json->strings;
    char *to = text;
    if (!take_token(json, '"'))
        fail(json, "a string");
    while (!json->expected && !take(json, '"')) {
        int length;
        if (peek(json) < ' ') {
            fail(json, "a closing quote");
        } else if (take(json, '\\')) {
            to = put_utf8(to, read_escape(json));
        } else if ((length = utf8_length(json->at, json->end - json->at)) == 0) {
            fail(json, "UTF-8");
        } else {
            while (length--)
                *to++ = *json->at++;
        }
    }
    if (json->expected)
        return "";
    *to++ = '\0';
    json->strings = to;
    return text;
}

const char *bv_json_key(bv_json_reader *json) {
    const char *key = bv_json_string(json);
    if (!take_token(json, ':'))
        fail(json, "':'");
    return key;
}

int64_t bv_json_count(bv_json_reader *json) {
    static const char expected[] = "a whole number from 0 to 2^63 - 1";
    int64_t count = 0;
    if (!take_token(json, '0')) { /* which no digit may follow */
        if (!at_digit(json))
            return fail(json, expected);
        for (; at_digit(json); json->at++)
            if (__builtin_mul_overflow(count, 10, &count) ||
                __builtin_add_overflow(count, *json->at - '0', &count))
                return fail(json, expected);
    }
    return peek(json) == '.' || (peek(json) | 0x20) == 'e' ? fail(json, expected) : count;
}

static void skip_digits(bv_json_reader *json) {
    if (!at_digit(json))
        fail(json, "a value");
    while (at_digit(json))
        json->at++;
}

static void skip_scalar(bv_json_reader *json) {
    if (bv_json_accept(json, "null") || bv_json_accept(json, "true") ||
        bv_json_accept(json, "false"))
        return;
    if (peek(json) == '"') {
        bv_json_string(json);
        return;
    }
    take(json, '-');
    if (!take(json, '0'))
        skip_digits(json);
    if (take(json, '.'))
        skip_digits(json);
    if (take(json, 'e') || take(json, 'E')) {
        if (!take(json, '+'))
            take(json, '-');
        skip_digits(json);
    }
}

void bv_json_skip_value(bv_json_reader *json) {
    struct {
        char bracket;
        int64_t index;
    } open[DEEPEST];
    int depth = 0;
    do {
        skip_space(json);
        if (peek(json) != '{' && peek(json) != '[') {
            skip_scalar(json);
        } else if (depth == DEEPEST) {
            fail(json, "at most 64 levels of nesting");
        } else {
            open[depth].bracket = *json->at;
            open[depth++].index = 0;
        }
        while (depth > 0 && !bv_json_next(json, open[depth - 1].bracket, open[depth - 1].index++))
            depth--;
        if (depth > 0 && open[depth - 1].bracket == '{')
            bv_json_key(json);
    } while (depth > 0);
}

void bv_json_end(bv_json_reader *json) {
    skip_space(json);
    if (json->at != json->end)
        fail(json, "the end of the header");
}

/* ---- Writing ---- */

static void put_letter(bv_json_writer *json, char letter) {
    if (json->text)
        json->text[json->length] = letter;
    json->length++;
}

void bv_json_put(bv_json_writer *json, const char *syntax) {
    while (*syntax)
        put_letter(json, *syntax++);
}

void bv_json_put_count(bv_json_writer *json, int64_t count) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64, count);
    bv_json_put(json, digits);
}

void bv_json_put_string(bv_json_writer *json, const char *utf8) {
    put_letter(json, '"');
    for (; *utf8; utf8++) {
        const uint8_t byte = (uint8_t)*utf8;
        if (byte < ' ') {
            bv_json_put(json, byte < 0x10 ? "\\u000" : "\\u001");
            put_letter(json, "0123456789abcdef"[byte & 0xf]);
            continue;
        }
        if (byte == '"' || byte == '\\')
            put_letter(json, '\\');
        put_letter(json, *utf8);
    }
    put_letter(json, '"');
}
