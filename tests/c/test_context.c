#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "budget.h"
#include "core/context.h"
#include "os/linux/limits.h"

static int clear_environment(void **state) {
    set_variable("BEVEL_ISA", NULL);
    set_variable("BEVEL_NUM_THREADS", NULL);
    return 0;
}

static void caps_only_take_features_away(void **state) {
    bevel_context *full = new_context(NULL, 1);
    for (int32_t cap = 0; bevel_isa_name(cap); cap++) {
        bevel_context *capped = new_context(bevel_isa_name(cap), 1);
        assert_true(bevel_context_has_isa(capped, "scalar"));
        for (int32_t i = 0; bevel_isa_name(i); i++)
            assert_true(bevel_context_has_isa(capped, bevel_isa_name(i)) <=
                        bevel_context_has_isa(full, bevel_isa_name(i)));
        if (bevel_context_has_isa(full, bevel_isa_name(cap)))
            assert_string_equal(bevel_context_isa(capped), bevel_isa_name(cap));
        bevel_context_destroy(capped);
    }
    assert_false(bevel_context_has_isa(full, "pentium"));

    set_variable("BEVEL_ISA", " Scalar\r\n");
    bevel_context *lowest = new_context(bevel_context_isa(full), 1);
    assert_string_equal(bevel_context_isa(lowest), "scalar");
    bevel_context_destroy(lowest);
    bevel_context_destroy(full);
}

static void a_tier_is_a_set_of_features(void **state) {
    assert_int_equal(bv_tiers_within(1U << BV_TIER_AVX512_VNNI),
                     1U << BV_TIER_SCALAR | 1U << BV_TIER_AVX2 | 1U << BV_TIER_AVX512 |
                         1U << BV_TIER_AVX512_VNNI);
    assert_false(bv_tiers_within(1U << BV_TIER_AVX512_BF16) & 1U << BV_TIER_AVX512_VBMI);
}

static void bad_settings_are_named(void **state) {
    bevel_context *context;
    bevel_context_options options = bevel_context_defaults();
    options.isa = "avx2,sse9";
    assert_refused(NULL, bevel_context_create(&options, &context), BEVEL_ERROR_VALUE,
                   "'sse9'; the tiers are scalar, avx2,");
    assert_null(context);
    options = bevel_context_defaults();
    options.threads = -1;
    assert_refused(NULL, bevel_context_create(&options, &context), BEVEL_ERROR_VALUE,
                   "threads is -1");
    options.size += 8;
    assert_refused(NULL, bevel_context_create(&options, &context), BEVEL_ERROR_VALUE,
                   "options.size");
    set_variable("BEVEL_NUM_THREADS", "2x");
    assert_refused(NULL, bevel_context_create(NULL, &context), BEVEL_ERROR_VALUE,
                   "BEVEL_NUM_THREADS is '2x'");
    set_variable("BEVEL_ISA", "avx");
    assert_refused(NULL, bevel_context_create(NULL, &context), BEVEL_ERROR_VALUE, "BEVEL_ISA");
    assert_refused(NULL, bevel_quantize(NULL, NULL, NULL, NULL), BEVEL_ERROR_VALUE,
                   "context is NULL");
}

static void an_older_option_struct_gets_the_later_defaults(void **state) {
    set_variable("BEVEL_NUM_THREADS", "5");
    bevel_context_options options = {.size = offsetof(bevel_context_options, threads),
                                     .threads = -7};
    bevel_context *context;
    assert_ok(bevel_context_create(&options, &context));
    assert_int_equal(bevel_context_threads(context), 5);
    bevel_context_destroy(context);
}

#ifdef __linux__
static void the_default_thread_count_follows_affinity(void **state) {
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    bevel_context *context = new_context(NULL, 0);
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    assert_int_equal(bevel_context_threads(context), 1);
    bevel_context_destroy(context);
}

