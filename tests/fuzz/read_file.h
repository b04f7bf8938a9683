/* Opens any bytes as a file, and holds the reader to its promises. */
#ifndef BEVEL_TESTS_READ_FILE_H
#define BEVEL_TESTS_READ_FILE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "bevel/bevel.h"
#include "promise.h"

static inline void check_contents(const bevel_file *file, const uint8_t *bytes, size_t size) {
    uint64_t header;
    memcpy(&header, bytes, sizeof header);
    const uint8_t *region = bevel_region_data(bevel_file_region(file));
    const int64_t region_bytes = bevel_region_bytes(bevel_file_region(file));
    int64_t count, total = 0;
    const bevel_named_tensor *tensors = bevel_file_tensors(file, &count);
    for (int64_t i = 0; i < count; i++) {
        const bevel_tensor *tensor = &tensors[i].tensor;
        int64_t length = tensor->dtype.bits / 8;
        for (int d = 0; d < tensor->ndim; d++)
            length *= tensor->shape[d];
        const int64_t to_end = region + region_bytes - (const uint8_t *)tensor->data;
        PROMISE(length >= 0 && length <= to_end && to_end <= (int64_t)(size - 8 - header));
        PROMISE(memcmp(tensor->data, bytes + size - to_end, length) == 0);
        PROMISE(bevel_file_find(file, tensors[i].name) == tensor);
        total += length;
    }
    PROMISE(8 + header + total == size);
    const bevel_metadata *metadata = bevel_file_metadata(file, &count);
    for (int64_t i = 0; i < count; i++)
        PROMISE(bevel_file_find_metadata(file, metadata[i].key) == metadata[i].value);
}

enum { PATH_OF_INPUT = 32 };

/* Elsewhere each input passes through the disk, so tests take only one of so many. */
#ifdef __linux__
enum { INPUT_STEP = 1 };
#else
enum { INPUT_STEP = 23 };
#endif

/* A file that has that path until its descriptor is closed. On Linux it is in memory. */
static inline int write_input(const uint8_t *bytes, size_t size, char path[PATH_OF_INPUT]) {
#ifdef __linux__
    const int descriptor = memfd_create("input", MFD_CLOEXEC);
    snprintf(path, PATH_OF_INPUT, "/proc/self/fd/%d", descriptor);
#else
    FILE *file = fopen(strcpy(path, "input"), "wb");
    PROMISE(file);
    const int descriptor = dup(fileno(file));
    fclose(file);
#endif
    PROMISE(descriptor >= 0 && (size == 0 || write(descriptor, bytes, size) == (ssize_t)size));
    return descriptor;
}

/* Gives whether the file was accepted. */
static inline bool read_file(bevel_context *context, const uint8_t *bytes, size_t size) {
    char path[PATH_OF_INPUT];
    const int descriptor = write_input(bytes, size, path);
    bevel_file_options options = bevel_file_defaults();
    options.mode = (int32_t)(size % 4);
    options.verify = (int32_t)(size / 4 % 3);
    bevel_file *file;
    const bevel_status status = bevel_file_open(context, path, &options, &file);
    close(descriptor);
    if (status == BEVEL_OK) {
        check_contents(file, bytes, size);
        const bevel_status verdict = bevel_file_verify(context, file, NULL);
        PROMISE(verdict == BEVEL_OK ||
                (verdict == BEVEL_ERROR_VALUE && bevel_file_is_mapped(file)));
    } else {
        PROMISE(!file && (status == BEVEL_ERROR_VALUE || status == BEVEL_ERROR_TYPE) &&
                strstr(bevel_context_message(context), path));
    }
    bevel_file_close(file);
    return status == BEVEL_OK;
}

/* ---- A file with checksums, and damage to it ---- */

static const char sealed_values[] = "thirteen bytes and more";

/* Gives its size. It passes through a file in the current folder. */
static inline size_t save_sealed_sample(bevel_context *context, uint8_t *bytes, size_t room) {
    const bevel_named_tensor tensors[] = {
        {"a", bevel_dense(sealed_values, BEVEL_INT32, 2, (int64_t[]){2, 3})},
        {"b", bevel_dense(sealed_values, BEVEL_UINT8, 1, (int64_t[]){13})}};
    PROMISE(bevel_file_replace(context, "sealed", tensors, 2, &(bevel_metadata){"k", "v"}, 1) ==
            BEVEL_OK);
    FILE *file = fopen("sealed", "rb");
    PROMISE(file);
    const size_t size = fread(bytes, 1, room, file);
    fclose(file);
    return size;
}

/* With the bits of `mask` flipped in one byte, the sample is refused or has its old contents. Gives
 * whether it was accepted. */
static inline bool read_damaged(bevel_context *context, uint8_t *bytes, size_t size, size_t at,
                                uint8_t mask) {
    char path[PATH_OF_INPUT];
    bytes[at] ^= mask;
    const int descriptor = write_input(bytes, size, path);
    bytes[at] ^= mask;
    bevel_file *file;
    const bool accepted = bevel_file_open(context, path, NULL, &file) == BEVEL_OK;
    close(descriptor);
    if (accepted) {
        const bevel_tensor *a = bevel_file_find(file, "a"), *b = bevel_file_find(file, "b");
        const char *value = bevel_file_find_metadata(file, "k");
        PROMISE(a && a->dtype.code == BEVEL_CODE_INT && memcmp(a->data, sealed_values, 24) == 0);
        PROMISE(b && b->dtype.code == BEVEL_CODE_UINT && memcmp(b->data, sealed_values, 13) == 0);
        PROMISE(value && strcmp(value, "v") == 0);
    }
    bevel_file_close(file);
    return accepted;
}

/* ---- Headers ---- */

/* As a file: the header, and 16 bytes of data. */
static const char sample_header[] =
    "{\"__metadata__\":{\"k\\u00e9\\n\":\"\\ud83d\\ude00 \xc3\xa9\xe2\x82\xac\",\"\":\"\"},"
    "\"a\":{\"dtype\":\"F32\",\"shape\":[1,2],\"data_offsets\":[0,8]},"
    "\"b\":{\"shape\":[8],\"x\":[{\"y\":-1.5e+3},null,true],\"dtype\":\"U8\",\"data_offsets\":[8,"
    "16]},"
    "\"c\":{\"bevel_checksum\":\"0\",\"bevel_header\":\"1 00000001 "
    "0\",\"dtype\":\"BF16\",\"shape\":[0,9007199254740992],\"data_offsets\":[8,8]}}  ";
enum { SAMPLE_DATA_BYTES = 16 };

/* Gives the text a true size and the sample's data, so that a change to it reaches the parser. */
static inline bool read_header(bevel_context *context, const void *text, uint64_t length) {
    uint8_t *bytes = malloc(8 + length + SAMPLE_DATA_BYTES);
    PROMISE(bytes);
    memcpy(bytes, &length, 8);
    memcpy(bytes + 8, text, length);
    for (int i = 0; i < SAMPLE_DATA_BYTES; i++)
        bytes[8 + length + i] = (uint8_t)i;
    const bool accepted = read_file(context, bytes, 8 + length + SAMPLE_DATA_BYTES);
    free(bytes);
    return accepted;
}

#endif
