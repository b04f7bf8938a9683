#include "memory/region.h"

#include "memory/failures.h"
#include "memory/numa.h"
#include "memory/prefault.h"
#include "os/process.h"

struct bevel_region {
    bevel_allocator allocator;
    bv_pages pages;    /* the mapping: `bytes`, rounded up */
    bv_pages reserved; /* the addresses taken, which hold `pages` */
    int64_t bytes;
    int descriptor;
    int64_t only_process; /* 0 if forked children have the mapping too */
};

/* What is to be mapped. */
typedef struct backing {
    int64_t bytes;
    int descriptor;
    bv_mapping_kind kind;
    bool is_new; /* memory that nobody has touched */
    bool on_disk;
} backing;

static bevel_status read_options(bevel_context *context, const bevel_region_options *given,
                                 bool is_new, bevel_region_options *options) {
    *options = bevel_region_defaults();
    BV_TRY(bv_read_options(context, given, "options", options));
    options->prefault |= options->pin;
    if (options->pages < BEVEL_PAGES_AUTO || options->pages > BEVEL_PAGES_HUGE)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "pages is %d, expected a BEVEL_PAGES_*",
                       options->pages);
    if (options->numa < BEVEL_NUMA_DEFAULT || options->numa > BEVEL_NUMA_BIND)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "numa is %d, expected a BEVEL_NUMA_*",
                       options->numa);
    if (options->numa != BEVEL_NUMA_DEFAULT && !is_new)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "numa is set, but only new memory can be placed, not a mapped file");
    if (options->nodes && options->numa == BEVEL_NUMA_DEFAULT)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "nodes is set without numa, which says whether to interleave or bind");
    if (options->nodes ? options->node_count < 1 : options->numa == BEVEL_NUMA_BIND)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "nodes is empty, expected at least one NUMA node");
    return BEVEL_OK;
}

static bevel_status begin_request(bevel_context *context, int64_t bytes, bevel_region **region) {
    if (region)
        *region = NULL;
    BV_TRY(bv_require(context, region, "region"));
    if (bytes < 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "bytes is %" PRId64 ", expected 0 or more",
                       bytes);
    if (bytes > BV_MAX_BYTES)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                       "%" PRId64 " bytes are more than any machine has", bytes);
    return BEVEL_OK;
}

static bool holds_a_huge_page(int64_t bytes) {
    return bv_os_huge_page_size() > 0 && bytes >= bv_os_huge_page_size();
}

static int64_t new_mapping_bytes(int64_t bytes, const bevel_region_options *options) {
    const bool whole = options->pages == BEVEL_PAGES_HUGE && holds_a_huge_page(bytes);
    return bv_round_up(bv_max(bytes, 1), whole ? bv_os_huge_page_size() : bv_os_page_size());
}

static bevel_status check_mapping(bevel_context *context, bv_error error, int64_t bytes) {
    if (error != ENOMEM)
        return bv_check_os(context, error, "map the memory", NULL);
    return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                   "cannot map %" PRId64 " bytes: the limit on address space, on committed memory "
                   "or on the number of mappings is reached",
                   bytes);
}

static bevel_status map(bevel_context *context, const backing *source, int64_t length,
                        const bevel_region_options *options, bevel_region *region) {
    bv_error error;
    if (holds_a_huge_page(source->bytes)) {
        const bool takes_now = options->prefault && options->pages != BEVEL_PAGES_BASE;
        error = bv_os_map_large(source->kind, source->descriptor, length, takes_now, &region->pages,
                                &region->reserved);
    } else {
        error = bv_os_map(source->kind, source->descriptor, length, &region->pages);
        region->reserved = region->pages;
    }
    return check_mapping(context, error, length);
}

/* Only advice: a system without huge pages refuses it, and base pages work too. */
static void advise_page_size(const backing *source, int32_t policy, bv_pages pages) {
    if (source->on_disk && policy == BEVEL_PAGES_AUTO)
        return; /* a lookup that missed would read a whole huge page */
    const bool huge = policy != BEVEL_PAGES_BASE && holds_a_huge_page(source->bytes);
    bv_os_advise(pages, huge ? BV_ADVISE_HUGE : BV_ADVISE_BASE);
}

