#include "bench.h"

void bench_embedding(bench *b) {}
