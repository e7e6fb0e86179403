/* Layers with one channel a group. Nothing is summed across channels, so the register tile would
 * load a vector for every multiply-add. These kernels slide a few taps along a row instead, and use
 * each loaded vector for all of them. */
#ifndef CFUND_CONV_DEPTHWISE_H
#define CFUND_CONV_DEPTHWISE_H

#include "cfund/kernels/conv/phases.h"

#define SLIDE_ROWS (VECTOR_REGISTERS / 16)
/* The gradient goes over this many pixels at a time, so that all taps find them in L1. */
#define BAND_PIXELS 224

/* Taps of one row of the kernel that lie a whole output step apart. */
typedef struct {
    ptrdiff_t source, weight, taps;
} slide_term;

typedef struct {
    const slide_term *terms, *end;
    ptrdiff_t spacing; /* between a term's taps, in the kernel */
    ptrdiff_t cell;    /* the same in the source */
} slide_terms;

static slide_terms list_slide_terms(const conv_task *t, const conv_window *w,
                                    const ptrdiff_t *taps) {
    const ptrdiff_t step = w->step[3], tap = w->tap[3];
    const ptrdiff_t spacing = tap > 0 && step % tap == 0 ? least(step / tap, taps[3]) : taps[3];
    slide_term *terms = CONV_SCRATCH(t, slide_term, tap_list), *next = terms;
    for (ptrdiff_t row = 0; row < taps[1] * taps[2]; row++) {
        const ptrdiff_t start = row / taps[2] * w->tap[1] + row % taps[2] * w->tap[2];
        for (ptrdiff_t first = 0; first < spacing; first++) {
            for (ptrdiff_t x = first, count; x < taps[3]; x += count * spacing) {
                const ptrdiff_t left = ceil_div(taps[3] - x, spacing);
                count = ceil_div(left, ceil_div(left, SLIDE_TAPS));
                *next++ = (slide_term){start + x * tap, row * taps[3] + x, count};
            }
        }
    }
    return (slide_terms){terms, next, spacing, step};
}

CFUND_INLINE vec load_once(const real *at) {
    vec x = vload(at);
    CFUND_OPAQUE_VECTOR(x);
    return x;
}

/* sums[r][j] += weight[g] * cell j + g of row r, for each of the term's taps g. */
CFUND_INLINE void slide(vec sums[][SLIDE_OUTPUTS], const real *const *rows, const slide_terms *s,
                        const slide_term *term, const real *weights, int outputs, int taps) {
    vec weight[SLIDE_TAPS];
    CFUND_UNROLL
    for (int g = 0; g < taps; g++)
        weight[g] = vload(weights + (term->weight + g * s->spacing) * LANES);
    CFUND_UNROLL
    for (int r = 0; r < SLIDE_ROWS; r++) {
        const real *from = rows[r] + term->source;
        CFUND_UNROLL
        for (int k = 0; k < outputs + taps - 1; k++, from += s->cell) {
            CFUND_OPAQUE(from);
            const vec x = load_once(from);
            CFUND_UNROLL
            for (int g = 0; g < taps; g++)
                if (k >= g && k - g < outputs) sums[r][k - g] = vfma(x, weight[g], sums[r][k - g]);
        }
    }
}

/* The rows of one phase, for one vector of channels. */
typedef struct {
    const real *source, *weights, *bias;
    real *target;
    const ptrdiff_t *source_rows, *target_rows;
    ptrdiff_t rows, width, target_step, lanes;
} slide_job;

