#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#ifdef __linux__
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#endif

#include "../fuzz/read_file.h"
#include "io/checksum.h"
#include "support.h"

static uint32_t draw(uint32_t below) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 33) % below;
}

static void mutated_headers_are_read_or_refused(void **state) {
    static const char letters[] = "{}[]\",:\\u0189-.eE dD\xff\xc3\x80\xf0";
    int accepted = 0;
    assert_true(read_header(*state, sample_header, strlen(sample_header)));
    for (int round = 0; round < 20000; round += INPUT_STEP) {
        char text[sizeof sample_header + 8];
        uint32_t length = sizeof sample_header - 1;
        memcpy(text, sample_header, length);
        for (uint32_t edits = 1 + draw(3); edits > 0 && length > 0; edits--) {
            const uint32_t at = draw(length), kind = draw(16);
            if (kind == 0) {
                length = at;
            } else if (kind < 5) {
                memmove(text + at, text + at + 1, --length - at);
            } else {
                if (kind < 9)
                    memmove(text + at + 1, text + at, length++ - at);
                text[at] = letters[draw(sizeof letters)];
            }
        }
        accepted += read_header(*state, text, length);
    }
    assert_in_range(accepted * INPUT_STEP, 100, 10000);
}

static void a_file_is_saved_over_its_own_mapping(void **state) {
    const int32_t values[] = {1, 2, 3, 4, 5, 6};
    bevel_named_tensor named = {"x", *TENSOR(values, BEVEL_INT32, 2, 3)};
    assert_ok(bevel_file_save(*state, "own.safetensors", &named, 1,
                              &(bevel_metadata){"version", "1"}, 1));
    bevel_file *old, *new;
    bevel_file_options mapped = bevel_file_defaults();
    mapped.mode = BEVEL_FILE_READ_ONLY;
    assert_ok(bevel_file_open(*state, "own.safetensors", &mapped, &old));
    assert_null(bevel_file_find(old, "y"));
    assert_null(bevel_file_find_metadata(old, "x"));
    named.tensor = *bevel_file_find(old, "x");
    named.tensor.byte_offset = 2 * sizeof(int32_t);
    named.tensor.strides = (int64_t[]){3, -1};
    assert_ok(
        bevel_file_save(*state, "own.safetensors", &named, 1, bevel_file_metadata(old, NULL), 1));
    assert_ok(bevel_file_open(*state, "own.safetensors", NULL, &new));
    assert_memory_equal(bevel_file_find(old, "x")->data, values, sizeof values);
    assert_memory_equal(bevel_file_find(new, "x")->data, ((int32_t[]){3, 2, 1, 6, 5, 4}),
                        sizeof values);
    assert_string_equal(bevel_file_find_metadata(new, "version"), "1");
    bevel_file_close(old);
    bevel_file_close(new);
}

static void a_changed_bit_never_gives_other_contents(void **state) {
    uint8_t bytes[1024];
    const size_t size = save_sealed_sample(*state, bytes, sizeof bytes);
    size_t refused = 0;
    for (size_t bit = 0; bit < 8 * size; bit += INPUT_STEP)
        refused += !read_damaged(*state, bytes, size, bit / 8, (uint8_t)(1 << bit % 8));
    assert_in_range(refused * INPUT_STEP, 6 * size, 8 * size + INPUT_STEP - 1);
}

static void every_tier_has_the_reference_checksum(void **state) {
    enum { SIZE = 700 };
    char bytes[SIZE];
    for (int i = 0; i < SIZE; i++)
        bytes[i] = (char)draw(256);
    bevel_context *scalar = new_context("scalar", 1);
    for (int32_t tier = 0; bevel_isa_name(tier); tier++) {
        bevel_context *context = new_context(bevel_isa_name(tier), 1);
        for (int count = 0; count <= SIZE; count++) {
            const int64_t offset = (int64_t)draw(1 << 30) * draw(1 << 20);
            assert_int_equal(bv_checksum(context, bytes + SIZE - count, offset, count),
                             bv_checksum(scalar, bytes + SIZE - count, offset, count));
        }
        bevel_context_destroy(context);
    }
    bevel_context_destroy(scalar);
}

static bool interrupt_at_zero(void *countdown) { return --*(int *)countdown == 0; }

static void an_interrupt_stops_long_calls_and_leaves_the_old_file(void **state) {
    enum { ROWS = 5 << 16, DIM = 64 }; /* 80 MiB of floats */
    static const float row[DIM];
    bevel_context *context = new_context(NULL, 1);
    bevel_named_tensor large = {"a", *TENSOR(row, BEVEL_FLOAT32, ROWS, DIM)};
    large.tensor.strides = (int64_t[]){0, 1};
    bevel_file *file, *loaded;
    bevel_region *region;
    assert_ok(bevel_file_replace(context, "long", &large, 1, NULL, 0));
    assert_ok(bevel_file_open(context, "long", NULL, &loaded));
    const bevel_table table = bevel_float_table(*bevel_file_find(loaded, "a"));
    const bevel_table zeros = bevel_float_table(large.tensor);
    int countdown;
    bevel_context_set_interrupt(context, interrupt_at_zero, &countdown);
#define assert_stops(call) assert_int_equal((countdown = 2, call), BEVEL_ERROR_INTERRUPTED)
    assert_stops(bevel_file_save(context, "long", &large, 1, &(bevel_metadata){"new", ""}, 1));
    assert_stops(bevel_region_create(context, 80 << 20, NULL, &region));
    assert_stops(bevel_table_write(context, &table, NULL, &large.tensor));
    assert_stops(bevel_table_read(context, &zeros, &table.rows));
    assert_stops(bevel_table_copy(context, &zeros, &table));
    assert_stops(bevel_table_initialize(context, &table, 1, BEVEL_INITIALIZE_UNIFORM, 0, 1));
    countdown = 1;
    assert_int_equal(bevel_file_open(context, "long", NULL, &file), BEVEL_ERROR_INTERRUPTED);
    countdown = -1;
    assert_ok(bevel_file_open(context, "long", NULL, &file));
    assert_null(bevel_file_find_metadata(file, "new"));
    bevel_file_close(file);
    bevel_file_close(loaded);
    bevel_context_destroy(context);
    assert_int_equal(remove("long"), 0);
}

