/* What a file needs, checked before any weight is read. */
#include <stdio.h>

#include "onnx/lowering.h"

enum { KEY_SIZE = 1024, LIST_SIZE = BV_MESSAGE_SIZE - 190 /* beside the path */ };

typedef struct function_entry {
    const bv_onnx_function *function;
    enum { UNSEEN, ENTERED, COUNTED } state;
    int64_t node_count; /* with its own calls inlined */
} function_entry;

typedef struct survey {
    bv_onnx_reader *reader;
    int depth;
    bv_names unsupported;
    int64_t listed;
    char list[LIST_SIZE];
} survey;

int64_t bv_onnx_opset_of(const bv_onnx_opsets *imports, int64_t otherwise) {
    for (int64_t i = 0; i < imports->count; i++)
        if (bv_onnx_is_standard(imports->items[i].domain))
            return imports->items[i].version;
    return otherwise;
}

/* As in "com.microsoft.Gelu" or "local.Block:2". */
static int64_t make_key(const char *domain, const char *name, const char *overload,
                        char key[KEY_SIZE]) {
    const bool is_standard = bv_onnx_is_standard(domain);
    const int length = snprintf(key, KEY_SIZE, "%s%s%s%s%s", is_standard ? "" : domain,
                                is_standard ? "" : ".", name, *overload ? ":" : "", overload);
    return bv_min(length, KEY_SIZE - 1);
}

static bevel_status add_key(bv_onnx_reader *r, bv_names *names, const char *key, int64_t length,
                            void *item) {
    char *copy;
    BV_TRY(bv_proto_take(&r->file, length + 1, 1, &copy));
    return bv_set_named_item(r->context, &r->file.memory, names, memcpy(copy, key, length), length,
                             item);
}

static function_entry *entry_of(const bv_onnx_reader *r, const bv_onnx_node *node) {
    char key[KEY_SIZE];
    if (r->functions.count == 0)
        return NULL;
    const int64_t length = make_key(node->domain, node->op_type, node->overload, key);
    return bv_named_item(&r->functions, key, length);
}

const bv_onnx_function *bv_onnx_find_function(const bv_onnx_reader *r, const bv_onnx_node *node) {
    const function_entry *entry = entry_of(r, node);
    return entry ? entry->function : NULL;
}

static bevel_status index_functions(bv_onnx_reader *r) {
    function_entry *entries;
    BV_TRY(bv_proto_take(&r->file, r->model->functions.count, sizeof *entries, &entries));
    for (int64_t i = 0; i < r->model->functions.count; i++) {
        const bv_onnx_function *f = entries[i].function = &r->model->functions.items[i];
        char key[KEY_SIZE];
        const int64_t length = make_key(f->domain, f->name, f->overload, key);
        BV_TRY(add_key(r, &r->functions, key, length, &entries[i]));
        if (r->functions.count == i)
            return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "the function '%.100s' is defined twice",
                           key);
    }
    return BEVEL_OK;
}

static bevel_status note_unsupported(survey *s, const bv_onnx_node *node) {
    char key[KEY_SIZE];
    const int64_t length = make_key(node->domain, node->op_type, node->overload, key);
    if (bv_named_item(&s->unsupported, key, length))
        return BEVEL_OK;
    const size_t used = strlen(s->list);
    if (used + bv_min(length, 100) + sizeof ", ''" <= sizeof s->list)
        snprintf(s->list + used, sizeof s->list - used, "%s%.100s", s->listed++ ? ", " : "",
                 length ? key : "''");
    return add_key(s->reader, &s->unsupported, key, length, s);
}

/* A rule that holds only for old opsets leads to the kind of the same name. */
static bool is_supported(const bv_onnx_node *node) {
    return bv_find_lowering(node, BV_ONNX_LATEST_OPSET) ||
           (bv_onnx_is_standard(node->domain) && bv_find_node_kind(node->op_type));
}

static bevel_status check_opset(bv_onnx_reader *r, int64_t opset) {
    if (opset <= 0)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "it names no opset for its operators, so it may be truncated");
    if (opset > BV_ONNX_LATEST_OPSET)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "it uses opset %" PRId64 ", and this Bevel reads up to %d", opset,
                       BV_ONNX_LATEST_OPSET);
    return BEVEL_OK;
}

// NOLINTBEGIN(misc-no-recursion): at most BV_ONNX_MOST_DEPTH deep
static bevel_status check_nodes(survey *s, const bv_onnx_nodes *nodes, int64_t opset,
                                int64_t *count);

static bevel_status check_subgraphs(survey *s, const bv_onnx_attributes *list, int64_t opset,
                                    int64_t *count) {
    for (int64_t i = 0; i < list->count; i++)
        if (list->items[i].g)
            BV_TRY(check_nodes(s, &list->items[i].g->node, opset, count));
    return BEVEL_OK;
}

static bevel_status check_function(survey *s, function_entry *entry, int64_t opset) {
    const bv_onnx_function *function = entry->function;
    if (entry->state == COUNTED)
        return BEVEL_OK;
    if (entry->state == ENTERED)
        return BV_FAIL(s->reader->context, BEVEL_ERROR_VALUE, "the function '%.100s' calls itself",
                       function->name);
    entry->state = ENTERED;
    opset = bv_onnx_opset_of(&function->opset_import, opset);
    BV_TRY(check_nodes(s, &function->node, opset, &entry->node_count));
    BV_TRY(check_subgraphs(s, &function->attribute_proto, opset, &entry->node_count));
    entry->state = COUNTED;
    return BEVEL_OK;
}

/* Adds how many there are to *count. */
static bevel_status check_nodes(survey *s, const bv_onnx_nodes *nodes, int64_t opset,
                                int64_t *count) {
    if (++s->depth > BV_ONNX_MOST_DEPTH)
        return BV_FAIL(s->reader->context, BEVEL_ERROR_OVERFLOW,
                       "subgraphs and functions nest more than %d deep", BV_ONNX_MOST_DEPTH);
    for (int64_t i = 0; i < nodes->count; i++) {
        const bv_onnx_node *node = &nodes->items[i];
        function_entry *entry = entry_of(s->reader, node);
        if (entry)
            BV_TRY(check_function(s, entry, opset));
        else if (bv_onnx_is_standard(node->domain))
            BV_TRY(check_opset(s->reader, opset));
        if (!entry && !is_supported(node))
            BV_TRY(note_unsupported(s, node));
        BV_TRY(check_subgraphs(s, &node->attribute, opset, count));
        if ((*count += 1 + (entry ? entry->node_count : 0)) > BV_MOST_EDGES)
            return BV_FAIL(s->reader->context, BEVEL_ERROR_OVERFLOW,
                           "%.100s '%.100s': with it, and functions inlined, there are more than "
                           "%d nodes",
                           node->op_type, bv_onnx_name_of(node), BV_MOST_EDGES);
    }
    s->depth--;
    return BEVEL_OK;
}
// NOLINTEND(misc-no-recursion)

bevel_status bv_onnx_check_support(bv_onnx_reader *r) {
    const int64_t opset = bv_onnx_opset_of(&r->model->opset_import, 0);
    survey s = {r};
    int64_t node_count = 0;
    BV_TRY(index_functions(r));
    BV_TRY(check_nodes(&s, &r->model->graph->node, opset, &node_count));
    const int64_t more = s.unsupported.count - s.listed;
    if (more > 0)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "these operators are not supported: %s, and %" PRId64 " more", s.list, more);
    if (s.listed > 0)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE, "%s not supported: %s",
                       s.listed > 1 ? "these operators are" : "this operator is", s.list);
    return BEVEL_OK;
}
