#include "bench.h"

void bench_random(bench *b) {}
