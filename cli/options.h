/* The options of the commands that take files. */
#pragma once

#include "cli.h"

/* Gives the next word, or NULL at the end. For an option, *value is what follows its equals sign,
 * or else the next word, or "", which no option takes; unless it is among `flags`, a list that ends
 * with NULL. For any other word it is NULL. "--help" prints `usage` and ends the program. */
const char *next_word(char ***words, const char *usage, const char *const *flags,
                      const char **value);

/* Ends the program with a message and the usage that next_word was given. */
_Noreturn void refuse_word(const char *word, const char *problem);

/* From 1 to `most`. */
int64_t read_count(const char *option, const char *text, int64_t most);
double read_seconds(const char *option, const char *text);

/* Refuses a tier that does not run here. `isa` may be NULL. */
bevel_context *open_chosen_context(const char *isa, int32_t threads);
