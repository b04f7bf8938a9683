/* Regions and files with the page size that an emulator reports: pages SIZE SCRATCH_FILE */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "bevel/bevel.h"

static bevel_context *context;

#define EXPECT(condition) expect(condition, #condition)

static void expect(bool holds, const char *condition) {
    if (holds)
        return;
    printf("failed: %s (%s)\n", condition, bevel_context_message(context));
    exit(1);
}

static double residency(const char *data, int64_t bytes) {
    const bevel_tensor tensor = bevel_dense(data, BEVEL_UINT8, 1, &bytes);
    double share = -1;
    EXPECT(bevel_residency(context, &tensor, &share) == BEVEL_OK);
    return share;
}

static void check_region(int64_t page, int64_t bytes, bevel_region_options options) {
    bevel_region *region;
    EXPECT(bevel_region_create(context, bytes, &options, &region) == BEVEL_OK);
    char *data = bevel_region_data(region);
    EXPECT((uintptr_t)data % page == 0);
    EXPECT(residency(data, bytes) == (options.prefault ? 1 : 0));

    data[0] = data[bytes / 2] = data[bytes - 1] = 7;
    const int64_t rest = bytes - 1;
    const bevel_tensor unaligned = bevel_dense(data + 1, BEVEL_UINT8, 1, &rest);
    EXPECT(bevel_prefault(context, &unaligned, true) == BEVEL_OK);
    EXPECT(residency(data + 1, rest) == 1);
    EXPECT(data[0] == 7 && data[bytes / 2] == 7 && data[bytes - 1] == 7);
    bevel_region_destroy(region);
}

static void check_file(const char *path) {
    static char values[5 * 65536];
    int64_t count = sizeof values;
    for (int64_t i = 0; i < count; i++)
        values[i] = (char)(i % 101);
    const bevel_named_tensor named = {"x", bevel_dense(values, BEVEL_UINT8, 1, &count)};
    EXPECT(bevel_file_save(context, path, &named, 1, NULL, 0) == BEVEL_OK);
    /* With its header the file must fill whole pages: qemu does not map the rest of a last one. */
    struct stat saved;
    EXPECT(stat(path, &saved) == 0);
    count -= saved.st_size - count;
    EXPECT(bevel_file_save(context, path, &named, 1, NULL, 0) == BEVEL_OK);
    const bevel_region_options prefaulted = bevel_region_defaults();
    bevel_file_options options = bevel_file_defaults();
    options.memory = &prefaulted;
    for (options.mode = BEVEL_FILE_READ_ONLY; options.mode <= BEVEL_FILE_COPY; options.mode++) {
        bevel_file *file;
        EXPECT(bevel_file_open(context, path, &options, &file) == BEVEL_OK);
        EXPECT(residency(bevel_file_find(file, "x")->data, count) == 1);
        EXPECT(memcmp(bevel_file_find(file, "x")->data, values, count) == 0);
        bevel_file_close(file);
    }
    remove(path);
}

int main(int count, char **arguments) {
    EXPECT(count == 3 && bevel_context_create(NULL, &context) == BEVEL_OK);
    const int64_t page = strtol(arguments[1], NULL, 10);
    EXPECT((int64_t)bevel_page_size() == page);
    const int64_t sizes[] = {1, page, 3 * page + 1, (9 << 20) + 4097};
    for (int i = 0; i < 4; i++)
        for (int variant = 0; variant < 12; variant++) {
            bevel_region_options options = bevel_region_defaults();
            options.prefault = variant & 1;
            options.shared = variant & 2;
            options.pages = variant / 4;
            check_region(page, sizes[i], options);
        }
    check_file(arguments[2]);
    bevel_context_destroy(context);
    printf("== pages of %d bytes: ok\n", (int)page);
    return 0;
}
