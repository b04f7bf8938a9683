#include "recommender/entries.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/context.h"

bv_entry_name bv_make_name(const char *format, ...) {
    bv_entry_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

bevel_status bv_get_tensor(bevel_context *context, const bevel_file *file, bv_entry_name name,
                           const bevel_tensor **tensor) {
    *tensor = bevel_file_find(file, name.text);
    return *tensor ? BEVEL_OK
                   : BV_FAIL(context, BEVEL_ERROR_VALUE, "tensor '%s' is missing", name.text);
}

bevel_status bv_get_text(bevel_context *context, const bevel_file *file, bv_entry_name key,
                         const char **text) {
    *text = bevel_file_find_metadata(file, key.text);
    return *text ? BEVEL_OK
                 : BV_FAIL(context, BEVEL_ERROR_VALUE, "the metadata '%s' is missing", key.text);
}

bevel_status bv_get_number(bevel_context *context, const bevel_file *file, bv_entry_name key,
                           int64_t low, int64_t high, int64_t *number) {
    const char *text;
    BV_TRY(bv_get_text(context, file, key, &text));
    *number = strtoll(text, NULL, 10);
    if (*number >= low && *number <= high &&
        strcmp(text, bv_make_name("%" PRId64, *number).text) == 0)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "the metadata '%s' is '%.40s', expected %" PRId64 " to %" PRId64, key.text, text,
                   low, high);
}

bevel_status bv_get_choice(bevel_context *context, const bevel_file *file, bv_entry_name key,
                           const char *const *words, int32_t *choice) {
    const char *text;
    BV_TRY(bv_get_text(context, file, key, &text));
    char expected[sizeof(bv_entry_name)] = "";
    for (*choice = 0; words[*choice]; ++*choice)
        if (strcmp(text, words[*choice]) == 0)
            return BEVEL_OK;
    for (int i = 0; words[i]; i++)
        snprintf(expected + strlen(expected), sizeof expected - strlen(expected), "%s%s",
                 i == 0         ? ""
                 : words[i + 1] ? ", "
                                : " or ",
                 words[i]);
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "the metadata '%s' is '%.40s', expected %s",
                   key.text, text, expected);
}

bevel_status bv_take_entries(bevel_context *context, int64_t tensors, int64_t metadata,
                             bv_file_entries *entries) {
    *entries = (bv_file_entries){0};
    BV_TRY(bv_scratch_take(context, tensors, sizeof *entries->tensors, &entries->tensors));
    BV_TRY(bv_scratch_take(context, metadata, sizeof *entries->metadata, &entries->metadata));
    return bv_scratch_take(context, tensors + 2 * metadata, sizeof(bv_entry_name), &entries->names);
}

static const char *keep(bv_file_entries *entries, bv_entry_name name) {
    entries->names[entries->name_count] = name;
    return entries->names[entries->name_count++].text;
}

bv_file_contents bv_contents_of(const bv_file_entries *entries) {
    return (bv_file_contents){entries->tensors, entries->metadata, entries->tensor_count,
                              entries->metadata_count};
}

void bv_put_tensor(bv_file_entries *entries, bv_entry_name name, const bevel_tensor *tensor) {
    if (tensor)
        entries->tensors[entries->tensor_count++] =
            (bevel_named_tensor){keep(entries, name), *tensor};
}

void bv_put_text(bv_file_entries *entries, bv_entry_name key, const char *text) {
    entries->metadata[entries->metadata_count++] = (bevel_metadata){keep(entries, key), text};
}

void bv_put_number(bv_file_entries *entries, bv_entry_name key, int64_t number) {
    bv_put_text(entries, key, keep(entries, bv_make_name("%" PRId64, number)));
}
