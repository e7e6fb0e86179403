/* Filtering in the frequency domain: each bin has complex taps of its own, down the rows. */
#ifndef CFUND_SIGNAL_SPECTRA_H
#define CFUND_SIGNAL_SPECTRA_H

#include "cfund/api/signal.h"

#define SPECTRA_ROWS (VECTOR_REGISTERS / 4)
/* Reals in a step across a row, which holds whole complex numbers; and in a task. */
#define SPECTRA_STEP (LANES > 1 ? LANES : 2)
#define SPECTRA_TASK_COLS 1024

typedef struct {
    const cfund_spectra *shape;
    real *x;
    const real *kernel;
} spectra_job;

/* (a + ib)(c - id) = (ac + bd) + i(bc - ad), for the first `cols` reals of `rows` rows. */
CFUND_INLINE void spectra_tile(int rows, ptrdiff_t cols, real *x, const real *kernel,
                               ptrdiff_t taps, ptrdiff_t pitch) {
#if LANES > 1
    static const real odd_lanes[16] = {0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1};
    vec straight[SPECTRA_ROWS], crossed[SPECTRA_ROWS]; /* (ac, bd) and (ad, bc) */
    CFUND_UNROLL
    for (int r = 0; r < rows; r++) straight[r] = crossed[r] = vset(0);
    for (ptrdiff_t at = 0; at < taps * pitch; at += pitch) {
        const vec tap = cols == LANES ? vload(kernel + at) : vload_part(kernel + at, cols);
        const vec swapped = vswap_pairs(tap);
        CFUND_UNROLL
        for (int r = 0; r < rows; r++) {
            const real *from = x + at + r * pitch;
            vec input = cols == LANES ? vload(from) : vload_part(from, cols);
            CFUND_OPAQUE_VECTOR(input);
            straight[r] = vfma(input, tap, straight[r]);
            crossed[r] = vfma(input, swapped, crossed[r]);
        }
    }
    const vmask is_real = vequal(vload(odd_lanes), vset(0));
    CFUND_UNROLL
    for (int r = 0; r < rows; r++) {
        const vec result = vselect(is_real, vadd(straight[r], vswap_pairs(straight[r])),
                                   vsub(crossed[r], vswap_pairs(crossed[r])));
        if (cols == LANES)
            vstore(x + r * pitch, result);
        else
            vstore_part(x + r * pitch, result, cols);
    }
#else
    (void)cols;
    for (int r = 0; r < rows; r++, x += pitch) {
        real re = 0, im = 0;
        for (ptrdiff_t at = 0; at < taps * pitch; at += pitch) {
            re += x[at] * kernel[at] + x[at + 1] * kernel[at + 1];
            im += x[at + 1] * kernel[at] - x[at] * kernel[at + 1];
        }
        x[0] = re, x[1] = im;
    }
#endif
}

/* Tasks own columns, since each row is read by those above it before it is overwritten. */
static void spectra_task(void *argument, ptrdiff_t task, int worker) {
    const spectra_job *job = argument;
    const ptrdiff_t rows = job->shape->rows, taps = job->shape->taps, pitch = 2 * job->shape->bins;
    const ptrdiff_t across = ceil_div(pitch, SPECTRA_TASK_COLS), item = task / across;
    const ptrdiff_t left = task % across * SPECTRA_TASK_COLS;
    const ptrdiff_t right = least(left + SPECTRA_TASK_COLS, pitch);
    real *x = job->x + item * (rows + taps - 1) * pitch;
    const real *kernel = job->kernel + (job->shape->kernels > 1 ? item : 0) * taps * pitch;
    (void)worker;

    /* A band is tall enough to reuse a column of taps, yet the next column finds it in cache. */
    const ptrdiff_t band = round_up(2 * taps, SPECTRA_ROWS);
    for (ptrdiff_t top = 0; top < rows; top += band) {
        const ptrdiff_t bottom = least(top + band, rows);
        for (ptrdiff_t j = left; j < right; j += SPECTRA_STEP) {
            const ptrdiff_t cols = least(SPECTRA_STEP, right - j);
            ptrdiff_t i = top;
            for (; cols == SPECTRA_STEP && i + SPECTRA_ROWS <= bottom; i += SPECTRA_ROWS) {
                for (int r = 0; r < SPECTRA_ROWS; r++)
                    cfund_prefetch(x + (i + taps - 1 + r) * pitch + least(j + 2 * LANES, right));
                spectra_tile(SPECTRA_ROWS, SPECTRA_STEP, x + i * pitch + j, kernel + j, taps,
                             pitch);
            }
            for (; i < bottom; i++)
                spectra_tile(1, cols, x + i * pitch + j, kernel + j, taps, pitch);
        }
    }
}

static void spectra_run(const cfund_plan *plan, const cfund_spectra *shape, void *x,
                        const void *kernel) {
    spectra_job job = {shape, x, kernel};
    run_on_workers(plan, shape->batch * ceil_div(2 * shape->bins, SPECTRA_TASK_COLS), spectra_task,
                   &job);
}

#endif
