#include "network/int8/forms.h"

struct bv_observations {
    int64_t edge_count;
    const bv_statistics **by_edge;
};

const bv_statistics *bv_statistics_of(const bv_observations *seen, const bv_edge *edge) {
    return seen && edge->id < seen->edge_count ? seen->by_edge[edge->id] : NULL;
}
