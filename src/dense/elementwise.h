/* A short program of elementwise operations on strided inputs. It runs a tile at a time, so that
 * what one instruction gives the next stays in L1. */
#pragma once

#include "core/parallel.h"
#include "core/scratch.h"
#include "core/view.h"
#include "dense/kernels/elementwise.h"

enum { BV_MOST_PROGRAM_INPUTS = 8, BV_MOST_INSTRUCTIONS = 8 };

/* A source below BV_MOST_PROGRAM_INPUTS is an input, and the next ones are the results of earlier
 * instructions. The last instruction gives the output. */
typedef struct bv_elementwise_program {
    int input_count, instruction_count;
    bv_instruction instructions[BV_MOST_INSTRUCTIONS];
} bv_elementwise_program;

typedef struct bv_elementwise_plan {
    bv_elementwise_program program;
    bv_elementwise_function functions[BV_MOST_INSTRUCTIONS];
    /* The fewest axes that walk the output, the fastest first. A tile has all of those below `cut`,
     * which is `inner` elements, and `step` places of that one. */
    int ndim, cut;
    int64_t inner, step, tiles_along_cut;
    int64_t sizes[BEVEL_MAX_DIMS];
    struct bv_elementwise_input {
        int size;
        int buffer; /* where its tiles are gathered, in a worker's scratch; -1 if they are dense */
        int64_t strides[BEVEL_MAX_DIMS];
    } inputs[BV_MOST_PROGRAM_INPUTS];
    int results; /* likewise, for two or more instructions */
    int result_bytes, worker_bytes;
    bv_schedule schedule;
    int64_t scratch;
} bv_elementwise_plan;

/* The inputs have the shape of the output, which is not empty, and is dense in `order`. */
void bv_plan_elementwise(const bevel_context *context, const bv_elementwise_program *program,
                         const bv_view *const *inputs, const int *order, bv_elementwise_plan *plan);

void bv_run_elementwise(bevel_context *context, const bv_elementwise_plan *plan,
                        const void *const *inputs, void *out, void *scratch);
