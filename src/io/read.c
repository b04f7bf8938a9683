/* Reading tensors on all threads, and verifying them as they pass. */
#include "io/file.h"
#include "memory/prefault.h"

enum {
    BLOCK_BYTES = 256 << 10, /* still in L2 when its checksum is taken */
    TASK_BYTES = 4 << 20,
    TASKS_PER_SLICE = 16, /* between two reports of progress, and polls for an interrupt */
    PACED_BYTES = 64 << 10,
    END_BYTES = 4 << 10, /* of a tensor without a checksum, for the fingerprint */
};

typedef struct read_job {
    const bevel_context *context;
    const bevel_file *file;
    const bv_file_extent *extents; /* those to verify */
    int64_t extent_count;
    _Atomic uint64_t *sums;
    int64_t begin, end; /* among the data */
    char *memory;       /* of the byte at `begin` */
    bool copies;
    int64_t first_task; /* of the slice */
    _Atomic bv_error error;
} read_job;

/* Tasks and blocks are aligned among the data, so that none splits a word. */
static void read_task(void *argument, int64_t task, int worker) {
    read_job *job = argument;
    task += job->first_task;
    const int64_t end = bv_min((task + 1) * TASK_BYTES, job->end);
    for (int64_t at = bv_max(task * TASK_BYTES, job->begin); at < end && !job->error;) {
        const int64_t bytes = bv_min(BLOCK_BYTES - at % BLOCK_BYTES, end - at);
        char *block = job->memory + (at - job->begin);
        if (job->copies && bytes == BLOCK_BYTES) /* one call in place of a fault for each page */
            bv_os_advise(bv_pages_around(block, bytes), BV_ADVISE_POPULATE_WRITE);
        const bv_error error = job->copies ? bv_os_read(job->file->descriptor,
                                                        job->file->data_start + at, bytes, block)
                                           : 0;
        if (error)
            job->error = error;
        else
            bv_checksum_block(job->context, job->extents, job->extent_count, job->sums, block, at,
                              bytes);
        at += bytes;
    }
}

static bevel_status check_sum(bevel_context *context, const bv_file_extent *extent, uint64_t sum) {
    if (!extent->has_checksum || extent->checksum == sum)
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "tensor '%.100s' is damaged: its bytes do not match their checksum",
                   extent->name);
}

static bevel_status read_slice(bevel_context *context, read_job *job, int64_t begin, int64_t end) {
    /* Prefaulting reads ahead, and turns a failing disk's SIGBUS into an error. */
    if (!job->copies)
        BV_TRY(bv_prefault(context, job->memory + (begin - job->begin), end - begin, false));
    job->first_task = begin / TASK_BYTES;
    bv_parallel(context, bv_workers(context, end - begin, TASK_BYTES),
                bv_ceil_div(end, TASK_BYTES) - job->first_task, read_task, job);
    return bv_check_read(context, job->error, "read it");
}

static bevel_status read_all(bevel_context *context, read_job *job, bv_read_progress *progress) {
    const int64_t slice = bv_max(TASKS_PER_SLICE, 2 * (int64_t)context->threads) * TASK_BYTES;
    BV_TRY(bv_scratch_take_zeroed(context, job->extent_count, sizeof *job->sums, &job->sums));
    for (int64_t at = job->begin; at < job->end;) {
        const int64_t end = bv_min(at - at % TASK_BYTES + slice, job->end);
        BV_TRY(bv_note_work(context, end - at));
        BV_TRY(read_slice(context, job, at, end));
        if (progress && progress->report)
            progress->report(progress->user, progress->done += end - at, progress->total);
        at = end;
    }
    for (int64_t i = 0; i < job->extent_count; i++)
        BV_TRY(check_sum(context, &job->extents[i], job->sums[i]));
    return BEVEL_OK;
}

