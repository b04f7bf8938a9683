#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/pages.h"
#include "support.h"

enum { MIB = 1 << 20 };

/* For children, which cmocka's assertions would send on to the next test. */
#define REQUIRE(condition) (void)((condition) || stop_child(#condition))

static bool stop_child(const char *condition) {
    fprintf(stderr, "failed in a child: %s\n", condition);
    _exit(1);
}

static void run_in_child(int (*body)(void *), void *argument) {
    const pid_t child = fork();
    if (child == 0)
        _exit(body(argument));
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status));
    assert_int_equal(WEXITSTATUS(status), 0);
}

static double residency(bevel_context *context, const void *data, int64_t bytes) {
    double share;
    return bevel_residency(context, TENSOR(data, BEVEL_UINT8, bytes), &share) == BEVEL_OK ? share
                                                                                          : -1;
}

static _Atomic bool counting_ends;

/* Adds one to the first byte of each page, again and again, and gives the number of rounds. The
 * additions are atomic, since the prefault meets them on purpose. */
static void *count_on_each_page(void *data) {
    static int rounds;
    for (; !counting_ends; rounds++)
        for (size_t at = 0; at < MIB; at += bevel_page_size())
            __atomic_fetch_add((uint8_t *)data + at, 1, __ATOMIC_RELAXED);
    return &rounds;
}

static int prefault_on_an_old_kernel(void *unused) {
    struct sock_filter no_later_advice[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, 22, 0, 1), /* MADV_POPULATE_READ */
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, no_later_advice}) ==
            0);
    REQUIRE(!bv_os_can_populate());

    bevel_context *context = new_context(NULL, 2);
    bevel_region_options options = bevel_region_defaults();
    options.pages = BEVEL_PAGES_BASE;
    bevel_region *region;
    struct rusage before, after;
    REQUIRE(bevel_region_create(context, 17 * MIB + 1, &options, &region) == BEVEL_OK);
    uint8_t *data = bevel_region_data(region);
    REQUIRE(residency(context, data, 17 * MIB + 1) == 1);
    /* Pages that had only been read would count as resident too, but fault when written. */
    getrusage(RUSAGE_THREAD, &before);
    REQUIRE(syscall(SYS_getrandom, data + MIB, 4 * MIB, 0) > 0);
    getrusage(RUSAGE_THREAD, &after);
    REQUIRE(after.ru_minflt - before.ru_minflt < 50);

    pthread_t writer;
    void *rounds;
    REQUIRE(pthread_create(&writer, NULL, count_on_each_page, data) == 0);
    for (int i = 0; i < 300; i++)
        REQUIRE(bevel_prefault(context, TENSOR(data, BEVEL_UINT8, MIB), true) == BEVEL_OK);
    counting_ends = true;
    pthread_join(writer, &rounds);
    for (size_t at = 0; at < MIB; at += bevel_page_size())
        REQUIRE(data[at] == (uint8_t) * (int *)rounds);
    bevel_region_destroy(region);
    bevel_context_destroy(context);
    return 0;
}

/* It runs first: the library asks only once whether it can populate, and no thread exists yet. */
static void pages_are_touched_where_they_cannot_be_populated(void **state) {
    run_in_child(prefault_on_an_old_kernel, NULL);
}

static int pin_past_the_limit(void *unused) {
    REQUIRE(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){32 << 10, 32 << 10}) == 0);
    REQUIRE(getuid() != 0 || setuid(65534) == 0); /* the limit does not bind root */
    bevel_context *context = new_context(NULL, 1);
    bevel_region_options options = bevel_region_defaults();
    options.pin = true;
    bevel_region *first, *second;
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    REQUIRE(bevel_region_create(context, 256 * MIB, &options, &first) == BEVEL_ERROR_MEMORY);
    getrusage(RUSAGE_SELF, &after);
    REQUIRE(!first && strstr(bevel_context_message(context), "lock limit (ulimit -l) is 32768"));
    REQUIRE(after.ru_maxrss - before.ru_maxrss < 32 << 10);
    if (bevel_page_size() > 16 << 10)
        return 0;
    REQUIRE(bevel_region_create(context, 32 << 10, &options, &first) == BEVEL_OK);
    REQUIRE(bevel_region_create(context, 1, &options, &second) == BEVEL_ERROR_MEMORY);
    bevel_region_destroy(first);
    REQUIRE(bevel_region_create(context, 1, &options, &second) == BEVEL_OK);
    return 0;
}

static void the_lock_limit_refuses_before_a_page_is_touched(void **state) {
    run_in_child(pin_past_the_limit, NULL);
}

static int place_where_numa_is_forbidden(void *unused) {
    struct sock_filter as_docker[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_get_mempolicy, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mbind, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, as_docker}) == 0);
    bevel_context *context = new_context(NULL, 1);
    bevel_region_options options = bevel_region_defaults();
    bevel_region *region;
    options.numa = BEVEL_NUMA_INTERLEAVE;
    REQUIRE(bevel_region_create(context, MIB, &options, &region) == BEVEL_OK);
    options.numa = BEVEL_NUMA_BIND;
    options.nodes = (int32_t[]){0, 1};
    options.node_count = 1;
    REQUIRE(bevel_region_create(context, MIB, &options, &region) == BEVEL_OK);
    options.node_count = 2;
    REQUIRE(bevel_region_create(context, MIB, &options, &region) == BEVEL_ERROR_VALUE);
    return 0;
}

