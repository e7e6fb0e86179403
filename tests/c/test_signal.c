/* Filters and spectra against plain loops. */
#include "check.h"

static ptrdiff_t draw(ptrdiff_t low, ptrdiff_t high) { return low + rand() % (high - low + 1); }

/* Folds i back a step at a time, where the library takes a remainder. -1 stands for a zero. */
static ptrdiff_t source(cfund_boundary boundary, ptrdiff_t i, ptrdiff_t n) {
    while (i < 0 || i >= n) {
        if (boundary == CFUND_BOUNDARY_ZEROS) return -1;
        if (boundary == CFUND_BOUNDARY_EDGE || n == 1) return i < 0 ? 0 : n - 1;
        if (boundary == CFUND_BOUNDARY_WRAP) i += i < 0 ? n : -n;
        if (boundary == CFUND_BOUNDARY_REFLECT) i = i < 0 ? -i : 2 * n - 2 - i;
        if (boundary == CFUND_BOUNDARY_SYMMETRIC) i = i < 0 ? -i - 1 : 2 * n - 1 - i;
    }
    return i;
}

static double sum(const cfund_filter *filter, int level, const ptrdiff_t *output, const void *x,
                  ptrdiff_t x_at, const void *kernel, ptrdiff_t kernel_at) {
    if (level == filter->rank)
        return get(filter->dtype, x, x_at) * get(filter->dtype, kernel, kernel_at);
    const cfund_filter_axis *axis = &filter->axes[level];
    double total = 0;
    for (ptrdiff_t t = 0; t < axis->taps; t++) {
        const ptrdiff_t i = source(filter->boundary, axis->first + output[level] + t, axis->size);
        if (i >= 0)
            total += sum(filter, level + 1, output, x, x_at + i * axis->x_stride, kernel,
                         kernel_at + output[level] * axis->kernel_step + t * axis->kernel_stride);
    }
    return total;
}

/* Gives the axes dense strides. Those whose kernel_step is set get a kernel for each output. */
static void check_filter(cfund_context *context, cfund_filter *filter) {
    const cfund_dtype dtype = filter->dtype;
    ptrdiff_t inputs = 1, taps = 1, outputs = 1, bytes, at[3];
    for (int i = filter->rank - 1; i >= 0; i--) {
        cfund_filter_axis *axis = &filter->axes[i];
        axis->x_stride = inputs, inputs *= axis->size;
        axis->kernel_stride = taps, taps *= axis->taps;
        if (axis->kernel_step) axis->kernel_step = taps, taps *= axis->outputs;
        outputs *= axis->outputs;
    }
    const void *x = random_array(dtype, inputs), *kernel = random_array(dtype, taps);
    double *expected = new_array(CFUND_FLOAT64, outputs), cycles;
    for (ptrdiff_t o = 0; o < outputs; o++) {
        ptrdiff_t rest = o;
        for (int i = filter->rank - 1; i >= 0; rest /= filter->axes[i--].outputs)
            at[i] = rest % filter->axes[i].outputs;
        expected[o] = sum(filter, 0, at, x, 0, kernel, 0);
    }
    CHECK(cfund_filter_needs(context, filter, &bytes, &cycles) == CFUND_OK && cycles > 0);
    void *y = new_array(dtype, outputs), *workspace = new_workspace(bytes);
    CHECK(cfund_filter_apply(context, filter, x, kernel, y, workspace, 0) == CFUND_SMALL_WORKSPACE);
    CHECK(cfund_filter_apply(context, filter, x, kernel, y, workspace, bytes) == CFUND_OK);
    CHECK(is_close(dtype, y, expected, outputs));
}

static void test_random_filters(cfund_context *context, cfund_dtype dtype) {
    static const ptrdiff_t longest[] = {400, 36, 11};
    for (int trial = 0; trial < 90; trial++) {
        cfund_filter filter = {dtype, (cfund_boundary)(trial % 5), 1 + trial % 3, {{0}}};
        const ptrdiff_t most = longest[filter.rank - 1];
        for (int i = 0; i < filter.rank; i++) {
            cfund_filter_axis *axis = &filter.axes[i];
            axis->size = axis->outputs = draw(1, most);
            axis->taps = 1;
            if (draw(0, 3) == 0) continue; /* a batch, or channels */
            axis->taps = draw(1, most / 3);
            axis->outputs = draw(2, most);
            axis->first = draw(-axis->taps, 0);
            axis->kernel_step = draw(0, 7) == 0;
        }
        check_filter(context, &filter);
    }
}

/* Many blocks; many pieces under tiles and under dot products; shares of them; a window that
 * misses the input. */
