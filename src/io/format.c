#include "io/format.h"

#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name;
    uint8_t code, bits;
} types[] = {
    {"F32", BEVEL_CODE_FLOAT, 32}, {"F16", BEVEL_CODE_FLOAT, 16}, {"BF16", BEVEL_CODE_BFLOAT, 16},
    {"F64", BEVEL_CODE_FLOAT, 64}, {"U8", BEVEL_CODE_UINT, 8},    {"U16", BEVEL_CODE_UINT, 16},
    {"U32", BEVEL_CODE_UINT, 32},  {"U64", BEVEL_CODE_UINT, 64},  {"I8", BEVEL_CODE_INT, 8},
    {"I16", BEVEL_CODE_INT, 16},   {"I32", BEVEL_CODE_INT, 32},   {"I64", BEVEL_CODE_INT, 64},
    {"BOOL", BEVEL_CODE_BOOL, 8},
};

const char *bv_format_type_name(bevel_dtype dtype) {
    for (int i = 0; i < BV_COUNT(types); i++)
        if (types[i].code == dtype.code && types[i].bits == dtype.bits)
            return types[i].name;
    return NULL;
}

bool bv_format_type_named(const char *name, bevel_dtype *dtype) {
    for (int i = 0; i < BV_COUNT(types); i++)
        if (strcmp(types[i].name, name) == 0) {
            *dtype = bevel_dtype_of(types[i].code, types[i].bits);
            return true;
        }
    return false;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(**(const bv_name_pointer *)a, **(const bv_name_pointer *)b);
}

const char *bv_index_names(const void *items, int64_t count, size_t item_size,
                           bv_name_pointer *index) {
    for (int64_t i = 0; i < count; i++)
        index[i] = (bv_name_pointer)((const char *)items + i * item_size);
    qsort(index, count, sizeof *index, compare_names);
    for (int64_t i = 1; i < count; i++)
        if (strcmp(*index[i - 1], *index[i]) == 0)
            return *index[i];
    return NULL;
}

const void *bv_find_name(const bv_name_pointer *index, int64_t count, const char *name) {
    const bv_name_pointer key = &name;
    const bv_name_pointer *found = bsearch(&key, index, count, sizeof *index, compare_names);
    return found ? *found : NULL;
}

void bv_seal_lead(int64_t header_length, char lead[BV_SEAL_LEAD_SIZE]) {
    snprintf(lead, BV_SEAL_LEAD_SIZE, BV_SEAL_VERSION "%08x ", (unsigned)header_length);
}
