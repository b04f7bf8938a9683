/* What the commands share. */
#include "cli.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

void give_up(const char *message) {
    flockfile(stderr); /* for good, so that of several streams only one speaks and exits */
    fputs("bevel: ", stderr);
    for (const unsigned char *at = (const unsigned char *)message; *at; at++) {
        const bool is_c1 = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        at += is_c1;
        fputc(is_c1 || *at < ' ' || *at == 0x7f ? '?' : *at, stderr);
    }
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

void must(const bevel_context *context, bevel_status status) {
    if (status != BEVEL_OK)
        give_up(bevel_context_message(context));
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
