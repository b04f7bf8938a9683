/* What /proc and /sys say of the limits on processors and memory, and of huge pages. */
#include "os/linux/limits.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "os/pages.h"

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    const bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
    return fits ? fopen(path, "re") : NULL;
}

/* Reads the first two numbers of a file. Those that are missing, or words such as "max", give -1.
 */
static void read_numbers(const char *folder, const char *name, int64_t numbers[2]) {
    char line[64] = "";
    FILE *file = open_in(folder, name);
    if (file) {
        if (!fgets(line, sizeof line, file))
            line[0] = '\0';
        fclose(file);
    }
    char *rest = line;
    for (int i = 0; i < 2; i++) {
        const char *start = rest;
        numbers[i] = strtoll(start, &rest, 10);
        numbers[i] = rest == start ? -1 : numbers[i];
    }
}

static int64_t read_number(const char *folder, const char *name) {
    int64_t numbers[2];
    read_numbers(folder, name, numbers);
    return numbers[0];
}

/* Adds up the numbers that follow the words `keys`, which end with NULL. -1 if none is there. */
static int64_t sum_fields(const char *folder, const char *name, const char *const *keys) {
    FILE *file = open_in(folder, name);
    int64_t sum = -1;
    char line[256];
    while (file && fgets(line, sizeof line, file))
        for (const char *const *key = keys; *key; key++) {
            const char *found = strstr(line, *key);
            if (found && (found == line || found[-1] == ' '))
                sum = MAX(sum, 0) + strtoll(found + strlen(*key), NULL, 10);
        }
    if (file)
        fclose(file);
    return sum;
}

static int64_t quota_of(const char *folder) {
    int64_t limit[2];
    read_numbers(folder, "cpu.max", limit); /* version 2: the quota, then the period */
    if (limit[0] <= 0) {
        limit[0] = read_number(folder, "cpu.cfs_quota_us");
        limit[1] = read_number(folder, "cpu.cfs_period_us");
    }
    return limit[0] > 0 && limit[1] > 0 ? (limit[0] - 1) / limit[1] + 1 : INT_MAX;
}

/* The group's limit less its use. Cached files do not count as use, since they give way. */
static int64_t memory_left_in(const char *folder) {
    static const char *const cache_v2[] = {"active_file ", "inactive_file ", NULL};
    static const char *const cache_v1[] = {"total_active_file ", "total_inactive_file ", NULL};
    /* Past memory.high a process is not killed, but without swap it all but stops. */
    static const char *const limits[] = {"memory.max", "memory.high", "memory.limit_in_bytes",
                                         NULL};
    int64_t limit = INT64_MAX;
    for (int i = 0; limits[i]; i++) {
        const int64_t bytes = read_number(folder, limits[i]);
        limit = bytes < 0 ? limit : MIN(limit, bytes);
    }
    if (limit > INT64_MAX / 2) /* version 1 has no word for "none" */
        return INT64_MAX;
    const int64_t current = read_number(folder, "memory.current");
    const int64_t used = current >= 0 ? current : read_number(folder, "memory.usage_in_bytes");
    const int64_t cached = sum_fields(folder, "memory.stat", current >= 0 ? cache_v2 : cache_v1);
    return MIN(MAX(limit - used + MAX(cached, 0), 0), limit);
}

static int64_t tightest_cgroup_limit(const char *membership, const char *mount,
                                     const char *controller,
                                     int64_t (*limit_of)(const char *folder)) {
    FILE *file = fopen(membership, "re");
    if (!file)
        return INT64_MAX;
    int64_t tightest = INT64_MAX;
    char line[PATH_MAX], folder[2 * PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* "id:controllers:path" */
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path)
            continue;
        *path++ = '\0';
        if (*controllers && !strstr(controllers, controller))
            continue;
        /* Up to the root, which is also where a container sees its own group. */
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, path);
            const int64_t limit = limit_of(folder);
            tightest = MIN(tightest, limit);
        }
    }
    fclose(file);
    return tightest;
}

int bv_linux_cgroup_cpus(const char *membership, const char *mount) {
    const int64_t quota = tightest_cgroup_limit(membership, mount, "cpu", quota_of);
    return (int)MIN(quota, INT_MAX);
}

int64_t bv_linux_cgroup_memory(const char *membership, const char *mount) {
    return tightest_cgroup_limit(membership, mount, "memory", memory_left_in);
}

static int64_t meminfo_bytes(const char *folder, const char *const *keys) {
    const int64_t kilobytes = sum_fields(folder, "meminfo", keys);
    return kilobytes < 0 || kilobytes > INT64_MAX / 1024 ? INT64_MAX : kilobytes * 1024;
}

int64_t bv_linux_machine_memory(const char *proc) {
    return meminfo_bytes(proc, (const char *[]){"MemAvailable:", NULL});
}

int64_t bv_linux_node_memory(const char *nodes, int node) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/node%d", nodes, node);
    return meminfo_bytes(folder, (const char *[]){"MemFree:", "Active(file):", "Inactive(file):",
                                                  "SReclaimable:", NULL});
}

int64_t bv_os_machine_memory(void) { return bv_linux_machine_memory("/proc"); }

int64_t bv_os_container_memory(void) {
    return bv_linux_cgroup_memory("/proc/self/cgroup", "/sys/fs/cgroup");
}

int64_t bv_os_node_memory(int node) {
    return bv_linux_node_memory("/sys/devices/system/node", node);
}

static int64_t huge_page_size;

static void read_huge_page_size(void) {
    const int64_t size = read_number("/sys/kernel/mm/transparent_hugepage", "hpage_pmd_size");
    huge_page_size = MAX(size, 0);
}

int64_t bv_os_huge_page_size(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_huge_page_size);
    return huge_page_size;
}
