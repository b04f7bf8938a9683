"""PyTorch's CUDA draws in NumPy, element by element, with none of the library's code."""

import ml_dtypes  # noqa: F401  (names bfloat16)
import numpy as np

U32 = np.uint64(0xFFFFFFFF)


def philox(seed, step, subsequence):
    """[4, n] words, as uint64."""
    step, subsequence = np.broadcast_arrays(np.uint64(step), np.uint64(subsequence))
    a, b, c, d = step & U32, step >> 32, subsequence & U32, subsequence >> 32
    for i in range(10):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        k0, k1 = (seed + i * 0x9E3779B9) % 2**32, ((seed >> 32) + i * 0xBB67AE85) % 2**32
        a, b, c, d = (q >> 32) ^ b ^ k0, q & U32, (p >> 32) ^ d ^ k1, p & U32
    return np.stack([a, b, c, d])


def unit32(word):
    return (word.astype(np.float32).astype(np.float64) * 2.0**-32 + 2.0**-33).astype(np.float32)


def unit64(first, second):
    return (first ^ (second << 21)).astype(np.float64) * 2.0**-53 + 2.0**-54


def narrow(x, dtype):
    x = np.asarray(x, np.float64)
    return x if dtype == "float64" else x.astype(np.float32).astype(dtype)


class Model:
    """Each draw gives the elements at the flat indices `at`, by default all, and advances."""

    def __init__(self, seed, offset=0, like=(108, 2048)):
        self.seed, self.offset, self.cap = seed, offset, like[0] * (like[1] // 256 * 256)

    def _threads(self, n):
        return max(1, min(-(-n // 256) * 256, self.cap))

    def _blocks(self, step, subsequence):
        return philox(self.seed, np.uint64(self.offset // 4) + step.astype(np.uint64), subsequence)

    def _spread(self, n, values, size, at):
        """The block and the lane of each element."""
        at = np.arange(n) if at is None else np.asarray(at)
        threads = self._threads(n)
        blocks, lanes = self._blocks(at // threads // values, at % threads), at // threads % values
        self.offset += 4 * -(-n // (threads * values))
        if (n - 1) * size + 1 >= 2**31:
            for start, count in self._pieces(0, n, size):
                inside = (at >= start) & (at < start + count)
                blocks[:, inside], lanes[inside] = self._spread(
                    count, values, 0, at[inside] - start
                )
        return blocks, lanes

    def _pieces(self, start, n, size):
        if (n - 1) * size + 1 < 2**31:
            return [(start, n)]
        return self._pieces(start, n // 2, size) + self._pieces(start + n // 2, n - n // 2, size)

    def _words(self, n, dtype, two, at):
        blocks, lanes = self._spread(n, 2 if two else 4, np.dtype(dtype).itemsize, at)
        each = np.arange(len(lanes))
        return (
            (blocks[2 * lanes, each], blocks[2 * lanes + 1, each]) if two else blocks[lanes, each]
        )

    def _units(self, n, dtype, at):
        words = self._words(n, dtype, dtype == "float64", at)
        return unit64(*words) if dtype == "float64" else unit32(words)

    def rand(self, n, dtype="float32", low=0, high=1, at=None):
        """For float64, the range must be a power of two, which makes the product exact."""
        low, high = (float(narrow(x, dtype)) for x in (low, high))
        units = self._units(n, dtype, at).astype(np.float64)
        x = narrow(units * float(narrow(high - low, dtype)) + low, dtype)
        return np.where(x.astype(np.float64) == high, narrow(low, dtype), x)

    def randn(self, n, dtype="float32", at=None):
        """Not rounded to the type."""
        wide = dtype == "float64"
        blocks, lanes = self._spread(n, 2 if wide else 4, np.dtype(dtype).itemsize, at)
        if wide:
            u = unit64(blocks[0], blocks[1]).astype(np.longdouble)
            angle = unit64(blocks[2], blocks[3]) * 8 * np.arctan(np.longdouble(1))
        else:
            first, second = np.where(lanes < 2, blocks[:2], blocks[2:])
            step = float(np.float32(2 * np.pi)) * 2.0**-32
            u = unit32(first).astype(np.float64)
            angle = second.astype(np.float32).astype(np.float64) * step + step / 2
            angle = angle.astype(np.float32).astype(np.float64)
        return np.sqrt(-2 * np.log(u)) * np.where(lanes % 2, np.cos(angle), np.sin(angle))

    def randint(self, low, high, n, dtype="int64", at=None):
        wide = high - low >= 2**28
        words = self._words(n, dtype, wide, at)
        x = (words[0] << 32 | words[1]) if wide else words
        return (x.astype(object) % (high - low) + low).astype(np.int64).astype(dtype)

    def bernoulli(self, p, n, dtype="float32", at=None):
        units = self._units(n, dtype, at)
        return (units < units.dtype.type(p)).astype(dtype)

    def bernoulli_each(self, p):
        at = np.arange(len(p))
        words = self._blocks(at * 0, at // 4)[at % 4, at]
        self.offset += 12 if len(p) else 0
        return (unit32(words) <= p).astype(p.dtype)

    def dropout(self, x, p, width=8):
        n, wide = len(x), x.dtype == np.float64
        at, threads = np.arange(n), self._threads(n)
        width = np.gcd(min(width, 16 // x.itemsize), n)
        if width == 1:
            blocks, lanes = self._spread(n, 4, 0, None)
        else:
            rounds, lanes = at // (width * threads), at % width % 4
            steps = 2 * rounds + at % 8 // 4 if width == 8 else rounds
            blocks = self._blocks(steps, at // width % threads)
            self.offset += 4 * -(-n // (4 * threads))
        keep = (np.float64 if wide else np.float32)(1 - p)
        mask = unit32(blocks[lanes, at]).astype(keep.dtype) < keep
        return (x.astype(keep.dtype) * mask * (1 / keep)).astype(x.dtype), mask
