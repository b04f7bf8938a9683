/* The tensors of a trial: their layouts, their memory, and what a call did to it. */
#include <inttypes.h>

#include "operand.h"
#include "system.h"

enum { MOST_FUZZED_ELEMENTS = 1 << 19, GUARDED_TENSORS = 32, COMMON_BUFFER_BYTES = 48 << 10 };

/* ---- Layouts ---- */

/* Sets the strides and the first element's place, and gives the number of bytes spanned. The stride
 * of dimension `repeating`, if there is one, may be 0. */
static int64_t lay_out(const trial *t, operand *o, uint64_t *dice, int64_t repeating) {
    const int ndim = o->shape.ndim, movable = o->role & WHOLE_ROWS ? ndim - 1 : ndim;
    const bool fixed = t->setting.plain || o->role & DENSE;
    const int64_t kind = fixed ? 0 : t->scattered ? roll(dice, 0, 7) : t->channels_last ? 3 : 0;
    const bool channels_last = kind == 3 || kind == 4, shuffled = kind >= 6;
    const bool ragged = kind == 5 || kind == 7;
    int order[BEVEL_MAX_DIMS] = {0};
    for (int d = 0; d < ndim; d++)
        order[d] = !channels_last || d == 0 || d >= movable ? d : d == movable - 1 ? 1 : d + 1;
    for (int d = movable - 1; d > 0; d--) {
        const bool transposed = !fixed && o->role & TRANSPOSED && d == ndim - 1;
        const int other = shuffled ? (int)roll(dice, 0, d) : d - transposed, moved = order[d];
        order[d] = order[other];
        order[other] = moved;
    }
    int64_t reach = 1;
    for (int place = ndim - 1; place >= 0; place--) {
        const int d = order[place];
        const uint64_t word = ragged && d < movable ? next_word(dice) : 0;
        const int64_t stride = d == repeating && !fixed ? 0 : reach + (word % 3 == 1);
        const int64_t steps = o->count > 0 ? o->shape.sizes[d] - 1 : 0;
        o->strides[d] = word % 4 == 1 ? -stride : stride;
        o->first += word % 4 == 1 ? stride * steps * (o->type.bits / 8) : 0;
        reach += stride * steps;
    }
    o->is_dense = true;
    for (int64_t d = ndim - 1, stride = 1; d >= 0 && o->count > 0; stride *= o->shape.sizes[d--])
        o->is_dense &= o->strides[d] == stride || o->shape.sizes[d] == 1;
    return o->count > 0 ? reach * (o->type.bits / 8) : 0;
}

/* Copies every element between two layouts of the operand's shape. NULL strides are dense. */
static void copy_elements(const operand *o, char *to, const int64_t *to_strides, const char *from,
                          const int64_t *from_strides) {
    const int64_t size = o->type.bits / 8, last = o->shape.ndim - 1;
    if (o->is_dense) {
        memmove(to, from, o->count * size);
        return;
    }
    const int64_t length = o->shape.sizes[last],
                  to_step = size * (to_strides ? to_strides[last] : 1),
                  from_step = size * (from_strides ? from_strides[last] : 1);
    int64_t index[BEVEL_MAX_DIMS] = {0};
    for (int64_t done = 0, offset = 0; done < o->count; done += length) {
        char *target = to + size * (to_strides ? offset : done);
        const char *source = from + size * (from_strides ? offset : done);
        for (int64_t i = 0; i < length; i++)
            size == 1   ? memcpy(target + i * to_step, source + i * from_step, 1)
            : size == 4 ? memcpy(target + i * to_step, source + i * from_step, 4)
                        : memcpy(target + i * to_step, source + i * from_step, size);
        for (int64_t d = last - 1; d >= 0; index[d--] = 0) {
            offset += o->strides[d];
            if (++index[d] < o->shape.sizes[d])
                break;
            offset -= o->strides[d] * index[d];
        }
    }
}

const char *dense_elements(trial *t, const operand *o) {
    if (o->is_dense)
        return o->memory + o->first;
    char *elements = keep(t, NULL, o->count * o->type.bits / 8);
    copy_elements(o, elements, NULL, o->memory + o->first, o->strides);
    return elements;
}

/* ---- Memory ---- */

