/* A context for each Python thread, so that callers never wait for each other. The GIL guards the
 * settings. */
#include "extension.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"

typedef struct thread_state {
    bevel_context *context;
    unsigned settings_version;
    bool in_torch_kernel; /* which cannot pass a Python exception on */
    int64_t next_poll;    /* in milliseconds */
} thread_state;

static struct {
    atomic_uint version; /* which torch's kernels read without the GIL */
    int32_t threads;
    char *isa;
} settings;

static PyObject *watch_name;

/* torch's workers spin after each of its operators, so ours would fight them for the cores. */
static struct {
    atomic_bool sought;
    bool forked; /* OpenMP hangs in a forked child whose parent used it */
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, bevel_range_function body,
                            void *argument);
    int32_t (*get_threads)(uint32_t *threads);
    /* Under OMP_PROC_BIND, loading torch confines a thread to one core, and with it any that we
     * would start. Then these are the process's cores, which only torch's threads reach. */
    int bound_cores;
} torch;

static void note_fork(void) { torch.forked = true; }

/* torch exports these from version 2.10. */
static void seek_torch(void) {
    void *library = loaded_torch();
    int (*binding)(void), (*cores)(void);
    if (library && torch_find(library, "torch_parallel_for", &torch.parallel_for) &&
        torch_find(library, "torch_get_num_threads", &torch.get_threads) &&
        torch_find(library, "omp_get_proc_bind", &binding) && binding() &&
        torch_find(library, "omp_get_num_procs", &cores))
        torch.bound_cores = cores() < BEVEL_MAX_THREADS ? cores() : BEVEL_MAX_THREADS;
}

static void run_here(void *user, int64_t count, bevel_range_function body, void *argument) {
    body(0, count, argument);
}

static void run_on_torch(void *user, int64_t count, bevel_range_function body, void *argument) {
    if (torch.parallel_for(0, count, 1, body, argument) != 0)
        run_here(user, count, body, argument); /* finished tasks are not run again */
}

static bevel_executor executor_for_torch(void) {
    if (!torch.sought) {
        seek_torch();
        torch.sought = true;
    }
    if (!torch.forked)
        return torch.parallel_for ? run_on_torch : NULL;
    uint32_t threads; /* a data loader's workers set one */
    const bool is_alone = torch.get_threads && torch.get_threads(&threads) == 0 && threads == 1;
    return is_alone || torch.bound_cores ? run_here : NULL;
}

bool call_back(bool (*function)(void *argument), void *argument) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    thread_state *state = thread_value();
    const thread_state busy = *state;
    state->context = NULL;
    const bool result = function(argument);
    bevel_context_destroy(state->context);
    *state = busy;
    PyGILState_Release(gil);
    return result;
}

static bool handler_raises(void *unused) { return PyErr_CheckSignals() != 0; }

/* Runs Python's signal handlers, and leaves their exception set. Taking the GIL may cost a switch
 * interval of 5 ms, so it is rationed. */
static bool check_signals(void *argument) {
    enum { POLL_MILLISECONDS = 50 };
    thread_state *state = argument;
    const int64_t now = milliseconds_now();
    if (state->in_torch_kernel || now < state->next_poll)
        return false;
    state->next_poll = now + POLL_MILLISECONDS;
    return call_back(handler_raises, NULL);
}

static void end_thread(void *argument) {
    thread_state *state = argument;
    bevel_context_destroy(state->context);
    free(state);
}

/* The key's destructor runs only after join() has returned, too late for whoever then looks for
 * the faults that the thread's kernels left. An interpreter that ends or forks also clears the
 * dictionaries of other threads. */
static void end_python_thread(PyObject *capsule) {
    thread_state *state = thread_value();
    if (state != PyCapsule_GetPointer(capsule, NULL))
        return;
    bevel_context *context = state->context;
    state->context = NULL;
    Py_BEGIN_ALLOW_THREADS
    bevel_context_destroy(context);
    Py_END_ALLOW_THREADS
}

bool end_context_with_thread(void) {
    PyObject *dictionary = PyThreadState_GetDict();
    if (!dictionary || PyDict_GetItemWithError(dictionary, watch_name))
        return true;
    PyObject *watch = PyCapsule_New(thread_value(), NULL, end_python_thread);
    const bool is_set = watch && PyDict_SetItem(dictionary, watch_name, watch) == 0;
    Py_XDECREF(watch);
    return is_set;
}

bool contexts_setup(void) {
    if ((watch_name = PyUnicode_InternFromString("bevel.context")) &&
        host_setup(end_thread, note_fork))
        return true;
    PyErr_NoMemory();
    return false;
}

/* Given the number, OSError picks its subclass. */
static void raise_os_error(int number, const char *message) {
    PyObject *arguments = Py_BuildValue("(iN)", number, PyUnicode_FromFormat("%s", message));
    if (arguments)
        PyErr_SetObject(PyExc_OSError, arguments);
    Py_XDECREF(arguments);
}

