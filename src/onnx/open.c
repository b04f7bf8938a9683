/* bevel_network_open. */
#include "io/kinds.h"
#include "memory/failures.h"
#include "network/file.h"
#include "network/passes/passes.h"
#include "onnx/reader.h"

static bevel_status decode_and_build(bv_onnx_reader *r) {
    BV_TRY(bv_proto_decode(&r->file, &bv_onnx_model_schema, &r->model));
    if (!r->model->graph)
        return BV_FAIL(r->context, BEVEL_ERROR_VALUE,
                       "it has no graph, so it is truncated or is not an ONNX model");
    BV_TRY(bv_onnx_check_support(r));
    return bv_onnx_build(r);
}

static bevel_status read_onnx(bevel_context *context, const char *path, int descriptor,
                              int64_t bytes, bevel_network *network) {
    bv_onnx_reader r = {
        context, network, path, .external.descriptor = BV_NO_DESCRIPTOR,
        .file = {context, network, {.allocator = context->allocator}, descriptor, bytes}};
    const bevel_status status = decode_and_build(&r);
    bv_os_close(r.external.descriptor);
    bv_free_stack(&r.file.memory);
    BV_TRY(status);
    return bv_optimize(context, network);
}

static bevel_status read_file(bevel_context *context, const char *path, int descriptor,
                              bevel_network *network) {
    bv_file_facts facts;
    char start[BV_SNIFFED_BYTES];
    BV_TRY(bv_examine_regular(context, descriptor, path, &facts));
    const int64_t count = bv_min(facts.bytes, sizeof start);
    if (count == 0 || bv_os_read(descriptor, 0, count, start) == BV_END_OF_FILE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%s' is empty", bv_path_tail(path));
    if (bv_is_safetensors(start, count))
        return bv_load_network(context, path, network);
    const char *format = bv_foreign_format(start, count);
    if (format && !strstr(format, "ONNX"))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%s' is not an ONNX model: it is %s",
                       bv_path_tail(path), format);
    BV_TRY(
        bv_blame_file(context, read_onnx(context, path, descriptor, facts.bytes, network), path));
    return bv_blame_file(context, bv_network_finish(context, network), path);
}

bevel_status bevel_network_open(bevel_context *context, const char *path,
                                const bevel_network_options *options, bevel_network **opened) {
    if (opened)
        *opened = NULL;
    bevel_network *network;
    int descriptor;
    BV_CALL(context);
    BV_TRY(bv_require(context, path, "path"));
    BV_TRY(bv_require(context, opened, "network"));
    BV_TRY(bv_network_create(context, options, &network));
    bevel_status status = bv_check_os(context, bv_os_open_to_read(path, &descriptor), "open", path);
    if (status == BEVEL_OK)
        status = read_file(context, path, descriptor, network);
    bv_os_close(descriptor);
    if (status == BEVEL_OK)
        *opened = network;
    else
        bevel_network_close(network);
    return status;
}
