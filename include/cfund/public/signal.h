/* Signal filtering. */
#ifndef CFUND_PUBLIC_SIGNAL_H
#define CFUND_PUBLIC_SIGNAL_H

#define CFUND_FILTER_MAX_RANK 64

/* What lies beyond the ends of a b c, by the names of NumPy's pad. */
typedef enum {
    CFUND_BOUNDARY_ZEROS,     /* 0 0 | a b c | 0 0, multiplied like any other value */
    CFUND_BOUNDARY_REFLECT,   /* c b | a b c | b a */
    CFUND_BOUNDARY_SYMMETRIC, /* b a | a b c | c b */
    CFUND_BOUNDARY_EDGE,      /* a a | a b c | c c */
    CFUND_BOUNDARY_WRAP,      /* b c | a b c | a b */
    CFUND_BOUNDARY_COUNT
} cfund_boundary;

/* Along each axis, for i below `outputs` and t below `taps`,
 *     y[i] = sum over t of x[first + i + t] * kernel[t].
 * To convolve, point at the kernel's last tap and negate its strides. */
typedef struct {
    ptrdiff_t size, taps, outputs, first; /* size is x's; it and taps are at least 1 */
    ptrdiff_t x_stride, kernel_stride;
    ptrdiff_t kernel_step; /* if not 0, output i has a kernel of its own, i steps on */
} cfund_filter_axis;

typedef struct {
    cfund_dtype dtype;
    cfund_boundary boundary;
    int rank;
    cfund_filter_axis axes[CFUND_FILTER_MAX_RANK];
} cfund_filter;

/* Sums the products directly, keeping denormals.
 * Arrays: x, kernel, y. The last is dense, with the last axis fastest. */
cfund_status cfund_plan_filter(const cfund_context *context, const cfund_filter *filter,
                               cfund_plan **plan);

/* The step between the transforms of a partitioned FFT correlation. x is (batch, rows + taps - 1,
 * bins) and kernel is (kernels, taps, bins): dense, of complex numbers. In place, for i below rows,
 *     x[b][i][f] = sum over t of x[b][i + t][f] * conj(kernel[b][t][f]). */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t batch, kernels; /* kernels is 1 or batch */
    ptrdiff_t rows, taps, bins;
} cfund_spectra;

/* Arrays: kernel, x. */
cfund_status cfund_plan_spectra(const cfund_context *context, const cfund_spectra *spectra,
                                cfund_plan **plan);

/* The least and the greatest of one or more values, or two NaNs if any value is not finite. They
 * tell whether a transform is safe, and bound its error. Arrays: x, range (two doubles). */
cfund_status cfund_plan_range(const cfund_context *context, const cfund_flat_spec *spec,
                              cfund_plan **plan);

/* How many of the values have a magnitude below each limit.
 * Arrays: x, limits (doubles), below (ptrdiff_t). */
#define CFUND_CENSUS_LIMITS 4
cfund_status cfund_plan_census(const cfund_context *context, const cfund_flat_spec *spec,
                               cfund_plan **plan);

/* Lends the pool for the caller's transforms: calls run(job, task, worker) for each task below
 * count. `worker` is below `workers`, and can index scratch memory. */
cfund_status cfund_filter_tasks(const cfund_context *context, int workers, ptrdiff_t count,
                                void (*run)(void *job, ptrdiff_t task, int worker), void *job);

#endif
