#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

static const char usage[] =
    "usage: bevel COMMAND [OPTIONS]\n"
    "\n"
    "  run     a network on arrays, and time it: see `bevel run --help`\n"
    "  convert a network to Bevel's own file, in float or int8: see `bevel convert --help`\n"
    "  inspect a network: its inputs and outputs, and what is fused or unsupported\n"
    "  score   a batch with a recommender, and time it: see `bevel score --help`\n"
    "  info    processor features, the chosen tier, threads, page sizes and devices\n"
    "  check   every kernel on every tier and device against the reference\n"
    "  bench   each operator on each tier, as a share of this machine's ceiling\n"
    "\n"
    "  --isa TIER    use this tier alone\n"
    "  --device NAME check this device alone, such as cpu or cuda:0\n"
    "  --small       check on few and small cases, for a simulator\n"
    "  --list        name the checks, and run none\n"
    "  --threads N   use N threads\n"
    "  --only TEXT   check or bench the operators whose names hold TEXT\n"
    "  --skip A,B    leave those checks out, or with float16 the results of that type\n"
    "  --json        print the results of bench as JSON\n";

static bool refuse(const char *problem, const char *word) {
    fprintf(stderr, "bevel: %s '%s'\n\n%s", problem, word, usage);
    return false;
}

static bool sets_flag(const char *option, const char *name, bool *flag) {
    const bool matches = strcmp(option, name) == 0;
    *flag |= matches;
    return matches;
}

static bool parse_options(char **words, settings *chosen) {
    for (; *words; words++) {
        const char *option = *words;
        if (sets_flag(option, "--json", &chosen->json) ||
            sets_flag(option, "--small", &chosen->small) ||
            sets_flag(option, "--list", &chosen->list))
            continue;
        const char *threads = NULL;
        const char **value = strcmp(option, "--isa") == 0       ? &chosen->isa
                             : strcmp(option, "--device") == 0  ? &chosen->device
                             : strcmp(option, "--only") == 0    ? &chosen->only
                             : strcmp(option, "--skip") == 0    ? &chosen->skip
                             : strcmp(option, "--threads") == 0 ? &threads
                                                                : NULL;
        if (!value)
            return refuse("unknown option", option);
        if (!(*value = *++words))
            return refuse("a value must follow", option);
        if (threads) {
            char *rest;
            const long count = strtol(threads, &rest, 10);
            if (*rest || count < 1 || count > BEVEL_MAX_THREADS)
                return refuse("--threads takes 1 to 1024, not", threads);
            chosen->threads = (int32_t)count;
        }
    }
    return true;
}

static bool tier_runs_here(const settings *chosen) {
    bevel_context *context = open_context(chosen->isa, chosen->threads);
    const bool runs = !chosen->isa || bevel_context_has_isa(context, chosen->isa);
    bevel_context_destroy(context);
    if (!runs)
        fprintf(stderr, "bevel: the tier %s does not run here; see `bevel info`\n", chosen->isa);
    return runs;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int (*run)(const settings *);
    } commands[] = {{"info", run_info}, {"check", run_check}, {"bench", run_bench}};
    static const struct {
        const char *name;
        int (*run)(char **words);
    } file_commands[] = {{"run", run_network},
                         {"convert", run_convert},
                         {"inspect", run_inspect},
                         {"score", run_score}};

    if (argc < 2) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    for (int i = 0; i < COUNT(file_commands); i++)
        if (strcmp(argv[1], file_commands[i].name) == 0)
            return file_commands[i].run(argv + 2);
    if (strcmp(argv[argc - 1], "--help") == 0 || strcmp(argv[argc - 1], "-h") == 0) {
        fputs(usage, stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        puts(bevel_version());
        return EXIT_SUCCESS;
    }
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ); /* so that a log shows where a kernel crashed */
    for (int i = 0; i < COUNT(commands); i++) {
        if (strcmp(argv[1], commands[i].name) != 0)
            continue;
        settings chosen = {.only = "", .skip = ""};
        if (!parse_options(argv + 2, &chosen) || !tier_runs_here(&chosen))
            return EXIT_USAGE;
        if (chosen.json && commands[i].run != run_bench) {
            refuse("--json is not an option of", argv[1]);
            return EXIT_USAGE;
        }
        if ((chosen.device || chosen.small) && commands[i].run != run_check) {
            refuse("--device and --small are not options of", argv[1]);
            return EXIT_USAGE;
        }
        return commands[i].run(&chosen);
    }
    refuse("unknown command", argv[1]);
    return EXIT_USAGE;
}
