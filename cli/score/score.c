/* `bevel score`: scores go to standard output, and all else to standard error. */
#include "score.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "options.h"

enum { MOST_STREAMS = 1024 };

/* A load of so many bytes shows its progress from the start, and any other after a second. */
#define LONG_LOAD (INT64_C(256) << 20)
/* Before one of so many, the batch is tried on the mapped model, which reads no table. */
#define VERY_LONG_LOAD (INT64_C(4) << 30)

static const char usage[] =
    "usage: bevel score MODEL BATCH [OPTIONS]\n"
    "\n"
    "Prints a line of scores for each sample, and then times the model.\n"
    "\n"
    "  --streams N        time N concurrent callers (1)\n"
    "  --threads N        give each caller N threads (an equal share of the machine's)\n"
    "  --request-size N   cut the batch into requests of N samples (one request)\n"
    "  --seconds S        time for so long, or with 0 not at all (1)\n"
    "  --tables HOW       copy, prefault or map (copy)\n"
    "  --bad-ids HOW      error, skip or row0 (error)\n"
    "  --isa TIER         use this tier alone\n";

typedef struct arguments {
    const char *model, *batch, *isa;
    int64_t streams, threads, request_size;
    double seconds;
    bevel_model_options options;
} arguments;

/* ---- Arguments ---- */

static int32_t read_choice(const char *option, const char *text, const char *const words[3]) {
    for (int32_t i = 0; i < 3; i++)
        if (strcmp(text, words[i]) == 0)
            return i;
    char problem[64];
    snprintf(problem, sizeof problem, "takes %s, %s or %s", words[0], words[1], words[2]);
    refuse_word(option, problem);
}

static void read_option(const char *option, const char *value, arguments *a) {
    if (strcmp(option, "--streams") == 0)
        a->streams = read_count(option, value, MOST_STREAMS);
    else if (strcmp(option, "--threads") == 0)
        a->threads = read_count(option, value, BEVEL_MAX_THREADS);
    else if (strcmp(option, "--request-size") == 0)
        a->request_size = read_count(option, value, INT32_MAX);
    else if (strcmp(option, "--seconds") == 0)
        a->seconds = read_seconds(option, value);
    else if (strcmp(option, "--tables") == 0)
        a->options.tables = read_choice(option, value, (const char *[]){"copy", "prefault", "map"});
    else if (strcmp(option, "--bad-ids") == 0)
        a->options.on_bad_id =
            read_choice(option, value, (const char *[]){"error", "skip", "row0"});
    else if (strcmp(option, "--isa") == 0)
        a->isa = value;
    else
        refuse_word(option, "is not an option of score");
}

static arguments read_arguments(char **words) {
    arguments a = {.streams = 1, .seconds = 1, .options = bevel_model_defaults()};
    const char *word, *value;
    while ((word = next_word(&words, usage, (const char *[]){NULL}, &value))) {
        if (value)
            read_option(word, value, &a);
        else if (a.batch)
            refuse_word(word, "is one file too many");
        else
            *(a.model ? &a.batch : &a.model) = word;
    }
    if (!a.batch)
        refuse_word("score", "needs a model and a batch");
    return a;
}

/* ---- Loading ---- */

typedef struct progress {
    double start;
    int shown; /* the last percentage, or -1 */
    bool is_terminal;
} progress;

/* A terminal gets one line that changes, and a log a line for each tenth. */
static void show_progress(void *user, int64_t done, int64_t total) {
    progress *p = user;
    const int percent = done == total ? 100 : (int)(100.0 * (double)done / (double)total);
    const int step = p->is_terminal ? 1 : 10;
    if (p->shown < 0 ? total < LONG_LOAD && seconds_now() - p->start < 1
                     : percent / step == p->shown / step)
        return;
    p->shown = percent;
    fprintf(stderr, "%sloading:      %d%% of %" PRId64 " MiB%s", p->is_terminal ? "\r" : "",
            percent, total >> 20, p->is_terminal && percent < 100 ? " " : "\n");
}

