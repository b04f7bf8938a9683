/* Copies between layouts, regions, and the writer of files. */
#include "case.h"
#include "system.h"

static void copy(trial *t) {
    const bevel_dtype type = any_type(t);
    const bevel_shape shape = one_in(t, 3) ? any_shape(t, 7, 7) : any_shape(t, 0, 6);
    t->scattered = true;
    const bevel_tensor *from = input(t, type, shape, 0, 127), *to = output(t, type, shape);
    RUN(t, bevel_copy(t->context, from, to));
    define_as(t, to, from);
}

/* Locking and NUMA count as spoiled, since a machine may not allow them. */
static const bevel_region_options *region_options(trial *t, bool may_share) {
    bevel_region_options options = bevel_region_defaults();
    options.pages = integer32(t, between(t, 0, BEVEL_PAGES_HUGE));
    options.prefault = one_in(t, 2);
    options.pin = spoils(t);
    options.exclude_from_forks = one_in(t, 4);
#ifdef __linux__
    options.exclude_from_dumps = one_in(t, 4);
#endif
    if (spoils(t)) {
        const int32_t nodes[] = {integer32(t, 0), integer32(t, 0)};
        options.numa = integer32(t, between(t, BEVEL_NUMA_INTERLEAVE, BEVEL_NUMA_BIND));
        options.nodes = pointer(t, keep(t, nodes, sizeof nodes));
        options.node_count = (int32_t)between(t, -1, 2);
    }
    options.shared = may_share ? one_in(t, 3) : spoils(t);
    return sized(t, &options);
}

static void use_region(trial *t, bevel_region *region) {
    char *data = bevel_region_data(region);
    const int64_t bytes = bevel_region_bytes(region);
    if (bytes > 0)
        note(t, data[0]++ + data[bytes - 1]);
    accepted(t, bevel_region_flush(t->context, region));
    bevel_region_destroy(region);
}

static void regions(trial *t) {
    const int64_t bytes = between(t, 1, one_in(t, 64) ? 9 << 20 : 20000);
    bevel_region *region = NULL;
    const int64_t asked = spoils(t) ? ONE_OF(t, 0, -1, INT64_MIN, INT64_MAX) : bytes;
    if (one_in(t, 2)) {
        accepted(t, bevel_region_create(t->context, asked, region_options(t, true),
                                        pointer(t, &region)));
        use_region(t, region);
        return;
    }
    const char *path = temporary_path(t);
    const int descriptor = open_descriptor(path, spoils(t) ? 100 : bytes);
    EXPECT(t, descriptor >= 0);
    accepted(t, one_in(t, 2) ? bevel_region_map_file(t->context, pointer(t, path), asked,
                                                     region_options(t, false), pointer(t, &region))
                             : bevel_region_attach(t->context, spoils(t) ? -1 : descriptor, asked,
                                                   region_options(t, false), pointer(t, &region)));
    close_descriptor(descriptor);
    use_region(t, region);
}

static void pages(trial *t) {
    const bevel_tensor *x = input(t, any_type(t), any_shape(t, 0, 4), 0, 127);
    double share = 0;
    accepted(t, bevel_prefault(t->context, x, one_in(t, 2)));
    accepted(t, bevel_residency(t->context, x, pointer(t, &share)));
    EXPECT(t, share >= 0 && share <= 1);
    bevel_memory_shares shares;
    if (one_in(t, 16))
        accepted(t, bevel_memory_report(t->context, x, pointer(t, &shares)));
}

static const char *any_text(trial *t, const char *valid) {
    char *text = keep(t, valid, strlen(valid) + 1);
    if (spoils(t))
        text[between(t, 0, (int64_t)strlen(valid) - 1)] = (char)between(t, 0, 255);
    return pointer(t, text);
}

static void save_and_open(trial *t) {
    const char *path = temporary_path(t);
    const bevel_shape shape = any_shape(t, 0, 4);
    const bevel_dtype type = any_type(t);
    const bevel_named_tensor tensors[] = {
        {any_text(t, "a\"\xc3\xa9"), by_value(input(t, type, shape, 0, 127))},
        {any_text(t, "b\n"), by_value(floats(t, SHAPE(extent(t, 20))))}};
    const bevel_metadata metadata = {any_text(t, "key"), any_text(t, "\xf0\x9f\x98\x80\\")};
    const bool exists =
        one_in(t, 3) && accepted(t, bevel_file_save(t->context, path, tensors + 1, 1, NULL, 0));
    const bool saved = accepted(t, (one_in(t, 2) ? bevel_file_replace : bevel_file_save)(
                                       t->context, pointer(t, path), pointer(t, tensors),
                                       length_of(t, 2), pointer(t, &metadata), between(t, 0, 1)));
    FILE *stream = fopen(path, "rb");
    EXPECT(t, (saved || exists) == (stream != NULL));
    if (stream) { /* every tier must write the same checksums */
        for (int byte; is_sound(t) && (byte = getc(stream)) != EOF;)
            note(t, byte);
        fclose(stream);
    }
    bevel_file_options options = bevel_file_defaults();
    options.mode = integer32(t, between(t, 0, BEVEL_FILE_AUTO));
    options.verify = integer32(t, between(t, 0, BEVEL_VERIFY_NEVER));
    options.memory = one_in(t, 2) ? region_options(t, false) : NULL;
    bevel_file *file = NULL;
    accepted(t, bevel_file_open(t->context, path, sized(t, &options), pointer(t, &file)));
    accepted(t, bevel_file_verify(t->context, file, one_in(t, 2) ? tensors[0].name : NULL));
    accepted(
        t, bevel_copy(t->context, bevel_file_find(file, tensors[0].name), output(t, type, shape)));
    bevel_file_close(file);
}

const operator_case memory_cases[] = {
    {"copy", copy, 13, 24},
    {"regions", regions},
    {"pages", pages},
    {"files", save_and_open, 4, .large = "shape=20011"},
    {0},
};
