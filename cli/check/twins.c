/* A trial's tensors on the device that is being checked. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

bool on_gpu(const trial *t) { return t->device.type != BEVEL_DEVICE_CPU; }

static int owner_of(const fixture *f, const void *data) {
    for (int i = 0; i < f->count; i++)
        if ((uintptr_t)data - (uintptr_t)f->tensors[i].mapping < f->tensors[i].mapped)
            return i;
    fputs("bevel: only a fixture's tensors can be placed\n", stderr);
    exit(EXIT_FAILURE);
}

/* Every other trial starts one element into its buffers, which rules out wide loads. */
static void make_twin(trial *t, const bevel_tensor *host, struct twin *twin) {
    const int64_t skipped = t->index % 2 * host->dtype.bits / 8;
    must(t->tier, bevel_buffer_create(t->tier, t->device, BEVEL_MEMORY_DEVICE,
                                      skipped + (int64_t)byte_count(host), NULL, &twin->buffer));
    twin->whole = bevel_dense_on(t->device, (char *)bevel_buffer_data(twin->buffer) + skipped,
                                 host->dtype, host->ndim, host->shape);
    twin->host = bevel_dense(host->data, host->dtype, host->ndim, host->shape);
    must(t->tier, bevel_copy(t->tier, &twin->host, &twin->whole));
}

const bevel_tensor *placed(trial *t, const bevel_tensor *tensor) {
    if (!tensor || !on_gpu(t))
        return tensor;
    const int owner = owner_of(&t->data, tensor->data);
    const bevel_tensor *host = &t->data.tensors[owner].tensor;
    if (!t->twins[owner].buffer)
        make_twin(t, host, &t->twins[owner]);
    bevel_tensor *view = &t->views[t->view_count++];
    *view = *tensor;
    view->device = t->device;
    view->data = (char *)t->twins[owner].whole.data + ((char *)tensor->data - (char *)host->data);
    return view;
}

bevel_status outcome(trial *t, bevel_status status) {
    if (status == BEVEL_OK && on_gpu(t))
        status = bevel_synchronize(t->tier);
    snprintf(t->message, sizeof t->message, "%s", bevel_context_message(t->tier));
    for (struct twin *twin = t->twins; twin < t->twins + COUNT(t->twins); twin++) {
        if (twin->buffer)
            must(t->tier, bevel_copy(t->tier, &twin->whole, &twin->host));
        bevel_buffer_destroy(twin->buffer);
        twin->buffer = NULL;
    }
    t->view_count = 0;
    if (on_gpu(t)) /* so that scratch is never larger than a kernel asked, and overruns show */
        bevel_context_trim(t->tier);
    return status;
}

void finish(trial *t, bevel_status status) {
    if (outcome(t, status) == BEVEL_OK)
        return;
    printf("  %s: %s\n", t->description, t->message);
    t->failed = true;
}

void expect_refusal(trial *t, bevel_status status, bevel_status expected, const char *words) {
    if (outcome(t, status) == expected && strstr(t->message, words))
        return;
    printf("  %s: got \"%s\", expected \"%s\"\n", t->description, t->message, words);
    t->failed = true;
}
