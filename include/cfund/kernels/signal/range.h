/* How large many values are: the least and the greatest, and how many are small. */
#ifndef CFUND_SIGNAL_RANGE_H
#define CFUND_SIGNAL_RANGE_H

#include "cfund/api/signal.h"
#include "cfund/kernels/lanes.h"

#define RANGE_TASKS 16
#define RANGE_CHAINS 4
#define CENSUS_SHARE 16384 /* values in a task: few enough to count exactly in `real` */

typedef struct {
    const real *x;
    ptrdiff_t count, share;
    real low[RANGE_TASKS], high[RANGE_TASKS];
} range_job;

/* Unlike fmin and fmax, keeps a NaN. */
CFUND_INLINE void range_widen(real *low, real *high, real value) {
    if (value < *low || value != value) *low = value;
    if (value > *high || value != value) *high = value;
}

static void range_task(void *argument, ptrdiff_t task, int worker) {
    range_job *job = argument;
    ptrdiff_t i = task * job->share;
    const ptrdiff_t end = least(i + job->share, job->count);
    vec lows[RANGE_CHAINS], highs[RANGE_CHAINS], zeros[RANGE_CHAINS]; /* 0 * x finds NaN and Inf */
    (void)worker;
    for (int c = 0; c < RANGE_CHAINS; c++) lows[c] = highs[c] = vset(job->x[i]), zeros[c] = vset(0);
    while (i + RANGE_CHAINS * LANES <= end) {
        CFUND_UNROLL
        for (int c = 0; c < RANGE_CHAINS; c++, i += LANES) {
            vec x = vload(job->x + i);
            CFUND_OPAQUE_VECTOR(x);
            lows[c] = vmin(lows[c], x);
            highs[c] = vmax(highs[c], x);
            zeros[c] = vfma(x, vset(0), zeros[c]);
        }
    }
    real low = job->x[end - 1], high = low, zero = 0, lanes[2 * LANES];
    for (int c = 0; c < RANGE_CHAINS; c++) {
        vstore(lanes, lows[c]);
        vstore(lanes + LANES, highs[c]);
        for (int lane = 0; lane < 2 * LANES; lane++) range_widen(&low, &high, lanes[lane]);
        zero += vsum(zeros[c]);
    }
    for (; i < end; i++) range_widen(&low, &high, job->x[i]), zero += 0 * job->x[i];
    job->low[task] = low + zero;
    job->high[task] = high + zero;
}

static void range_run(const cfund_plan *plan, const void *x, ptrdiff_t count, double range[2]) {
    range_job job = {x, count, most(ceil_div(count, RANGE_TASKS), 1024 * LANES), {0}, {0}};
    const ptrdiff_t tasks = ceil_div(count, job.share);
    run_on_workers(plan, tasks, range_task, &job);
    real low = job.low[0], high = job.high[0];
    for (ptrdiff_t task = 1; task < tasks; task++) {
        range_widen(&low, &high, job.low[task]);
        range_widen(&low, &high, job.high[task]);
    }
    range[0] = low, range[1] = high;
}

typedef struct {
    const real *x;
    ptrdiff_t count;
    const double *limits;
    cfund_atomic below[CFUND_CENSUS_LIMITS];
} census_job;

static void census_task(void *argument, ptrdiff_t task, int worker) {
    census_job *job = argument;
    const ptrdiff_t end = least((task + 1) * CENSUS_SHARE, job->count);
    const real *x = job->x;
    vec limits[CFUND_CENSUS_LIMITS], below[CFUND_CENSUS_LIMITS];
    (void)worker;
    for (int k = 0; k < CFUND_CENSUS_LIMITS; k++)
        limits[k] = vset((real)job->limits[k]), below[k] = vset(0);
    for (ptrdiff_t i = task * CENSUS_SHARE; i < end; i += LANES) {
        const vec size = keep_lanes(vabs(load_lanes(x + i, end - i)), end - i, (real)INFINITY);
        CFUND_UNROLL
        for (int k = 0; k < CFUND_CENSUS_LIMITS; k++)
            below[k] = vadd(below[k], vselect(vless(size, limits[k]), vset(1), vset(0)));
    }
    for (int k = 0; k < CFUND_CENSUS_LIMITS; k++)
        cfund_atomic_add(&job->below[k], (int64_t)vsum(below[k]));
}

static void census_run(const cfund_plan *plan, const void *x, ptrdiff_t count,
                       const double limits[CFUND_CENSUS_LIMITS],
                       ptrdiff_t below[CFUND_CENSUS_LIMITS]) {
    census_job job = {x, count, limits, {0}};
    run_on_workers(plan, ceil_div(count, CENSUS_SHARE), census_task, &job);
    for (int k = 0; k < CFUND_CENSUS_LIMITS; k++) below[k] = (ptrdiff_t)job.below[k];
}

#endif
