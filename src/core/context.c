#include "core/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/allocator.h"
#include "os/pages.h"
#include "os/process.h"

static _Thread_local char thread_message[BV_MESSAGE_SIZE];

const char *bevel_version(void) { return BEVEL_VERSION; }
size_t bevel_page_size(void) { return (size_t)bv_os_page_size(); }
size_t bevel_huge_page_size(void) { return (size_t)bv_os_huge_page_size(); }

/* The bytes of the character at `text` if a terminal would obey it, or else 0: C0, DEL, C1, and
 * Unicode's line separators and bidirectional controls. */
static int control_length(const uint8_t *text) {
    if (text[0] < ' ' || text[0] == 0x7f)
        return 1;
    if (text[0] == 0xc2 && text[1] >= 0x80 && text[1] < 0xa0)
        return 2;
    const bool is_layout =
        text[0] == 0xe2 && ((text[1] == 0x80 && text[2] >= 0xa8 && text[2] <= 0xae) ||
                            (text[1] == 0x81 && text[2] >= 0xa6 && text[2] <= 0xa9));
    return is_layout ? 3 : 0;
}

static void copy_escaped(const char *text, char message[BV_MESSAGE_SIZE]) {
    enum { ESCAPE_SIZE = sizeof "\\xff" };
    int used = 0, to_escape = 0;
    for (const uint8_t *at = (const uint8_t *)text; *at && used <= BV_MESSAGE_SIZE - ESCAPE_SIZE;
         at++) {
        to_escape = to_escape > 1 ? to_escape - 1 : control_length(at);
        used += snprintf(message + used, ESCAPE_SIZE, to_escape ? "\\x%02x" : "%c", *at);
    }
    message[used] = '\0';
}

void bv_record_failure(bevel_context *context, const char *format, ...) {
    char text[BV_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    copy_escaped(text, context ? context->message : thread_message);
}

bevel_status bv_blame(bevel_context *context, bevel_status status, const char *kind,
                      const char *name) {
    if (status == BEVEL_OK || !name)
        return status;
    return BV_FAIL(context, status, "%s '%.100s': %s", kind, name, context->message);
}

const char *bevel_context_message(const bevel_context *context) {
    return context ? context->message : thread_message;
}

bevel_status bv_read_options(bevel_context *context, const void *given, const char *name,
                             void *defaults) {
    if (!given)
        return BEVEL_OK;
    const size_t given_size = *(const size_t *)given, size = *(const size_t *)defaults;
    if (given_size < sizeof given_size || given_size > size)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s.size is %zu, expected %zu: start from the struct's initialiser, and use "
                       "a library no older than its header",
                       name, given_size, size);
    memcpy(defaults, given, given_size);
    return BEVEL_OK;
}

bevel_status bv_check_list(bevel_context *context, const void *items, int64_t count, int64_t most,
                           const char *name) {
    if (count < 0 || count > most)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "%s has %" PRId64 " entries, expected 0 to %" PRId64, name, count, most);
    return count ? bv_require(context, items, name) : BEVEL_OK;
}

bevel_status bv_allocate(bevel_context *context, int64_t bytes, void *pointer) {
    void *memory = context->allocator.allocate(context->allocator.user, (size_t)bytes);
    memcpy(pointer, &memory, sizeof memory);
    if (!memory)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY, "cannot allocate %" PRId64 " bytes", bytes);
    return BEVEL_OK;
}

static bevel_status refuse_tier(const char *source, const char *name, size_t length) {
    char known[BV_MESSAGE_SIZE / 2];
    int used = 0;
    for (int tier = 0; tier < BV_TIER_COUNT; tier++)
        used += snprintf(known + used, sizeof known - used, "%s%s", tier ? ", " : "",
                         bevel_isa_name(tier));
    return BV_FAIL(NULL, BEVEL_ERROR_VALUE, "%s names the unknown tier '%.*s'; the tiers are %s",
                   source, (int)bv_min((int64_t)length, 64), name, known);
}

static bevel_status cap_tiers(const char *names, const char *source, bv_tier_set *tiers) {
    static const char separators[] = ", \t\r\n";
    bv_tier_set named = 0;
    while (names && *(names += strspn(names, separators))) {
        const size_t length = strcspn(names, separators);
        const bv_tier tier = bv_tier_named(names, length);
        if (tier == BV_TIER_COUNT)
            return refuse_tier(source, names, length);
        named |= 1U << tier;
        names += length;
    }
    if (named)
        *tiers &= bv_tiers_within(named);
    return BEVEL_OK;
}

