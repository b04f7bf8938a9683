/* One run of a case: its statuses, its failure, and what it owns. */
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "operand.h"
#include "system.h"

void require(bool holds, const char *problem) {
    if (holds)
        return;
    fprintf(stderr, "bevel: %s\n", problem);
    exit(EXIT_FAILURE);
}

void fail(trial *t, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (!t->failure[0])
        vsnprintf(t->failure, sizeof t->failure, format, arguments);
    va_end(arguments);
}

void expect(trial *t, bool holds, const char *condition) {
    if (!holds)
        fail(t, "expected %s", condition);
}

void expect_refusal(trial *t, bevel_status status, const char *words, ...) {
    va_list arguments;
    va_start(arguments, words);
    vsnprintf(t->due_words, sizeof t->due_words, words, arguments);
    va_end(arguments);
    t->due = status;
}

struct block {
    struct block *older;
    void *memory;
};

void *keep(trial *t, const void *from, size_t bytes) {
    require(!t->is_timing, "a timed call must have its arguments made before it");
    struct block *b = malloc(sizeof *b);
    void *memory = from ? malloc(bytes) : calloc(bytes, 1);
    require(b && memory, "out of memory");
    *b = (struct block){t->blocks, memory};
    t->blocks = b;
    return from ? memcpy(memory, from, bytes) : memory;
}

const char *temporary_path(trial *t) {
    if (!t->path) {
        t->path = keep(t, NULL, LONGEST_PATH + sizeof "/file");
        require(make_temporary_folder(t->path), "cannot make a temporary folder: set TMPDIR");
        memcpy(t->path + strlen(t->path), "/file", sizeof "/file");
    }
    return t->path;
}

void note(trial *t, int64_t result) {
    uint64_t state = t->digest ^ (uint64_t)result;
    t->digest = next_word(&state);
}

bool is_sound(const trial *t) { return !t->spoiled && t->status == BEVEL_OK; }

bool accepted(trial *t, bevel_status status) {
    if (status == BEVEL_OK && on_gpu(t))
        status = bevel_synchronize(t->context);
    const char *message = bevel_context_message(t->context);
    if (status == BEVEL_OK ? t->context && message[0] : status > BEVEL_ERROR_DEVICE || !message[0])
        fail(t, "status %d came with the message \"%s\"", status, message);
    if (t->traces && status != BEVEL_OK)
        fprintf(stderr, "    refused with %d: %s\n", status, message);
    if (t->status == BEVEL_OK && (t->status = status) != BEVEL_OK)
        snprintf(t->message, sizeof t->message, "%s", message);
    note(t, status);
    if (t->recipe.purpose != TIMING)
        settle_tensors(t, status);
    return status == BEVEL_OK;
}

bool runs_again(trial *t, bevel_status status) {
    if (!t->setting.timer || status != BEVEL_OK) {
        t->is_timing = false;
        accepted(t, status);
        return false;
    }
    const bool counts_bytes = t->work == 0;
    for (const operand *o = t->operands; o && counts_bytes; o = o->older)
        t->work += (double)o->bytes;
    return t->is_timing = t->setting.timer(t);
}

static void print_recipe(const trial *t, FILE *file) {
    fprintf(file, "  %s on %s with %d thread(s), seed %d %s\n", t->recipe.of->name,
            on_gpu(t) ? "a GPU" : t->isa, t->threads, (int)t->recipe.seed, t->recipe.preset);
}

void print_trial(const trial *t, FILE *file) {
    print_recipe(t, file);
    fprintf(file, "  %s\n", t->failure);
    for (int number = 1; number <= t->operand_count; number++) {
        fprintf(file, "%4d", number);
        print_operand(operand_at(t, number), file);
    }
}

trial *run_trial(const recipe *r, setting where) {
    trial *t = malloc(sizeof *t);
    require(t, "out of memory");
    *t = (trial){*r,
                 where,
                 .odd_extent = !r->hollow,
                 .traces = getenv("BEVEL_TRACE"),
                 .isa = bevel_context_isa(where.context),
                 .threads = bevel_context_threads(where.context)};
    if (t->traces)
        print_recipe(t, stderr);
    t->scattered =
        r->purpose == FUZZING ? !one_in(t, 4) : one_in(t, r->for_gpu ? 5 : 3) && !r->preset[0];
    t->context = one_in(t, 8) ? pointer(t, where.context) : where.context;
    r->of->call(t);
    check_presets(t);
    const bool ran_out = r->purpose == FUZZING && t->status == BEVEL_ERROR_MEMORY;
    if (!t->spoiled && !ran_out && (t->status != t->due || !strstr(t->message, t->due_words)))
        fail(t, "gave status %d, \"%s\", expected %d, \"%s\"", t->status, t->message, t->due,
             t->due_words);
    return t;
}

void free_trial(trial *t) {
    for (const operand *o = t->operands; o; o = o->older) {
        bevel_buffer_destroy(o->buffer);
        bevel_region_destroy(o->region);
    }
    bevel_buffer_destroy(t->common_buffer);
    if (t->path) {
        remove(t->path);
        *strrchr(t->path, '/') = '\0';
        rmdir(t->path);
    }
    for (struct block *b; (b = t->blocks); free(b)) {
        t->blocks = b->older;
        free(b->memory);
    }
    free(t);
}
