/* Layers with one channel a group. Nothing is summed across channels, so the register tile would
 * load a vector for every multiply-add. These kernels slide a few taps along a segment of a row
 * instead, and use each loaded vector for all of them. They do so little with a cell that a padded
 * copy would double their time, so they skip the padding and can read the source where it is. */
#ifndef CFUND_CONV_DEPTHWISE_H
#define CFUND_CONV_DEPTHWISE_H

#include "cfund/kernels/conv/phases.h"

#define SLIDE_TAPS 4
#define SLIDE_OUTPUTS (VECTOR_REGISTERS / 2)

/* One phase of a block, for one vector of channels. */
typedef struct {
    const real *source;
    real *target, *weights, *bias; /* in the gradient: dy, and the sums for the other two */
    ptrdiff_t lanes;

    const conv_axis *axes;
    const unpadded_source *cells;
    const block_phase *phase;
    const slide_term *terms, *terms_end;
    /* Strides between a term's taps, between the kernel's rows and between its planes. */
    ptrdiff_t cell, row, plane;                      /* in the source */
    ptrdiff_t tap_spacing, weight_row, weight_plane; /* in the weights */
} slide_job;

static slide_job begin_slide(const conv_task *t, const unpadded_source *s, const block_phase *b) {
    const conv_axis *a = &t->plan->axes[CONV_WIDTH_AXIS];
    const ptrdiff_t taps = b->taps[3];
    const ptrdiff_t spacing = a->step % a->tap_step ? taps : least(a->step / a->tap_step, taps);
    slide_term *terms = CONV_SCRATCH(t, slide_term, terms), *next = terms;
    for (ptrdiff_t first = 0; first < spacing; first++) {
        for (ptrdiff_t tap = first; tap < taps; tap += next++->taps * spacing) {
            const ptrdiff_t left = ceil_div(taps - tap, spacing);
            const ptrdiff_t x = s->start[3] + b->shift[3] + tap * a->tap_step;
            *next = (slide_term){.source = x * s->view.stride[3],
                                 .first_tap = tap,
                                 .taps = ceil_div(left, ceil_div(left, SLIDE_TAPS)),
                                 .begin = ceil_div(most(-x, 0), a->step),
                                 .end = ceil_div(most(s->cells[3] - x, 0), a->step)};
        }
    }
    return (slide_job){.axes = t->plan->axes,
                       .cells = s,
                       .phase = b,
                       .terms = terms,
                       .terms_end = next,
                       .cell = a->step * s->view.stride[3],
                       .row = t->plan->axes[2].tap_step * s->view.stride[2],
                       .plane = t->plan->axes[1].tap_step * s->view.stride[1],
                       .tap_spacing = spacing * LANES,
                       .weight_row = taps * LANES,
                       .weight_plane = b->taps[2] * taps * LANES};
}

/* The rows of the kernel, in one plane, that meet the source. */
typedef struct {
    const real *source;
    real *weights;
    ptrdiff_t count;
} slide_rows;

/* Cell k meets tap g at output k - g. Forward, `row` holds the outputs and `taps` the weights. In
 * the gradient `row` holds dy, and two sets of sums in `taps` take turns, to hide the latency. */
CFUND_INLINE void slide(vec *row, const slide_job *job, slide_rows rows, ptrdiff_t begin,
                        ptrdiff_t end, int count, int gradient) {
    const ptrdiff_t cell = job->cell, spacing = job->tap_spacing;
    for (; rows.count > 0; rows.count--, rows.source += job->row, rows.weights += job->weight_row) {
        const real *from = rows.source;
        vec taps[2][SLIDE_TAPS];
        CFUND_UNROLL
        for (int g = 0; g < count; g++) {
            taps[0][g] = gradient ? vset(0) : vload(rows.weights + g * spacing);
            taps[1][g] = vset(0);
        }
        CFUND_UNROLL
        for (int k = 0; k < SLIDE_OUTPUTS + count - 1; k++) {
            if (k >= end) break;
            if (k > 0) from += cell;
            CFUND_OPAQUE(from);
            if (k < begin) continue;
            vec x = vload(from);
            CFUND_OPAQUE_VECTOR(x);
            CFUND_UNROLL
            for (int g = 0; g < count; g++) {
                if (k < g || k - g >= SLIDE_OUTPUTS) continue;
                if (gradient)
                    taps[k % 2][g] = vfma(x, row[k - g], taps[k % 2][g]);
                else
                    row[k - g] = vfma(x, taps[0][g], row[k - g]);
            }
        }
        if (!gradient) continue;
        CFUND_UNROLL
        for (int g = 0; g < count; g++) {
            real *sum = rows.weights + g * spacing;
            vstore(sum, vadd(vload(sum), vadd(taps[0][g], taps[1][g])));
        }
    }
}

