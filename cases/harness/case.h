/* What an operator's case is written with.
 *
 * A case is a function that makes a series of choices, builds a valid call from them and makes it.
 * One run of it is a trial. The same choices are run twice: with dense tensors on one thread, and
 * with drawn layouts on a tier or a GPU. The harness compares the statuses and all outputs, and
 * checks that nothing else was written. The choices come from one of three sources:
 *
 *     checking   a seed. N trials in a row take all N values of a choice
 *     fuzzing    a fuzzer's bytes, which may also spoil any argument. Only then may a call fail
 *     timing     none: each choice takes its first value, so list the common one first
 *
 * A preset such as "M=13 N=70 x=int8 shape=2x8" overrides the choices that have those names. */
#ifndef BEVEL_CASES_CASE_H
#define BEVEL_CASES_CASE_H

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "bevel/bevel.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

typedef struct trial trial;

/* What limits an operator. Arithmetic counts a multiply-add as two operations. */
typedef enum resource { MEMORY_BYTES, INT8_OPERATIONS, FLOAT32_OPERATIONS } resource;

typedef struct operator_case {
    const char *name;
    void (*call)(trial *t);
    /* How many seeds `bevel check` takes on a tier and on a GPU. With 0, it skips the case there.
     */
    int trials, gpu_trials;
    const char *fixed; /* a preset for every trial, so that cases can share a function */
    /* Lists of presets, separated by semicolons. "M=1,4 K=8,9" stands for four. */
    const char *edges; /* checked too: what reaches a path that the seeds may miss */
    const char *large; /* likewise, but too slow for a simulated GPU */
    const char *timed; /* the rows of `bevel bench` */
    resource limit;
    bool check_only; /* it has nothing of its own to fuzz */
} operator_case;

typedef enum purpose { CHECKING, FUZZING, TIMING } purpose;

enum { PRESET_SIZE = 160, MESSAGE_SIZE = 512 };

/* All that decides a trial's choices. */
typedef struct recipe {
    const operator_case *of;
    purpose purpose;
    char preset[PRESET_SIZE];
    uint64_t seed;
    bool for_gpu;
    bool small;         /* a simulator runs it, at a few million instructions a second */
    bool skips_float16; /* results, for an emulator that misrounds to that type */
    const uint8_t *bytes, *end;
    int spoil_rate; /* in 256 */
    bool hollow;    /* many sizes are 0 or vast */
} recipe;

/* Where and how a recipe runs. */
typedef struct setting {
    bevel_context *context;
    bevel_device device;
    bool plain;              /* tensors are dense, aligned and separate */
    bool defines;            /* oracles run */
    const trial *lender;     /* a plain one of the recipe, whose inputs need not be drawn again */
    bool (*timer)(trial *t); /* follows each timed call, and says whether to repeat it */
    void *user;
} setting;

struct trial {
    recipe recipe;
    setting setting;
    bevel_context *context; /* for the calls; it may be spoiled too */
    bevel_status status;    /* of the first refusal */
    bool spoiled;

    /* A case may set these. */
    bool channels_last; /* the usual layout of the tensors that follow */
    bool scattered;     /* or each draws its own, with any alignment and overlap */
    bevel_status late;  /* a refusal after which the header leaves the outputs unspecified */
    double work;        /* of the timed call, in units of `limit`; 0 for the bytes of all tensors */

    /* The harness's own. */
    uint64_t choices, digest;
    int64_t odd_extent; /* the last that was spoiled, or 1 */
    bool asked[2][PRESET_SIZE];
    bool rearranged; /* some tensor is not as in a plain trial */
    bool omitted;    /* an argument, so that some output may rightly stay unwritten */
    bool varies_by_tier, has_tolerance, traces, is_timing;
    bevel_status due;
    char due_words[PRESET_SIZE], message[MESSAGE_SIZE], failure[2 * MESSAGE_SIZE];
    struct block *blocks;
    struct operand *operands; /* the newest first */
    int operand_count;
    bevel_buffer *common_buffer;
    int64_t common_bytes;
    char *path;
    const char *isa; /* of the context, which the trial may outlive */
    int threads;
};

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

/* It saturates, since a spoiled size may be vast. */
static inline int64_t product(int64_t a, int64_t b) {
    int64_t result;
    return __builtin_mul_overflow(a, b, &result) ? INT64_MAX : result;
}

/* ---- Choices ---- */

#define LIST(type, ...) (type[]){__VA_ARGS__}, COUNT(((type[]){__VA_ARGS__}))
#define ONE_OF(t, ...) one_of(t, LIST(int64_t, __VA_ARGS__))
#define ONE_TYPE(t, name, ...) one_type(t, name, LIST(bevel_dtype, __VA_ARGS__))
#define SHAPE(...) shape_of(LIST(int64_t, __VA_ARGS__))

int64_t between(trial *t, int64_t lowest, int64_t highest);
int64_t one_of(trial *t, const int64_t *values, int count);
/* Its first value is false. */
bool one_in(trial *t, int64_t count);

/* What the preset gives that name, or else `drawn`. */
int64_t named(trial *t, const char *name, int64_t drawn);
bevel_shape named_shape(trial *t, const char *name, bevel_shape drawn);

/* `name` may be NULL. */
bevel_dtype one_type(trial *t, const char *name, const bevel_dtype *types, int count);
bevel_dtype any_type(trial *t);
bevel_dtype float_type(trial *t);
bevel_dtype index_type(trial *t);
bool is_type(bevel_dtype type, bevel_dtype other);

/* From 1 to `most`. Spoiled, it is 0 or vast. */
int64_t extent(trial *t, int64_t most);
/* Likewise, but now and then up to `longest`, to make several blocks and tasks. */
int64_t long_extent(trial *t, int64_t most, int64_t longest);
bevel_shape shape_of(const int64_t *sizes, int count);
/* Its name is "shape". */
bevel_shape any_shape(trial *t, int fewest_dims, int most_dims);
int64_t elements_of(bevel_shape shape);