static bevel_status exclude(bevel_context *context, const bevel_region_options *options,
                            bevel_region *region) {
    if (options->exclude_from_dumps)
        BV_TRY(bv_check_os(context, bv_os_advise(region->pages, BV_ADVISE_NO_DUMP),
                           "exclude the memory from core dumps", NULL));
    if (options->exclude_from_forks)
        BV_TRY(bv_check_os(context, bv_os_advise(region->reserved, BV_ADVISE_NO_FORK),
                           "exclude the memory from forks", NULL));
    region->only_process = options->exclude_from_forks ? bv_os_process_id() : 0;
    return BEVEL_OK;
}

static bevel_status pin(bevel_context *context, bv_pages pages) {
    const bv_error error = bv_os_lock_pages(pages);
    if ((error != ENOMEM && error != EPERM) || bv_os_lock_limit() == INT64_MAX)
        return bv_check_os(context, error, "pin the memory", NULL);
    return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                   "cannot pin %" PRId64 " more bytes: the lock limit (ulimit -l) is %" PRId64
                   " bytes for the whole process",
                   pages.bytes, bv_os_lock_limit());
}

static void collapse_range(int64_t begin, int64_t end, void *data) {
    bv_os_advise((bv_pages){(char *)data + begin, end - begin}, BV_ADVISE_COLLAPSE);
}

static bevel_status prepare(bevel_context *context, const backing *source,
                            const bevel_region_options *options, bevel_region *region) {
    const int64_t page = bv_os_page_size();
    const int64_t length = source->is_new ? new_mapping_bytes(source->bytes, options)
                                          : bv_round_up(bv_max(source->bytes, 1), page);
    if (source->on_disk && options->prefault)
        BV_TRY(bv_check_memory(context, length, ": map the file without prefault and pin"));
    BV_TRY(map(context, source, length, options, region));
    const bv_pages pages = region->pages;
    if (!source->on_disk && !source->is_new && options->prefault)
        BV_TRY(bv_check_missing(context, pages));
    advise_page_size(source, options->pages, pages);
    BV_TRY(exclude(context, options, region));
    BV_TRY(bv_place_on_nodes(context, pages, options));
    if (options->pin && source->bytes > 0)
        BV_TRY(pin(context, pages));
    if (!options->prefault)
        return BEVEL_OK;
    /* Writing to a file's pages would copy them, or send them all back to the disk. */
    BV_TRY(
        bv_prefault(context, pages.begin, source->is_new ? length : source->bytes, source->is_new));
    if (options->pages == BEVEL_PAGES_HUGE && holds_a_huge_page(source->bytes))
        return bv_parallel_ranges_interruptible(context, length, bv_os_huge_page_size(), 1,
                                                collapse_range, pages.begin);
    return BEVEL_OK;
}

/* The region takes over the descriptor of a shared mapping, even on failure. */
static bevel_status make_region(bevel_context *context, const backing *source,
                                const bevel_region_options *options, bevel_region **made) {
    const int owned = source->kind == BV_MAP_SHARED ? source->descriptor : BV_NO_DESCRIPTOR;
    bevel_region *region;
    bevel_status status = bv_allocate(context, sizeof *region, &region);
    if (status != BEVEL_OK) {
        bv_os_close(owned);
        return status;
    }
    *region = (bevel_region){
        .allocator = context->allocator, .bytes = source->bytes, .descriptor = owned};
    status = prepare(context, source, options, region);
    if (status == BEVEL_OK)
        *made = region;
    else
        bevel_region_destroy(region);
    return status;
}

static backing existing_file(int descriptor, int64_t bytes, bv_mapping_kind kind) {
    return (backing){bytes, descriptor, kind, .on_disk = !bv_os_is_memory_file(descriptor)};
}

bevel_status bevel_region_create(bevel_context *context, int64_t bytes,
                                 const bevel_region_options *given, bevel_region **region) {
    bevel_region_options options;
    BV_CALL(context);
    BV_TRY(begin_request(context, bytes, region));
    BV_TRY(read_options(context, given, true, &options));
    const int64_t length = new_mapping_bytes(bytes, &options);
    BV_TRY(bv_check_memory(context, length, ""));
    backing source = {bytes, BV_NO_DESCRIPTOR, options.shared ? BV_MAP_SHARED : BV_MAP_ZEROS,
                      .is_new = true};
    if (options.shared)
        BV_TRY(bv_check_os(context, bv_os_create_memory_file(length, &source.descriptor),
                           "create shared memory", NULL));
    return make_region(context, &source, &options, region);
}

