/* Einsum, as views, sums and products of two operands at a time, from left to right. */
#include "network/nodes/indexing.h"

/* Labels are numbered: the axes of an ellipsis, aligned at their end, and then A-Z and a-z. So the
 * order of the numbers is that of an output that the equation leaves out. */
enum { LABELS = 64, FIRST_LETTER = LABELS - 52, MOST_OPERANDS = 16 };

typedef uint64_t label_set;

typedef struct term {
    bv_value value;
    int count, labels[BEVEL_MAX_DIMS];
} term;

typedef struct equation {
    term terms[MOST_OPERANDS], result;
    int64_t sizes[LABELS];
} equation;

static bool has(label_set set, int label) { return set >> label & 1; }

static label_set labels_of(const term *t) {
    label_set set = 0;
    for (int d = 0; d < t->count; d++)
        set |= (label_set)1 << t->labels[d];
    return set;
}

static int place_of(const term *t, int label) {
    int d = 0;
    while (d < t->count && t->labels[d] != label)
        d++;
    return d;
}

static bool add_label(term *t, int label) {
    if (t->count == BEVEL_MAX_DIMS)
        return false;
    t->labels[t->count++] = label;
    return true;
}

/* ---- Parsing ---- */

static int label_of(char c) {
    return c >= 'A' && c <= 'Z'   ? FIRST_LETTER + c - 'A'
           : c >= 'a' && c <= 'z' ? FIRST_LETTER + 26 + c - 'a'
                                  : -1;
}

static int64_t count_letters(const char *text, size_t length) {
    int64_t count = 0;
    for (size_t i = 0; i < length; i++)
        count += label_of(text[i]) >= 0;
    return count;
}

/* An ellipsis stands for `unnamed` axes. */
static bool parse_term(const char *text, size_t length, int64_t unnamed, term *t) {
    bool fits = unnamed >= 0 && unnamed <= FIRST_LETTER;
    t->count = 0;
    for (size_t i = 0; i < length && fits; i++)
        if (strncmp(text + i, "...", 3) == 0)
            for (i += 2; unnamed > 0 && fits; unnamed--)
                fits = add_label(t, FIRST_LETTER - (int)unnamed);
        else if (text[i] != ' ')
            fits = label_of(text[i]) >= 0 && add_label(t, label_of(text[i]));
    return fits;
}

static bool parse(const char *text, const bv_value *in, int count, equation *e) {
    label_set seen = 0, repeated = 0;
    int64_t most_unnamed = 0;
    for (int i = 0; i < count; i++) {
        const size_t length = strcspn(text, ",-");
        const int64_t unnamed = in[i].view.ndim - count_letters(text, length);
        term *t = &e->terms[i];
        t->value = in[i];
        if (!parse_term(text, length, unnamed, t) || t->count != in[i].view.ndim ||
            (text[length] == ',') != (i + 1 < count))
            return false;
        text += length + (i + 1 < count);
        most_unnamed = bv_max(most_unnamed, unnamed);
        for (int d = 0; d < t->count; d++) {
            repeated |= seen & (label_set)1 << t->labels[d];
            seen |= (label_set)1 << t->labels[d];
        }
    }
    if (*text)
        return text[1] == '>' && parse_term(text + 2, strlen(text + 2), most_unnamed, &e->result) &&
               (labels_of(&e->result) & ~seen) == 0 &&
               __builtin_popcountll(labels_of(&e->result)) == e->result.count;
    e->result.count = 0;
    for (int label = 0; label < LABELS; label++)
        if (has(seen, label) && (label < FIRST_LETTER || !has(repeated, label)) &&
            !add_label(&e->result, label))
            return false;
    return true;
}

/* ---- Terms ---- */

static bevel_status find_sizes(bv_planner *p, int count, equation *e) {
    for (int label = 0; label < LABELS; label++)
        e->sizes[label] = 1;
    for (const term *t = e->terms; t < e->terms + count; t++)
        for (int d = 0; d < t->count; d++) {
            const int64_t own = t->value.view.shape[d];
            int64_t *size = &e->sizes[t->labels[d]];
            if (own != *size && own != 1 && *size != 1)
                return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                               "'%.100s' has size %" PRId64 " in dimension %d, expected %" PRId64,
                               t->value.view.name, own, d, *size);
            *size = own == 1 ? *size : own;
        }
    return BEVEL_OK;
}

/* A view with the labels of `like`, at their full sizes. It takes the diagonal of a label that t
 * repeats, and broadcasts along one that t lacks. */
static bevel_status arrange(bv_planner *p, const equation *e, const term *like, term *t) {
    const bv_view from = t->value.view;
    int64_t shape[BEVEL_MAX_DIMS];
    for (int d = 0; d < like->count; d++)
        shape[d] = e->sizes[like->labels[d]];
    bv_view *to = &t->value.view;
    BV_TRY(bv_view_of_shape(bv_context_of(p), from.name, from.type, like->count, shape, to));
    memset(to->strides, 0, sizeof to->strides);
    for (int d = 0; d < t->count; d++)
        to->strides[place_of(like, t->labels[d])] += from.shape[d] > 1 ? from.strides[d] : 0;
    t->count = like->count;
    memcpy(t->labels, like->labels, sizeof t->labels);
    return BEVEL_OK;
}

