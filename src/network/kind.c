#include "network/kind.h"

#include "dispatch/node_kinds.h"

const bv_node_kind *bv_find_node_kind(const char *name) {
    for (int i = 0; i < BV_COUNT(bv_node_tables); i++)
        for (const bv_node_kind *kind = bv_node_tables[i]; kind->name; kind++)
            if (kind->name[0] == name[0] && strcmp(kind->name, name) == 0)
                return kind;
    return NULL;
}
