/* The bindings of bevel.memory. */
#include "extension.h"

static void destroy_region(void *handle) { bevel_region_destroy(handle); }

static const handle_kind region_kind = {"bevel.region", destroy_region};

READER("Handle")
const bevel_region *call_region(call *c, PyObject *object, const char *name) {
    return call_handle(c, object, &region_kind);
}

/* `nodes` are packed int32. */
GROUP("RegionOptions")
bevel_region_options group_region_options(call *c, int32_t pages, int32_t numa,
                                          OPTIONAL const byte_string *nodes, bool prefault,
                                          bool pin, bool shared, bool exclude_from_forks,
                                          bool exclude_from_dumps) {
    bevel_region_options options = bevel_region_defaults();
    options.pages = pages;
    options.numa = numa;
    options.nodes = nodes ? (const int32_t *)nodes->data : NULL;
    options.node_count = nodes ? (int32_t)(nodes->size / sizeof(int32_t)) : 0;
    options.prefault = prefault;
    options.pin = pin;
    options.shared = shared;
    options.exclude_from_forks = exclude_from_forks;
    options.exclude_from_dumps = exclude_from_dumps;
    return options;
}

void call_add_region(call *c, const bevel_region *region) {
    call_add_value(c, "KLi", (unsigned long long)(uintptr_t)bevel_region_data(region),
                   (long long)bevel_region_bytes(region), bevel_region_descriptor(region));
}

static void add_new_region(call *c, bevel_region *region) {
    if (call_add_handle(c, &region_kind, region))
        call_add_region(c, region);
}

BINDING("tuple[Handle, Extent]")
void py_region_create(call *c, int64_t bytes, const bevel_region_options *options) {
    bevel_region *region = NULL;
    CALL_RUN(c, bevel_region_create(c->context, bytes, options, &region));
    add_new_region(c, region);
}

BINDING("tuple[Handle, Extent]")
void py_region_map_file(call *c, file_path path, int64_t bytes,
                        const bevel_region_options *options) {
    bevel_region *region = NULL;
    CALL_RUN(c, bevel_region_map_file(c->context, path, bytes, options, &region));
    add_new_region(c, region);
}

BINDING("tuple[Handle, Extent]")
void py_region_attach(call *c, int32_t descriptor, int64_t bytes,
                      const bevel_region_options *options) {
    bevel_region *region = NULL;
    CALL_RUN(c, bevel_region_attach(c->context, descriptor, bytes, options, &region));
    add_new_region(c, region);
}

BINDING("None")
void py_region_flush(call *c, const bevel_region *region) {
    CALL_RUN(c, bevel_region_flush(c->context, region));
}

BINDING("None")
void py_prefault(call *c, const bevel_tensor *array, bool for_writing) {
    CALL_RUN(c, bevel_prefault(c->context, array, for_writing));
}

BINDING("float")
void py_residency(call *c, const bevel_tensor *array) {
    double share = 0;
    CALL_RUN(c, bevel_residency(c->context, array, &share));
    call_add_value(c, "d", share);
}

BINDING("tuple[float, float, float]")
void py_memory_report(call *c, const bevel_tensor *array) {
    bevel_memory_shares shares = {0};
    CALL_RUN(c, bevel_memory_report(c->context, array, &shares));
    call_add_value(c, "ddd", shares.resident, shares.huge, shares.pinned);
}

BINDING("int")
void py_memory_available(call *c) { call_add_value(c, "L", (long long)bevel_memory_available()); }
