/* What the commands share. */
#include "cli.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

void print_safely(FILE *stream, const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        const bool is_c1 = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        at += is_c1;
        fputc(is_c1 || *at < ' ' || *at == 0x7f ? '?' : *at, stream);
    }
}

void give_up(const char *format, ...) {
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    static pthread_mutex_t speaker = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(
        &speaker); /* for good, so that of several streams only one speaks and exits */
    fputs("bevel: ", stderr);
    print_safely(stderr, message);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

void *allocate_or_give_up(int64_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory)
        give_up("memory ran out");
    return memory;
}

void finish_printing(void) {
    if (fflush(stdout) != 0 || ferror(stdout))
        give_up("cannot write the results: %s", strerror(errno));
}

void must(const bevel_context *context, bevel_status status) {
    if (status != BEVEL_OK)
        give_up("%s", bevel_context_message(context));
}

bevel_context *open_context(const char *isa, int32_t threads) {
    bevel_context_options options = bevel_context_defaults();
    options.isa = isa;
    options.threads = threads;
    bevel_context *context;
    if (bevel_context_create(&options, &context) != BEVEL_OK) {
        fprintf(stderr, "bevel: %s\n", bevel_context_message(NULL));
        exit(EXIT_USAGE);
    }
    return context;
}

bevel_context *open_tier(const settings *chosen, int32_t index) {
    const char *name = bevel_isa_name(index);
    if (chosen->isa && strcasecmp(chosen->isa, name) != 0)
        return NULL;
    bevel_context *context = open_context(name, chosen->threads);
    if (bevel_context_has_isa(context, name))
        return context;
    bevel_context_destroy(context);
    return NULL;
}

bevel_device gpu_at(bevel_context *context, int index) {
    for (int32_t backend = 0, type, count; (type = bevel_gpu_backend(backend)); backend++) {
        if (bevel_gpu_count(context, type, &count) == BEVEL_OK && index < count)
            return (bevel_device){type, index};
        index -= count;
    }
    return (bevel_device){BEVEL_DEVICE_CPU, 0};
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