/* Against an unreadable page, so that a kernel that overruns it faults. The mappings are reused. */
static char *guarded_memory(int index, size_t bytes, bool guard_after) {
    static struct {
        char *start;
        size_t bytes;
    } slots[GUARDED_TENSORS];
    const size_t page = bevel_page_size();
    if (bytes >= slots[index].bytes) {
        if (slots[index].start)
            unmap_guarded(slots[index].start, slots[index].bytes);
        slots[index].bytes = (2 * bytes / page + 1) * page;
        slots[index].start = map_guarded(slots[index].bytes);
        require(slots[index].start, "cannot map a tensor");
    }
    return slots[index].start + (guard_after ? slots[index].bytes - bytes : 0);
}

static void must(const trial *t, bevel_status status) {
    require(status == BEVEL_OK, bevel_context_message(t->setting.context));
}

static char *device_memory(trial *t, operand *o) {
    const int64_t start = t->common_bytes;
    const bool common = o->role & IN_COMMON_BUFFER && start + o->bytes <= COMMON_BUFFER_BYTES;
    bevel_buffer **buffer = common ? &t->common_buffer : &o->buffer;
    if (!*buffer)
        must(t, bevel_buffer_create(t->context, t->setting.device, BEVEL_MEMORY_DEVICE,
                                    common ? COMMON_BUFFER_BYTES : o->bytes, NULL, buffer));
    t->common_bytes += common ? (o->bytes + 255) / 256 * 256 : 0;
    return (char *)bevel_buffer_data(*buffer) + (common ? start : 0);
}

static void transfer(const trial *t, const operand *o, bool to_device) {
    const bevel_tensor host = bevel_dense(o->memory, BEVEL_UINT8, 1, &o->bytes),
                       device = bevel_dense_on(t->setting.device, o->on_device, BEVEL_UINT8, 1,
                                               &o->bytes);
    must(t, bevel_copy(t->context, to_device ? &host : &device, to_device ? &device : &host));
}

static bool covers_an_input(trial *t, operand *o, uint64_t *dice, int64_t span, bool on_device) {
    for (operand *host = t->operands; host; host = host->older)
        if (!(host->role & (WRITTEN | CHANGED)) && !host->overlaps && host->bytes >= span &&
            on_device == (host->on_device != NULL) && roll(dice, 0, 3) == 0) {
            o->overlaps = host->overlaps = true;
            o->memory = host->memory;
            o->shadow = host->shadow;
            o->on_device = host->on_device;
            o->bytes = host->bytes;
            o->first += roll(dice, 0, 1) ? 0 : roll(dice, 0, o->bytes - span);
            return true;
        }
    return false;
}

/* A fuzzer's tensors are heap blocks, both of whose ends the sanitizer watches. */
static void allocate(trial *t, operand *o, uint64_t *dice, int64_t span, bool on_device) {
    const bool movable = !t->setting.plain && !(o->role & DENSE);
    if (movable && t->scattered && (o->role & (WRITTEN | APART)) == WRITTEN &&
        covers_an_input(t, o, dice, span, on_device))
        return;
    const bool guarded = t->recipe.purpose == CHECKING && !t->setting.plain && !on_device &&
                         t->operand_count < GUARDED_TENSORS;
    const bool guard_after = guarded && t->recipe.seed % 4 != 3;
    /* On a GPU, one element rules out wide loads. */
    const int64_t slack = !movable                                ? 0
                          : t->scattered && roll(dice, 0, 5) == 0 ? roll(dice, 1, 8)
                          : on_device ? (int)(t->recipe.seed % 2) * o->type.bits / 8
                                      : 0;
    o->first += guard_after ? 0 : slack;
    o->bytes = span + slack;
    if (t->recipe.purpose == TIMING) {
        must(t, bevel_region_create(t->context, o->bytes, NULL, &o->region));
        o->memory = bevel_region_data(o->region);
        return;
    }
    o->memory =
        guarded ? guarded_memory(t->operand_count, o->bytes, guard_after) : keep(t, NULL, o->bytes);
    memset(o->memory, t->setting.plain ? 0x11 : 0xfe, o->bytes);
    o->on_device = on_device ? device_memory(t, o) : NULL;
}

/* ---- Spoiling ---- */

