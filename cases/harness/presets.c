/* Presets: words of the form name=value, which override the choices of those names. */
#include <stdlib.h>

#include "operand.h"

static const struct {
    const char *name;
    bevel_dtype type;
} types[] = {
    {"float32", {BEVEL_CODE_FLOAT, 32, 1}}, {"float64", {BEVEL_CODE_FLOAT, 64, 1}},
    {"float16", {BEVEL_CODE_FLOAT, 16, 1}}, {"bfloat16", {BEVEL_CODE_BFLOAT, 16, 1}},
    {"bool", {BEVEL_CODE_BOOL, 8, 1}},      {"uint8", {BEVEL_CODE_UINT, 8, 1}},
    {"int8", {BEVEL_CODE_INT, 8, 1}},       {"int32", {BEVEL_CODE_INT, 32, 1}},
    {"int64", {BEVEL_CODE_INT, 64, 1}},     {"int16", {BEVEL_CODE_INT, 16, 1}},
    {"uint16", {BEVEL_CODE_UINT, 16, 1}},   {"uint32", {BEVEL_CODE_UINT, 32, 1}},
    {"uint64", {BEVEL_CODE_UINT, 64, 1}},
};

static const char *next_name(const char *word) {
    word += strcspn(word, " ;");
    return word + strspn(word, " ");
}

/* Takes the alternatives as the digits of `index`, and gives how many presets they make. */
static int expand(const char *words, int index, char preset[PRESET_SIZE]) {
    int presets = 1, used = 0;
    for (const char *word = words; *word && *word != ';'; word = next_name(word)) {
        const int name = (int)strcspn(word, "=") + 1;
        int count = 1;
        for (const char *at = word, *end = next_name(word); at < end; at++)
            count += *at == ',';
        const char *value = word + name;
        for (int skipped = index / presets % count; skipped > 0; skipped--)
            value += strcspn(value, ",") + 1;
        presets *= count;
        used += snprintf(preset + used, PRESET_SIZE - used, "%s%.*s%.*s", used ? " " : "", name,
                         word, (int)strcspn(value, ", ;"), value);
        require(used < PRESET_SIZE, "a preset is too long");
    }
    return presets;
}

bool preset_at(const char *list, int index, char preset[PRESET_SIZE]) {
    if (!list)
        return false;
    for (; *list; list += strspn(list, "; ")) {
        if ((index -= expand(list, index, preset)) < 0)
            return true;
        list += strcspn(list, ";");
    }
    return false;
}

static const char *preset_of(const trial *t, int which) {
    return !which ? t->recipe.preset : t->recipe.of->fixed ? t->recipe.of->fixed : "";
}

/* The text of a name's value, or NULL. */
static const char *look_up(trial *t, const char *name) {
    const size_t length = name ? strlen(name) : 0;
    for (int which = 0; name && which < 2; which++)
        for (const char *word = preset_of(t, which); *word; word = next_name(word))
            if (strncmp(word, name, length) == 0 && word[length] == '=') {
                t->asked[which][word - preset_of(t, which)] = true;
                return word + length + 1;
            }
    return NULL;
}

void check_presets(trial *t) {
    for (int which = 0; which < 2; which++)
        for (const char *word = preset_of(t, which); *word; word = next_name(word))
            if (!t->asked[which][word - preset_of(t, which)])
                fail(t, "no choice is named %.*s", (int)strcspn(word, "="), word);
}

int64_t named(trial *t, const char *name, int64_t drawn) {
    const char *text = look_up(t, name);
    return text ? strtoll(text, NULL, 10) : drawn;
}

bevel_shape named_shape(trial *t, const char *name, bevel_shape drawn) {
    const char *text = look_up(t, name);
    if (!text)
        return drawn;
    bevel_shape shape = {0};
    for (char *end; text; text = *end == 'x' ? end + 1 : NULL)
        shape.sizes[shape.ndim++] = strtoll(text, &end, 10);
    return shape;
}

bool is_type(bevel_dtype type, bevel_dtype other) {
    return type.code == other.code && type.bits == other.bits;
}

const char *type_name(bevel_dtype type) {
    int i = 0;
    while (i < COUNT(types) - 1 && !is_type(types[i].type, type))
        i++;
    return types[i].name;
}

bevel_dtype one_type(trial *t, const char *name, const bevel_dtype *among, int count) {
    const bevel_dtype drawn = among[between(t, 0, count - 1)];
    const char *text = look_up(t, name);
    for (int i = 0; text && i < COUNT(types); i++)
        if (strncmp(text, types[i].name, strcspn(text, " ")) == 0)
            return types[i].type;
    require(!text, "a preset names an unknown type");
    return drawn;
}

bevel_dtype any_type(trial *t) { return types[between(t, 0, COUNT(types) - 1)].type; }

bevel_dtype float_type(trial *t) {
    return ONE_TYPE(t, "float", BEVEL_FLOAT32, BEVEL_FLOAT32, BEVEL_FLOAT16, BEVEL_BFLOAT16,
                    BEVEL_FLOAT64);
}

bevel_dtype index_type(trial *t) { return ONE_TYPE(t, "index", BEVEL_INT32, BEVEL_INT64); }
