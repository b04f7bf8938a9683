#include "gpu/programs.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "gpu/disk_cache.h"
#include "gpu/planner.h"
#include "os/process.h"

/* What a kernel cannot declare for itself. */
static int dynamic_local_bytes(const bv_gpu *gpu, const bv_launch *launch, int threads) {
    const int64_t bytes = bv_local_bytes(launch, threads);
    return bytes > gpu->info.local_bytes ? (int)bytes : 0;
}

static void write_entry(FILE *text, const bv_gpu *gpu, const bv_launch *launch, int threads) {
    const int count = bv_argument_count(launch);
    const int64_t local_bytes = bv_local_bytes(launch, threads);
    if (launch->resident_groups)
        fprintf(text, "\nRESIDENT_ENTRY(%d) " BV_ENTRY_NAME "(", launch->resident_groups);
    else
        fputs("\nENTRY " BV_ENTRY_NAME "(", text);
    for (int i = 0; i < count; i++) {
        const bv_argument *a = &launch->arguments[i];
        fputs(i ? ", " : "", text);
        if (a->kind == BV_POINTER)
            fprintf(text, "POINTER_PARAMETER(a%d)", i);
        else if (a->kind == BV_TABLE)
            fprintf(text, "TABLE_PARAMETER(a%d, %d)", i, a->size);
        else
            fprintf(text, "%s a%d", a->type, i);
    }
    fprintf(text, ") {\n");
    if (local_bytes > 0)
        fprintf(text, "    DECLARE_%sLOCAL(memory, %" PRId64 ");\n",
                dynamic_local_bytes(gpu, launch, threads) ? "DYNAMIC_" : "", local_bytes);
    fprintf(text, "    %s(", launch->kernel);
    int64_t end = 0;
    for (int i = 0; i < count; i++) {
        const bv_argument *a = &launch->arguments[i];
        const int64_t offset = bv_place_argument(a, &end);
        fputs(i ? ", " : "", text);
        if (a->kind == BV_TABLE)
            fprintf(text, "TABLE_POINTER(a%d, %" PRId64 ")", i, offset);
        else
            fprintf(text, a->kind == BV_POINTER ? "POINTER(a%d)" : "a%d", i);
    }
    fprintf(text, "%s);\n}\n", local_bytes > 0 ? ", LOCAL_POINTER(memory)" : "");
}

/* All that is compiled, and so the key of the disk's cache. From malloc; NULL without memory. */
static char *program_text(const bv_gpu *gpu, const bv_launch *launch, int threads) {
    char *letters = NULL;
    size_t length;
    FILE *text = bv_os_open_text(&letters, &length);
    if (!text)
        return NULL;
    fprintf(text, "// %s\n#define THREADS %d\n#define WAVE %d\n", launch->kernel, threads,
            (int)bv_min(gpu->info.wave, threads));
    for (int i = 0; i < BV_MOST_CONSTANTS && launch->constants[i].name; i++)
        fprintf(text, "#define %s (%d)\n", launch->constants[i].name, launch->constants[i].value);
    for (const char *const *piece = launch->source; *piece; piece++)
        fputs(*piece, text);
    write_entry(text, gpu, launch, threads);
    const bool failed = ferror(text);
    if (fclose(text) == 0 && !failed)
        return letters;
    free(letters);
    return NULL;
}

static bv_outcome load_or_compile(bv_gpu *gpu, const char *text, bv_function *function,
                                  char **log) {
    bv_program_binary binary = bv_cache_find(gpu->compiler, text);
    const bool is_loaded = binary.bytes && !gpu->driver->load(gpu, binary, function).failed;
    free(binary.bytes);
    if (is_loaded)
        return BV_DONE;
    binary = (bv_program_binary){0};
    const bv_outcome outcome =
        gpu->driver->compile(gpu, text, bv_cache_is_on(), function, &binary, log);
    if (!outcome.failed && binary.bytes)
        bv_cache_keep(gpu->compiler, text, binary);
    free(binary.bytes);
    return outcome;
}

