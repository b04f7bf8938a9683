/* The parts of `bevel score`. */
#ifndef BEVEL_CLI_SCORE_H
#define BEVEL_CLI_SCORE_H

#include "cli.h"

/* ---- requests.c ---- */

/* Some samples of a batch. It points into itself, so it stays where it was made. */
typedef struct piece {
    bevel_request request;
    int64_t first, samples;
    bevel_batch batch;
    bevel_tensor dense, ids, lengths, weights;
    int64_t dense_shape[2], id_count, bag_count;
} piece;

typedef struct pieces {
    piece *items;
    int64_t count;
    char *ids, *lengths, *weights;
} pieces;

/* Requests of `size` samples, or with 0 one of them all. */
pieces split_batch(bevel_context *context, const bevel_request *whole, int64_t size);
void free_pieces(const pieces *all);

/* A request like `whole`, without samples. */
void make_empty_piece(const bevel_request *whole, piece *empty);

/* `scores` is room for the piece's alone. */
bevel_status score_piece(bevel_context *context, const bevel_model *model, const piece *p,
                         float *scores, int64_t *bad_ids);

/* ---- streams.c ---- */

typedef struct traffic {
    const bevel_model *model;
    const pieces *requests;
    const float *scores; /* which each request must get again */
    const char *isa;
    int32_t streams, threads;
    double seconds;
} traffic;

/* Each stream scores the requests in rotation. It prints the figures to standard error. */
void measure_traffic(const traffic *t);

#endif