/* Outputs x to x + count of one row, from `planes` planes of the kernel. */
CFUND_INLINE void slide_segment(const slide_job *job, slide_rows rows, ptrdiff_t planes,
                                real *target, ptrdiff_t x, ptrdiff_t count, int gradient) {
    const ptrdiff_t target_step = job->phase->target.stride[3];
    vec row[SLIDE_OUTPUTS], total = vset(0);
    CFUND_UNROLL
    for (int j = 0; j < SLIDE_OUTPUTS; j++) {
        row[j] = !gradient ? vload(job->bias) : vset(0);
        if (!gradient || j >= count) continue;
        row[j] = vload(target);
        total = vadd(total, row[j]);
        target += target_step;
        CFUND_OPAQUE(target);
    }

    for (; planes > 0; planes--, rows.source += job->plane, rows.weights += job->weight_plane) {
        for (const slide_term *term = job->terms; term < job->terms_end; term++) {
            const slide_rows at = {rows.source + x * job->cell + term->source,
                                   rows.weights + term->first_tap * LANES, rows.count};
            const ptrdiff_t begin = term->begin - x;
            const ptrdiff_t end = least(term->end - x, count + term->taps - 1);
            switch (term->taps) {
            case 1: slide(row, job, at, begin, end, 1, gradient); break;
            case 2: slide(row, job, at, begin, end, 2, gradient); break;
            case 3: slide(row, job, at, begin, end, 3, gradient); break;
            default: slide(row, job, at, begin, end, 4, gradient);
            }
        }
    }

    if (gradient) {
        vstore(job->bias, vadd(vload(job->bias), total));
        return;
    }
    const ptrdiff_t lanes = job->lanes;
    CFUND_UNROLL
    for (int j = 0; j < SLIDE_OUTPUTS; j++, target += target_step) {
        CFUND_OPAQUE(target);
        if (j >= count) break;
        store_lanes(target, row[j], lanes);
    }
}

/* For grid point j of an axis: how many taps meet the source, the first of them, and its cell. */
CFUND_INLINE ptrdiff_t taps_inside(const slide_job *job, int axis, ptrdiff_t j, ptrdiff_t *first,
                                   ptrdiff_t *cell) {
    const ptrdiff_t tap_step = job->axes[axis].tap_step, cells = job->cells->cells[axis];
    ptrdiff_t end = job->phase->taps[axis];
    *cell = job->cells->start[axis] + job->phase->shift[axis] + j * job->axes[axis].step;
    while (end > 0 && *cell + (end - 1) * tap_step >= cells) end--;
    for (*first = 0; *first < end && *cell < 0; ++*first) *cell += tap_step;
    return end - *first;
}

CFUND_INLINE void slide_block(const slide_job *job, int gradient) {
    const ptrdiff_t *points = job->phase->points, *to = job->phase->target.stride;
    const ptrdiff_t *from = job->cells->view.stride, width = points[3];
    const ptrdiff_t segment = ceil_div(width, most(ceil_div(width, SLIDE_OUTPUTS), 1));
    for (ptrdiff_t n = 0; n < points[0]; n++) {
        for (ptrdiff_t z = 0, plane, depth; z < points[1]; z++) {
            const ptrdiff_t planes = taps_inside(job, 1, z, &plane, &depth);
            for (ptrdiff_t y = 0, row, height; y < points[2]; y++) {
                slide_rows rows = {.count = taps_inside(job, 2, y, &row, &height)};
                rows.source = job->source + n * from[0] + depth * from[1] + height * from[2];
                rows.weights = job->weights + plane * job->weight_plane + row * job->weight_row;
                real *target = job->target + n * to[0] + z * to[1] + y * to[2];
                for (ptrdiff_t x = 0; x < width; x += segment)
                    slide_segment(job, rows, planes, target + x * to[3], x,
                                  least(segment, width - x), gradient);
            }
        }
    }
}

CFUND_NOINLINE void slide_forward(const slide_job *job) { slide_block(job, 0); }
CFUND_NOINLINE void slide_gradient(const slide_job *job) { slide_block(job, 1); }

/* The target must be channels-last. */
static void depthwise_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    const unpadded_source s = stage_unpadded(t);
    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase b = begin_phase(t, target, extent, index);
        slide_job job = begin_slide(t, &s, &b);
        for (ptrdiff_t c = 0; c < t->groups; c += LANES) {
            const ptrdiff_t channel = t->first_group + c;
            job.source = s.view.data + c;
            job.target = b.target.data + c;
            job.weights = t->packed + b.first_row * p->matrix.pitch +
                          channel * b.taps[1] * b.taps[2] * b.taps[3];
            job.bias = t->packed + p->packed_bias + channel;
            job.lanes = t->groups - c;
            slide_forward(&job);
        }
    }
}

/* sums[tap][c] += source[pixel + tap, c] * target[pixel, c], and bias_sums[c] += target[pixel, c]
 */
static void depthwise_gradient_block(const conv_task *t, conv_view target, real *sums,
                                     real *bias_sums, int accumulate) {
    const conv_plan *p = t->plan;
    const unpadded_source s = stage_unpadded(t);
    const block_phase b = begin_phase(t, target, t->points, 0);
    slide_job job = begin_slide(t, &s, &b);
    job.weights = CONV_SCRATCH(t, real, weights);
    job.bias = job.weights + p->taps * LANES;
    for (ptrdiff_t c = 0; c < t->groups; c += LANES) {
        job.source = s.view.data + c;
        job.target = target.data + c;
        fill(job.weights, 0, (p->taps + 1) * LANES);
        slide_gradient(&job);
        for (ptrdiff_t tap = 0; tap <= p->taps; tap++) {
            real *to = (tap < p->taps ? sums + tap * p->matrix.pitch : bias_sums) + c;
            const vec sum = vload(job.weights + tap * LANES);
            vstore(to, accumulate ? vadd(vload(to), sum) : sum);
        }
    }
}

#endif