PyObject *exception_for(bevel_status status) {
    return status == BEVEL_ERROR_TYPE       ? PyExc_TypeError
           : status == BEVEL_ERROR_VALUE    ? PyExc_ValueError
           : status == BEVEL_ERROR_INDEX    ? PyExc_IndexError
           : status == BEVEL_ERROR_OVERFLOW ? PyExc_OverflowError
           : status == BEVEL_ERROR_MEMORY   ? PyExc_MemoryError
                                            : PyExc_RuntimeError;
}

void raise_status(bevel_status status, const bevel_context *context) {
    if (status == BEVEL_ERROR_INTERRUPTED) /* by a signal handler, whose exception is set */
        return;
    if (status == BEVEL_ERROR_OS) { /* taking the GIL back keeps errno */
        raise_os_error(errno, bevel_context_message(context));
        return;
    }
    /* Unlike PyErr_SetString, this tolerates text that is not UTF-8. */
    PyErr_Format(exception_for(status), "%s", bevel_context_message(context));
}

static bevel_context *create_context(int32_t threads, const char *isa) {
    bevel_context_options options = bevel_context_defaults();
    if (!torch.sought)
        seek_torch();
    const char *asked = getenv("BEVEL_NUM_THREADS");
    options.threads = threads || (asked && *asked) ? threads : torch.bound_cores;
    options.isa = isa;
    bevel_context *context;
    const bevel_status status = bevel_context_create(&options, &context);
    if (status != BEVEL_OK)
        raise_status(status, NULL);
    return context;
}

bevel_context *thread_context(bool on_torch) {
    thread_state *state = thread_value();
    if (!state && (!(state = calloc(1, sizeof *state)) || !set_thread_value(state))) {
        free(state);
        PyErr_NoMemory();
        return NULL;
    }
    if (!state->context || state->settings_version != settings.version) {
        /* What the old one's kernels skipped would otherwise go unreported. */
        const bevel_status status = state->context ? bevel_synchronize(state->context) : BEVEL_OK;
        if (status != BEVEL_OK)
            raise_status(status, state->context);
        bevel_context_destroy(state->context);
        state->context = status != BEVEL_OK ? NULL : create_context(settings.threads, settings.isa);
        state->settings_version = settings.version;
        bevel_context_set_interrupt(state->context, check_signals, state);
    }
    state->in_torch_kernel = false;
    bevel_context_set_executor(state->context,
                               on_torch || torch.bound_cores ? executor_for_torch() : NULL, NULL);
    return state->context;
}

bevel_context *torch_kernel_context(void) {
    thread_state *state = thread_value();
    if (state && state->context && state->settings_version == settings.version && torch.sought) {
        state->in_torch_kernel = true;
        bevel_context_set_executor(state->context, executor_for_torch(), NULL);
        return state->context;
    }
    const PyGILState_STATE gil = PyGILState_Ensure();
    bevel_context *context = thread_context(true);
    if (context)
        ((thread_state *)thread_value())->in_torch_kernel = true;
    else
        PyErr_WriteUnraisable(NULL);
    PyGILState_Release(gil);
    return context;
}

BINDING("None")
void py_set_num_threads(call *c, int64_t threads) {
    if (threads < 1 || threads > BEVEL_MAX_THREADS) {
        call_fail(c, PyExc_ValueError, "threads is %lld, expected 1 to %d", (long long)threads,
                  BEVEL_MAX_THREADS);
        return;
    }
    settings.threads = (int32_t)threads;
    settings.version++;
}

BINDING("None")
void py_set_isa(call *c, OPTIONAL const char *isa) {
    bevel_context *trial = create_context(1, isa);
    if ((c->failed = !trial))
        return;
    bevel_context_destroy(trial);
    char *copy = isa ? strdup(isa) : NULL;
    if (isa && !copy) {
        c->failed = !PyErr_NoMemory();
        return;
    }
    free(settings.isa);
    settings.isa = copy;
    settings.version++;
}

BINDING("None")
void py_trim(call *c) {
    const thread_state *state = thread_value();
    bevel_context_trim(state ? state->context : NULL);
}

/* The names that `name_of` lists, or only those of them that are tiers of `filter`. */
static PyObject *list_names(const char *(*name_of)(int32_t), const bevel_context *filter) {
    PyObject *list = PyList_New(0);
    for (int32_t i = 0; list && name_of(i); i++) {
        if (filter && !bevel_context_has_isa(filter, name_of(i)))
            continue;
        PyObject *name = PyUnicode_FromString(name_of(i));
        if (!name || PyList_Append(list, name) != 0)
            Py_CLEAR(list);
        Py_XDECREF(name);
    }
    return list;
}

BINDING("dict[str, Any]")
void py_info(call *c) {
    bevel_context *context = create_context(settings.threads, settings.isa);
    if ((c->failed = !context))
        return;
    call_add_value(
        c, "{ss ss sN sN si sn sn}", "version", bevel_version(), "isa", bevel_context_isa(context),
        "available_isas", list_names(bevel_isa_name, context), "features",
        list_names(bevel_cpu_feature, NULL), "threads", bevel_context_threads(context), "page_size",
        (Py_ssize_t)bevel_page_size(), "huge_page_size", (Py_ssize_t)bevel_huge_page_size());
    bevel_context_destroy(context);
}
