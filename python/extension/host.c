#include "host.h"

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

/* Unlike a TLS callback, this one runs outside the loader's lock, so it can wait for workers. */
static DWORD key;

bool host_setup(void (*end_thread)(void *value), void (*in_child)(void)) {
    return (key = FlsAlloc(end_thread)) != FLS_OUT_OF_INDEXES;
}

void *thread_value(void) { return FlsGetValue(key); }
bool set_thread_value(void *value) { return FlsSetValue(key, value); }

int64_t milliseconds_now(void) { return (int64_t)GetTickCount64(); }

#else

#include <pthread.h>
#include <time.h>

static pthread_key_t key;

bool host_setup(void (*end_thread)(void *value), void (*in_child)(void)) {
    return pthread_key_create(&key, end_thread) == 0 && pthread_atfork(NULL, NULL, in_child) == 0;
}

void *thread_value(void) { return pthread_getspecific(key); }
bool set_thread_value(void *value) { return pthread_setspecific(key, value) == 0; }

int64_t milliseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

#endif

#ifdef __linux__

#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>

void *loaded_torch(void) { return dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD); }

bool torch_find(void *torch, const char *symbol, void *function) {
    void *address = dlsym(torch, symbol);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

void wish_for_huge_pages(void *start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

#else

void *loaded_torch(void) { return NULL; }
bool torch_find(void *torch, const char *symbol, void *function) { return false; }
void wish_for_huge_pages(void *start, size_t bytes) {}

#endif
