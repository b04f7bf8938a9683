/* The frame of a public call. It hands kernels dense, aligned, separate buffers of the type they
 * work in, and copies through scratch only where the caller's tensors are not that already.
 * A view that is on a GPU gets a buffer there, and its copies are enqueued. */
#ifndef BEVEL_CORE_CALL_H
#define BEVEL_CORE_CALL_H

#include "core/device.h"
#include "core/view.h"

enum { BV_MOST_OPERANDS = 64, BV_MOST_OUTPUTS = 8 };

typedef struct bv_call {
    bevel_context *context;
    struct bv_call *caller; /* the call that is making this one, if any */
    int64_t scratch_mark;
    bv_gpu_frame *gpu;  /* NULL on the CPU */
    const char *leader; /* the argument that chose the device; NULL if there is no choice */
    int borrowed_count, staged_count;
    struct bv_address_range {
        uintptr_t begin, end;
    } borrowed[BV_MOST_OPERANDS]; /* callers' memory that kernels use in place */
    struct bv_staged_output {
        bv_view buffer, destination;
    } staged[BV_MOST_OUTPUTS];
} bv_call;

/* Opens the frame of a public call, on the CPU, and refuses a NULL context. Every return closes it
 * and gives back its scratch, so any call may make any other. */
#define BV_CALL(context)                                                                           \
    BV_TRY(bv_require(NULL, context, "context"));                                                  \
    __attribute__((cleanup(bv_call_leave))) bv_call call_;                                         \
    bv_call_enter(context, &call_)

void bv_call_enter(bevel_context *context, bv_call *call);
void bv_call_leave(bv_call *call);

/* Copies staged outputs to the caller. A call that fails just returns. */
bevel_status bv_call_end(bevel_context *context);

/* The elements of `view` in C order, as `type`: bv_copy lists the conversions. `pointer` is the
 * address of any object pointer. */
bevel_status bv_read(bevel_context *context, const bv_view *view, bv_type type, void *pointer);

/* Checks that an argument is floats of that shape, and reads them as float32. */
bevel_status bv_read_floats(bevel_context *context, const bevel_tensor *tensor, const char *name,
                            int ndim, const int64_t *shape, const char *meaning,
                            const float **floats);

/* Refuses a view in which two elements may share memory. The calls that write do this. */
bevel_status bv_check_writable(bevel_context *context, const bv_view *view);

/* From the lowest address that a view reaches to just past the highest; {0, 0} if it is empty. */
struct bv_address_range bv_range_of(const bv_view *view);

/* Whether the spans of memory that two views reach have any byte in common. */
bool bv_overlap(const bv_view *a, const bv_view *b);

/* For an operator that changes `written` in place: if `input` may overlap it, it becomes a copy. */
bevel_status bv_set_apart(bevel_context *context, bv_view *input, const bv_view *written);

/* Notes that the operator reads `view` where it is, through its strides. */
void bv_read_in_place(bevel_context *context, const bv_view *view);

/* Likewise for an output. If it may overlap an input, `view` is changed to a dense buffer. */
bevel_status bv_write_in_place(bevel_context *context, bv_view *view);

/* A buffer for the elements of `view`, likewise. Call it after every bv_read. */
bevel_status bv_write(bevel_context *context, const bv_view *view, bv_type type, void *pointer);

/* Likewise, but never the caller's own memory: that is written only if the call succeeds. */
bevel_status bv_write_later(bevel_context *context, const bv_view *view, bv_type type,
                            void *pointer);

#endif
