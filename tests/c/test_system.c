/* What each port of src/os must do. test_memory.c has what only Linux can be made to show. */
#include <dirent.h>
#include <errno.h>
#include <math.h>
#include <sys/stat.h>

#include "os/draft.h"
#include "support.h"

#ifdef _WIN32
#define mkdir(path, mode) mkdir(path)
#endif

enum { MIB = 1 << 20 };

static bevel_status save_number(bevel_context *context, const char *path, int32_t number) {
    const bevel_named_tensor tensor = {"x", *TENSOR(&number, BEVEL_INT32, 1)};
    return bevel_file_save(context, path, &tensor, 1, NULL, 0);
}

static bevel_file *open_in_mode(bevel_context *context, const char *path, int32_t mode) {
    bevel_file_options options = bevel_file_defaults();
    options.mode = mode;
    bevel_file *file;
    assert_ok(bevel_file_open(context, path, &options, &file));
    return file;
}

static int32_t *number_in(const bevel_file *file) { return bevel_file_find(file, "x")->data; }

static int32_t load_number(bevel_context *context, const char *path) {
    bevel_file *file = open_in_mode(context, path, BEVEL_FILE_COPY);
    const int32_t number = *number_in(file);
    bevel_file_close(file);
    return number;
}

static int count_files(const char *path) {
    DIR *folder = opendir(path);
    assert_non_null(folder);
    int count = -2; /* for . and .. */
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* ---- Files ---- */

static void paths_are_utf8_and_may_be_long(void **state) {
    char path[400] = "mod\u00e8le \u6a21\u578b \U0001f600", real[BV_PATH_SIZE];
    assert_int_equal(mkdir(path, 0700), 0);
    const size_t length = strlen(path);
    path[length] = '/';
    memset(path + length + 1, 'a', 250); /* past Windows' old limit of 260 in all */
    assert_ok(save_number(*state, path, 1));
    assert_ok(save_number(*state, path, 2));
    assert_int_equal(load_number(*state, path), 2);
    assert_int_equal(bv_os_folder_length(path), length + 1);
    bv_os_remove(path);
    path[length] = '\0';
    assert_ok(bv_os_real_path(path, real));
    assert_string_equal(real + bv_os_folder_length(real), path);
    assert_int_equal(rmdir(path), 0); /* which needs it empty */
}

static void a_mapped_file_is_replaced_and_nothing_is_left_behind(void **state) {
    bevel_file *versions[3];
    assert_int_equal(mkdir("served", 0700), 0);
    for (int i = 0; i < 3; i++) {
        assert_ok(save_number(*state, "served/file", i));
        versions[i] = open_in_mode(*state, "served/file", BEVEL_FILE_READ_ONLY);
    }
    for (int i = 0; i < 3; i++) {
        assert_int_equal(*number_in(versions[i]), i);
        bevel_file_close(versions[i]);
    }
    assert_int_equal(count_files("served"), 1);
}

static void a_draft_that_is_not_committed_changes_nothing(void **state) {
    bv_draft draft;
    assert_int_equal(mkdir("drafts", 0700), 0);
    assert_ok(save_number(*state, "drafts/file", 7));
    assert_ok(bv_os_draft_begin("drafts/file", &draft));
    assert_ok(bv_os_write(draft.descriptor, 0, 4, "junk"));
    assert_ok(bv_os_draft_flush(&draft));
    bv_os_draft_end(&draft);
    assert_int_equal(load_number(*state, "drafts/file"), 7);
    assert_int_equal(count_files("drafts"), 1);
}

static void a_private_mapping_leaves_its_file_alone(void **state) {
    assert_ok(save_number(*state, "private", 3));
    bevel_file *file = open_in_mode(*state, "private", BEVEL_FILE_COPY_ON_WRITE);
    *number_in(file) = 4;
    assert_int_equal(load_number(*state, "private"), 3);
    bevel_file_close(file);
}

static void offsets_pass_four_gibibytes(void **state) {
    const int64_t far = INT64_C(1) << 32;
    int descriptor;
    bool created;
    char byte;
    assert_ok(bv_os_open_to_write("short", &descriptor, &created));
    assert_ok(bv_os_write(descriptor, 0, 2, "ab"));
    assert_int_equal(bv_os_read(descriptor, far + 1, 1, &byte), BV_END_OF_FILE);
    assert_ok(bv_os_read(descriptor, 1, 1, &byte));
    assert_int_equal(byte, 'b');
    assert_in_range(bv_os_free_space(descriptor), 1, INT64_MAX);
    bv_os_close(descriptor);
}

static void failures_leave_their_cause_in_errno(void **state) {
    bevel_file *file;
    bevel_region *region;
    assert_refused(*state, save_number(*state, "missing/file", 1), BEVEL_ERROR_OS, "folder of");
    assert_int_equal(errno, ENOENT);
    assert_refused(*state, bevel_file_open(*state, ".", NULL, &file), BEVEL_ERROR_OS, "a folder");
    assert_int_equal(errno, EISDIR);
    assert_refused(*state, bevel_region_attach(*state, -1, 1, NULL, &region), BEVEL_ERROR_OS,
                   "descriptor");
    assert_int_equal(errno, EBADF);
}

/* ---- Memory ---- */

static bevel_memory_shares shares_of(bevel_context *context, const bevel_region *region) {
    bevel_memory_shares shares;
    const bevel_tensor *all =
        TENSOR(bevel_region_data(region), BEVEL_UINT8, bevel_region_bytes(region));
    assert_ok(bevel_memory_report(context, all, &shares));
    return shares;
}

static void only_prefaulted_pages_are_resident(void **state) {
    for (int prefault = 0; prefault < 2; prefault++) {
        bevel_region_options options = bevel_region_defaults();
        options.prefault = prefault;
        bevel_region *region;
        assert_ok(bevel_region_create(*state, 5 * MIB + 1, &options, &region));
        const bevel_memory_shares shares = shares_of(*state, region);
        assert_true(shares.resident == prefault);
        assert_true(bevel_huge_page_size() > 0 || (shares.huge == 0 && shares.pinned == 0));
        bevel_region_destroy(region);
    }
}

static void a_region_keeps_its_writes_in_its_file(void **state) {
    for (int64_t bytes = 0; bytes <= 5000; bytes += 5000)
        for (int turn = 0; turn < 2; turn++) {
            bevel_region *region;
            assert_ok(bevel_region_map_file(*state, "backed", bytes, NULL, &region));
            if (bytes > 0)
                assert_int_equal(((char *)bevel_region_data(region))[bytes - 1]++, turn);
            assert_ok(bevel_region_flush(*state, region));
            bevel_region_destroy(region);
        }
}

static void shared_memory_is_attached_by_its_descriptor(void **state) {
    bevel_region_options options = bevel_region_defaults();
    options.shared = true;
    bevel_region *made, *attached;
    assert_ok(bevel_region_create(*state, MIB, &options, &made));
    const int descriptor = bevel_region_descriptor(made);
    assert_refused(*state, bevel_region_attach(*state, descriptor, MIB + 1, NULL, &attached),
                   BEVEL_ERROR_VALUE, "has 1048576");
    assert_ok(bevel_region_attach(*state, descriptor, MIB, NULL, &attached));
    ((char *)bevel_region_data(made))[MIB - 1] = 5;
    bevel_region_destroy(made);
    assert_int_equal(((char *)bevel_region_data(attached))[MIB - 1], 5);
    assert_ok(bevel_region_flush(*state, attached));
    bevel_region_destroy(attached);
}

static void what_a_system_lacks_is_refused(void **state) {
    bevel_region_options options = bevel_region_defaults();
    options.exclude_from_dumps = true;
    bevel_region *region;
#ifdef __linux__
    assert_ok(bevel_region_create(*state, 1, &options, &region));
    bevel_region_destroy(region);
#else
    int32_t count;
    assert_refused(*state, bevel_region_create(*state, 1, &options, &region), BEVEL_ERROR_OS,
                   "core dumps");
    assert_int_equal(errno, ENOSYS);
    assert_refused(*state, bevel_gpu_count(*state, BEVEL_DEVICE_CUDA, &count), BEVEL_ERROR_DEVICE,
                   "only on Linux");
#endif
}

/* ---- Arithmetic ---- */

/* The portable tier has the others' bits only if the C library's fma rounds once. Each sum lies
 * just off a tie, and the last is subnormal. */
static void a_multiply_add_rounds_once(void **state) {
    volatile float above = 1 + 0x1p-23F, below = 1 - 0x1p-23F;
    volatile double wide = 1 + 0x1p-52;
    assert_true(fmaf(above, below * 0x1p-24F, above) == above);
    assert_true(fma(wide, (1 - 0x1p-52) * 0x1p-53, wide) == wide);
    assert_true(fmaf(above * 0x1p-75F, below * 0x1p-75F, 0x1.00001p-129F) == 0x1.00001p-129F);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(paths_are_utf8_and_may_be_long),
        cmocka_unit_test(a_mapped_file_is_replaced_and_nothing_is_left_behind),
        cmocka_unit_test(a_draft_that_is_not_committed_changes_nothing),
        cmocka_unit_test(a_private_mapping_leaves_its_file_alone),
        cmocka_unit_test(offsets_pass_four_gibibytes),
        cmocka_unit_test(failures_leave_their_cause_in_errno),
        cmocka_unit_test(only_prefaulted_pages_are_resident),
        cmocka_unit_test(a_region_keeps_its_writes_in_its_file),
        cmocka_unit_test(shared_memory_is_attached_by_its_descriptor),
        cmocka_unit_test(what_a_system_lacks_is_refused),
        cmocka_unit_test(a_multiply_add_rounds_once),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