/* Into another tensor, which its memory then fits. */
static void spoil_form(trial *t, operand *o) {
    bevel_shape *s = &o->shape;
    int64_t *size = &s->sizes[between(t, 0, s->ndim - 1)];
    switch (between(t, 0, 3)) {
    case 0:
        *size = ONE_OF(t, smaller(*size, INT32_MAX) + 1, larger(*size - 1, 0), 0, 1);
        break;
    case 1:
        s->ndim = (int32_t)between(t, 0, s->ndim);
        break;
    case 2:
        for (const int64_t ndim = one_in(t, 4) ? BEVEL_MAX_DIMS : s->ndim + 1;
             s->ndim < smaller(ndim, BEVEL_MAX_DIMS);)
            s->sizes[s->ndim++] = 1;
        break;
    default:
        o->type = any_type(t);
    }
}

/* Into one that the library can tell is none, or that stays within its memory. */
static const bevel_tensor *spoil_description(trial *t, bevel_tensor *view) {
    int64_t *strides = keep(t, NULL, view->ndim * sizeof *strides);
    switch (between(t, 0, 7)) {
    case 0:
        view->data = NULL;
        break;
    case 1:
        view->shape = NULL;
        break;
    case 2:
        view->ndim = (int32_t)ONE_OF(t, -1, BEVEL_MAX_DIMS + 1, INT32_MAX);
        break;
    case 3:
        if (view->ndim > 0)
            ((int64_t *)view->shape)[view->ndim - 1] = ONE_OF(t, -1, INT64_MIN, INT64_MAX);
        break;
    case 4:
        for (int64_t d = 0, stride = ONE_OF(t, 0, 0, INT64_MAX, INT64_MIN); d < view->ndim; d++)
            strides[d] = stride;
        view->strides = strides;
        break;
    case 5:
        view->dtype = (bevel_dtype){between(t, 0, 255), ONE_OF(t, 0, 4, 128), between(t, 0, 2)};
        break;
    case 6:
        view->device.type = (int32_t)ONE_OF(t, 0, -1, 99); /* none that would load a driver */
        break;
    default:
        t->omitted = true;
        return NULL;
    }
    return view;
}

/* ---- Making ---- */

const operand *operand_at(const trial *t, int number) {
    const operand *o = number <= t->operand_count ? t->operands : NULL;
    for (int newer = number; o && newer < t->operand_count; newer++)
        o = o->older;
    return o;
}

static void write_values(trial *t, const operand *o, contents c, int64_t listed, uint64_t dice,
                         int64_t repeating) {
    const operand *lent =
        t->setting.lender ? operand_at(t->setting.lender, t->operand_count + 1) : NULL;
    if (lent && lent->count == o->count && !(o->role & CHANGED)) {
        copy_elements(o, o->memory + o->first, o->strides, lent->memory, NULL);
        return;
    }
    const int64_t bytes = o->count * o->type.bits / 8;
    char *elements = o->is_dense ? o->memory + o->first : keep(t, NULL, bytes);
    fill(o->type, elements, o->count, c, listed, dice);
    if (repeating < o->shape.ndim && o->count > 0) {
        int64_t slice = bytes;
        for (int d = 0; d <= repeating; d++)
            slice /= o->shape.sizes[d];
        for (int64_t at = 0; at < bytes; at += slice)
            memmove(elements + at, elements + at - at % (slice * o->shape.sizes[repeating]), slice);
    }
    if (!o->is_dense)
        copy_elements(o, o->memory + o->first, o->strides, elements, NULL);
}

static bevel_tensor *view_of(trial *t, const operand *o, uint64_t *dice) {
    const size_t list_bytes = o->shape.ndim * sizeof(int64_t);
    bevel_tensor view = bevel_dense(o->on_device ? o->on_device : o->memory, o->type, o->shape.ndim,
                                    keep(t, o->shape.sizes, list_bytes));
    if (o->on_device)
        view.device = t->setting.device;
    if (!o->is_dense || (t->scattered && !t->setting.plain))
        view.strides = keep(t, o->strides, list_bytes);
    if (roll(dice, 0, 1))
        view.byte_offset = o->first;
    else
        view.data = (char *)view.data + o->first;
    return keep(t, &view, sizeof view);
}

