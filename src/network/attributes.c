#include <stdio.h>

#include "network/kind.h"

const bevel_attribute *bv_find_attribute(const bv_node *node, const char *name) {
    for (int i = 0; i < node->attribute_count; i++)
        if (strcmp(node->attributes[i].name, name) == 0)
            return &node->attributes[i];
    return NULL;
}

int64_t bv_int_attribute(const bv_node *node, const char *name, int64_t otherwise) {
    const bevel_attribute *found = bv_find_attribute(node, name);
    return found ? *(const int64_t *)found->values : otherwise;
}

float bv_float_attribute(const bv_node *node, const char *name, float otherwise) {
    const bevel_attribute *found = bv_find_attribute(node, name);
    return found ? *(const float *)found->values : otherwise;
}

const char *bv_text_attribute(const bv_node *node, const char *name, const char *otherwise) {
    const bevel_attribute *found = bv_find_attribute(node, name);
    return found ? found->values : otherwise;
}

int64_t bv_ints_attribute(const bv_node *node, const char *name, const int64_t **values) {
    const bevel_attribute *found = bv_find_attribute(node, name);
    *values = found ? found->values : NULL;
    return found ? found->count : 0;
}

bv_graph *bv_graph_attribute(const bv_node *node, const char *name) {
    const bevel_attribute *found = bv_find_attribute(node, name);
    return found ? (bv_graph *)found->values : NULL;
}

bevel_status bv_choice_attribute(bevel_context *context, const bv_node *node, const char *name,
                                 const char *const *choices, int *index) {
    const char *text = bv_text_attribute(node, name, choices[0]);
    for (*index = 0; choices[*index]; ++*index)
        if (strcmp(choices[*index], text) == 0)
            return BEVEL_OK;
    char list[BV_MESSAGE_SIZE / 2] = "";
    for (int i = 0; choices[i]; i++)
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", i ? ", " : "",
                 choices[i]);
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "%s is '%.100s', expected one of %s", name, text,
                   list);
}

/* One entry of a kind's list of attributes. */
typedef struct declaration {
    const char *name, *type;
    int name_length, type_length;
    bool required;
} declaration;

static bool next_declaration(const char **list, declaration *d) {
    if (!*list || !**list)
        return false;
    d->name = *list;
    d->name_length = (int)strcspn(d->name, ":");
    d->type = d->name + d->name_length + 1;
    d->type_length = (int)strcspn(d->type, "! ");
    d->required = d->type[d->type_length] == '!';
    *list = d->type + d->type_length + strspn(d->type + d->type_length, "! ");
    return true;
}

static bool spells(const char *text, int length, const char *word) {
    return strncmp(text, word, length) == 0 && word[length] == '\0';
}

static bool has_type(const bevel_attribute *attribute, const declaration *d) {
    static const char *const singles[] = {"int", "float", "text", "graph"}, *const lists[] = {
                                                                                "ints", "floats",
                                                                                "text", "graph"};
    return spells(d->type, d->type_length, lists[attribute->type]) ||
           (attribute->count == 1 && spells(d->type, d->type_length, singles[attribute->type]));
}

bevel_status bv_check_attributes(bevel_context *context, const bv_node_kind *kind,
                                 const bevel_attribute *attributes, int count) {
    declaration d;
    for (int i = 0; i < count; i++) {
        bool found = false;
        for (const char *list = kind->attributes; !found && next_declaration(&list, &d);)
            found = spells(d.name, d.name_length, attributes[i].name);
        if (!found)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the attribute '%.100s' is not supported",
                           attributes[i].name);
        if (!has_type(&attributes[i], &d))
            return BV_FAIL(context, BEVEL_ERROR_TYPE, "the attribute '%s' is not of type %.*s",
                           attributes[i].name, d.type_length, d.type);
    }
    for (const char *list = kind->attributes; next_declaration(&list, &d);) {
        int given = 0;
        for (int i = 0; i < count; i++)
            given += spells(d.name, d.name_length, attributes[i].name);
        if (given > 1 || given < d.required)
            return BV_FAIL(context, BEVEL_ERROR_VALUE, "the attribute '%.*s' is %s", d.name_length,
                           d.name, given ? "given twice" : "missing");
    }
    return BEVEL_OK;
}
