#include "trial.h"

enum { MOST_BYTES = 64 << 20, MOST_DIRTIED = 128 << 10 };

const subject *subject_at(int index) {
    static const subject *const families[] = {
        quantized_subjects, operator_subjects,  deform_subjects, jagged_subjects,
        random_subjects,    embedding_subjects, model_subjects,  memory_subjects};
    for (int family = 0; family < BV_COUNT(families); family++)
        for (const subject *s = families[family]; s->name; s++)
            if (index-- == 0)
                return s;
    return NULL;
}

recipe recipe_of(const uint8_t *bytes, size_t size) {
    int subjects = 1;
    while (subject_at(subjects))
        subjects++;
    return (recipe){.subject = subject_at(bytes[0] % subjects),
                    .isa = bevel_isa_name(bytes[1] % 32), /* mostly NULL, for the best */
                    .threads = 1 + bytes[2] % 4,
                    .spoil_rate = (int[]){0, 4, 12, 32}[bytes[3] % 4],
                    .hollow = bytes[3] % 16 == 13,
                    .bytes = bytes + RECIPE_HEADER,
                    .size = size - RECIPE_HEADER};
}

/* ---- One trial ---- */

struct block {
    struct block *older;
    void *memory;
};

void *keep(trial *t, const void *from, size_t bytes) {
    struct block *b = malloc(sizeof *b);
    PROMISE(b);
    *b = (struct block){t->blocks, calloc(bytes, 1)};
    PROMISE(b->memory);
    t->blocks = b;
    return from ? memcpy(b->memory, from, bytes) : b->memory;
}

void note(trial *t, int64_t result) {
    uint64_t state = t->outcome.digest ^ (uint64_t)result;
    t->outcome.digest = next_word(&state);
}

bool accepted(trial *t, bevel_status status) {
    const char *message = bevel_context_message(t->context);
    if (status != BEVEL_OK) {
        const bool in_order =
            t->outcome.spoiled || t->outcome.status != BEVEL_OK || status == BEVEL_ERROR_MEMORY;
        if (t->traces || !in_order)
            fprintf(stderr, "refused with %d: %s\n", status, message);
        PROMISE(in_order);
        PROMISE(status <= BEVEL_ERROR_DEVICE && message[0]);
    } else {
        PROMISE(!t->context || !message[0]);
    }
    if (t->outcome.status == BEVEL_OK)
        t->outcome.status = status;
    note(t, status);
    settle_tensors(t, status);
    return status == BEVEL_OK;
}

outcome run_trial(const recipe *r, bevel_context *context, bool plain) {
    trial t = {.bytes = r->bytes,
               .end = r->bytes + r->size,
               .plain = plain,
               .traces = getenv("BEVEL_TRACE"),
               .spoil_rate = r->spoil_rate,
               .odd_extent = !r->hollow};
    if (t.traces)
        fprintf(stderr, "%s on %s with %d threads\n", r->subject->name, bevel_context_isa(context),
                bevel_context_threads(context));
    t.context = one_in(&t, 8) ? pointer(&t, context) : context;
    r->subject->call(&t);
    for (struct block *b; (b = t.blocks); free(b)) {
        t.blocks = b->older;
        free(b->memory);
    }
    return t.outcome;
}

/* ---- Contexts ---- */

/* A block's size lies a cache line before it. */
static void *allocate(void *user, size_t bytes) {
    ledger *l = user;
    void *memory;
    if (bytes > MOST_BYTES || posix_memalign(&memory, BV_CACHE_LINE, BV_CACHE_LINE + bytes) != 0) {
        l->refused = true;
        return NULL;
    }
    l->blocks++;
    l->bytes += *(int64_t *)memory = (int64_t)bytes;
    return memset((char *)memory + BV_CACHE_LINE, l->dirt, bv_min((int64_t)bytes, MOST_DIRTIED));
}

static void release(void *user, void *memory) {
    ledger *l = user;
    int64_t *start = (int64_t *)((char *)memory - BV_CACHE_LINE);
    l->blocks--;
    l->bytes -= *start;
    free(start);
}

bevel_status open_context(ledger *l, const char *isa, int threads, bevel_context **context) {
    bevel_context_options options = bevel_context_defaults();
    options.isa = isa;
    options.threads = threads;
    options.allocator = &(bevel_allocator){allocate, release, l};
    return bevel_context_create(&options, context);
}

static void take_turns(void *user, int64_t count, bevel_range_function body, void *argument) {
    for (int64_t i = count; i > 0; i--)
        body(i - 1, i, argument);
}

static outcome run_in_new_context(const recipe *r, bool plain, bool real_threads) {
    ledger l = {.dirt = plain ? 0 : 0xff};
    bevel_context *context;
    const char *isa = plain && !r->subject->varies_by_tier ? "scalar" : r->isa;
    PROMISE(open_context(&l, isa, plain ? 1 : r->threads, &context) == BEVEL_OK);
    bevel_context_set_executor(context, real_threads ? NULL : take_turns, NULL);
    const outcome result = run_trial(r, context, plain);
    bevel_context_destroy(context);
    PROMISE(l.blocks == 0);
    PROMISE(result.spoiled || result.status == BEVEL_OK);
    return l.refused ? (outcome){BEVEL_ERROR_MEMORY, 0, true} : result;
}

outcome plain_outcome(const recipe *r) { return run_in_new_context(r, true, false); }

outcome check_recipe(const recipe *r, bool real_threads) {
    const outcome expected = plain_outcome(r), got = run_in_new_context(r, false, real_threads);
    if (expected.status == BEVEL_ERROR_MEMORY || got.status == BEVEL_ERROR_MEMORY)
        return got;
    if (got.digest != expected.digest)
        fprintf(stderr, "%s depends on the layout, the tier or the threads\n", r->subject->name);
    PROMISE(got.status == expected.status);
    PROMISE(got.digest == expected.digest);
    return got;
}

/* The linker puts these in the place of the real ones, so that no trial waits for a disk, and small
 * jobs are shared out too. */
int __wrap_fsync(int descriptor) { return 0; } // NOLINT

int __wrap_bv_workers(const bevel_context *context, int64_t work, int64_t grain) { // NOLINT
    return bevel_context_threads(context);
}
