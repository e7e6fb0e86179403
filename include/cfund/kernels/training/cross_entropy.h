/* Softmax, cross-entropy and its gradient, a row at a time while the row is in cache. */
#ifndef CFUND_CROSS_ENTROPY_H
#define CFUND_CROSS_ENTROPY_H

#include "cfund/api/training.h"
#include "cfund/kernels/copy.h"
#include "cfund/kernels/exponential.h"
#include "cfund/kernels/lanes.h"

/* A NaN may be passed over here. It reaches the loss through the sum of exponentials. */
static inline real cross_entropy_peak(const real *z, ptrdiff_t classes) {
    real lanes[LANES];
    if (classes > LANES) {
        vec peaks = vload(z + classes - LANES);
        for (ptrdiff_t c = 0; c + LANES < classes; c += LANES) peaks = vmax(peaks, vload(z + c));
        vstore(lanes, peaks);
        z = lanes;
        classes = LANES;
    }
    real peak = -REAL_MAX;
    for (ptrdiff_t c = 0; c < classes; c++) peak = peak > z[c] ? peak : z[c];
    return peak;
}

/* Writes factor * (softmax(z) - onehot(label)) to dz, and returns -log softmax(z)[label]. */
CFUND_INLINE real cross_entropy_row(real *dz, const real *z, ptrdiff_t classes, ptrdiff_t label,
                                    real factor) {
    const ptrdiff_t body = (classes - 1) / LANES * LANES, tail = classes - body;
    const real peak = cross_entropy_peak(z, classes);
    const vec last = keep_lanes(vexp(below_top(vload_part(z + body, tail), vset(peak))), tail, 0);
    vec sums = last;
    for (ptrdiff_t c = 0; c < body; c += LANES) {
        const vec e = vexp(below_top(vload(z + c), vset(peak)));
        vstore(dz + c, e);
        sums = vadd(sums, e);
    }
    const real sum = vsum(sums);
    const vec scale = vset(factor / sum);
    for (ptrdiff_t c = 0; c < body; c += LANES) vstore(dz + c, vmul(vload(dz + c), scale));
    vstore_part(dz + body, vmul(last, scale), tail);
    const real loss = BY_DTYPE(logf, log)(sum) + (z[label] == peak ? 0 : peak - z[label]);
    dz[label] -= factor;
    return loss;
}

static void cross_entropy_task(void *argument, ptrdiff_t task, int worker) {
    (void)worker;
    const cross_entropy_job batch = *(const cross_entropy_job *)argument;
    const real *logits = batch.logits, *weights = batch.weights;
    real *losses = batch.losses, *gradient = batch.gradient;
    const ptrdiff_t classes = batch.classes;
    const ptrdiff_t end = least((task + 1) * batch.task_rows, batch.rows);
    for (ptrdiff_t row = task * batch.task_rows; row < end; row++) {
        const ptrdiff_t label = batch.labels[row];
        real *dz = gradient + row * classes;
        if (label < 0 || label >= classes || (weights && weights[label] == 0)) {
            fill(dz, 0, classes);
            losses[row] = 0;
        } else {
            const real weight = weights ? weights[label] : 1;
            losses[row] = weight * cross_entropy_row(dz, logits + row * classes, classes, label,
                                                     (real)(weight * batch.scale));
        }
    }
}

#endif
