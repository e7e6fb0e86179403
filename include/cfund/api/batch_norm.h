/* A batch normalisation as api/layers/batch_norm.c plans it. */
#ifndef CFUND_BATCH_NORM_H
#define CFUND_BATCH_NORM_H

#include "cfund/api/layers.h"

/* What the sweeps know of a channel. With c = x unit - pivot, the output before its activation is
 * c scale + shift, and dx = (g scale + c slope + offset) unit. kernels/layers/moments.h says why.
 */
enum { NORM_UNIT, NORM_PIVOT, NORM_SCALE, NORM_SHIFT, NORM_SLOPE, NORM_OFFSET, NORM_TERMS };

/* Channels-last, a group spans whole pairs of cache lines. */
#define GROUP_UNIT 32

/* A task takes a part of the batch's positions, and a group of the channels. If there is only one
 * part, a task makes all the sweeps of its group, while that is in cache. */
typedef struct batch_norm_job {
    const cfund_plan *plan;
    cfund_batch_norm_spec spec; /* with no pitch left 0 */
    ptrdiff_t part, parts, group, groups;
    ptrdiff_t pooled; /* neighbouring channels that share their statistics */
    double count;     /* of the values in a channel */

    const ptrdiff_t *lengths;
    const void *x, *addend, *dy, *weight, *bias;
    double *mean, *variance;
    void *out, *daddend, *dweight, *dbias; /* `out` is y or dx */
    const void *running[2];                /* the mean and the variance, or NULL */
    void *new_running[2];
    double share; /* of this batch in those */

    void *terms;             /* (NORM_TERMS, channels) */
    double *sums;            /* (parts, 2, channels) */
    cfund_atomic is_suspect; /* a statistic is not finite */
} batch_norm_job;

/* The positions of y in all the samples, if there is a window. */
static inline ptrdiff_t pooled_positions(const cfund_batch_norm_spec *spec) {
    const ptrdiff_t *image = spec->image, *window = spec->window;
    const ptrdiff_t images = spec->layout.samples * spec->layout.positions / (image[0] * image[1]);
    return images * (image[0] / window[0]) * (image[1] / window[1]);
}

static inline void *moved(const void *array, ptrdiff_t bytes) {
    return array ? (char *)array + bytes : NULL;
}

/* The job whose batches start so many positions later: whole samples, unless channels are last. */
static inline batch_norm_job moved_by_rows(const batch_norm_job *first, ptrdiff_t rows) {
    const cfund_batch_norm_spec *spec = &first->spec;
    const ptrdiff_t row = rows * dtype_bytes(spec->dtype), channels = spec->layout.channels;
    batch_norm_job job = *first;
    job.x = moved(job.x, row * spec->x_pitch), job.dy = moved(job.dy, row * spec->y_pitch);
    job.addend = moved(job.addend, row * spec->addend_pitch);
    job.out = moved(job.out, row * (job.dy ? channels : spec->y_pitch));
    job.daddend = moved(job.daddend, row * channels);
    return job;
}

#endif