static bevel_status build(bevel_context *context, bv_gpu *gpu, const bv_launch *launch, int threads,
                          bv_function *function) {
    char *text = program_text(gpu, launch, threads), *log = NULL;
    const bv_outcome outcome =
        text ? load_or_compile(gpu, text, function, &log) : bv_no_host_memory();
    const char *first_error = log ? strstr(log, "error") : NULL;
    const bevel_status status =
        outcome.failed && log && *log
            ? BV_FAIL(context, BEVEL_ERROR_DEVICE,
                      "%s: %s failed for the kernel %s with error %d: %s: %s",
                      bv_name_of(gpu->device).text, outcome.failed, launch->kernel, outcome.code,
                      outcome.words, first_error ? first_error : log)
            : bv_checked(context, gpu, outcome);
    free(log);
    free(text);
    return status;
}

static bevel_status build_within_limits(bevel_context *context, bv_gpu *gpu, bv_program *program) {
    const bv_launch *launch = &program->variant;
    bv_function *function = &program->function;
    for (int next = bv_plan_threads(gpu, launch, INT32_MAX); next > 0;) {
        program->threads = next;
        BV_TRY(build(context, gpu, launch, next, function));
        function->dynamic_local_bytes = dynamic_local_bytes(gpu, launch, next);
        next = bv_revise_threads(gpu, launch, function, next);
        const bool fits = next == program->threads;
        const bv_outcome reserved = fits && function->dynamic_local_bytes
                                        ? gpu->driver->reserve_local(gpu, function)
                                        : BV_DONE;
        if (fits && !reserved.failed)
            return BEVEL_OK;
        BV_TRY(bv_checked(context, gpu, gpu->driver->unload(gpu, function)));
        BV_TRY(bv_checked(context, gpu, reserved));
    }
    const int fewest = (int)bv_max(launch->fewest_threads, 1);
    return BV_FAIL(
        context, BEVEL_ERROR_DEVICE,
        "%s cannot run the kernel %s, which needs groups of %d threads with %" PRId64
        " bytes of local memory; it allows %d threads and %d bytes",
        bv_name_of(gpu->device).text, launch->kernel, fewest, bv_local_bytes(launch, fewest),
        program->threads ? function->most_threads : gpu->info.most_threads, gpu->most_local_bytes);
}

static bool is_variant(const bv_launch *a, const bv_launch *b) {
    for (int i = 0; i < BV_MOST_CONSTANTS; i++)
        if (a->constants[i].value != b->constants[i].value)
            return false;
    for (int i = 0; i < BV_MOST_ARGUMENTS; i++) /* which tells where each table is */
        if (a->arguments[i].size != b->arguments[i].size)
            return false;
    return a->source == b->source && a->resident_groups == b->resident_groups &&
           a->threads == b->threads && a->local_bytes == b->local_bytes &&
           a->local_bytes_per_thread == b->local_bytes_per_thread &&
           strcmp(a->kernel, b->kernel) == 0;
}

/* The lists only grow, so nobody waits while another thread compiles. Two may both compile one. */
bevel_status bv_program_for(bevel_context *context, bv_gpu *gpu, const bv_launch *launch,
                            const bv_program **found) {
    _Atomic(bv_program *) *list =
        &gpu->programs[bv_hash(launch->kernel, strlen(launch->kernel), 0) % BV_KERNEL_BUCKETS];
    for (*found = *list; *found; *found = (*found)->next)
        if (is_variant(&(*found)->variant, launch))
            return BEVEL_OK;
    bv_program *program = malloc(sizeof *program);
    if (!program)
        return bv_checked(context, gpu, bv_no_host_memory());
    *program = (bv_program){.variant = *launch};
    const bevel_status status = build_within_limits(context, gpu, program);
    if (status != BEVEL_OK) {
        free(program);
        return status;
    }
    while (!atomic_compare_exchange_weak(list, &program->next, program))
        ;
    *found = program;
    return BEVEL_OK;
}
