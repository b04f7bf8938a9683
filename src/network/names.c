#include "network/names.h"

#include "core/context.h"

typedef struct bv_name_entry {
    const char *name;
    int64_t length;
    void *item;
} entry;

/* FNV-1a from the table's address, so that a file cannot choose names that collide. */
static entry *slot_of(const bv_names *names, const char *name, int64_t length) {
    uint64_t hash = (uintptr_t)names->entries * 0x9e3779b97f4a7c15;
    for (int64_t i = 0; i < length; i++)
        hash = (hash ^ (uint8_t)name[i]) * 0x100000001b3;
    for (uint64_t i = (hash * 0x9e3779b97f4a7c15) >> 32;; i++) {
        entry *e = &names->entries[i & (names->capacity - 1)];
        if (!e->name || (e->length == length && memcmp(e->name, name, length) == 0))
            return e;
    }
}

void *bv_named_item(const bv_names *names, const char *name, int64_t length) {
    return names->count ? slot_of(names, name, length)->item : NULL;
}

static bevel_status grow(bevel_context *context, bv_scratch *memory, bv_names *names) {
    bv_names larger = {.count = names->count, .capacity = bv_max(4 * names->capacity, 16)};
    BV_TRY(bv_take_from(context, memory, larger.capacity, sizeof(entry), &larger.entries));
    memset(larger.entries, 0, larger.capacity * sizeof(entry));
    for (int64_t i = 0; i < names->capacity; i++) {
        const entry *e = &names->entries[i];
        if (e->name)
            *slot_of(&larger, e->name, e->length) = *e;
    }
    *names = larger;
    return BEVEL_OK;
}

bevel_status bv_set_named_item(bevel_context *context, bv_scratch *memory, bv_names *names,
                               const char *name, int64_t length, void *item) {
    if (2 * names->count >= names->capacity)
        BV_TRY(grow(context, memory, names));
    entry *e = slot_of(names, name, length);
    names->count += !e->name;
    *e = (entry){name, length, item};
    return BEVEL_OK;
}