/* A convolution's kernel, with a window and an image that it fits. One dimension is horizontal. The
 * names are "image", "stride" and "padding". */
typedef struct geometry {
    int dims;
    bevel_shape kernel, image;
    bool unstrided, unpadded;
    int64_t margin;             /* the image has at least so many pixels to spare each way */
    const bevel_window *window; /* drawn, like the image */
} geometry;

void draw_window(trial *t, geometry *g);

/* Long lists take their numbers from dice, which cost one choice. */
uint64_t new_dice(trial *t);
int64_t roll(uint64_t *dice, int64_t lowest, int64_t highest);
int64_t *numbers(trial *t, int64_t count, int64_t lowest, int64_t highest);
uint8_t *random_bytes(trial *t, int64_t count);
/* `count` + 1 running totals, from 0. */
int64_t *offsets_of(trial *t, const int64_t *lengths, int64_t count);

/* ---- Arguments that a fuzzer may spoil ---- */

bool spoils(trial *t);
int64_t integer(trial *t, int64_t valid);
int32_t integer32(trial *t, int64_t valid);
/* The length of an array, which is never overstated. */
int64_t length_of(trial *t, int64_t valid);
/* Counted from either end. */
int32_t axis_of(trial *t, bevel_shape shape, int64_t axis);
double real(trial *t, double valid);
void *pointer(trial *t, const void *valid);
/* A copy of a struct that begins with its size. */
const void *sized(trial *t, const void *valid);

/* ---- Tensors, in any layout and on the trial's device unless their role says otherwise ---- */

enum {
    READ = 0,
    WRITTEN = 1 << 0, /* wholly; it may lie over an input */
    CHANGED = 1 << 1, /* in place, and never by a refused call */
    APART = 1 << 2,   /* from the inputs, which a later call reads */
    DENSE = 1 << 3,
    WHOLE_ROWS = 1 << 4,
    TRANSPOSED = 1 << 5, /* as a rule */
    ON_HOST = 1 << 6,
    ON_EITHER = 1 << 7,
    IN_COMMON_BUFFER = 1 << 8, /* of the device, with others of that role */
};

typedef struct contents {
    double low, high;
    double step;   /* between values; 0 for every value of the type */
    bool bell;     /* about the middle, like trained weights, and reaching both ends */
    bool any_bits; /* instead */
    /* Or these, in C order: integers, or elements of the tensor's type. */
    const int64_t *list;
    const void *data;
    int64_t extremes; /* one element in so many is a NaN, an infinity, or huge or tiny */
    double outlier;   /* unless it is 0, the element at `outlier_at` */
    int64_t outlier_at;
} contents;

const bevel_tensor *tensor(trial *t, int role, bevel_dtype type, bevel_shape shape, contents c);

const bevel_tensor *input(trial *t, bevel_dtype type, bevel_shape shape, double low, double high);
const bevel_tensor *floats(trial *t, bevel_shape shape);
const bevel_tensor *indices(trial *t, int role, bevel_shape shape, const int64_t *list);
const bevel_tensor *output(trial *t, bevel_dtype type, bevel_shape shape);

/* For an array of tensors, where a NULL has no place. */
static inline bevel_tensor by_value(const bevel_tensor *given) {
    return given ? *given : (bevel_tensor){0};
}

/* A copy of `from`, or zeros, in a heap block of just that size that lasts as long as the trial. */
void *keep(trial *t, const void *from, size_t bytes);
/* Where a file may be made. It is the same throughout a trial, and is removed after it. */
const char *temporary_path(trial *t);

/* ---- Calls and results ---- */

/* Every call's status goes through this, which checks what the call wrote. */
bool accepted(trial *t, bevel_status status);

/* Likewise for the operator's own call, which timing repeats. If the case is timed, the call's
 * arguments must be made before. */
#define RUN(t, call)                                                                               \
    do {                                                                                           \
    } while (runs_again(t, call))
bool runs_again(trial *t, bevel_status status);

/* A result that is no tensor. */
void note(trial *t, int64_t result);

/* Tiers may differ in this output by so many roundings of its largest element, or by 2 at most in a
 * type of 16 bits. Layouts and threads still may not. Gives `out`. */
const bevel_tensor *inexact(trial *t, const bevel_tensor *out, double roundings);

/* Which kind of fault to put in a tensor's contents, where a GPU finds it only while it works, or
 * mostly 0 for none. Its name is "fault". The case then says how the call must be refused. */
int64_t any_fault(trial *t, int64_t kinds);
__attribute__((format(printf, 3, 4))) void expect_refusal(trial *t, bevel_status status,
                                                          const char *words, ...);

#define EXPECT(t, condition) expect(t, condition, #condition)
void expect(trial *t, bool holds, const char *condition);
/* Nothing was spoiled or refused. */
bool is_sound(const trial *t);
/* Of two outputs of one type and shape, if the trial is sound. */
void expect_same(trial *t, const bevel_tensor *out, const bevel_tensor *other);

/* ---- Oracles, for what the reference tier shares with the others ---- */

/* Whether the oracle is to run now, after the call. The trial is then sound. */
bool defines(const trial *t);
/* A tensor's elements in C order. NULL gives NULL, here and below. */
const double *values_of(trial *t, const bevel_tensor *given);
/* Zeros, for the oracle to fill. The output is held to them and not to the reference tier. */
double *definition_of(trial *t, const bevel_tensor *out);
/* An oracle for an output that has the elements of `source`. */
void define_as(trial *t, const bevel_tensor *out, const bevel_tensor *source);

#endif