static bevel_status choose_threads(int32_t asked, int *threads) {
    if (asked < 0 || asked > BEVEL_MAX_THREADS)
        return BV_FAIL(NULL, BEVEL_ERROR_VALUE,
                       "threads is %d, expected 1 to %d, or 0 for the default", asked,
                       BEVEL_MAX_THREADS);
    const char *text = bv_os_variable("BEVEL_NUM_THREADS");
    if (asked > 0 || !text || !*text) {
        *threads = asked > 0 ? asked : (int)bv_min(bv_os_usable_cpus(), BEVEL_MAX_THREADS);
        return BEVEL_OK;
    }
    char *rest;
    const long count = strtol(text, &rest, 10);
    if (rest[strspn(rest, " \t\r\n")] || count < 1 || count > BEVEL_MAX_THREADS)
        return BV_FAIL(NULL, BEVEL_ERROR_VALUE, "BEVEL_NUM_THREADS is '%.64s', expected 1 to %d",
                       text, BEVEL_MAX_THREADS);
    *threads = (int)count;
    return BEVEL_OK;
}

static void *system_allocate(void *user, size_t bytes) { return bv_os_allocate(bytes); }
static void system_release(void *user, void *memory) { bv_os_release(memory); }

bool bv_is_own_allocator(bevel_allocator allocator) {
    return allocator.allocate == system_allocate;
}

bevel_status bevel_context_create(const bevel_context_options *given, bevel_context **created) {
    thread_message[0] = '\0';
    BV_TRY(bv_require(NULL, created, "context"));
    *created = NULL;
    bevel_context_options options = bevel_context_defaults();
    BV_TRY(bv_read_options(NULL, given, "options", &options));

    bv_tier_set tiers = bv_cpu_tiers();
    int threads;
    BV_TRY(cap_tiers(bv_os_variable("BEVEL_ISA"), "BEVEL_ISA", &tiers));
    BV_TRY(cap_tiers(options.isa, "isa", &tiers));
    BV_TRY(choose_threads(options.threads, &threads));
    const bevel_allocator allocator =
        options.allocator ? *options.allocator
                          : (bevel_allocator){system_allocate, system_release, NULL};
    if (!allocator.allocate || !allocator.release)
        return BV_FAIL(NULL, BEVEL_ERROR_VALUE, "allocator needs both allocate and release");

    bevel_context *context =
        allocator.allocate(allocator.user, sizeof *context + threads * sizeof(bv_task_queue));
    bv_pool *pool = context ? bv_pool_create(&allocator, threads - 1) : NULL;
    if (!pool) {
        if (context)
            allocator.release(allocator.user, context);
        return BV_FAIL(NULL, BEVEL_ERROR_MEMORY, "cannot allocate a context");
    }
    *context = (bevel_context){.tiers = tiers,
                               .threads = threads,
                               .allocator = allocator,
                               .scratch.allocator = allocator,
                               .pool = pool};
    *created = context;
    return BEVEL_OK;
}

void bevel_context_destroy(bevel_context *context) {
    if (!context)
        return;
    for (bv_gpu_frame *gpu; (gpu = context->gpus);) {
        context->gpus = gpu->next;
        gpu->close(context, gpu);
    }
    bevel_context_trim(context);
    bv_pool_destroy(&context->allocator, context->pool);
    context->allocator.release(context->allocator.user, context);
}

const char *bevel_context_isa(const bevel_context *context) {
    return context ? bevel_isa_name(31 - __builtin_clz(context->tiers)) : "";
}

bool bevel_context_has_isa(const bevel_context *context, const char *name) {
    return context && name && context->tiers >> bv_tier_named(name, strlen(name)) & 1;
}

int32_t bevel_context_threads(const bevel_context *context) {
    return context ? context->threads : 0;
}

void bevel_context_set_executor(bevel_context *context, bevel_executor executor, void *user) {
    if (!context)
        return;
    context->executor = executor;
    context->executor_user = user;
    context->executor_epoch = bv_fork_epoch();
}