CFUND_INLINE void slide_rows(slide_job job, slide_terms s, int outputs) {
    /* Segments go in reading order, SLIDE_ROWS at a time. An odd last one is done twice. */
    for (ptrdiff_t row = 0, x = 0; row < job.rows;) {
        const real *from[SLIDE_ROWS];
        real *to[SLIDE_ROWS];
        ptrdiff_t left[SLIDE_ROWS];
        vec sums[SLIDE_ROWS][SLIDE_OUTPUTS];
        CFUND_UNROLL
        for (int r = 0; r < SLIDE_ROWS; r++) {
            const ptrdiff_t at = least(row, job.rows - 1);
            from[r] = job.source + job.source_rows[at] + x * s.cell;
            to[r] = job.target + job.target_rows[at] + x * job.target_step;
            left[r] = job.width - x;
            if ((x += outputs) >= job.width) x = 0, row++;
            CFUND_UNROLL
            for (int j = 0; j < outputs; j++) sums[r][j] = vload(job.bias);
        }
        for (const slide_term *term = s.terms; term < s.end; term++) {
            if (term->taps == 3)
                slide(sums, from, &s, term, job.weights, outputs, 3);
            else if (term->taps == 4)
                slide(sums, from, &s, term, job.weights, outputs, 4);
            else if (term->taps == 2)
                slide(sums, from, &s, term, job.weights, outputs, 2);
            else
                slide(sums, from, &s, term, job.weights, outputs, 1);
        }
        CFUND_UNROLL
        for (int r = 0; r < SLIDE_ROWS; r++) {
            CFUND_UNROLL
            for (int j = 0; j < outputs; j++, to[r] += job.target_step) {
                CFUND_OPAQUE(to[r]);
                if (j < left[r]) store_lanes(to[r], sums[r][j], job.lanes);
            }
        }
    }
}

/* Takes the segment length that wastes less of a row. */
CFUND_NOINLINE void slide_vector(const slide_job *job, const slide_terms *s) {
    if (round_up(job->width, SLIDE_OUTPUTS - 1) < round_up(job->width, SLIDE_OUTPUTS))
        slide_rows(*job, *s, SLIDE_OUTPUTS - 1);
    else
        slide_rows(*job, *s, SLIDE_OUTPUTS);
}

static ptrdiff_t list_rows(ptrdiff_t *list, const ptrdiff_t *points, const ptrdiff_t *strides) {
    const ptrdiff_t counts[CONV_AXES] = {points[0], points[1], points[2], points[3] > 0};
    return list_offsets(list, counts, strides);
}

/* The target must be channels-last. */
static void depthwise_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    const conv_window w = stage_source(t, 0);
    const real *packed = t->call->packed;
    ptrdiff_t *source_rows = CONV_SCRATCH(t, ptrdiff_t, source_list);
    ptrdiff_t *target_rows = CONV_SCRATCH(t, ptrdiff_t, target_list);

    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase b = begin_phase(t, target, extent, index);
        const slide_terms terms = list_slide_terms(t, &w, b.taps);
        list_rows(target_rows, b.points, b.target.stride);
        slide_job job = {.source_rows = source_rows,
                         .target_rows = target_rows,
                         .rows = list_rows(source_rows, b.points, w.step),
                         .width = b.points[3],
                         .target_step = b.target.stride[3]};
        for (ptrdiff_t c = 0; c < t->groups; c += LANES) {
            const ptrdiff_t channel = t->first_group + c;
            job.source = phase_source(&w, &b) + c;
            job.weights = packed + b.first_row * p->matrix.pitch +
                          channel * b.taps[1] * b.taps[2] * b.taps[3];
            job.bias = packed + p->packed_bias + channel;
            job.target = b.target.data + c;
            job.lanes = t->groups - c;
            slide_vector(&job, &terms);
        }
    }
}

/* sums[j][g] += dy[j] * cell j + g, for `count` outputs j. Rows of sums hide the latency. */
CFUND_INLINE void slide_gradient(vec sums[][SLIDE_TAPS], const real *from, ptrdiff_t cell,
                                 const real *dy, ptrdiff_t dy_step, int count, int taps) {
    vec x[SLIDE_TAPS + 3];
    CFUND_UNROLL
    for (int k = 0; k < count + taps - 1; k++) x[k] = load_once(from + k * cell);
    CFUND_UNROLL
    for (int j = 0; j < count; j++) {
        const vec factor = load_once(dy + j * dy_step);
        vec *row = sums[j % (2 * SLIDE_ROWS)];
        CFUND_UNROLL
        for (int g = 0; g < taps; g++) row[g] = vfma(factor, x[j + g], row[g]);
    }
}

