#include "bench.h"

void bench_quantized_operators(bench *b) {}
