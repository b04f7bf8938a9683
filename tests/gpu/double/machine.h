/* The GPU behind both doubles. It is as strict as the vendors' documents allow: device memory
 * faults when the host touches it, and enqueued work runs only once something waits for it. What a
 * driver would refuse gets its error code; what a driver would silently get wrong aborts. */
#ifndef DOUBLE_MACHINE_H
#define DOUBLE_MACHINE_H

#include <stdbool.h>
#include <stddef.h>

#include "controls.h"

/* The codes that CUDA and HIP share. */
enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    OUT_OF_RESOURCES = 701,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_ISOLATION = 905,
    COMPILATION_FAILED = 6,
};

extern controls double_controls;

/* Each vendor's file defines these. */
extern const int wave_width;
extern const size_t most_parameter_bytes;
extern const bool maps_elsewhere; /* whether mapped memory has another address on the device */
extern const char vendor_macro[];
bool can_load(const char *target); /* on the current device */
int current_device(void);          /* -1 for none */

__attribute__((noreturn)) void violation(const char *what);

/* Returns from a vendor's function with the code of `work`, or with an injected failure. */
#define SERVE(work)                                                                                \
    return enter_call(__func__) ? leave_call(double_controls.failure) : leave_call(work)
bool enter_call(const char *name);
int leave_call(int code);

int initialize(unsigned flags);
int check_device(int device);
const char *describe_error(int code);

/* ---- memory.c ---- */

typedef enum memory_kind { ON_DEVICE, MANAGED, MAPPED } memory_kind;

int allocate(void **address, size_t bytes, memory_kind kind);
int map_host(void *host, size_t bytes);
int mapped_address(void **address, const void *host);
int release(const void *address, bool mapped);
int memory_info(size_t *free_bytes, size_t *total);
int note_managed(const void *address, size_t bytes, int advice, int place);
bool is_on_device(const void *address, size_t bytes);
/* Lets this process touch a device's memory, or stops that. */
void open_memory(int device, bool open);

/* ---- streams.c ---- */

int upload(void *to, const void *from, size_t bytes, void *stream);
int download(void *to, const void *from, size_t bytes, void *stream);
int copy_on_device(void *to, const void *from, size_t bytes, void *stream);
int fill(void *address, int value, size_t bytes, void *stream);
int launch(void *function, const unsigned grid[3], const unsigned block[3], unsigned shared,
           void *stream, const void *packed, size_t size);
int wait_for_stream(void *stream);
int wait_for_device(void);
bool is_idle(int device);
int capture_status(void *stream, int *status);
int exchange_capture_mode(int *mode);
/* For a call that is "potentially unsafe" during a capture. */
int check_capture_mode(void);
int create_event(void **handle);
int record_event(void *handle, void *stream);
int await_event(void *stream, void *handle);
int destroy_event(void *handle);

/* ---- modules.c ---- */

typedef struct program program;

int create_program(program **made, const char *text);
/* The value of --gpu-architecture, or NULL. */
const char *target_among(int count, const char *const *options);
int compile_program(program *p, int count, const char *const *options);
/* Either of `size` and `bytes` may be NULL. */
int program_log(const program *p, size_t *size, char *bytes);
int program_binary(const program *p, size_t *size, char *bytes);
int destroy_program(program **p);

typedef struct module {
    void *library;
    int device, descriptor;
    int allowed_dynamic_bytes;
    const struct kernel *kernel;
} module;

int load_module(module **loaded, const void *image);
int unload_module(module *m);
int find_function(void **function, module *m, const char *name);
int function_threads(const module *m);
/* A program for the host declares all its local memory. What a device would not take so is dynamic.
 */
int function_local_bytes(const module *m);
int function_dynamic_bytes(const module *m);
bool is_ptx(const program *p);

/* ---- threads.c ---- */

void run_grid(const struct kernel *kernel, unsigned groups, unsigned threads, const char *packed);

#endif
