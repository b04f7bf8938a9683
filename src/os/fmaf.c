/* The portable tier has the others' bits only if fmaf rounds once. That of musl 1.2, and Wine's,
 * round a subnormal result twice, so there the library has its own, which it does not export. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && !defined(__GLIBC__) && !defined(__APPLE__)

/* The product is exact in a double. The sum is rounded to odd, so narrowing it makes no false tie.
 */
float fmaf(float x, float y, float z) {
    const double product = (double)x * y, addend = z;
    double sum = product + addend;
    const double share = sum - product, error = (product - (sum - share)) + (addend - share);
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if (error < 0 || error > 0) /* it is NaN if the sum is not finite */
        bits = (bits - ((error < 0) != (sum < 0))) | 1;
    memcpy(&sum, &bits, sizeof sum);
    return (float)sum;
}

#endif
