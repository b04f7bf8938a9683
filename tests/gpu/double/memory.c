#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "machine.h"

/* Fresh memory is NaN, and so is the gap between its end and the guard page. */
enum { ALIGNMENT = 256, POISON = 0xff };

typedef struct allocation {
    struct allocation *next;
    memory_kind kind;
    int device;
    char *address, *host;
    size_t bytes;
    char *pages; /* between two guard pages; NULL where the device uses the host's */
    size_t page_bytes;
} allocation;

static allocation *allocations;
static size_t used[DEVICE_COUNT];

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static allocation *add(memory_kind kind, size_t bytes, char *host) {
    allocation *a = malloc(sizeof *a);
    *a = (allocation){allocations, kind, current_device(), host, host, bytes, NULL, 0};
    allocations = a;
    double_controls.allocations++;
    if (host && !maps_elsewhere)
        return a;
    const size_t page = getpagesize();
    a->page_bytes = round_up(bytes, page);
    a->pages = (char *)mmap(NULL, a->page_bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS,
                            -1, 0) +
               page;
    a->address = a->pages + a->page_bytes - round_up(bytes, ALIGNMENT);
    mprotect(a->pages, a->page_bytes, PROT_READ | PROT_WRITE);
    memset(a->pages, POISON, a->page_bytes);
    if (kind != MANAGED)
        mprotect(a->pages, a->page_bytes, PROT_NONE);
    return a;
}

int allocate(void **address, size_t bytes, memory_kind kind) {
    const int device = current_device();
    if (device < 0 || bytes == 0)
        return device < 0 ? INVALID_CONTEXT : INVALID_VALUE;
    if (check_capture_mode())
        return CAPTURE_UNSUPPORTED;
    if (bytes > double_controls.limits[device].memory - used[device]) {
        if (kind == MANAGED)
            violation("more managed memory than the card has free");
        return OUT_OF_MEMORY;
    }
    used[device] += bytes;
    *address = add(kind, bytes, NULL)->address;
    return 0;
}

int map_host(void *host, size_t bytes) {
    const size_t page = getpagesize();
    if (current_device() < 0 || bytes == 0 || (uintptr_t)host % page)
        return current_device() < 0 ? INVALID_CONTEXT : INVALID_VALUE;
    if (check_capture_mode())
        return CAPTURE_UNSUPPORTED;
    unsigned char resident;
    for (size_t at = 0; at < bytes; at += page)
        if (mincore((char *)host + at, 1, &resident) != 0 || !(resident & 1))
            violation("a page would fault under the driver's lock");
    add(MAPPED, bytes, host);
    return 0;
}

static allocation **find(const void *address, bool mapped) {
    allocation **link = &allocations;
    while (*link && (((*link)->kind == MAPPED) != mapped ||
                     (mapped ? (*link)->host : (*link)->address) != address))
        link = &(*link)->next;
    return link;
}

int mapped_address(void **address, const void *host) {
    const allocation *a = *find(host, true);
    *address = a ? a->address : NULL;
    return a ? 0 : INVALID_VALUE;
}

int release(const void *address, bool mapped) {
    allocation **link = find(address, mapped), *a = *link;
    if (!a || a->device != current_device())
        return a ? INVALID_CONTEXT : INVALID_VALUE;
    if (!is_idle(a->device))
        violation("memory was released while work was pending");
    if (a->pages) {
        mprotect(a->pages, a->page_bytes, PROT_READ);
        for (const char *at = a->pages; at < a->pages + a->page_bytes; at++) {
            at += at == a->address ? a->bytes : 0;
            if (at < a->pages + a->page_bytes && (unsigned char)*at != POISON)
                violation("a kernel wrote outside its memory");
        }
        munmap(a->pages - getpagesize(), a->page_bytes + 2 * (size_t)getpagesize());
    }
    used[a->device] -= mapped ? 0 : a->bytes;
    double_controls.allocations--;
    *link = a->next;
    free(a);
    return 0;
}

int memory_info(size_t *free_bytes, size_t *total) {
    if (current_device() < 0)
        return INVALID_CONTEXT;
    *total = double_controls.limits[current_device()].memory;
    *free_bytes = *total - used[current_device()];
    return 0;
}

static const allocation *holder_of(const void *address, size_t bytes) {
    for (const allocation *a = allocations; a; a = a->next) {
        const size_t offset = (uintptr_t)address - (uintptr_t)a->address;
        if (a->device == current_device() && offset < a->bytes && bytes <= a->bytes - offset)
            return a;
    }
    return NULL;
}

bool is_on_device(const void *address, size_t bytes) { return holder_of(address, bytes) != NULL; }

int note_managed(const void *address, size_t bytes, int advice, int place) {
    const allocation *a = holder_of(address, bytes);
    if (!a || a->kind != MANAGED || bytes == 0 || place < -1 || place >= DEVICE_COUNT)
        return INVALID_VALUE;
    double_controls.last_advice = advice;
    double_controls.last_place = place;
    double_controls.last_bytes = (int64_t)bytes;
    return 0;
}

void open_memory(int device, bool open) {
    for (const allocation *a = allocations; a; a = a->next) {
        if (a->device != device || a->kind == MANAGED || !a->pages)
            continue;
        if (a->host && !open)
            memcpy(a->host, a->address, a->bytes);
        mprotect(a->pages, a->page_bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE);
        if (a->host && open)
            memcpy(a->address, a->host, a->bytes);
    }
}
