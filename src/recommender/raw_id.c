/* bevel_raw_id. SHA-256 (FIPS 180-4) is in every language's library, so any pipeline can give the
 * same ids, and no user can choose a name that takes over another's row. */
#include "bevel/live.h"
#include "core/base.h"

enum { BLOCK_BYTES = 64, ROUNDS = 64 };

/* The fractions of the cube roots of the first primes. */
static const uint32_t round_constants[ROUNDS] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void compress(uint32_t state[8], const void *block) {
    uint32_t w[ROUNDS], v[8];
    memcpy(w, block, BLOCK_BYTES);
    for (int i = 0; i < 16; i++)
        w[i] = __builtin_bswap32(w[i]);
    for (int i = 16; i < ROUNDS; i++) {
        const uint32_t x = w[i - 15], y = w[i - 2];
        w[i] = w[i - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[i - 7] +
               (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
    }
    memcpy(v, state, sizeof v);
    for (int i = 0; i < ROUNDS; i++) {
        const uint32_t a = v[0], e = v[4];
        const uint32_t first = v[7] + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                               ((e & v[5]) ^ (~e & v[6])) + round_constants[i] + w[i];
        const uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) +
                                ((a & v[1]) ^ (a & v[2]) ^ (v[1] & v[2]));
        BV_UNROLL
        for (int j = 7; j > 0; j--)
            v[j] = v[j - 1];
        v[4] += first;
        v[0] = first + second;
    }
    for (int j = 0; j < 8; j++)
        state[j] += v[j];
}

/* The digest's first 8 bytes, little-endian. */
static uint64_t hash(const char *text, size_t length) {
    /* The fractions of the square roots of the first primes. */
    uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    const size_t rest = length % BLOCK_BYTES;
    for (size_t at = 0; at < length - rest; at += BLOCK_BYTES)
        compress(state, text + at);
    uint8_t tail[2 * BLOCK_BYTES] = {0};
    const uint64_t bits = __builtin_bswap64((uint64_t)length * 8);
    const size_t tail_bytes = rest + sizeof bits < BLOCK_BYTES ? BLOCK_BYTES : sizeof tail;
    memcpy(tail, text + length - rest, rest);
    tail[rest] = 0x80;
    memcpy(tail + tail_bytes - sizeof bits, &bits, sizeof bits);
    for (size_t at = 0; at < tail_bytes; at += BLOCK_BYTES)
        compress(state, tail + at);
    return __builtin_bswap64((uint64_t)state[0] << 32 | state[1]);
}

/* Only the one way that printf spells each int64 or uint64. */
static bool parse_integer(const char *text, size_t length, uint64_t *value) {
    const bool is_negative = length > 0 && text[0] == '-';
    if (length == is_negative || (text[is_negative] == '0' && length > 1))
        return false;
    uint64_t size = 0;
    for (size_t i = is_negative; i < length; i++)
        if (text[i] < '0' || text[i] > '9' || __builtin_mul_overflow(size, 10, &size) ||
            __builtin_add_overflow(size, text[i] - '0', &size))
            return false;
    *value = is_negative ? -size : size;
    return !is_negative || size <= (uint64_t)INT64_MAX + 1;
}

int64_t bevel_raw_id(const char *text, size_t length) {
    uint64_t value;
    if (!text)
        return (int64_t)hash("", 0);
    return (int64_t)(parse_integer(text, length, &value) ? value : hash(text, length));
}
