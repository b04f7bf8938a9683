/* A trial reads a string of bytes as a series of choices, and from them makes a valid call of an
 * entry point. Some strings then spoil an argument here and there. Each argument lies in a heap
 * block of just its size. With BEVEL_TRACE set, a trial prints its tensors and refusals. */
#ifndef BEVEL_TESTS_TRIAL_H
#define BEVEL_TESTS_TRIAL_H

#include <string.h>

#include "bevel/bevel.h"
#include "core/base.h"
#include "promise.h"

typedef struct outcome {
    bevel_status status; /* of the first refusal */
    uint64_t digest;     /* of all results */
    bool spoiled;        /* so a refusal is in order */
} outcome;

typedef struct trial {
    bevel_context *context;
    const uint8_t *bytes, *end;
    bool plain; /* the same values, but in dense, aligned and separate tensors */
    bool traces;
    int spoil_rate;         /* in 256 */
    int64_t odd_extent;     /* the last that was spoiled, or 1 */
    bool omitted;           /* an argument, so that some output may rightly stay unwritten */
    bevel_status late;      /* a refusal after which the header leaves the outputs unspecified */
    struct block *blocks;   /* to free */
    struct operand *newest; /* of a list */
    outcome outcome;
} trial;

typedef struct subject {
    const char *name;
    void (*call)(trial *t);
    bool varies_by_tier;
} subject;

/* Each list ends with a NULL name. */
extern const subject quantized_subjects[], operator_subjects[], deform_subjects[],
    jagged_subjects[], random_subjects[], embedding_subjects[], model_subjects[], memory_subjects[];

/* ---- Running (trial.c) ---- */

/* NULL past the last. */
const subject *subject_at(int index);

typedef struct recipe {
    const subject *subject;
    const char *isa;
    int threads, spoil_rate;
    bool hollow; /* many sizes are 0 or vast */
    const uint8_t *bytes;
    size_t size;
} recipe;

enum { RECIPE_HEADER = 4 };

/* The first byte names the subject. `size` is at least RECIPE_HEADER. */
recipe recipe_of(const uint8_t *bytes, size_t size);

outcome run_trial(const recipe *r, bevel_context *context, bool plain);

/* An allocator that counts, dirties what it gives, and refuses what no trial should need. */
typedef struct ledger {
    int64_t blocks, bytes;
    bool refused;
    uint8_t dirt;
} ledger;

bevel_status open_context(ledger *l, const char *isa, int threads, bevel_context **context);

/* What the recipe gives with plain tensors, one thread and, if it promises the same, no vectors. */
outcome plain_outcome(const recipe *r);

/* Holds the recipe to that. Without `real_threads`, the workers take turns on this one. */
outcome check_recipe(const recipe *r, bool real_threads);

/* Every call's status goes through this, which checks what the call wrote. */
bool accepted(trial *t, bevel_status status);

/* Adds a result that is no tensor to the digest. */
void note(trial *t, int64_t result);

/* Zeroed memory, or a copy of `from`, that lasts as long as the trial. */
void *keep(trial *t, const void *from, size_t bytes);

/* ---- Choices (choices.c). When the bytes run out, each gives its first. ---- */

#define LIST(type, ...)                                                                            \
    (type[]){__VA_ARGS__}, (int64_t)(sizeof((type[]){__VA_ARGS__}) / sizeof(type))
#define ONE_OF(t, ...) one_of(t, LIST(int64_t, __VA_ARGS__))
#define SHAPE(...) shape_of(LIST(int64_t, __VA_ARGS__))

int64_t between(trial *t, int64_t lowest, int64_t highest);
int64_t one_of(trial *t, const int64_t *values, int64_t count);
bool one_in(trial *t, int64_t count);
bevel_shape shape_of(const int64_t *sizes, int64_t count);

/* The next of a series of well-mixed words. */
uint64_t next_word(uint64_t *state);

/* Whether to spoil the argument at hand. The functions below ask this themselves. */
bool spoils(trial *t);

int64_t integer(trial *t, int64_t valid);
int32_t integer32(trial *t, int64_t valid);
double real(trial *t, double valid);
void *pointer(trial *t, const void *valid);
/* A copy of a struct that begins with its size. */
const void *sized(trial *t, const void *valid);

/* From 1 to `most`. Spoiled, it is 0 or vast, so multiply it with bv_product. */
int64_t extent(trial *t, int64_t most);
/* Likewise, but now and then up to `longest`, to make several blocks and tasks. */
int64_t long_extent(trial *t, int64_t most, int64_t longest);
bevel_shape any_shape(trial *t, int fewest_dims, int most_dims);
int64_t elements_of(bevel_shape shape);
/* `axis`, counted from either end. */
int32_t axis_of(trial *t, bevel_shape shape, int64_t axis);

bevel_dtype any_type(trial *t);
bevel_dtype float_type(trial *t);
bevel_dtype index_type(trial *t);
bevel_dtype code_type(trial *t);

/* Also gives an image that the kernel fits. A window of one dimension is horizontal. */
const bevel_window *any_window(trial *t, int dims, const int64_t kernel[2], int64_t image[2]);
const bevel_quantization *per_tensor(trial *t, bevel_dtype type);

/* `count` numbers from `lowest` to `highest`, and lengths of which a few may be far longer. */
int64_t *numbers(trial *t, int64_t count, int64_t lowest, int64_t highest);
int64_t *any_lengths(trial *t, int64_t count);
/* `count` + 1 running totals, from 0. */
int64_t *offsets_of(trial *t, const int64_t *lengths, int64_t count);

/* ---- Tensors (tensors.c), in any layout unless their role says otherwise ---- */

enum {
    READ = 0,
    WRITTEN = 1, /* wholly; it may lie over an input */
    CHANGED = 2, /* in place, and never by a refused call */
    DENSE = 4,
    WHOLE_ROWS = 8,
};

typedef struct contents {
    double low, high;
    const int64_t *values; /* instead, in C order */
} contents;

const bevel_tensor *tensor(trial *t, int role, bevel_dtype type, bevel_shape shape, contents c);

const bevel_tensor *input(trial *t, bevel_dtype type, bevel_shape shape, double low, double high);
const bevel_tensor *codes(trial *t, bevel_dtype type, bevel_shape shape);
const bevel_tensor *floats(trial *t, bevel_shape shape);
const bevel_tensor *indices(trial *t, bevel_shape shape, const int64_t *values);
const bevel_tensor *output(trial *t, bevel_dtype type, bevel_shape shape);

/* For an array of tensors, where a NULL has no place. */
static inline bevel_tensor by_value(const bevel_tensor *given) {
    return given ? *given : (bevel_tensor){0};
}

/* Checks that only what may have changed did, and digests the outputs of a call that succeeded. */
void settle_tensors(trial *t, bevel_status status);

#endif
