#include "check.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const check *const families[] = {copy_checks,           quantized_checks,
                                        quantized_conv_checks, quantized_operators_checks,
                                        deform_checks,         jagged_checks,
                                        jagged_skew_checks,    random_checks,
                                        embedding_checks,      embedding_collections_checks,
                                        model_checks};

void describe(trial *t, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(t->description, sizeof t->description, format, arguments);
    va_end(arguments);
}

void expect_same(trial *t, const bevel_tensor *actual, const bevel_tensor *expected) {
    if (memcmp(actual->data, expected->data, byte_count(expected)) == 0)
        return;
    const size_t size = expected->dtype.bits / 8;
    const bool is_float32 = expected->dtype.code == BEVEL_CODE_FLOAT && size == 4;
    for (int64_t i = 0, count = element_count(expected); i < count; i++) {
        unsigned long long got = 0, wanted = 0;
        memcpy(&got, (const char *)actual->data + i * size, size);
        memcpy(&wanted, (const char *)expected->data + i * size, size);
        if (got == wanted || (is_float32 && isnan(((float *)actual->data)[i]) &&
                              isnan(((float *)expected->data)[i])))
            continue;
        printf("  %s: element %lld is 0x%llx, expected 0x%llx\n", t->description, (long long)i, got,
               wanted);
        t->failed = true;
        return;
    }
}

void expect_close(trial *t, const bevel_tensor *actual, const bevel_tensor *expected,
                  double roundings) {
    const int bits = actual->dtype.bits;
    const int64_t count = element_count(expected);
    double largest = 1;
    for (int64_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(value_at(expected, i)));
    const double bound = roundings * largest *
                         (bits == 64   ? 0x1p-53
                          : bits == 32 ? 0x1p-24
                                       : 0x1p-8);
    for (int64_t i = 0; i < count; i++)
        if (!(fabs(value_at(actual, i) - value_at(expected, i)) <= bound)) {
            printf("  %s: element %lld is %.9g, expected %.9g\n", t->description, (long long)i,
                   value_at(actual, i), value_at(expected, i));
            t->failed = true;
            return;
        }
}

static bool passes(const check *which, const trial *start) {
    const int trials = !on_gpu(start) ? which->trials
                       : start->small ? (which->gpu_trials + 3) / 4
                                      : which->gpu_trials;
    for (int index = 0; index < trials; index++) {
        trial t = *start;
        t.index = index;
        t.data.random_state = (uint64_t)index << 32 | (uint64_t)index;
        t.data.guard = index % 4 == 3 ? GUARD_BEFORE : GUARD_AFTER;
        which->run(&t);
        clear_fixture(&t.data);
        if (t.failed)
            return false;
    }
    return true;
}

/* `list` is names with commas between them. */
static bool is_listed(const char *list, const char *name) {
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length == strlen(name) && strncmp(list, name, length) == 0)
            return true;
    }
    return false;
}

typedef struct tally {
    int passed, failed;
} tally;

static void run_all(const settings *chosen, const trial *start, const char *label, tally *count) {
    for (int family = 0; family < COUNT(families); family++)
        for (const check *which = families[family]; which->name; which++) {
            if (!strstr(which->name, chosen->only) || is_listed(chosen->skip, which->name) ||
                (on_gpu(start) ? which->gpu_trials : which->trials) == 0)
                continue;
            const bool ok = passes(which, start);
            printf("%-12s %-24s %s\n", label, which->name, ok ? "ok" : "FAILED");
            ++*(ok ? &count->passed : &count->failed);
        }
}

static void check_tiers(const settings *chosen, trial start, tally *count) {
    char not_run[200] = "";
    for (int32_t index = 0; bevel_isa_name(index); index++) {
        const size_t used = strlen(not_run);
        if ((start.tier = open_tier(chosen, index)))
            run_all(chosen, &start, bevel_isa_name(index), count);
        else
            snprintf(not_run + used, sizeof not_run - used, " %s", bevel_isa_name(index));
        bevel_context_destroy(start.tier);
    }
    printf("tiers not run:%s\n", not_run);
}

static void check_gpu(const settings *chosen, trial start, tally *count) {
    char label[32];
    snprintf(label, sizeof label, "%s:%d", bevel_device_type_name(start.device.type),
             start.device.id);
    start.tier = open_context(chosen->isa, chosen->threads);
    start.small = chosen->small;
    must(start.tier, bevel_context_set_stream(start.tier, start.device, NULL));
    run_all(chosen, &start, label, count);
    bevel_context_destroy(start.tier);
}

int run_check(const settings *chosen) {
    trial start = {.reference = open_context("scalar", 1), .device = {BEVEL_DEVICE_CPU, 0}};
    tally count = {0};
    if (chosen->device)
        must(start.reference, bevel_device_named(start.reference, chosen->device, &start.device));
    (on_gpu(&start) ? check_gpu : check_tiers)(chosen, start, &count);
    for (int i = 0; !chosen->device && !chosen->isa; i++) {
        start.device = gpu_at(start.reference, i);
        if (!on_gpu(&start))
            break;
        check_gpu(chosen, start, &count);
    }
    bevel_context_destroy(start.reference);
    printf("%d passed, %d failed\n", count.passed, count.failed);
    return count.failed == 0 && count.passed > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