static bool save_meanwhile(void *context) {
    const bevel_named_tensor other = {"other", *TENSOR("", BEVEL_UINT8, 1)};
    return bevel_file_save(context, "shared", &other, 1, NULL, 0) != BEVEL_OK;
}

static void an_update_does_not_undo_one_that_overtook_it(void **state) {
    bevel_context *slow = new_context(NULL, 1);
    const bevel_named_tensor tensors[] = {{"old", *TENSOR("", BEVEL_UINT8, 1)},
                                          {"new", *TENSOR("", BEVEL_UINT8, 1)}};
    bevel_file *file;
    assert_ok(bevel_file_replace(slow, "shared", tensors, 1, NULL, 0));
    bevel_context_set_interrupt(slow, save_meanwhile, *state);
    assert_refused(slow, bevel_file_save(slow, "shared", tensors + 1, 1, NULL, 0),
                   BEVEL_ERROR_VALUE, "another save replaced");
    assert_ok(bevel_file_open(*state, "shared", NULL, &file));
    assert_true(bevel_file_find(file, "old") && bevel_file_find(file, "other"));
    bevel_file_close(file);
    bevel_context_destroy(slow);
}

static void bad_arguments_are_named(void **state) {
    bevel_context *context = *state;
    const bevel_tensor x = *TENSOR("", BEVEL_UINT8, 1);
    const bevel_named_tensor twice[] = {{"x", x}, {"\xed\xa0\x80", x}, {"x", x}, {"x", x}};
    assert_refused(context, bevel_file_save(context, "bad", twice, 2, NULL, 0), BEVEL_ERROR_VALUE,
                   "tensors[1].name is not UTF-8");
    assert_refused(context, bevel_file_save(context, "bad", twice + 2, 2, NULL, 0),
                   BEVEL_ERROR_VALUE, "tensor 'x' appears twice");
    assert_refused(context, bevel_file_save(context, "bad", NULL, 1, NULL, 0), BEVEL_ERROR_VALUE,
                   "tensors is NULL");
    assert_refused(context,
                   bevel_file_save(context, "bad", NULL, 0, &(bevel_metadata){"k", NULL}, 1),
                   BEVEL_ERROR_VALUE, "metadata[0].value is NULL");
    bevel_file *file;
    assert_refused(context, bevel_file_open(context, "bad", NULL, &file), BEVEL_ERROR_OS, "'bad'");
    assert_int_equal(errno, ENOENT);
}

#ifdef __linux__
/* As a file system without nameless files does, such as NFS. */
static bool refuse_nameless_files(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_TMPFILE & ~O_DIRECTORY, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, rules}) == 0;
}

static void a_named_draft_is_removed_after_a_failure(void **state) {
    static char values[100000];
    char folder[] = "drafts-XXXXXX";
    assert_non_null(mkdtemp(folder));
    assert_int_equal(chdir(folder), 0);
    const pid_t child = fork();
    if (child == 0) {
        const bevel_named_tensor small = {"small", *TENSOR(values, BEVEL_UINT8, 10)};
        const bevel_named_tensor large = {"large", *TENSOR(values, BEVEL_UINT8, sizeof values)};
        signal(SIGXFSZ, SIG_IGN);
        _exit(!refuse_nameless_files() || setrlimit(RLIMIT_FSIZE, &(struct rlimit){5000, 5000}) ||
              bevel_file_save(*state, "file", &small, 1, NULL, 0) != BEVEL_OK ||
              bevel_file_save(*state, "file", &large, 1, NULL, 0) != BEVEL_ERROR_OS ||
              errno != EFBIG);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    bevel_file *file;
    assert_ok(bevel_file_open(*state, "file", NULL, &file));
    assert_non_null(bevel_file_find(file, "small"));
    bevel_file_close(file);
    assert_int_equal(remove("file") | chdir(".."), 0);
    assert_int_equal(rmdir(folder), 0); /* which needs it empty */
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mutated_headers_are_read_or_refused),
        cmocka_unit_test(a_file_is_saved_over_its_own_mapping),
        cmocka_unit_test(a_changed_bit_never_gives_other_contents),
        cmocka_unit_test(every_tier_has_the_reference_checksum),
        cmocka_unit_test(an_interrupt_stops_long_calls_and_leaves_the_old_file),
        cmocka_unit_test(an_update_does_not_undo_one_that_overtook_it),
        cmocka_unit_test(bad_arguments_are_named),
#ifdef __linux__
        cmocka_unit_test(a_named_draft_is_removed_after_a_failure),
#endif
    };
    return RUN_TESTS(tests, open_group, close_group);
}