void print_operand(const operand *o, FILE *file) {
    fprintf(file, "    %s %s%s%s at byte %" PRId64 ", size:stride",
            o->role & WRITTEN   ? "writes"
            : o->role & CHANGED ? "changes"
                                : "reads",
            type_name(o->type), o->on_device ? ", on the device," : "",
            o->overlaps ? ", overlapping," : "", o->first);
    for (int d = 0; d < o->shape.ndim; d++)
        fprintf(file, " %" PRId64 ":%" PRId64, o->shape.sizes[d], o->strides[d]);
    fputc('\n', file);
}

const bevel_tensor *tensor(trial *t, int role, bevel_dtype type, bevel_shape shape, contents c) {
    enum { NOTHING, VALUES, FORM, DESCRIPTION };
    const int64_t spoiled =
        spoils(t) ? ONE_OF(t, VALUES, VALUES, FORM, FORM, DESCRIPTION) : NOTHING;
    operand *o = keep(t, &(operand){t->operands, NULL, role, type, shape}, sizeof *o);
    if (spoiled == FORM)
        spoil_form(t, o);
    for (int d = 0;
         (o->count = elements_of(o->shape)) > MOST_FUZZED_ELEMENTS && t->recipe.purpose == FUZZING;
         d++) {
        o->shape.sizes[d] = 1;
        t->spoiled = true;
    }
    if (!is_type(o->type, type))
        c = (contents){0, 99, .list = c.list};
    if (spoiled == VALUES)
        c.extremes = ONE_OF(t, o->count, 7, 1);

    uint64_t dice = new_dice(t);
    const uint64_t values_dice = next_word(&dice);
    const bool may_repeat = t->scattered && !(role & (WRITTEN | CHANGED | WHOLE_ROWS)) && !c.list &&
                            !c.data && c.outlier == 0;
    const int64_t repeating =
        roll(&dice, 0, 11) == 0 && may_repeat ? roll(&dice, 0, o->shape.ndim - 1) : BEVEL_MAX_DIMS;
    const bool on_host = role & ON_HOST || (role & ON_EITHER && roll(&dice, 0, 2) == 0);
    allocate(t, o, &dice, lay_out(t, o, &dice, repeating), on_gpu(t) && !on_host);
    if (!(role & WRITTEN))
        write_values(t, o, c, elements_of(shape), values_dice, repeating);
    if (!o->overlaps && t->recipe.purpose != TIMING)
        o->shadow = keep(t, o->memory, o->bytes);
    if (!o->overlaps && o->on_device)
        transfer(t, o, true);
    t->rearranged |= !o->is_dense || o->overlaps;
    t->operands = o;
    t->operand_count++;
    if (t->traces)
        print_operand(o, stderr);
    bevel_tensor *view = view_of(t, o, &dice);
    o->view = view;
    return spoiled == DESCRIPTION ? spoil_description(t, view) : view;
}

const bevel_tensor *input(trial *t, bevel_dtype type, bevel_shape shape, double low, double high) {
    return tensor(t, READ, type, shape, (contents){low, high});
}

const bevel_tensor *floats(trial *t, bevel_shape shape) {
    return input(t, float_type(t), shape, -4, 4);
}

const bevel_tensor *indices(trial *t, int role, bevel_shape shape, const int64_t *list) {
    return tensor(t, role, index_type(t), shape, (contents){.list = list});
}

const bevel_tensor *output(trial *t, bevel_dtype type, bevel_shape shape) {
    return tensor(t, WRITTEN, type, shape, (contents){0});
}

/* ---- After a call ---- */

void settle_tensors(trial *t, bevel_status status) {
    const bool ended_late = status == BEVEL_ERROR_MEMORY || status == t->late || on_gpu(t);
    const int may_change = status == BEVEL_OK ? WRITTEN | CHANGED : ended_late ? WRITTEN : 0;
    for (const operand *o = t->operands; o; o = o->older) {
        if (o->on_device)
            transfer(t, o, false);
        if (o->role & may_change)
            copy_elements(o, o->shadow + o->first, o->strides, o->memory + o->first, o->strides);
    }
    int number = t->operand_count;
    for (const operand *o = t->operands; o; o = o->older, number--)
        if (memcmp(o->memory, o->shadow, o->bytes) != 0)
            fail(t, "a stray write to tensor %d, with status %d", number, status);
    if (on_gpu(t)) /* so that scratch is never larger than a kernel asked, and overruns show */
        bevel_context_trim(t->context);
}
