/* Which pages are in RAM, huge or locked. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/files.h"
#include "os/pages.h"

static bool starts_with(const char *line, const char *word) {
    return strncmp(line, word, strlen(word)) == 0;
}

/* ---- /proc/self/maps and smaps ---- */

typedef struct mapping_reader {
    FILE *file;
    bv_pages wanted;
    bv_pages overlap; /* of those with the mapping that `line` describes */
    double share;     /* of that mapping which the overlap is */
    char line[PATH_MAX + 256];
} mapping_reader;

/* Moves to the next line about a mapping that overlaps the wanted pages. */
static bool next_line(mapping_reader *r) {
    const uintptr_t first = (uintptr_t)r->wanted.begin, last = first + r->wanted.bytes;
    while (fgets(r->line, sizeof r->line, r->file)) {
        char *rest = strchr(r->line, '\n');
        if (rest)
            *rest = '\0';
        else if (fscanf(r->file, "%*[^\n]") == EOF) /* the rest of a long path */
            break;
        const uintptr_t begin = strtoull(r->line, &rest, 16);
        if (*rest == '-') { /* "begin-end permissions offset device inode path" */
            if (begin >= last)
                break;
            const uintptr_t end = strtoull(rest + 1, NULL, 16), from = MAX(begin, first);
            r->overlap = (bv_pages){r->wanted.begin + (from - first),
                                    end > from ? (int64_t)(MIN(end, last) - from) : 0};
            r->share = (double)r->overlap.bytes / (double)(end - begin);
        }
        if (r->overlap.bytes > 0)
            return true;
    }
    return false;
}

static bv_error finish(const mapping_reader *r) {
    const bv_error error = ferror(r->file) ? errno : 0;
    fclose(r->file);
    return error;
}

/* The pages' share of some fields of smaps, which end with NULL, and their locked bytes. */
static bv_error sum_fields(bv_pages pages, const char *const *fields, double *sum, double *locked) {
    mapping_reader r = {.file = fopen("/proc/self/smaps", "re"), .wanted = pages};
    *sum = *locked = 0;
    if (!r.file)
        return errno;
    while (next_line(&r)) {
        if (starts_with(r.line, "VmFlags:") && strstr(r.line, " lo"))
            *locked += (double)r.overlap.bytes;
        for (const char *const *field = fields; *field; field++)
            if (starts_with(r.line, *field))
                *sum += (double)strtoll(r.line + strlen(*field), NULL, 10) * 1024 * r.share;
    }
    return finish(&r);
}

bv_error bv_os_huge_and_locked_bytes(bv_pages pages, double *huge, double *locked) {
    static const char *const fields[] = {"AnonHugePages:",  "ShmemPmdMapped:",  "FilePmdMapped:",
                                         "Shared_Hugetlb:", "Private_Hugetlb:", NULL};
    return sum_fields(pages, fields, huge, locked);
}

/* ---- Residency ---- */

static bv_error count_cached(bv_pages pages, int64_t *bytes) {
    unsigned char flags[8192];
    const int64_t page = bv_os_page_size(), step = sizeof flags * BV_SMALLEST_PAGE;
    *bytes = 0;
    for (int64_t done = 0; done < pages.bytes; done += step) {
        const int64_t length = MIN(step, pages.bytes - done), count = length / page;
        if (mincore(pages.begin + done, length, flags) != 0)
            return errno;
        int64_t resident = 0;
        for (int64_t i = 0; i < count; i++)
            resident += flags[i] & 1;
        *bytes += resident * page;
    }
    return 0;
}

/* From the page tables. A process that has changed its user may not open pagemap, and gets the
 * mapping's average. */
static bv_error count_mapped(bv_pages pages, int64_t *bytes) {
    enum { ENTRIES = 1024, PRESENT_BIT = 63 };
    int pagemap;
    if (bv_os_open_to_read("/proc/self/pagemap", &pagemap)) {
        double resident, locked;
        const bv_error error =
            sum_fields(pages, (const char *[]){"Rss:", NULL}, &resident, &locked);
        *bytes = (int64_t)(resident + 0.5);
        return error;
    }
    uint64_t entries[ENTRIES];
    const int64_t page = bv_os_page_size(), size = sizeof *entries;
    const int64_t first = (int64_t)((uintptr_t)pages.begin / page),
                  end = first + pages.bytes / page;
    bv_error error = 0;
    *bytes = 0;
    for (int64_t at = first; at < end && !error; at += ENTRIES) {
        const int64_t count = MIN(ENTRIES, end - at);
        error = bv_os_read(pagemap, at * size, count * size, entries);
        for (int64_t i = 0; i < count && !error; i++)
            *bytes += (int64_t)(entries[i] >> PRESENT_BIT) * page;
    }
    bv_os_close(pagemap);
    return error == BV_END_OF_FILE ? EIO : error;
}

/* mincore claims every page of a file that the process neither owns nor may write, so that the page
 * cache is no side channel. A file that has lost its name may be such a one. */
static bool hides_its_cache(const char *line) {
    const char *path = strchr(line, '/');
    if (!path || starts_with(path, "/memfd:") || starts_with(path, "/dev/zero") ||
        starts_with(path, "/SYSV"))
        return false;
    struct stat file;
    return stat(path, &file) != 0 ||
           (file.st_uid != geteuid() && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) != 0);
}

bv_error bv_os_resident_bytes(bv_pages pages, int64_t *bytes) {
    bv_error error = count_cached(pages, bytes);
    mapping_reader r = {.wanted = pages};
    if (error || *bytes < pages.bytes || !(r.file = fopen("/proc/self/maps", "re")))
        return error;
    while (!error && next_line(&r)) {
        int64_t mapped = r.overlap.bytes;
        if (hides_its_cache(r.line))
            error = count_mapped(r.overlap, &mapped);
        *bytes -= r.overlap.bytes - mapped;
    }
    const bv_error closing = finish(&r);
    return error ? error : closing;
}