static void try_batch(bevel_context *context, const char *path, const bevel_request *request) {
    bevel_model_options options = bevel_model_defaults();
    options.tables = BEVEL_TABLES_MAP;
    bevel_model *model;
    piece empty;
    make_empty_piece(request, &empty);
    must(context, bevel_model_open(context, path, &options, &model));
    must(context, score_piece(context, model, &empty, NULL, NULL));
    bevel_model_close(model);
}

static bevel_model *load(bevel_context *context, const arguments *a, const bevel_request *request) {
    progress shown = {seconds_now(), -1, isatty(STDERR_FILENO)};
    struct stat file;
    if (a->options.tables != BEVEL_TABLES_MAP && stat(a->model, &file) == 0 &&
        file.st_size >= VERY_LONG_LOAD)
        try_batch(context, a->model, request);
    bevel_model_options options = a->options;
    options.progress = show_progress;
    options.user = &shown;
    bevel_model *model;
    must(context, bevel_model_open(context, a->model, &options, &model));
    fprintf(stderr, "load:         %.3f s\n", seconds_now() - shown.start);
    return model;
}

/* ---- Scoring ---- */

static void print_resident_memory(void) {
    const int64_t bytes = resident_memory().now;
    if (bytes > 0)
        fprintf(stderr, "resident:     %.1f MiB\n", (double)bytes / (1 << 20));
}

static float *score_all(bevel_context *context, const bevel_model *model, const pieces *requests,
                        int64_t samples, double start) {
    const int64_t outputs = bevel_model_describe(model)->outputs;
    float *scores = allocate_or_give_up(samples, outputs * sizeof *scores);
    int64_t all_bad_ids = 0;
    for (const piece *p = requests->items; p < requests->items + requests->count; p++) {
        int64_t bad_ids;
        if (score_piece(context, model, p, scores + p->first * outputs, &bad_ids) != BEVEL_OK) {
            if (requests->count > 1)
                fprintf(stderr, "bevel: in the request from sample %" PRId64 ":\n", p->first);
            give_up("%s", bevel_context_message(context));
        }
        all_bad_ids += bad_ids;
        if (p == requests->items)
            fprintf(stderr, "first score:  %.3f s from the start\n", seconds_now() - start);
    }
    if (all_bad_ids > 0)
        fprintf(stderr, "bad ids:      %" PRId64 "\n", all_bad_ids);
    print_resident_memory();
    return scores;
}

static void print_scores(const float *scores, int64_t samples, int64_t outputs) {
    for (int64_t i = 0; i < samples * outputs; i++)
        printf("%.9g%c", (double)scores[i], (i + 1) % outputs ? '\t' : '\n');
    if (fflush(stdout) != 0 || ferror(stdout)) {
        perror("bevel: cannot write the scores");
        exit(EXIT_FAILURE);
    }
}

int run_score(char **words) {
    const double start = seconds_now();
    const arguments a = read_arguments(words);
    bevel_context *context = open_chosen_context(a.isa, (int32_t)a.threads);
    const bevel_request *whole;
    must(context, bevel_request_open(context, a.batch, &whole));
    const pieces requests = split_batch(context, whole, a.request_size);
    bevel_model *model = load(context, &a, whole);

    const int64_t samples = whole->dense->shape[0];
    float *scores = score_all(context, model, &requests, samples, start);
    print_scores(scores, samples, bevel_model_describe(model)->outputs);
    const int32_t all = bevel_context_threads(context), share = all / (int32_t)a.streams;
    bevel_context_destroy(context);
    if (a.seconds > 0 && samples > 0)
        measure_traffic(&(traffic){.model = model,
                                   .requests = &requests,
                                   .scores = scores,
                                   .isa = a.isa,
                                   .streams = (int32_t)a.streams,
                                   .threads = a.threads ? all : share + (share == 0),
                                   .seconds = a.seconds});
    free(scores);
    free_pieces(&requests);
    bevel_model_close(model);
    bevel_request_close(whole);
    return EXIT_SUCCESS;
}