/* Adds one term's gradient over the job's rows to `to`, whose taps are `pitch` apart. Here the
 * job's target is the staged dy. */
CFUND_INLINE void add_term_gradient(slide_job job, ptrdiff_t cell, real *to, ptrdiff_t pitch,
                                    int taps) {
    vec sums[2 * SLIDE_ROWS][SLIDE_TAPS];
    CFUND_UNROLL
    for (int k = 0; k < 2 * SLIDE_ROWS * taps; k++) sums[k / taps][k % taps] = vset(0);
    const real *dy = job.target;
    for (ptrdiff_t row = 0; row < job.rows; row++) {
        const real *from = job.source + job.source_rows[row];
        ptrdiff_t left = job.width;
        for (; left >= 4; left -= 4, from += 4 * cell, dy += 4 * job.target_step) {
            CFUND_OPAQUE(from);
            CFUND_OPAQUE(dy);
            slide_gradient(sums, from, cell, dy, job.target_step, 4, taps);
        }
        if (left == 3) slide_gradient(sums, from, cell, dy, job.target_step, 3, taps);
        if (left == 2) slide_gradient(sums, from, cell, dy, job.target_step, 2, taps);
        if (left == 1) slide_gradient(sums, from, cell, dy, job.target_step, 1, taps);
        dy += left * job.target_step;
    }
    CFUND_UNROLL
    for (int g = 0; g < taps; g++) {
        CFUND_UNROLL
        for (int j = 1; j < 2 * SLIDE_ROWS; j++) sums[0][g] = vadd(sums[0][g], sums[j][g]);
        vstore(to + g * pitch, vadd(vload(to + g * pitch), sums[0][g]));
    }
}

CFUND_NOINLINE void add_band_gradient(const slide_job *band, const slide_terms *s, real *sums,
                                      ptrdiff_t pitch) {
    for (const slide_term *term = s->terms; term < s->end; term++) {
        slide_job job = *band;
        real *to = sums + term->weight * pitch;
        job.source += term->source;
        switch (term->taps) {
        case 1: add_term_gradient(job, s->cell, to, s->spacing * pitch, 1); break;
        case 2: add_term_gradient(job, s->cell, to, s->spacing * pitch, 2); break;
        case 3: add_term_gradient(job, s->cell, to, s->spacing * pitch, 3); break;
        default: add_term_gradient(job, s->cell, to, s->spacing * pitch, 4);
        }
    }
}

/* sums[tap][channel] += source[pixel + tap, channel] * target[pixel, channel] */
static void depthwise_gradient_block(const conv_task *t, const conv_window *w, conv_view target,
                                     real *sums) {
    const conv_axis *a = t->plan->axes;
    const ptrdiff_t taps[CONV_AXES] = {1, a[1].kernel, a[2].kernel, a[3].kernel};
    const slide_terms terms = list_slide_terms(t, w, taps);
    ptrdiff_t *source_rows = CONV_SCRATCH(t, ptrdiff_t, source_list);
    const ptrdiff_t rows = list_rows(source_rows, t->points, w->step), width = t->points[3];
    const ptrdiff_t band_rows = most(BAND_PIXELS / width, 1);
    slide_job band = {.target_step = target.stride[3]};

    for (ptrdiff_t c = 0; c < t->groups; c += LANES) {
        for (ptrdiff_t row = 0; row < rows; row += band_rows) {
            for (ptrdiff_t x = 0; x < width; x += BAND_PIXELS) {
                band.source = w->data + c + x * terms.cell;
                band.target = target.data + c + (row * width + x) * band.target_step;
                band.source_rows = source_rows + row;
                band.rows = least(band_rows, rows - row);
                band.width = least(BAND_PIXELS, width - x);
                add_band_gradient(&band, &terms, sums + c, t->plan->matrix.pitch);
            }
        }
    }
}

#endif
