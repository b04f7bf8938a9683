#include "io/kinds.h"

#include "core/context.h"
#include "io/format.h"

/* The field ir_version, and then the tag of another of ModelProto's. */
static bool is_onnx(const uint8_t *bytes) {
    return bytes[0] == 0x08 && bytes[1] > 0 && bytes[1] < 32 && bytes[2] != 0 &&
           strchr("\x12\x1a\x22\x28\x32\x3a\x42\x72", bytes[2]);
}

static bool is_text(const uint8_t *bytes, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (bytes[i] < ' ' && bytes[i] != '\t' && bytes[i] != '\n' && bytes[i] != '\r')
            return false;
    return true;
}

bool bv_is_safetensors(const char *start, int64_t count) {
    uint64_t length = 0;
    memcpy(&length, start, bv_min(count, sizeof length));
    return count > BV_PREFIX_BYTES && length <= BV_LARGEST_HEADER && start[BV_PREFIX_BYTES] == '{';
}

const char *bv_foreign_format(const char *start, int64_t count) {
    static const struct {
        const char *magic, *words;
    } formats[] = {
        {"PK\3\4", "a zip archive, as torch.save and np.savez write"},
        {"\x93NUMPY", "a NumPy .npy file"},
        {"GGUF", "a GGUF model"},
        {"\x89HDF\r\n", "an HDF5 file"},
        {"PAR1", "a Parquet file"},
        {"\x1f\x8b\x08", "compressed with gzip"},
        {"\x28\xb5\x2f\xfd", "compressed with zstd"},
        {"version https://git-lfs", "a Git LFS pointer (`git lfs pull` fetches the file)"},
    };
    const uint8_t *bytes = (const uint8_t *)start;
    if (count < BV_PREFIX_BYTES / 2 || bv_is_safetensors(start, count))
        return NULL;
    for (int i = 0; i < BV_COUNT(formats); i++) {
        const int64_t size = (int64_t)strlen(formats[i].magic);
        if (size <= count && memcmp(start, formats[i].magic, size) == 0)
            return formats[i].words;
    }
    if (bytes[0] == 0x80 && bytes[1] >= 2 && bytes[1] <= 5)
        return "a pickle";
    if (is_onnx(bytes))
        return "an ONNX model";
    if (is_text(bytes, count))
        return start[0] == '{' || start[0] == '[' ? "JSON text" : "text";
    return NULL;
}

static const struct {
    const char *key, *words;
} kinds[] = {
    [BV_FILE_OF_ARRAYS] = {NULL, "plain arrays"},
    [BV_FILE_OF_TABLES] = {"bevel.tables", "tables"},
    [BV_FILE_OF_MODEL] = {"bevel.model", "a model"},
    [BV_FILE_OF_DELTA] = {"bevel.delta", "a delta"},
    [BV_FILE_OF_BATCH] = {"bevel.batch", "a batch"},
    [BV_FILE_OF_NETWORK] = {"bevel.network", "a network"},
};

bv_file_kind bv_kind_of_file(const bevel_file *file) {
    int kind = BV_COUNT(kinds) - 1;
    while (kinds[kind].key && !bevel_file_find_metadata(file, kinds[kind].key))
        kind--;
    return (bv_file_kind)kind;
}

const char *bv_file_kind_key(bv_file_kind kind) { return kinds[kind].key; }
const char *bv_file_kind_words(bv_file_kind kind) { return kinds[kind].words; }

bevel_status bv_check_file_kind(bevel_context *context, const bevel_file *file, bv_file_kind kind,
                                const char *version) {
    const char *found = bevel_file_find_metadata(file, kinds[kind].key);
    if (!found)
        return BV_FAIL(
            context, BEVEL_ERROR_VALUE,
            "the file holds %s: it has no '%s' in its metadata, so it was not saved as %s",
            kinds[bv_kind_of_file(file)].words, kinds[kind].key, kinds[kind].words);
    if (strcmp(found, version) != 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the file was saved in format %.20s: load it with a later Bevel", found);
    return BEVEL_OK;
}