/* Appends those of t's labels that are in the set, unless `to` has them. */
static bevel_status append(bv_planner *p, const term *t, label_set set, term *to) {
    for (int d = 0; d < t->count; d++)
        if (has(set & ~labels_of(to), t->labels[d]) && !add_label(to, t->labels[d]))
            return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                           "a product would have more than %d dimensions", BEVEL_MAX_DIMS);
    return BEVEL_OK;
}

/* Leaves each of its `needed` labels once, and sums over the others. */
static bevel_status reduce(bv_planner *p, const equation *e, label_set needed, term *t) {
    term order = {.count = 0};
    BV_TRY(append(p, t, needed, &order));
    const int kept = order.count;
    BV_TRY(append(p, t, ~needed, &order));
    BV_TRY(arrange(p, e, &order, t));
    if (kept == t->count)
        return BEVEL_OK;
    int64_t last[BEVEL_MAX_DIMS], count = 0;
    for (; t->count > kept; count++)
        last[count] = --t->count;
    bv_value axes;
    BV_TRY(bv_known_value(p, BV_I64, 1, &count, last, &axes));
    return bv_apply(p,
                    &(bv_application){"ReduceSum", BV_OPERANDS(&t->value, &axes),
                                      BV_ATTRIBUTES(BV_INT("keepdims", 0))},
                    &t->value);
}

/* Reshapes it to three dimensions, each a group of labels in the order that `all` has them. */
static bevel_status as_matrices(bv_planner *p, const equation *e, const term *const all[3],
                                const label_set groups[3], term *t) {
    term order = {.count = 0};
    int64_t shape[] = {1, 1, 1};
    for (int g = 0, d = 0; g < 3; g++) {
        BV_TRY(append(p, all[g], groups[g], &order));
        for (; d < order.count; d++)
            shape[g] = bv_product(shape[g], e->sizes[order.labels[d]]);
    }
    BV_TRY(arrange(p, e, &order, t));
    return bv_reshape(p, &t->value, 3, shape, &t->value);
}

/* Replaces `a` by its product with `b`. What only one of them has is needed. */
static bevel_status multiply(bv_planner *p, const equation *e, label_set needed, term *a, term *b) {
    const label_set both = labels_of(a) & labels_of(b), batch = both & needed;
    const label_set inner = both & ~needed;
    const term left = *a, right = *b;
    term product = {.count = 0};
    BV_TRY(append(p, &left, batch, &product));
    BV_TRY(append(p, &left, ~both, &product));
    BV_TRY(append(p, &right, ~both, &product));
    if (inner == 0 || a->value.view.type != BV_F32) {
        BV_TRY(append(p, &left, inner, &product));
        BV_TRY(arrange(p, e, &product, a));
        BV_TRY(arrange(p, e, &product, b));
        BV_TRY(bv_apply(p, &(bv_application){"Mul", BV_OPERANDS(&a->value, &b->value)}, &a->value));
        return reduce(p, e, needed, a);
    }
    BV_TRY(as_matrices(p, e, (const term *[]){&left, &left, &left},
                       (label_set[]){batch, ~both, inner}, a));
    BV_TRY(as_matrices(p, e, (const term *[]){&left, &left, &right},
                       (label_set[]){batch, inner, ~both}, b));
    BV_TRY(bv_apply(p, &(bv_application){"MatMul", BV_OPERANDS(&a->value, &b->value)},
                    &product.value));
    int64_t shape[BEVEL_MAX_DIMS];
    for (int d = 0; d < product.count; d++)
        shape[d] = e->sizes[product.labels[d]];
    *a = product;
    return bv_reshape(p, &a->value, a->count, shape, &a->value);
}

static bevel_status plan_einsum(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    const int count = node->input_count;
    const char *text = bv_text_attribute(node, "equation", "");
    if (count > MOST_OPERANDS)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "it has more than %d inputs",
                       MOST_OPERANDS);
    equation e = {0};
    if (!parse(text, in, count, &e))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "the equation '%.100s' is malformed, or does not fit its %d inputs", text,
                       count);
    BV_TRY(find_sizes(p, count, &e));
    term *product = e.terms;
    for (int i = 0; i < count; i++) {
        label_set needed = labels_of(&e.result);
        for (int later = i + 1; later < count; later++)
            needed |= labels_of(&e.terms[later]);
        BV_TRY(bv_expect_type(p, &in[i], in->view.type));
        BV_TRY(reduce(p, &e, needed | (i > 0 ? labels_of(product) : 0), &e.terms[i]));
        if (i > 0)
            BV_TRY(multiply(p, &e, needed, product, &e.terms[i]));
    }
    BV_TRY(arrange(p, &e, &e.result, product));
    *out = product->value;
    return BEVEL_OK;
}

const bv_node_kind bv_einsum_nodes[] = {{"Einsum", plan_einsum, 1, BV_MANY, 1, "equation:text!"},
                                        {0}};
