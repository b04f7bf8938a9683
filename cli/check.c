/* `bevel check`: the cases on each tier and device, against the reference tier or an oracle. */
#include <stdlib.h>

#include "cli.h"
#include "trial.h"

typedef struct checker {
    const settings *chosen;
    bevel_context *reference; /* the scalar tier, on one thread */
    bevel_context *context;
    bevel_device device;
    int passed, failed;
} checker;

/* `list` is names with commas between them. */
static bool is_listed(const char *list, const char *name) {
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length == strlen(name) && strncmp(list, name, length) == 0)
            return true;
    }
    return false;
}

static bool trial_passes(const checker *c, const recipe *r) {
    trial *wanted = run_trial(r, (setting){c->reference, .plain = true, .defines = true});
    trial *got = run_trial(r, (setting){c->context, .device = c->device, .lender = wanted});
    bool ok = agrees(got, wanted, WITHIN_TOLERANCE);
    if (ok && got->has_tolerance && got->rearranged) { /* which is no tolerance between layouts */
        trial *plain =
            run_trial(r, (setting){c->context, c->device, .plain = true, .lender = wanted});
        ok = agrees(got, plain, SAME_BITS);
        free_trial(plain);
    }
    if (!ok)
        print_trial(got, stdout);
    free_trial(got);
    free_trial(wanted);
    return ok;
}

static bool case_passes(const checker *c, recipe r, int trials) {
    for (; (int)r.seed < (r.small ? (trials + 3) / 4 : trials); r.seed++)
        if (!trial_passes(c, &r))
            return false;
    const char *const lists[] = {r.of->edges, r.small ? NULL : r.of->large};
    for (int list = 0; list < COUNT(lists); list++)
        for (int i = 0; preset_at(lists[list], i, r.preset); i++, r.seed++)
            if (!trial_passes(c, &r))
                return false;
    return true;
}

static void run_cases(checker *c, const char *label) {
    const bool for_gpu = c->device.type != BEVEL_DEVICE_CPU;
    const operator_case *of;
    for (int i = 0; (of = case_at(i)); i++) {
        const int trials = for_gpu ? of->gpu_trials : of->trials;
        if (!trials || !strstr(of->name, c->chosen->only) || is_listed(c->chosen->skip, of->name))
            continue;
        if (c->chosen->list) {
            puts(of->name);
            continue;
        }
        const recipe r = {of, CHECKING, .for_gpu = for_gpu, .small = c->chosen->small,
                          .skips_float16 = is_listed(c->chosen->skip, "float16")};
        const bool ok = case_passes(c, r, trials);
        printf("%-12s %-26s %s\n", label, of->name, ok ? "ok" : "FAILED");
        ++*(ok ? &c->passed : &c->failed);
    }
}

static void check_tiers(checker *c) {
    char not_run[200] = "";
    for (int32_t index = 0; bevel_isa_name(index); index++) {
        const size_t used = strlen(not_run);
        if ((c->context = open_tier(c->chosen, index)))
            run_cases(c, bevel_isa_name(index));
        else
            snprintf(not_run + used, sizeof not_run - used, " %s", bevel_isa_name(index));
        bevel_context_destroy(c->context);
    }
    printf("tiers not run:%s\n", not_run);
}

static void check_gpu(checker *c) {
    char label[32];
    snprintf(label, sizeof label, "%s:%d", bevel_device_type_name(c->device.type), c->device.id);
    c->context = open_context(c->chosen->isa, c->chosen->threads);
    must(c->context, bevel_context_set_stream(c->context, c->device, NULL));
    run_cases(c, label);
    bevel_context_destroy(c->context);
}

int run_check(const settings *chosen) {
    checker c = {chosen, open_context("scalar", 1), .device = {BEVEL_DEVICE_CPU, 0}};
    if (chosen->device)
        must(c.reference, bevel_device_named(c.reference, chosen->device, &c.device));
    if (chosen->list) {
        run_cases(&c, NULL);
        bevel_context_destroy(c.reference);
        return EXIT_SUCCESS;
    }
    (c.device.type == BEVEL_DEVICE_CPU ? check_tiers : check_gpu)(&c);
    for (int i = 0; !chosen->device && !chosen->isa; i++) {
        if ((c.device = gpu_at(c.reference, i)).type == BEVEL_DEVICE_CPU)
            break;
        check_gpu(&c);
    }
    bevel_context_destroy(c.reference);
    printf("%d passed, %d failed\n", c.passed, c.failed);
    return c.failed == 0 && c.passed > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
