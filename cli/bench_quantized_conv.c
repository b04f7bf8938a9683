#include "bench.h"

void bench_quantized_conv(bench *b) {}
