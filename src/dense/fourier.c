/* Mixed-radix Cooley-Tukey, by decimation in time. A length with a large prime factor becomes a
 * convolution with a chirp, as Bluestein showed, which takes transforms of a power of two. */
#include "dense/fourier.h"

#include "core/parallel.h"
#include "core/strides.h"

enum { POINTS_PER_WORKER = 2048, TAYLOR_TERMS = 10, LARGEST_RADIX = 127 };

typedef struct point {
    double re, im;
} point;

static point multiply(point a, point b) {
    return (point){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

static point add_product(point sum, point a, point b) {
    const point product = multiply(a, b);
    return (point){sum.re + product.re, sum.im + product.im};
}

/* exp(2 pi i k / n), from its nearest axis, since the C library's sines differ between systems.
 * Its angle is rounded first, as in other FFTs. Exact roots would cancel a constant signal to exact
 * zeros, and exporters write a bin's phase as atan(im / re). */
static point root_of_unity(int64_t k, int64_t n) {
    const double half_pi = 1.5707963267948966, rest_of_half_pi = 6.123233995736766e-17;
    const int64_t quarter = (8 * k + n) / (2 * n);
    const double x =
        half_pi * (double)(4 * k - quarter * n) / (double)n - rest_of_half_pi * (double)quarter;
    point z = {1, 1};
    for (int t = 2 * TAYLOR_TERMS; t > 0; t -= 2)
        z = (point){1 - z.re * x * x / (t * (t - 1)), 1 - z.im * x * x / (t * (t + 1))};
    z.im *= x;
    for (int64_t turn = 0; turn < quarter; turn++)
        z = (point){-z.im, z.re};
    return z;
}

static int64_t smallest_factor(int64_t n) {
    for (int64_t factor = 2; factor * factor <= n; factor++)
        if (n % factor == 0)
            return factor;
    return n;
}

/* Of the n points that lie `step` apart in x, where roots[step] is the n-th root. `y` and `spare`
 * have room for n, and change roles at each level. */
// NOLINTNEXTLINE(misc-no-recursion): once for each prime factor
static void transform(const point *x, const point *roots, int64_t n, int64_t step, point *y,
                      point *spare) {
    const int64_t radix = smallest_factor(n), part = n / radix;
    for (int64_t r = 0; r < radix; r++)
        if (part == 1)
            spare[r] = x[r * step];
        else
            transform(x + r * step, roots, part, radix * step, spare + r * part, y + r * part);
    for (int64_t first = 0; first < n; first += part)
        for (int64_t i = 0, k = first; i < part; i++, k++) {
            point sum = spare[i];
            for (int64_t r = 1, power = k; r < radix; r++, power += k - (power + k >= n ? n : 0))
                sum = add_product(sum, spare[r * part + i], roots[power * step]);
            y[k] = sum;
        }
}

static int64_t size_of_transforms(int64_t length) {
    int64_t rest = length, size = 1;
    while (rest > 1 && smallest_factor(rest) <= LARGEST_RADIX)
        rest /= smallest_factor(rest);
    while (size < 2 * length)
        size *= 2;
    return rest == 1 ? length : size;
}

void bv_plan_fourier(const bevel_context *context, int64_t lines, bv_fourier_plan *plan) {
    plan->size = size_of_transforms(plan->length);
    plan->workers =
        (int)bv_min(bv_workers(context, bv_product(lines, plan->size), POINTS_PER_WORKER), lines);
    plan->table_doubles = 2 * (plan->size == plan->length ? 1 : 3) * plan->size;
    plan->scratch = bv_product(plan->size, 3 * (int64_t)plan->workers * (int64_t)sizeof(point));
}

static point root_for(const bv_fourier_plan *plan, int64_t k, int64_t n) {
    return root_of_unity(plan->is_inverse ? k : (n - k) % n, n);
}

/* The tables are the roots, the chirp and its filter, with room for `size` points each. */
void bv_fill_fourier_tables(const bv_fourier_plan *plan, double *tables, void *scratch) {
    const int64_t n = plan->length, size = plan->size;
    point *roots = (point *)tables;
    for (int64_t k = 0; k < size; k++)
        roots[k] = root_for(plan, k, size);
    if (size == n)
        return;
    point *chirp = roots + size, *taps = memset(scratch, 0, size * sizeof(point));
    for (int64_t k = 0; k < n; k++) {
        const point z = chirp[k] = root_for(plan, k * k % (2 * n), 2 * n);
        taps[k] = taps[(size - k) % size] = (point){z.re / (double)size, -z.im / (double)size};
    }
    transform(taps, roots, size, 1, chirp + size, taps + size);
}

typedef struct fourier_job {
    const bv_fourier_plan *plan;
    const bv_view *x, *y;
    const point *roots;
    point *lines; /* three for each worker */
} fourier_job;

/* Transforming a reversed spectrum undoes the first transform. */
static void convolve_with_chirp(const fourier_job *job, point *in, point *out) {
    const int64_t n = job->plan->length, size = job->plan->size;
    const point *chirp = job->roots + size, *filter = chirp + size;
    for (int64_t k = 0; k < size; k++)
        in[k] = k < n ? multiply(in[k], chirp[k]) : (point){0};
    transform(in, job->roots, size, 1, out, out + size);
    for (int64_t k = 0; k < size; k++)
        in[(size - k) % size] = multiply(out[k], filter[k]);
    transform(in, job->roots, size, 1, out, out + size);
    for (int64_t k = 0; k < n; k++)
        out[k] = multiply(out[k], chirp[k]);
}

static float *part_of(const bv_view *v, char *line, int64_t index, int64_t part) {
    return (float *)(line + index * v->strides[v->ndim - 2] + part * v->strides[v->ndim - 1]);
}

static void transform_line(void *argument, int64_t index, int worker) {
    const fourier_job *job = argument;
    const bv_view *x = job->x, *y = job->y;
    const int64_t n = job->plan->length, *given = x->shape + x->ndim - 2;
    const int64_t size = job->plan->size;
    point *in = job->lines + 3 * size * worker, *out = in + size;
    char *line = bv_address_in(x, x->ndim - 2, index);
    for (int64_t i = 0; i < n; i++)
        if (job->plan->is_hermitian && 2 * i > n)
            in[i] = (point){in[n - i].re, -in[n - i].im};
        else if (i < given[0])
            in[i] = (point){*part_of(x, line, i, 0), given[1] > 1 ? *part_of(x, line, i, 1) : 0};
        else
            in[i] = (point){0};
    if (size == n)
        transform(in, job->roots, n, 1, out, out + n);
    else
        convolve_with_chirp(job, in, out);
    const double scale = job->plan->is_inverse ? 1 / (double)n : 1;
    line = bv_address_in(y, y->ndim - 2, index);
    for (int64_t i = 0; i < y->shape[y->ndim - 2]; i++)
        for (int64_t part = 0; part < y->shape[y->ndim - 1]; part++)
            *part_of(y, line, i, part) = (float)(scale * (part ? out[i].im : out[i].re));
}

void bv_run_fourier(bevel_context *context, const bv_fourier_plan *plan, const double *tables,
                    const bv_view *x, const bv_view *y, void *scratch) {
    fourier_job job = {plan, x, y, (const point *)tables, scratch};
    bv_parallel(context, plan->workers, y->count / y->shape[y->ndim - 2] / y->shape[y->ndim - 1],
                transform_line, &job);
}
