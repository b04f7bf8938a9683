/* The commands of the bevel program. Each returns its exit status. */
#ifndef BEVEL_CLI_H
#define BEVEL_CLI_H

#include <stdio.h>

#include "bevel/bevel.h"
#include "system.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

enum { EXIT_USAGE = 2 };

typedef struct settings {
    int32_t threads;    /* 0 for the default */
    const char *isa;    /* run this tier alone, or NULL */
    const char *only;   /* run the operators whose names hold this */
    const char *skip;   /* but not those in this list */
    const char *device; /* check this one alone, or NULL */
    bool json, small, list;
} settings;

int run_info(const settings *chosen);
int run_check(const settings *chosen);
int run_bench(const settings *chosen);
/* These have options of their own. `words` ends with NULL. */
int run_score(char **words);
int run_network(char **words);
int run_convert(char **words);
int run_inspect(char **words);

/* Prints text from a file, so that no byte of it can control the terminal. */
void print_safely(FILE *stream, const char *text);
/* Ends the program with a message, printed likewise. */
__attribute__((format(printf, 1, 2))) _Noreturn void give_up(const char *format, ...);
/* With the context's message, unless `status` is BEVEL_OK. */
void must(const bevel_context *context, bevel_status status);

/* Zeroed. */
void *allocate_or_give_up(int64_t count, size_t size);
/* Gives up if anything could not be written to standard output. */
void finish_printing(void);

double seconds_now(void);

/* Ends the program with a message if it fails. */
bevel_context *open_context(const char *isa, int32_t threads);

/* Device `index` of all the back ends that work, from 0; the CPU past the last. */
bevel_device gpu_at(bevel_context *context, int index);

/* A context for tier `index`, or NULL if it does not run here or was not asked for. */
bevel_context *open_tier(const settings *chosen, int32_t index);

#endif
