#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../fuzz/read_file.h"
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
    for (int round = 0; round < 20000; round++) {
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
    assert_in_range(accepted, 100, 10000);
}

static void a_file_is_saved_over_its_own_mapping(void **state) {
    const int32_t values[] = {1, 2, 3, 4, 5, 6};
    bevel_named_tensor named = {"x", *TENSOR(values, BEVEL_INT32, 2, 3)};
    assert_ok(bevel_file_save(*state, "own.safetensors", &named, 1,
                              &(bevel_metadata){"version", "1"}, 1));
    bevel_file *old, *new;
    assert_ok(bevel_file_open(*state, "own.safetensors", NULL, &old));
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mutated_headers_are_read_or_refused),
        cmocka_unit_test(a_file_is_saved_over_its_own_mapping),
        cmocka_unit_test(bad_arguments_are_named),
        cmocka_unit_test(a_named_draft_is_removed_after_a_failure),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