/* With its space reserved, a full disk is an error here and not a signal at some later write. */
static bevel_status size_file(bevel_context *context, int descriptor, const char *path,
                              int64_t bytes) {
    bv_file_facts file;
    BV_TRY(bv_examine_regular(context, descriptor, path, &file));
    if (file.bytes == bytes)
        return BEVEL_OK;
    if (file.bytes > 0)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "'%s' has %" PRId64 " bytes, expected %" PRId64,
                       bv_path_tail(path), file.bytes, bytes);
    BV_TRY(bv_check_disk_space(context, descriptor, path, bytes));
    return bv_check_os(context, bv_os_reserve_space(descriptor, bytes), "reserve disk space for",
                       path);
}

bevel_status bevel_region_map_file(bevel_context *context, const char *path, int64_t bytes,
                                   const bevel_region_options *given, bevel_region **region) {
    bevel_region_options options;
    BV_CALL(context);
    BV_TRY(begin_request(context, bytes, region));
    BV_TRY(bv_require(context, path, "path"));
    BV_TRY(read_options(context, given, false, &options));
    int descriptor;
    bool created;
    BV_TRY(bv_check_os(context, bv_os_open_to_write(path, &descriptor, &created), "open", path));

    const backing source = existing_file(descriptor, bytes, BV_MAP_SHARED);
    bevel_status status = size_file(context, descriptor, path, bytes);
    if (status == BEVEL_OK)
        status = make_region(context, &source, &options, region);
    else
        bv_os_close(descriptor);
    if (status != BEVEL_OK && created)
        bv_os_remove(path);
    return status;
}

bevel_status bevel_region_attach(bevel_context *context, int descriptor, int64_t bytes,
                                 const bevel_region_options *given, bevel_region **region) {
    bevel_region_options options;
    bv_file_facts file;
    int own;
    BV_CALL(context);
    BV_TRY(begin_request(context, bytes, region));
    BV_TRY(read_options(context, given, false, &options));
    BV_TRY(bv_examine_regular(context, descriptor, "descriptor", &file));
    if (bytes > file.bytes)
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "bytes is %" PRId64 ", but the descriptor's memory has %" PRId64, bytes,
                       file.bytes);
    BV_TRY(
        bv_check_os(context, bv_os_duplicate(descriptor, &own), "duplicate the descriptor", NULL));
    const backing source = existing_file(own, bytes, BV_MAP_SHARED);
    return make_region(context, &source, &options, region);
}

bevel_status bv_region_view_file(bevel_context *context, int descriptor, int64_t bytes,
                                 bool copy_on_write, const bevel_region_options *given,
                                 bevel_region **region) {
    bevel_region_options options;
    BV_TRY(read_options(context, given, false, &options));
    if (options.shared)
        return BV_FAIL(
            context, BEVEL_ERROR_VALUE,
            "shared is set, but only a copy can be shared: workers may map the file themselves");
    const backing source =
        existing_file(descriptor, bytes, copy_on_write ? BV_MAP_COPY_ON_WRITE : BV_MAP_READ_ONLY);
    return make_region(context, &source, &options, region);
}

void bevel_region_destroy(bevel_region *region) {
    if (!region)
        return;
    const int cause = errno;
    /* A child that did not inherit the mapping may have put something else at its address. */
    if (region->reserved.begin &&
        (!region->only_process || region->only_process == bv_os_process_id()))
        bv_os_unmap(region->reserved);
    bv_os_close(region->descriptor);
    region->allocator.release(region->allocator.user, region);
    errno = cause;
}

void *bevel_region_data(const bevel_region *region) { return region ? region->pages.begin : NULL; }
int64_t bevel_region_bytes(const bevel_region *region) { return region ? region->bytes : 0; }
int bevel_region_descriptor(const bevel_region *region) { return region ? region->descriptor : -1; }

bevel_status bevel_region_flush(bevel_context *context, const bevel_region *region) {
    BV_CALL(context);
    BV_TRY(bv_require(context, region, "region"));
    if (region->descriptor == BV_NO_DESCRIPTOR)
        return BEVEL_OK;
    return bv_check_os(context, bv_os_flush_pages(region->pages, region->descriptor),
                       "write the region to its file", NULL);
}