static void a_container_without_numa_is_one_node(void **state) {
    run_in_child(place_where_numa_is_forbidden, NULL);
}

/* The file is sparse, so none of it is cached, and larger than memory. */
static int map_another_users_file(void *can_read_pagemap) {
    const int64_t bytes = 2 * bevel_memory_available() / MIB * MIB;
    const int descriptor = open("foreign", O_RDWR | O_CREAT | O_TRUNC, 0644);
    REQUIRE(descriptor >= 0 && ftruncate(descriptor, bytes) == 0);
    const char *data = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    REQUIRE(data != MAP_FAILED && setuid(65534) == 0);
    REQUIRE(prctl(PR_SET_DUMPABLE, can_read_pagemap != NULL) == 0);
    bevel_context *context = new_context(NULL, 1);
    REQUIRE(residency(context, data, 64 * MIB) == 0);
    REQUIRE(bevel_prefault(context, TENSOR(data, BEVEL_UINT8, bytes), false) == BEVEL_ERROR_MEMORY);
    REQUIRE(bevel_prefault(context, TENSOR(data, BEVEL_UINT8, MIB), false) == BEVEL_OK);
    REQUIRE(can_read_pagemap ? residency(context, data, MIB) == 1
                             : residency(context, data, bytes) > 0);
    REQUIRE(residency(context, data, bytes) < 0.5);
    return 0;
}

static void a_file_that_hides_its_cache_is_not_taken_for_resident(void **state) {
    if (getuid() != 0) /* only root can make a file of another user's */
        skip();
    run_in_child(map_another_users_file, *state);
    run_in_child(map_another_users_file, NULL);
    assert_int_equal(remove("foreign"), 0);
}

static int reuse_the_address(void *region) {
    char *data = bevel_region_data(region);
    /* If this lands elsewhere, a sanitizer has taken the address already, which serves as well. */
    REQUIRE(mmap(data, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    bevel_region_destroy(region);
    REQUIRE(msync(data, 1, MS_ASYNC) == 0); /* still mapped */
    return 0;
}

static void a_child_may_destroy_a_region_that_it_lacks(void **state) {
    bevel_region_options options = bevel_region_defaults();
    options.exclude_from_forks = true;
    bevel_region *region;
    assert_ok(bevel_region_create(*state, 4 * MIB, &options, &region));
    run_in_child(reuse_the_address, region);
    bevel_region_destroy(region);
}

static void an_attached_region_outlives_its_maker(void **state) {
    bevel_context *maker = new_context(NULL, 2);
    bevel_region_options options = bevel_region_defaults();
    options.shared = true;
    bevel_region *region, *attached;
    assert_ok(bevel_region_create(maker, 9 * MIB, &options, &region));
    bevel_context_destroy(maker);
    const int descriptor = bevel_region_descriptor(region);
    assert_int_equal(ftruncate(descriptor, 0), -1);
    assert_refused(*state, bevel_region_attach(*state, descriptor, 10 * MIB, NULL, &attached),
                   BEVEL_ERROR_VALUE, "the descriptor's memory has 9437184");
    assert_ok(bevel_region_attach(*state, descriptor, 9 * MIB, NULL, &attached));
    ((char *)bevel_region_data(region))[9 * MIB - 1] = 5;
    bevel_region_destroy(region);
    assert_int_equal(((char *)bevel_region_data(attached))[9 * MIB - 1], 5);
    bevel_region_destroy(attached);
}

static void bad_requests_are_named(void **state) {
    bevel_context *context = *state;
    bevel_region *region;
    assert_refused(context, bevel_region_create(context, -1, NULL, &region), BEVEL_ERROR_VALUE,
                   "bytes is -1");
    assert_refused(context, bevel_region_create(context, INT64_MAX, NULL, &region),
                   BEVEL_ERROR_MEMORY, "any machine");
    assert_refused(context, bevel_region_create(context, 1, NULL, NULL), BEVEL_ERROR_VALUE,
                   "region is NULL");
    assert_refused(context, bevel_region_attach(context, -1, 1, NULL, &region), BEVEL_ERROR_OS,
                   "descriptor");
    assert_int_equal(errno, EBADF);
    bevel_region_options options = bevel_region_defaults();
    options.pages = 3;
    assert_refused(context, bevel_region_create(context, 1, &options, &region), BEVEL_ERROR_VALUE,
                   "pages is 3");
    assert_null(region);

    static const char constant[] = "read-only";
    const bevel_tensor *tensor = TENSOR(constant, BEVEL_UINT8, sizeof constant);
    assert_ok(bevel_prefault(context, tensor, false));
    if (bv_os_can_populate())
        assert_refused(context, bevel_prefault(context, tensor, true), BEVEL_ERROR_VALUE,
                       "not writable");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_are_touched_where_they_cannot_be_populated),
        cmocka_unit_test(the_lock_limit_refuses_before_a_page_is_touched),
        cmocka_unit_test(a_container_without_numa_is_one_node),
        cmocka_unit_test(a_file_that_hides_its_cache_is_not_taken_for_resident),
        cmocka_unit_test(a_child_may_destroy_a_region_that_it_lacks),
        cmocka_unit_test(an_attached_region_outlives_its_maker),
        cmocka_unit_test(bad_requests_are_named),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
