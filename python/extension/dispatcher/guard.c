#include "guard.h"

#include <inttypes.h>

integer_list guard_list(request *r, slot tensor, const char *name) {
    const bevel_tensor *list = request_outline(r, tensor);
    const int64_t *elements = request_elements(r, list);
    return (integer_list){name, elements, elements ? count_of(list) : 0};
}

static bool check_entry(request *r, integer_list list, int64_t i, int64_t low, int64_t high) {
    if (list.at[i] < low || list.at[i] > high)
        request_refuse(r, "%s[%" PRId64 "] is %" PRId64 ", expected %" PRId64 " to %" PRId64,
                       list.name, i, list.at[i], low, high);
    return r->outcome == SERVED;
}

bool guard_range(request *r, integer_list list, int64_t low, int64_t high) {
    for (int64_t i = 0; i < list.count && check_entry(r, list, i, low, high); i++) {
    }
    return r->outcome == SERVED;
}

bool guard_offsets(request *r, integer_list offsets, int64_t limit) {
    for (int64_t i = 0, low = 0; i < offsets.count && check_entry(r, offsets, i, low, limit); i++)
        low = offsets.at[i];
    return r->outcome == SERVED;
}

int64_t guard_lengths(request *r, integer_list lengths) {
    int64_t total = 0;
    for (int64_t i = 0; i < lengths.count && check_entry(r, lengths, i, 0, INT64_MAX); i++)
        if (__builtin_add_overflow(total, lengths.at[i], &total))
            total = INT64_MAX;
    return total;
}
