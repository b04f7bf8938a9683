/* Embedding tables, which a recommender's case has too. */
#ifndef BEVEL_CASES_EMBEDDING_H
#define BEVEL_CASES_EMBEDDING_H

#include "case.h"

/* A table before anything is spoiled. */
typedef struct table_format {
    int64_t rows, dim, bits, layout;
    bevel_dtype type; /* if it has no bits */
} table_format;

table_format any_format(trial *t);
bevel_table table_of(trial *t, int role, table_format f);

#endif
