/* A network's constants, and the memory that they share. */
#include <stdlib.h>

#include "network/file.h"

typedef struct placed_constant {
    bv_weights_span span;
    int64_t id;
} placed_constant;

static void note(bv_constant_list *list, const bv_edge *edge) {
    if (!edge || !edge->constant || list->span_of_edge[edge->id])
        return;
    list->span_of_edge[edge->id] = 1;
    list->edges[list->count++] = edge;
}

// NOLINTNEXTLINE(misc-no-recursion): subgraphs nest at most BV_MOST_NESTING deep
static void note_graph(bv_constant_list *list, const bv_graph *graph) {
    for (const bv_node *node = graph->first; node; node = node->next) {
        for (int i = 0; i < node->input_count; i++)
            note(list, node->inputs[i]);
        for (int i = 0; i < node->attribute_count; i++)
            if (bv_subgraph_at(node, i))
                note_graph(list, bv_subgraph_at(node, i));
    }
    for (int64_t i = 0; i < graph->outputs.count; i++)
        note(list, graph->outputs.edges[i]);
}

static bv_weights_span span_of(const bv_view *view) {
    const struct bv_address_range range = bv_range_of(view);
    if (view->count == 0)
        return (bv_weights_span){view->data, view->data};
    const char *begin = view->data - ((uintptr_t)view->data - range.begin);
    return (bv_weights_span){begin, begin + (range.end - range.begin)};
}

static int compare_addresses(const void *a, const void *b) {
    const uintptr_t x = (uintptr_t)((const placed_constant *)a)->span.begin;
    const uintptr_t y = (uintptr_t)((const placed_constant *)b)->span.begin;
    return (x > y) - (x < y);
}

/* Spans are numbered by first use, not by address, so that a network is always saved alike. */
bevel_status bv_list_constants(bevel_context *context, const bevel_network *network,
                               bv_constant_list *list) {
    placed_constant *sorted;
    int64_t *numbers; /* of merged spans, from 1 */
    *list = (bv_constant_list){0};
    BV_TRY(bv_scratch_take(context, network->edge_count, sizeof(bv_edge *), &list->edges));
    BV_TRY(
        bv_scratch_take_zeroed(context, network->edge_count, sizeof(int64_t), &list->span_of_edge));
    note_graph(list, &network->graph);
    BV_TRY(bv_scratch_take(context, list->count, sizeof *sorted, &sorted));
    BV_TRY(bv_scratch_take(context, list->count, sizeof *list->spans, &list->spans));
    BV_TRY(bv_scratch_take_zeroed(context, list->count, sizeof *numbers, &numbers));
    for (int64_t i = 0; i < list->count; i++)
        sorted[i] = (placed_constant){span_of(list->edges[i]->constant), list->edges[i]->id};
    qsort(sorted, list->count, sizeof *sorted, compare_addresses);

    for (int64_t i = 0, first = -1; i < list->count; i++) {
        const bv_weights_span span = sorted[i].span;
        if (span.begin == span.end) {
            list->span_of_edge[sorted[i].id] = i;
            continue;
        }
        if (first < 0 || (uintptr_t)span.begin >= (uintptr_t)sorted[first].span.end)
            first = i;
        else if (span.end > sorted[first].span.end)
            sorted[first].span.end = span.end;
        list->span_of_edge[sorted[i].id] = first;
    }
    for (int64_t i = 0; i < list->count; i++) {
        int64_t *span = &list->span_of_edge[list->edges[i]->id];
        if (!numbers[*span]) {
            list->spans[list->span_count] = sorted[*span].span;
            numbers[*span] = ++list->span_count;
        }
        *span = numbers[*span] - 1;
    }
    return BEVEL_OK;
}
