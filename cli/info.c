#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

static void list_devices(bevel_context *context) {
    printf("devices:    cpu\n");
    bevel_device device;
    bevel_gpu_info gpu = bevel_gpu_no_info();
    for (int i = 0; (device = gpu_at(context, i)).type != BEVEL_DEVICE_CPU; i++)
        if (bevel_gpu_describe(context, device, &gpu) == BEVEL_OK)
            printf("            %s:%d  %s, %" PRId64
                   " MiB; groups of up to %d threads and %d KiB, waves of %d\n",
                   bevel_device_type_name(device.type), device.id, gpu.model, gpu.memory >> 20,
                   gpu.most_threads, gpu.local_bytes >> 10, gpu.wave);
    for (int32_t backend = 0, count; bevel_gpu_backend(backend); backend++)
        if (bevel_gpu_count(context, bevel_gpu_backend(backend), &count) != BEVEL_OK)
            printf("            %s\n", bevel_context_message(context));
}

int run_info(const settings *chosen) {
    bevel_context *context = open_context(chosen->isa, chosen->threads);
    printf("version:    %s\nfeatures:  ", bevel_version());
    for (int32_t i = 0; bevel_cpu_feature(i); i++)
        printf(" %s", bevel_cpu_feature(i));
    printf("\ntier:       %s\ntiers:     ", bevel_context_isa(context));
    for (int32_t i = 0; bevel_isa_name(i); i++)
        if (bevel_context_has_isa(context, bevel_isa_name(i)))
            printf(" %s", bevel_isa_name(i));
    printf("\nthreads:    %d\npage:       %zu KiB\n", bevel_context_threads(context),
           bevel_page_size() >> 10);
    if (bevel_huge_page_size() > 0)
        printf("huge page:  %zu KiB\n", bevel_huge_page_size() >> 10);
    list_devices(context);
    bevel_context_destroy(context);
    return EXIT_SUCCESS;
}
