/* What the extension needs of the system. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* `end_thread` gets the value of each thread that has one and ends. `in_child` runs after fork().
 */
bool host_setup(void (*end_thread)(void *value), void (*in_child)(void));
void *thread_value(void);
bool set_thread_value(void *value);

/* Of a monotonic clock. */
int64_t milliseconds_now(void);

/* NULL unless torch is loaded, and on Linux: the dispatcher relies on its C++ ABI. */
void *loaded_torch(void);
/* Stores the address of a symbol in the pointer at `function`. False if there is none. */
bool torch_find(void *torch, const char *symbol, void *function);

/* Only advice, for whole huge pages. */
void wish_for_huge_pages(void *start, size_t bytes);
