#ifndef BEVEL_RANDOM_GENERATOR_H
#define BEVEL_RANDOM_GENERATOR_H

#include "bevel/random.h"

/* An offset counts the words of each GPU thread, and a draw always takes whole blocks. */
enum { BV_WORDS_PER_BLOCK = 4 };

bevel_status bv_check_offset(bevel_context *context, const char *name, uint64_t offset);

/* Moves the offset on, and gives where it was. */
uint64_t bv_reserve_offset(bevel_generator *generator, uint64_t increment);

/* Takes that back, unless another thread has moved the offset since. */
void bv_unreserve_offset(bevel_generator *generator, uint64_t offset, uint64_t increment);

/* Moves the seed and the offset, for good, to where graphs on the call's GPU can advance them. */
bevel_status bv_share_generator(bevel_context *context, bevel_generator *generator,
                                void **on_device);

#endif