static void test_large_filters(cfund_context *context, cfund_dtype dtype) {
    static const cfund_filter_axis lines[] = {
        {40000, 5, 40004, -4, 0, 0, 0}, {300, 4500, 270, -2000, 0, 0, 0},
        {5000, 5000, 3, -1, 0, 0, 0},   {10, 3000, 5, 20, 0, 0, 0},
        {40004, 40000, 5, 0, 0, 0, 0},  {9000, 20000, 150, -75, 0, 0, 0}};
    for (int i = 0; i < 6; i++) {
        cfund_filter filter = {dtype, CFUND_BOUNDARY_ZEROS, 1, {lines[i]}};
        check_filter(context, &filter);
    }
}

static void test_refusals(cfund_context *context, cfund_dtype dtype) {
    cfund_filter filter = {dtype, CFUND_BOUNDARY_ZEROS, 1, {{4, 2, 0, 0, 1, 1, 0}}};
    CHECK(cfund_filter_apply(context, &filter, NULL, NULL, NULL, NULL, 0) == CFUND_OK);
    filter.axes[0].outputs = 3;
    CHECK(cfund_filter_apply(context, &filter, NULL, NULL, NULL, NULL, 0) == CFUND_BAD_ARGUMENT);
    filter.axes[0].outputs = (ptrdiff_t)((size_t)-1 / 2);
    CHECK(cfund_filter_apply(context, &filter, NULL, NULL, NULL, NULL, 0) == CFUND_TOO_LARGE);
    filter.axes[0].size = 0;
    CHECK(cfund_filter_apply(context, &filter, NULL, NULL, NULL, NULL, 0) == CFUND_BAD_SHAPE);
}

static void test_spectra(cfund_context *context, const cfund_spectra shape) {
    const cfund_dtype dtype = shape.dtype;
    const ptrdiff_t pitch = 2 * shape.bins, item = (shape.rows + shape.taps - 1) * pitch;
    void *x = random_array(dtype, shape.batch * item);
    const void *kernel = random_array(dtype, shape.kernels * shape.taps * pitch);
    double *expected = new_array(CFUND_FLOAT64, shape.batch * item);
    for (ptrdiff_t i = 0; i < shape.batch * item; i += 2) {
        double re = get(dtype, x, i), im = get(dtype, x, i + 1);
        if (i % item < shape.rows * pitch) {
            re = im = 0;
            for (ptrdiff_t t = 0; t < shape.taps; t++) {
                const ptrdiff_t k = (i / item % shape.kernels * shape.taps + t) * pitch + i % pitch;
                const double a = get(dtype, x, i + t * pitch), b = get(dtype, x, i + t * pitch + 1);
                const double c = get(dtype, kernel, k), d = get(dtype, kernel, k + 1);
                re += a * c + b * d, im += b * c - a * d;
            }
        }
        expected[i] = re, expected[i + 1] = im;
    }
    CHECK(cfund_filter_spectra(context, &shape, x, kernel) == CFUND_OK);
    CHECK(is_close(dtype, x, expected, shape.batch * item));
}

static void test_range(cfund_context *context, cfund_dtype dtype, ptrdiff_t count) {
    void *x = random_array(dtype, count);
    double range[2];
    for (int trial = 0; trial < 8; trial++) {
        const ptrdiff_t at = trial ? draw(0, count - 1) : count - 1;
        put(dtype, x, at, trial % 2 ? NAN : -INFINITY);
        CHECK(cfund_filter_range(context, dtype, x, count, range) == CFUND_OK);
        CHECK(isnan(range[0]) && isnan(range[1]));
        for (int end = 0; end < 2; end++) {
            put(dtype, x, at, end ? 2 : -2);
            CHECK(cfund_filter_range(context, dtype, x, count, range) == CFUND_OK);
            CHECK(range[end] == (end ? 2 : -2));
        }
        put(dtype, x, at, 0);
    }

    const double limits[CFUND_CENSUS_LIMITS] = {0, 0.25, 2, INFINITY};
    ptrdiff_t below[CFUND_CENSUS_LIMITS], small = 0;
    for (ptrdiff_t i = 0; i < count; i++) small += fabs(get(dtype, x, i)) < limits[1];
    CHECK(cfund_filter_census(context, dtype, x, count, limits, below) == CFUND_OK);
    CHECK(below[0] == 0 && below[1] == small && below[2] == count && below[3] == count);
}

static void mark(void *job, ptrdiff_t task, int worker) { (void)worker, ((int *)job)[task]++; }

void run_tests(cfund_context *context, cfund_dtype dtype) {
    srand(1);
    test_random_filters(context, dtype);
    test_large_filters(context, dtype);
    test_refusals(context, dtype);
    for (ptrdiff_t count = 1; count < 200000; count *= 7) test_range(context, dtype, count);
    test_spectra(context, (cfund_spectra){dtype, 1, 1, 1, 1, 1});
    test_spectra(context, (cfund_spectra){dtype, 2, 1, 21, 3, 531});
    test_spectra(context, (cfund_spectra){dtype, 3, 3, 16, 11, 13});

    int runs[3] = {0};
    CHECK(cfund_filter_tasks(context, 2, 3, mark, runs) == CFUND_OK);
    CHECK(runs[0] == 1 && runs[1] == 1 && runs[2] == 1);
}
