/* Launches, and the tables that travel with them. */
#include "gpu/planner.h"
#include "gpu/programs.h"
#include "gpu/queue.h"
#include "gpu_sources/table_copy.h"

/* Each of these sizes of a table makes a variant of its kernel. */
static const int16_t table_sizes[] = {1 << 10, 3 << 10, 12 << 10, 30 << 10};

/* What the arguments other than tables may take. */
enum { OTHER_BYTES = 1 << 10 };
/* Past this, a copy by the driver is worth its possible wait. */
enum { MOST_CARRIED_PIECES = 4 };

/* The least of table_sizes that holds `bytes`, or else the greatest; within `room`, or 0. */
static int16_t table_size_for(int64_t bytes, int64_t room) {
    int16_t size = 0;
    for (int i = 0; i < BV_COUNT(table_sizes) && table_sizes[i] <= room && size < bv_max(bytes, 1);
         i++)
        size = table_sizes[i];
    return size;
}

static bevel_status enqueue(bevel_context *context, const bv_launch *launch) {
    const bv_queue *queue = bv_queue_of(context);
    bv_gpu *gpu = queue->gpu;
    const bv_program *program;
    BV_TRY(bv_program_for(context, gpu, launch, &program));
    const int64_t groups = bv_plan_groups(gpu, launch, program->threads);
    return bv_checked(context, gpu,
                      gpu->driver->launch(gpu, queue->stream, &program->function, groups,
                                          program->threads, launch->arguments,
                                          bv_argument_count(launch)));
}

/* A graph would read the source of a driver's copy again at each replay, but keeps parameters. */
bevel_status bv_gpu_upload(bevel_context *context, const void *host, int64_t bytes, void *pointer) {
    const bv_queue *queue = bv_queue_of(context);
    const int64_t room = queue->gpu->most_parameter_bytes - OTHER_BYTES;
    const int16_t piece = table_size_for(bytes, room);
    if (piece == 0 || (bytes > (int64_t)MOST_CARRIED_PIECES * piece && !queue->is_capturing))
        return bv_gpu_stage(context, host, bytes, pointer);
    char *copy;
    BV_TRY(bv_gpu_take(context, bv_ceil_div(bytes, 16), 16, (void *)&copy));
    memcpy(pointer, (void *)&copy, sizeof copy);
    for (int64_t at = 0; at < bytes; at += piece) {
        bv_argument table = bv_table((const char *)host + at, bv_min(piece, bytes - at));
        const int64_t count = bv_ceil_div(table.table_bytes, 16);
        table.size = piece;
        BV_TRY(enqueue(
            context, &(bv_launch){bv_table_copy_source, "table_copy", .threads = 64, .items = count,
                                  .arguments = {table, bv_pointer(copy + at), bv_integer(count)}}));
    }
    return BEVEL_OK;
}

/* Gives each table its size among the parameters, or makes it a pointer to a copy. */
static bevel_status place_tables(bevel_context *context, bv_launch *launch) {
    int64_t room = bv_queue_of(context)->gpu->most_parameter_bytes - OTHER_BYTES;
    for (bv_argument *a = launch->arguments; a < launch->arguments + BV_MOST_ARGUMENTS; a++) {
        if (a->kind != BV_TABLE)
            continue;
        a->size = table_size_for(a->table_bytes, room);
        if (a->size > 0 && a->size >= a->table_bytes) {
            room -= a->size;
            continue;
        }
        void *copy = NULL;
        if (a->table_bytes > 0)
            BV_TRY(bv_gpu_upload(context, a->pointer, a->table_bytes, (void *)&copy));
        *a = bv_pointer(copy);
    }
    return BEVEL_OK;
}

bevel_status bv_gpu_launch(bevel_context *context, const bv_launch *launch) {
    if (launch->items == 0 && launch->groups == 0)
        return BEVEL_OK;
    bv_launch placed = *launch;
    BV_TRY(place_tables(context, &placed));
    return enqueue(context, &placed);
}
