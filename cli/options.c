#include "options.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_SECONDS = 86400 };

static const char *present_usage = "";

void refuse_word(const char *word, const char *problem) {
    fprintf(stderr, "bevel: %s %s\n\n%s", word, problem, present_usage);
    exit(EXIT_USAGE);
}

const char *next_word(char ***words, const char *usage, const char *const *flags,
                      const char **value) {
    present_usage = usage;
    *value = NULL;
    char *word = **words ? *(*words)++ : NULL;
    if (!word || word[0] != '-' || !word[1])
        return word;
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
        fputs(usage, stdout);
        exit(EXIT_SUCCESS);
    }
    while (*flags && strcmp(*flags, word) != 0)
        flags++;
    char *sign = strchr(word, '=');
    *value = sign ? sign + 1 : **words && !*flags ? *(*words)++ : "";
    if (sign)
        *sign = '\0';
    return word;
}

int64_t read_count(const char *option, const char *text, int64_t most) {
    char *rest, problem[64];
    const long long count = strtoll(text, &rest, 10);
    snprintf(problem, sizeof problem, "takes 1 to %" PRId64, most);
    if (*rest || count < 1 || count > most)
        refuse_word(option, problem);
    return count;
}

double read_seconds(const char *option, const char *text) {
    char *rest;
    const double seconds = strtod(text, &rest);
    if (rest == text || *rest || !(seconds >= 0 && seconds <= MOST_SECONDS))
        refuse_word(option, "takes 0 to 86400");
    return seconds;
}

bevel_context *open_chosen_context(const char *isa, int32_t threads) {
    if (isa && !*isa)
        refuse_word("--isa", "takes the name of a tier");
    bevel_context *context = open_context(isa, threads);
    if (isa && !bevel_context_has_isa(context, isa))
        refuse_word(isa, "does not run here; see `bevel info`");
    return context;
}
