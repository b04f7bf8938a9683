/* The run-time compiler is the host's C++ compiler, and a module is a shared library. Each program
 * is left in the folder DOUBLE_PROGRAMS, for the vendors' real compilers to try. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernel.h"
#include "machine.h"

typedef struct image_header {
    char magic[8];
    size_t bytes;
    char target[64];
} image_header;

static const char magic[8] = "double";

struct program {
    char *text, *log, *image;
    size_t image_bytes;
};

int create_program(program **made, const char *text) {
    *made = calloc(1, sizeof **made);
    (*made)->text = strdup(text);
    double_controls.programs++;
    return 0;
}

int destroy_program(program **p) {
    free((*p)->text);
    free((*p)->log);
    free((*p)->image);
    free(*p);
    *p = NULL;
    double_controls.programs--;
    return 0;
}

/* After `lead` bytes of room, and with a NUL at the end. */
static char *read_file(const char *path, size_t lead, size_t *bytes) {
    struct stat status;
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &status) != 0)
        violation("the compiler left no file");
    char *contents = calloc(lead + status.st_size + 1, 1);
    *bytes = lead + fread(contents + lead, 1, status.st_size, file);
    fclose(file);
    return contents;
}

static void write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    if (!file || fputs(text, file) < 0 || fclose(file) != 0)
        violation("cannot write to DOUBLE_PROGRAMS");
}

static bool run_compiler(const char *source, const char *library, const char *log) {
    char define[PATH_MAX + 32];
    snprintf(define, sizeof define, "-DPROGRAM=\"%s\"", source);
    const char *const words[] = {"g++",
                                 "-std=c++17",
                                 "-O1",
                                 "-w",
                                 "-shared",
                                 "-fPIC",
                                 "-nostdinc",
                                 "-fno-exceptions",
                                 "-ffp-contract=off",
                                 "-fno-strict-aliasing",
                                 "-fsanitize=alignment,bounds",
                                 "-fsanitize-undefined-trap-on-error",
                                 vendor_macro,
                                 define,
                                 PROGRAM_CPP,
                                 "-o",
                                 library,
                                 NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC,
                                     0600);
    pid_t child;
    int status = 1;
    if (posix_spawnp(&child, words[0], &actions, NULL, (char *const *)words, environ) == 0)
        waitpid(child, &status, 0);
    posix_spawn_file_actions_destroy(&actions);
    return status == 0;
}

const char *target_among(int count, const char *const *options) {
    static const char prefix[] = "--gpu-architecture=";
    for (int i = 0; i < count; i++)
        if (strncmp(options[i], prefix, strlen(prefix)) == 0)
            return options[i] + strlen(prefix);
    return NULL;
}

bool is_ptx(const program *p) {
    return p->image && strncmp(((image_header *)p->image)->target, "compute_", 8) == 0;
}

int compile_program(program *p, int count, const char *const *options) {
    uint64_t hash = 0;
    for (const char *letter = p->text; *letter; letter++)
        hash = (hash + (unsigned char)*letter) * 0x9e3779b97f4a7c15 >> 1;
    const char *folder = getenv("DOUBLE_PROGRAMS"), *endings[] = {"cu", "so", "log", "options"};
    if (!folder)
        violation("DOUBLE_PROGRAMS names no folder");
    char paths[4][PATH_MAX], listed[512] = "";
    for (int i = 0; i < 4; i++)
        snprintf(paths[i], PATH_MAX, "%s/%016lx.%s", folder, (unsigned long)hash, endings[i]);
    for (int i = 0; i < count; i++)
        snprintf(listed + strlen(listed), sizeof listed - strlen(listed), "%s\n", options[i]);
    write_file(paths[0], p->text);
    write_file(paths[3], listed);
    double_controls.compilations++;
    if (access(paths[1], R_OK) != 0 && !run_compiler(paths[0], paths[1], paths[2])) {
        p->log = read_file(paths[2], 0, &(size_t){0});
        return COMPILATION_FAILED;
    }
    p->image = read_file(paths[1], sizeof(image_header), &p->image_bytes);
    image_header header = {.bytes = p->image_bytes - sizeof header};
    memcpy(header.magic, magic, sizeof magic);
    snprintf(header.target, sizeof header.target, "%s", target_among(count, options));
    memcpy(double_controls.last_target, header.target, sizeof header.target);
    memcpy(p->image, &header, sizeof header);
    return 0;
}

static int hand_over(const char *from, size_t count, size_t *size, char *bytes) {
    if (size)
        *size = count;
    if (bytes)
        memcpy(bytes, from, count);
    return 0;
}

int program_log(const program *p, size_t *size, char *bytes) {
    const char *log = p->log ? p->log : "";
    return hand_over(log, strlen(log) + 1, size, bytes);
}

int program_binary(const program *p, size_t *size, char *bytes) {
    return p->image ? hand_over(p->image, p->image_bytes, size, bytes) : INVALID_VALUE;
}

int load_module(module **loaded, const void *image) {
    const image_header *header = image;
    if (current_device() < 0 || memcmp(header->magic, magic, sizeof magic) != 0 ||
        !can_load(header->target))
        return current_device() < 0 ? INVALID_CONTEXT : INVALID_IMAGE;
    char path[64];
    module m = {.device = current_device(), .descriptor = memfd_create("module", MFD_CLOEXEC)};
    snprintf(path, sizeof path, "/proc/self/fd/%d", m.descriptor);
    if (write(m.descriptor, header + 1, header->bytes) != (ssize_t)header->bytes ||
        !(m.library = dlopen(path, RTLD_NOW)) || !(m.kernel = dlsym(m.library, "double_kernel")))
        violation("a module does not load");
    *loaded = malloc(sizeof m);
    **loaded = m;
    double_controls.modules++;
    return 0;
}

int unload_module(module *m) {
    dlclose(m->library);
    close(m->descriptor);
    free(m);
    double_controls.modules--;
    return 0;
}

int find_function(void **function, module *m, const char *name) {
    *function = m;
    return dlsym(m->library, name) ? 0 : NOT_FOUND;
}

int function_threads(const module *m) {
    const int for_registers = double_controls.limits[m->device].kernel_threads;
    return m->kernel->launch_bound < for_registers ? m->kernel->launch_bound : for_registers;
}

static int declared_bytes(const module *m) {
    return (int)(m->kernel->shared_end - m->kernel->shared_begin);
}

int function_dynamic_bytes(const module *m) {
    return declared_bytes(m) > double_controls.limits[m->device].local_bytes ? declared_bytes(m)
                                                                             : 0;
}

int function_local_bytes(const module *m) { return declared_bytes(m) - function_dynamic_bytes(m); }
