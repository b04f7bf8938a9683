/* The bindings of bevel.io. */
#include "extension.h"

static void close_file(void *handle) { bevel_file_close(handle); }

static const handle_kind file_kind = {"bevel.file", close_file};

READER("Handle")
const bevel_file *call_file(call *c, PyObject *object, const char *name) {
    return call_handle(c, object, &file_kind);
}

STUB("FileTensor: TypeAlias = tuple[str, tuple[int, ...], str, int]  # the last is its offset")

/* Gives the file, its region, whether that is mapped, its tensors and its metadata. */
BINDING("tuple[Handle, Extent, bool, list[FileTensor], list[tuple[str, str]]]")
void py_file_open(call *c, file_path path, int32_t mode, const bevel_region_options *memory,
                  int32_t verify) {
    bevel_file_options options = bevel_file_defaults();
    options.mode = mode;
    options.memory = memory;
    options.verify = verify;
    bevel_file *file = NULL;
    CALL_RUN(c, bevel_file_open(c->context, path, &options, &file));
    if (!call_add_handle(c, &file_kind, file))
        return;
    call_add_region(c, bevel_file_region(file));
    call_add_result(c, PyBool_FromLong(bevel_file_is_mapped(file)));

    int64_t count;
    const bevel_named_tensor *tensors = bevel_file_tensors(file, &count);
    const char *start = bevel_region_data(bevel_file_region(file));
    call_add_value(c, "[]");
    for (int64_t i = 0; i < count && !c->failed; i++) {
        const bevel_tensor *t = &tensors[i].tensor;
        call_append(c, "sNsL", tensors[i].name, shape_tuple(t->ndim, t->shape),
                    name_of_dtype(t->dtype), (long long)((char *)t->data - start));
    }
    const bevel_metadata *metadata = bevel_file_metadata(file, &count);
    call_add_value(c, "[]");
    for (int64_t i = 0; i < count; i++)
        call_append(c, "ss", metadata[i].key, metadata[i].value);
}

BINDING("None")
void py_file_verify(call *c, const bevel_file *file, const char *name) {
    CALL_RUN(c, bevel_file_verify(c->context, file, name));
}

GROUP("NamedArray")
bevel_named_tensor group_named_tensor(call *c, NAMED("an array's name") const char *name,
                                      PyObject *array) {
    char label[128];
    PyOS_snprintf(label, sizeof label, "array '%.100s'", name);
    return (bevel_named_tensor){.name = name, .tensor = *call_input(c, array, label)};
}

GROUP("Metadata")
bevel_metadata group_metadata(call *c, NAMED("a metadata key") const char *key,
                              NAMED("a metadata value") const char *value) {
    return (bevel_metadata){.key = key, .value = value};
}

BINDING("None")
void py_file_save(call *c, file_path path, const bevel_named_tensor *arrays, int64_t arrays_count,
                  const bevel_metadata *metadata, int64_t metadata_count, bool replace) {
    CALL_RUN(c, (replace ? bevel_file_replace : bevel_file_save)(
                    c->context, path, arrays, arrays_count, metadata, metadata_count));
}
