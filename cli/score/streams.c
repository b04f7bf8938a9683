/* Concurrent callers on one model, each with a context of its own, as in a server. */
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "score.h"

/* Latencies are counted in bins a third of a percent wide, so a long run needs no more memory. */
enum { BINS_PER_DOUBLING = 256, BINS = 44 * BINS_PER_DOUBLING };

/* Streams start together, or with many the first would be done before the last exists. */
typedef struct starting_line {
    pthread_mutex_t lock;
    pthread_cond_t full;
    int32_t missing;
    double start;
} starting_line;

/* Gives the time at which the last stream came. */
static double wait_for_all(starting_line *line) {
    pthread_mutex_lock(&line->lock);
    if (--line->missing == 0) {
        line->start = seconds_now();
        pthread_cond_broadcast(&line->full);
    }
    while (line->missing > 0)
        pthread_cond_wait(&line->full, &line->lock);
    pthread_mutex_unlock(&line->lock);
    return line->start;
}

typedef struct stream {
    const traffic *traffic;
    starting_line *line;
    pthread_t thread;
    int64_t next; /* request */
    double end;
    int64_t requests, samples;
    int64_t bins[BINS];
} stream;

static int bin_of(double seconds) {
    return (int)fmin(log2(fmax(seconds * 1e9, 1)) * BINS_PER_DOUBLING, BINS - 1);
}

/* The least latency, in milliseconds, that this share of the requests do not pass. */
static double percentile(const stream *s, double share) {
    int bin = 0;
    for (int64_t seen = s->bins[0]; (double)seen < share * (double)s->requests;)
        seen += s->bins[++bin];
    return exp2((bin + 0.5) / BINS_PER_DOUBLING) * 1e-6;
}

static void *run_stream(void *argument) {
    stream *s = argument;
    const traffic *t = s->traffic;
    const int64_t outputs = bevel_model_describe(t->model)->outputs;
    bevel_context *context = open_context(t->isa, t->threads);
    float *scores = allocate_or_give_up(t->requests->items[0].samples * outputs, sizeof *scores);
    must(context, score_piece(context, t->model, t->requests->items, scores, NULL)); /* warms */
    const double begin = wait_for_all(s->line);
    do {
        const piece *p = &t->requests->items[s->next++ % t->requests->count];
        const double start = seconds_now();
        must(context, score_piece(context, t->model, p, scores, NULL));
        s->end = seconds_now();
        s->bins[bin_of(s->end - start)]++;
        s->requests++;
        s->samples += p->samples;
        if (memcmp(scores, t->scores + p->first * outputs, p->samples * outputs * sizeof *scores) !=
            0)
            give_up("a request got other scores than at first: was a mapped file rewritten?");
    } while (s->end - begin < t->seconds);
    free(scores);
    bevel_context_destroy(context);
    return NULL;
}

void measure_traffic(const traffic *t) {
    stream *streams = allocate_or_give_up(t->streams, sizeof *streams), *all = streams;
    starting_line line = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, t->streams, 0};
    for (int32_t i = 0; i < t->streams; i++) {
        streams[i].traffic = t;
        streams[i].line = &line;
        streams[i].next = t->requests->count * i / t->streams;
        if (pthread_create(&streams[i].thread, NULL, run_stream, &streams[i]) != 0)
            give_up("cannot start so many streams");
    }
    for (int32_t i = 0; i < t->streams; i++)
        pthread_join(streams[i].thread, NULL);
    for (const stream *s = streams + 1; s < streams + t->streams; s++) {
        all->end = fmax(all->end, s->end);
        all->requests += s->requests;
        all->samples += s->samples;
        for (int bin = 0; bin < BINS; bin++)
            all->bins[bin] += s->bins[bin];
    }
    fprintf(stderr,
            "requests:     %" PRId64 " of %" PRId64 " sample(s), in %d stream(s) of %d thread(s)\n"
            "throughput:   %.0f samples/s\n"
            "latency:      median %.4g ms, 99th percentile %.4g ms\n",
            all->requests, t->requests->items[0].samples, t->streams, t->threads,
            (double)all->samples / (all->end - line.start), percentile(all, 0.5),
            percentile(all, 0.99));
    free(streams);
}
