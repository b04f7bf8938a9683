/* GPUs by name. A name must match whole, since a variant or a MIG slice has another geometry. */
#include <stdio.h>
#include <strings.h>

#include "bevel/random.h"
#include "core/context.h"

static const struct {
    const char *name;
    bevel_gpu_geometry geometry;
} gpus[] = {
    {"K80", {13, 2048}},        {"P100", {56, 2048}},       {"P100 PCIe", {56, 2048}},
    {"V100", {80, 2048}},       {"V100 PCIe", {80, 2048}},  {"T4", {40, 1024}},
    {"A100", {108, 2048}},      {"A100 PCIe", {108, 2048}}, {"H100", {132, 2048}},
    {"H100 PCIe", {114, 2048}}, {"RTX 3090", {82, 1536}},   {"RTX 4080 Super", {80, 1536}},
    {"RTX 4090", {128, 1536}},  {"A10G", {80, 1536}},       {"L4", {58, 1536}},
    {"L40S", {142, 1536}},      {"H200", {132, 2048}},
};

enum { LONGEST_NAME = 64 };

/* Brands, memory, and the SXM form, which is the one that a bare name means. */
static bool says_nothing(const char *word, size_t length) {
    static const char *const starts[] = {"NVIDIA", "GeForce", "Tesla", "SXM", "HBM"};
    for (int i = 0; i < BV_COUNT(starts); i++)
        if (strncasecmp(word, starts[i], strlen(starts[i])) == 0 && length <= strlen(starts[i]) + 2)
            return true;
    return length == strspn(word, "0123456789") + 2 && strncasecmp(word + length - 2, "GB", 2) == 0;
}

/* `name` is shorter than LONGEST_NAME. */
static void join_telling_words(const char *name, char *joined) {
    while (*name) {
        const size_t length = strcspn(name, " -_");
        if (!says_nothing(name, length)) {
            memcpy(joined, name, length);
            joined += length;
        }
        name += length + (name[length] != '\0');
    }
    *joined = '\0';
}

bevel_status bevel_gpu_geometry_named(bevel_context *context, const char *name,
                                      bevel_gpu_geometry *geometry) {
    if (context)
        context->message[0] = '\0';
    BV_TRY(bv_require(context, name, "name"));
    BV_TRY(bv_require(context, geometry, "geometry"));
    char wanted[LONGEST_NAME] = "", known[LONGEST_NAME], list[BV_MESSAGE_SIZE / 2] = "";
    if (strnlen(name, LONGEST_NAME) < LONGEST_NAME)
        join_telling_words(name, wanted);
    for (int i = 0; i < BV_COUNT(gpus); i++) {
        join_telling_words(gpus[i].name, known);
        if (strcasecmp(wanted, known) == 0) {
            *geometry = gpus[i].geometry;
            return BEVEL_OK;
        }
    }
    for (int i = 0, used = 0; i < BV_COUNT(gpus); i++)
        used += snprintf(list + used, sizeof list - used, "%s, ", gpus[i].name);
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "unknown GPU '%.64s': give one of %sor its SMs and threads per SM", name, list);
}
