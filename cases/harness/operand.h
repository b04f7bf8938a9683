/* What the harness's own files share. */
#ifndef BEVEL_CASES_OPERAND_H
#define BEVEL_CASES_OPERAND_H

#include "trial.h"

/* What the harness knows of a tensor. */
typedef struct operand {
    struct operand *older;
    const bevel_tensor *view;
    int role;
    bevel_dtype type;
    bevel_shape shape;
    int64_t count, strides[BEVEL_MAX_DIMS]; /* in elements */
    bool is_dense;
    /* Its block, what that should hold, and its copy on a GPU. An output that lies over an input
     * has the input's. */
    char *memory, *shadow, *on_device;
    int64_t bytes, first;
    bool overlaps;
    bevel_buffer *buffer;
    bevel_region *region;
    double roundings, *definition;
} operand;

/* SplitMix64. */
static inline uint64_t next_word(uint64_t *state) {
    uint64_t word = *state += UINT64_C(0x9e3779b97f4a7c15);
    word = (word ^ word >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    word = (word ^ word >> 27) * UINT64_C(0x94d049bb133111eb);
    return word ^ word >> 31;
}

static inline bool on_gpu(const trial *t) { return t->setting.device.type > BEVEL_DEVICE_CPU; }

static inline bool is_float(bevel_dtype type) {
    return type.code == BEVEL_CODE_FLOAT || type.code == BEVEL_CODE_BFLOAT;
}

/* Only the first failure of a trial is kept. */
__attribute__((format(printf, 2, 3))) void fail(trial *t, const char *format, ...);
/* For what the harness itself cannot do without. */
void require(bool holds, const char *problem);

const char *type_name(bevel_dtype type);
/* Fails the trial if its presets name a choice that it never made. */
void check_presets(trial *t);

/* Dense elements, at any alignment. */
double value_at(bevel_dtype type, const char *elements, int64_t i);
void set_value(bevel_dtype type, char *elements, int64_t i, double value);
/* A list or data is taken for `listed` elements at most. */
void fill(bevel_dtype type, char *elements, int64_t count, contents c, int64_t listed,
          uint64_t dice);

/* Tensors are numbered from 1, as they are made. NULL past the last. */
const operand *operand_at(const trial *t, int number);
/* The elements in C order: where they lie, or a copy. */
const char *dense_elements(trial *t, const operand *o);
/* After a call: checks that only what may have changed did. */
void settle_tensors(trial *t, bevel_status status);
void print_operand(const operand *o, FILE *file);

#endif
