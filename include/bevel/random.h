/* PyTorch's CUDA random numbers, on any processor. The state is a seed and an offset. Elements are
 * numbered in C order, whatever their strides, and which Philox word an element takes depends on
 * the GPU that is imitated. Every result is the same, bit for bit, on every tier and with any
 * number of threads. A call that fails leaves the generator as it was.
 *
 * Every draw also runs on a GPU, where its tensors are, with the same bits. `like` alone says which
 * GPU is imitated. A captured draw takes its generator's seed and advances its offset at each
 * replay, so it is refused if `drawn` is asked for. From then on, any use of that generator but a
 * captured draw first waits for the device, which no capture allows. */
#ifndef BEVEL_RANDOM_H
#define BEVEL_RANDOM_H

#include "bevel/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Generators ---- */

/* Any threads may share one. Each draw reserves its offsets in one atomic step; a change of seed
 * and offset is two. */
typedef struct bevel_generator bevel_generator;

#define BEVEL_GENERATOR_STATE_SIZE 16

/* With the offset at 0. */
BEVEL_API bevel_status bevel_generator_create(bevel_context *context, uint64_t seed,
                                              bevel_generator **generator);
/* Takes NULL too. */
BEVEL_API void bevel_generator_destroy(bevel_generator *generator);

/* 0 for a NULL generator. */
BEVEL_API uint64_t bevel_generator_seed(const bevel_generator *generator);
/* Where the next draw starts; 0 for a NULL generator. */
BEVEL_API uint64_t bevel_generator_offset(const bevel_generator *generator);
/* Also sets the offset to 0. Does nothing for NULL. */
BEVEL_API void bevel_generator_set_seed(bevel_generator *generator, uint64_t seed);

/* `offset` is a multiple of 4. In this call and the next three, `context` only takes the message,
 * and may be NULL: see bevel_context_message. */
BEVEL_API bevel_status bevel_generator_set_offset(bevel_context *context,
                                                  bevel_generator *generator, uint64_t offset);
/* Adds a multiple of 4 to the offset, modulo 2^64. `before` gets the old offset, or is NULL. */
BEVEL_API bevel_status bevel_generator_advance(bevel_context *context, bevel_generator *generator,
                                               uint64_t increment, uint64_t *before);

/* The bytes of torch.cuda.get_rng_state(): the seed, then the offset, little-endian. */
BEVEL_API bevel_status bevel_generator_get_state(bevel_context *context,
                                                 const bevel_generator *generator,
                                                 uint8_t state[BEVEL_GENERATOR_STATE_SIZE]);
/* Takes those bytes, or the first 8 alone, which mean offset 0. */
BEVEL_API bevel_status bevel_generator_set_state(bevel_context *context, bevel_generator *generator,
                                                 const uint8_t *state, size_t size);

/* ---- What is imitated ---- */

/* A profile's numbers never change. New rules get a new profile. */
typedef enum bevel_random_profile {
    BEVEL_RANDOM_TORCH_2_10 = 1,
} bevel_random_profile;

typedef struct bevel_gpu_geometry {
    int32_t multiprocessors;
    int32_t threads_per_multiprocessor; /* 256 or more */
} bevel_gpu_geometry;

/* Takes "A100", or a name as the driver gives it, such as "NVIDIA A100-SXM4-80GB". A refusal lists
 * the known ones. `context` may be NULL. */
BEVEL_API bevel_status bevel_gpu_geometry_named(bevel_context *context, const char *name,
                                                bevel_gpu_geometry *geometry);

/* ---- Draws ---- */

typedef struct bevel_draw {
    size_t size;
    bevel_generator *generator; /* or NULL, to draw at `seed` and `offset` */
    uint64_t seed, offset;
    /* The tensors hold only the elements from `start` on, of a draw of `total`. The time follows
     * their size, and the increment is that of the whole. A total of -1 means that they are all. */
    int64_t start, total;
    bevel_gpu_geometry like;
    int32_t profile;
    /* The GPU's dropout takes 16 bytes of elements at a time, or fewer if their number does not
     * divide by that, and this decides which words they get. To imitate an input that is unaligned
     * or has gaps there, lower this bound on the elements to 4, 2 or 1. */
    int32_t dropout_width;
} bevel_draw;

/* A whole draw like an A100's. */
static inline bevel_draw bevel_draw_at(uint64_t seed, uint64_t offset) {
    bevel_draw draw = {
        sizeof draw, NULL, seed, offset, 0, -1, {108, 2048}, BEVEL_RANDOM_TORCH_2_10, 8};
    return draw;
}

/* As bevel_draw_at, but at the generator's state, which the draw advances. */
static inline bevel_draw bevel_draw_from(bevel_generator *generator) {
    bevel_draw draw = bevel_draw_at(0, 0);
    draw.generator = generator;
    return draw;
}

/* Where a draw began, and how far it moves the offset. Each call takes NULL for it. */
typedef struct bevel_drawn {
    uint64_t seed, offset, increment;
} bevel_drawn;

/* Floats in [low, high), with both bounds first rounded to the type of `out`. */
BEVEL_API bevel_status bevel_random_uniform(bevel_context *context, const bevel_draw *draw,
                                            double low, double high, const bevel_tensor *out,
                                            bevel_drawn *drawn);

/* The one draw that is not the GPU's to the bit, since that approximates the sine. */
BEVEL_API bevel_status bevel_random_normal(bevel_context *context, const bevel_draw *draw,
                                           double mean, double deviation, const bevel_tensor *out,
                                           bevel_drawn *drawn);

/* Integers from `lowest` to `highest`, both included, into `out` of any type that holds them. For
 * a float type, bounds too large to be exact first move inwards by torch's rule. */
BEVEL_API bevel_status bevel_random_integers(bevel_context *context, const bevel_draw *draw,
                                             int64_t lowest, int64_t highest,
                                             const bevel_tensor *out, bevel_drawn *drawn);

/* 1 with probability `p` and otherwise 0, in any type. */
BEVEL_API bevel_status bevel_random_bernoulli(bevel_context *context, const bevel_draw *draw,
                                              double p, const bevel_tensor *out,
                                              bevel_drawn *drawn);

/* Likewise, with float `p` of the shape of `out`. It takes other words than a single `p` does.
 * On a GPU an element outside [0, 1] gives 0 and a fault, and the generator has moved on. */
BEVEL_API bevel_status bevel_random_bernoulli_each(bevel_context *context, const bevel_draw *draw,
                                                   const bevel_tensor *p, const bevel_tensor *out,
                                                   bevel_drawn *drawn);

/* out = x * mask / (1 - p), where the mask is 0 with probability `p`. `x` and `out` have one float
 * type, and `mask` is bool or uint8, or NULL to store none. A `p` of 1 gives zeros and draws
 * nothing. */
BEVEL_API bevel_status bevel_dropout(bevel_context *context, const bevel_draw *draw,
                                     const bevel_tensor *x, double p, const bevel_tensor *out,
                                     const bevel_tensor *mask, bevel_drawn *drawn);

/* The gradient of bevel_dropout's input. Give either its `mask`, or its `draw` with no generator
 * and the seed and offset that were drawn, from which the mask is made again; `grad_out` must then
 * have the type of the input. */
BEVEL_API bevel_status bevel_dropout_backward(bevel_context *context, const bevel_draw *draw,
                                              const bevel_tensor *grad_out,
                                              const bevel_tensor *mask, double p,
                                              const bevel_tensor *grad_x);

#ifdef __cplusplus
}
#endif

#endif