bevel_status bv_file_read(bevel_context *context, const bevel_file *file, const void *first,
                          int64_t bytes, void *to, bv_read_progress *progress) {
    const bv_file_header *header = &file->header;
    const int64_t begin = (const char *)first - file->data, end = begin + bytes;
    const int64_t skipped = bv_extent_after(header->extents, header->tensor_count, begin);
    const int64_t count = bv_extent_after(header->extents, header->tensor_count, end) - skipped;
    char *mapped =
        file->original ? (char *)bevel_region_data(file->original) + file->data_start : file->data;
    read_job job = {.context = context,
                    .file = file,
                    .extents = header->extents + skipped,
                    .extent_count = file->needs_verifying ? count : 0,
                    .begin = begin,
                    .end = end,
                    .memory = to ? to : mapped + begin,
                    .copies = to != NULL};
    const int64_t mark = bv_scratch_mark(context);
    const bevel_status status = read_all(context, &job, progress);
    bv_scratch_rewind(context, mark);
    return status;
}

bevel_status bv_file_read_paced(bevel_context *context, const bevel_file *file,
                                const bevel_tensor *tensor, void *to, bv_pacer *pacer) {
    const bv_file_header *header = &file->header;
    const int64_t begin = (char *)tensor->data - file->data, end = begin + bv_dense_bytes(tensor);
    uint64_t sum = 0;
    if (begin == end)
        return BEVEL_OK;
    for (int64_t at = begin, bytes; at < end; at += bytes) {
        char *block = (char *)to + (at - begin);
        bytes = bv_min(PACED_BYTES - at % PACED_BYTES, end - at);
        bv_pace(pacer);
        BV_TRY(bv_note_work(context, bytes));
        BV_TRY(bv_check_read(
            context, bv_os_read(file->descriptor, file->data_start + at, bytes, block), "read it"));
        sum += bv_checksum(context, block, at, bytes);
    }
    const int64_t index = bv_extent_after(header->extents, header->tensor_count, begin);
    return check_sum(context, &header->extents[index], sum);
}

static bevel_status checksum_ends(bevel_context *context, const bevel_file *file,
                                  const bv_file_extent *extent, uint64_t *checksum) {
    char sample[2][END_BYTES];
    const int64_t bytes = bv_min(END_BYTES, extent->end - extent->begin);
    const int64_t starts[] = {extent->begin, extent->end - bytes};
    *checksum = 0;
    for (int i = 0; i < 2; i++) {
        BV_TRY(bv_check_read(
            context, bv_os_read(file->descriptor, file->data_start + starts[i], bytes, sample[i]),
            "read it"));
        *checksum += bv_checksum(context, sample[i], (int64_t)i * END_BYTES, bytes);
    }
    return BEVEL_OK;
}

bevel_status bv_file_fingerprint(bevel_context *context, const bevel_file *file,
                                 uint64_t *fingerprint) {
    *fingerprint = 0;
    for (int64_t i = 0; i < file->header.tensor_count; i++) {
        const bv_file_extent *extent = &file->header.extents[i];
        uint64_t terms[] = {extent->checksum, extent->end - extent->begin,
                            bv_checksum(context, extent->name, 0, (int64_t)strlen(extent->name))};
        if (!extent->has_checksum)
            BV_TRY(checksum_ends(context, file, extent, &terms[0]));
        *fingerprint += bv_checksum(context, (const char *)terms, 0, sizeof terms);
    }
    return BEVEL_OK;
}

int64_t bv_dense_bytes(const bevel_tensor *tensor) {
    int64_t bytes = tensor->dtype.bits / 8;
    for (int d = 0; d < tensor->ndim; d++)
        bytes *= tensor->shape[d];
    return bytes;
}

bevel_status bevel_file_verify(bevel_context *context, const bevel_file *file, const char *name) {
    BV_CALL(context);
    BV_TRY(bv_require(context, file, "file"));
    const bevel_tensor *tensor = bevel_file_find(file, name);
    if (name && !tensor)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%s' has no tensor '%.100s'", file->path, name);
    if (!file->needs_verifying)
        return BEVEL_OK;
    const int64_t bytes = tensor ? bv_dense_bytes(tensor) : file->facts.bytes - file->data_start;
    return bv_blame_file(
        context, bv_file_read(context, file, tensor ? tensor->data : file->data, bytes, NULL, NULL),
        file->path);
}