static void write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static void the_tightest_cgroup_quota_counts(void **state) {
    const char *folders[] = {"groups", "groups/pod", "groups/pod/job", "groups/cpu,cpuacct"};
    for (int i = 0; i < 4; i++)
        mkdir(folders[i], 0700);
    write_file("groups/pod/cpu.max", "250000 100000\n");
    write_file("groups/pod/job/cpu.max", "max 100000\n");
    write_file("groups/member", "0::/pod/job\n");
    assert_int_equal(bv_linux_cgroup_cpus("groups/member", "groups"), 3);
    write_file("groups/member", "0::/\n");
    assert_int_equal(bv_linux_cgroup_cpus("groups/member", "groups"), INT_MAX);

    write_file("groups/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
    write_file("groups/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    write_file("groups/member", "5:memory:/x\n4:cpu,cpuacct:/docker/hidden\n");
    assert_int_equal(bv_linux_cgroup_cpus("groups/member", "groups"), 2);
}

static void the_tightest_cgroup_memory_limit_counts(void **state) {
    const char *folders[] = {"limits", "limits/pod", "limits/pod/job", "limits/memory"};
    for (int i = 0; i < 4; i++)
        mkdir(folders[i], 0700);
    write_file("limits/member", "0::/pod/job\n");
    write_file("limits/pod/memory.max", "10000\n");
    write_file("limits/pod/memory.current", "7000\n");
    write_file("limits/pod/memory.stat", "anon 1\nfile 5000\ninactive_file 300\nactive_file 20\n");
    write_file("limits/pod/job/memory.max", "max\n");
    write_file("limits/pod/job/memory.high", "max\n");
    write_file("limits/pod/job/memory.current", "500\n");
    assert_int_equal(bv_linux_cgroup_memory("limits/member", "limits"), 3320);
    write_file("limits/pod/job/memory.high", "2000\n");
    assert_int_equal(bv_linux_cgroup_memory("limits/member", "limits"), 1500);
    write_file("limits/pod/job/memory.max", "0\n");
    assert_int_equal(bv_linux_cgroup_memory("limits/member", "limits"), 0);
    write_file("limits/member", "0::/\n");
    assert_int_equal(bv_linux_cgroup_memory("limits/member", "limits"), INT64_MAX);

    write_file("limits/member", "5:memory:/docker/hidden\n4:cpu:/pod\n");
    write_file("limits/memory/memory.limit_in_bytes", "9223372036854771712\n");
    write_file("limits/memory/memory.usage_in_bytes", "5000000000\n");
    write_file("limits/memory/memory.stat",
               "inactive_file 1\ntotal_inactive_file 40\ntotal_active_file 2\n");
    assert_int_equal(bv_linux_cgroup_memory("limits/member", "limits"), INT64_MAX);
    write_file("limits/memory/memory.limit_in_bytes", "8000000000\n");
    assert_int_equal(bv_linux_cgroup_memory("limits/member", "limits"), 3000000042);
    assert_int_equal(bv_linux_cgroup_memory("limits/missing", "limits"), INT64_MAX);
}

static void the_machine_and_its_nodes_say_what_is_left(void **state) {
    mkdir("machine", 0700);
    mkdir("machine/node1", 0700);
    write_file("machine/meminfo", "MemTotal: 900 kB\nMemFree: 5 kB\nMemAvailable:     70 kB\n");
    write_file("machine/node1/meminfo",
               "Node 1 MemFree:  100 kB\nNode 1 Active(anon): 4000 kB\n"
               "Node 1 Active(file): 20 kB\nNode 1 Inactive(file): 3 kB\n");
    assert_int_equal(bv_linux_machine_memory("machine"), 70 * 1024);
    assert_int_equal(bv_linux_node_memory("machine", 1), 123 * 1024);
    assert_int_equal(bv_linux_machine_memory("missing"), INT64_MAX);
}
#endif

static bevel_status run_a_layer(bevel_context *context) {
    static uint8_t weight[300 * 300];
    static double x[200 * 300], y[200 * 300];
    bevel_linear *linear;
    bevel_status status = bevel_linear_create(context, TENSOR(weight, BEVEL_UINT8, 300, 300),
                                              PER_TENSOR(1, 0), NULL, &linear);
    if (status == BEVEL_OK)
        status = bevel_linear_dynamic(context, linear, TENSOR(x, BEVEL_FLOAT64, 200, 300), NULL,
                                      TENSOR(y, BEVEL_FLOAT64, 200, 300));
    bevel_linear_destroy(linear);
    return status;
}

static bevel_status save_and_open(bevel_context *context) {
    static float values[1 << 15];
    const bevel_named_tensor named = {"x", *TENSOR(values, BEVEL_FLOAT32, 1 << 15)};
    bevel_status status = bevel_file_save(context, "budget.safetensors", &named, 1, NULL, 0);
    bevel_file *file = NULL;
    if (status == BEVEL_OK)
        status = bevel_file_open(context, "budget.safetensors", NULL, &file);
    bevel_file_close(file);

    return status;
}

static void each_allocation_may_fail(void **state) {
    int failures = 0;
    for (bool failed = true; failed; failures += failed) {
        budget b = {.left = failures};
        bevel_context_options options = bevel_context_defaults();
        options.allocator = &(bevel_allocator){allocate_from, release_to, &b};
        bevel_context *context;
        bevel_status status = bevel_context_create(&options, &context);
        if (status == BEVEL_OK)
            status = run_a_layer(context);
        bevel_context_trim(context);
        if (status == BEVEL_OK)
            status = save_and_open(context);
        failed = b.left < 0;
        assert_int_equal(status, failed ? BEVEL_ERROR_MEMORY : BEVEL_OK);
        b.left = INT_MAX;
        if (context)
            assert_ok(run_a_layer(context));
        bevel_context_destroy(context);
        assert_int_equal(b.live, 0);
    }
    assert_true(failures > 4);
}

static void a_failed_call_keeps_no_more_than_one_that_succeeds(void **state) {
    budget b;
    bevel_context *context = counting_context(&b);
    const int live = b.live;
    uint16_t nan = 0x7e00;
    float scale;
    int32_t zero_point;
    bevel_tensor *x = TENSOR(&nan, BEVEL_FLOAT16, 70 << 20); /* over 256 MiB as float32 */
    x->strides = (int64_t[]){0};
    assert_refused(context,
                   bevel_choose_quantization(context, x, NULL, TENSOR(&scale, BEVEL_FLOAT32, 1),
                                             TENSOR(&zero_point, BEVEL_INT32, 1)),
                   BEVEL_ERROR_VALUE, "nan");
    assert_int_equal(b.live, live);
    bevel_context_destroy(context);
}

static void padding_is_not_part_of_an_option_struct(void **state) {
    assert_int_equal(bevel_linear_defaults().size, sizeof(size_t) + 1);
    assert_int_equal(bevel_dcn_defaults().size,
                     BEVEL_SIZE_THROUGH(bevel_dcn_options, remove_center));
    assert_int_equal(bevel_choice_defaults().size,
                     BEVEL_SIZE_THROUGH(bevel_choice_options, convention));
    assert_int_equal(bevel_per_tensor(1, 0).size,
                     BEVEL_SIZE_THROUGH(bevel_quantization, convention));
    assert_int_equal(bevel_region_defaults().size, offsetof(bevel_region_options, prefault) + 5);
    assert_int_equal(bevel_window_defaults().size, BEVEL_SIZE_THROUGH(bevel_window, dilation));
}

static void a_warm_call_allocates_nothing(void **state) {
    static double x[100000];
    static uint8_t codes[100000];
    budget b;
    bevel_context *context = counting_context(&b);
    for (int call = 0; call < 4; call++) {
        if (call == 2)
            b.left = 0;
        assert_ok(bevel_quantize(context, TENSOR(x, BEVEL_FLOAT64, 100000), PER_TENSOR(1, 0),
                                 TENSOR(codes, BEVEL_UINT8, 100000)));
    }
    const int live = b.live;
    bevel_context_trim(context);
    assert_int_equal(b.live, live - 1);
    bevel_context_destroy(context);
}

static bevel_status take_and_fail(bevel_context *context) {
    char *memory;
    BV_CALL(context);
    BV_TRY(bv_scratch_take_zeroed(context, 1 << 20, 1, &memory));
    return BV_FAIL(context, BEVEL_ERROR_VALUE, "the inner call failed");
}

static bevel_status keep_scratch_across_calls(bevel_context *context) {
    char *memory;
    BV_CALL(context);
    BV_TRY(bv_scratch_take(context, 100, 1, &memory));
    memset(memory, 7, 100);
    const int64_t mark = bv_scratch_mark(context);
    assert_int_equal(take_and_fail(context), BEVEL_ERROR_VALUE);
    assert_int_equal(bv_scratch_mark(context), mark);
    assert_ptr_equal(context->call, &call_);
    for (int i = 0; i < 100; i++)
        assert_int_equal(memory[i], 7);
    return bv_call_end(context);
}

static void calls_nest(void **state) {
    bevel_context *context;
    assert_ok(bevel_context_create(NULL, &context));
    assert_ok(keep_scratch_across_calls(context));
    assert_int_equal(bv_scratch_mark(context), 0);
    assert_null(context->call);
    bevel_context_destroy(context);
}

static void messages_escape_what_a_terminal_would_obey(void **state) {
    bv_record_failure(NULL, "key '%s'", "a\x1b[2J\n\x7f \u00e9 \xc2\x9b \xe2\x80\xa8");
    assert_string_equal(bevel_context_message(NULL),
                        "key 'a\\x1b[2J\\x0a\\x7f \u00e9 \\xc2\\x9b \\xe2\\x80\\xa8'");
    char bells[2 * BV_MESSAGE_SIZE] = "";
    memset(bells, '\a', sizeof bells - 1);
    bv_record_failure(NULL, "%s", bells);
    assert_int_equal(strlen(bevel_context_message(NULL)), BV_MESSAGE_SIZE - 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(calls_nest),
        cmocka_unit_test(messages_escape_what_a_terminal_would_obey),
        cmocka_unit_test_setup(caps_only_take_features_away, clear_environment),
        cmocka_unit_test(a_tier_is_a_set_of_features),
        cmocka_unit_test_setup(bad_settings_are_named, clear_environment),
        cmocka_unit_test_setup(an_older_option_struct_gets_the_later_defaults, clear_environment),
#ifdef __linux__
        cmocka_unit_test_setup(the_default_thread_count_follows_affinity, clear_environment),
        cmocka_unit_test(the_tightest_cgroup_quota_counts),
        cmocka_unit_test(the_tightest_cgroup_memory_limit_counts),
        cmocka_unit_test(the_machine_and_its_nodes_say_what_is_left),
#endif
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(a_failed_call_keeps_no_more_than_one_that_succeeds),
        cmocka_unit_test(padding_is_not_part_of_an_option_struct),
        cmocka_unit_test(a_warm_call_allocates_nothing),
    };
    return RUN_TESTS(tests, NULL, NULL);
}
