/* Depthwise kernels of any size. A few taps slide along a *segment* of a row, and each loaded
 * vector serves all of them. A segment takes all its channels before the next begins. So memory is
 * walked in order, and the borders are worked out once for them all. */
#ifndef CFUND_CONV_DEPTHWISE_SLIDE_H
#define CFUND_CONV_DEPTHWISE_SLIDE_H

#include "cfund/kernels/conv/phases.h"
#include "cfund/kernels/epilogue.h"
#include "cfund/kernels/fetch.h"

/* Each count of taps up to this is compiled, so only the types that models use get many. */
#define SLIDE_TAPS (LANES == 1 ? 3 : BY_DTYPE(7, 4))
#define SLIDE_OUTPUTS (VECTOR_REGISTERS / 2)

/* One phase of a block, for either kernel. In the gradient the target is dy. */
typedef struct {
    const conv_axis *axes;
    const unpadded_source *source;
    const block_phase *phase;
    int is_gradient;
    int has_cold_array; /* in training: y, which is kept, or in the gradient x, which was */
    ptrdiff_t channels;
    real *weights, *bias; /* packed; in the gradient, the sums for these */
    epilogue end;
} depthwise_job;

CFUND_INLINE void add_to(real *sum, vec x) { vstore(sum, vadd(vload(sum), x)); }

/* Some outputs of a row, and the part of the kernel that meets the source there. */
typedef struct {
    const real *source;
    real *target;
    ptrdiff_t x, count; /* the first output's column, and how many there are */
    ptrdiff_t first_weight, rows, planes;

    /* The same for a whole phase: */
    const slide_term *terms, *terms_end;
    ptrdiff_t taps, target_step;
    /* Strides between a term's taps, between the kernel's rows and between its planes. */
    ptrdiff_t cell, row, plane;                      /* in the source */
    ptrdiff_t tap_spacing, weight_row, weight_plane; /* in the weights */
    /* In the gradient: x, which has left the caches, and its bytes for each vector of dy. */
    fetch_cursor *fetch;
    ptrdiff_t fetch_bytes;
} slide_segment;

static slide_segment begin_slide(const depthwise_job *job, slide_term *terms) {
    const conv_axis *a = &job->axes[CONV_WIDTH_AXIS];
    const unpadded_source *s = job->source;
    const block_phase *b = job->phase;
    const ptrdiff_t taps = b->taps[3];
    const ptrdiff_t spacing = a->step % a->tap_step ? taps : least(a->step / a->tap_step, taps);
    slide_term *next = terms;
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
    return (slide_segment){.terms = terms,
                           .terms_end = next,
                           .taps = b->taps[1] * b->taps[2] * taps,
                           .target_step = b->target.stride[3],
                           .cell = a->step * s->view.stride[3],
                           .row = job->axes[2].tap_step * s->view.stride[2],
                           .plane = job->axes[1].tap_step * s->view.stride[1],
                           .tap_spacing = spacing * LANES,
                           .weight_row = taps * LANES,
                           .weight_plane = b->taps[2] * taps * LANES};
}

/* One term of a segment, for one vector of channels. Its cells from `begin` up to `end` count. */
typedef struct {
    const real *source;
    real *weights;
    ptrdiff_t begin, end, lanes;
} slide_strip;

/* Cell k meets tap g at output k - g. Forward, `outputs` holds the sums and `taps` the weights. In
 * the gradient `outputs` holds dy and `taps` the sums, of which a few taps need two sets that take
 * turns, to hide the latency. */
CFUND_INLINE void slide(vec *outputs, const slide_segment *s, slide_strip strip, int count,
                        int gradient) {
    const ptrdiff_t cell = s->cell, spacing = s->tap_spacing;
    const int sets = gradient && count < 4 ? 2 : 1;
    ptrdiff_t rows = s->rows;
    do {
        const real *from = strip.source;
        vec taps[2][SLIDE_TAPS];
        CFUND_UNROLL
        for (int g = 0; g < count; g++) {
            taps[0][g] = gradient ? vset(0) : vload(strip.weights + g * spacing);
            taps[1][g] = vset(0);
        }
        CFUND_UNROLL
        for (int k = 0; k < SLIDE_OUTPUTS + count - 1; k++) {
            if (k >= strip.end) break;
            if (k > 0 && k % 2 == 0) from += 2 * cell;
            CFUND_OPAQUE(from);
            if (k < strip.begin) continue;
            vec x = load_lanes(from + k % 2 * cell, strip.lanes);
            CFUND_OPAQUE_VECTOR(x);
            CFUND_UNROLL
            for (int g = 0; g < count; g++) {
                if (k < g || k - g >= SLIDE_OUTPUTS) continue;
                if (gradient)
                    taps[k % sets][g] = vfma(x, outputs[k - g], taps[k % sets][g]);
                else
                    outputs[k - g] = vfma(x, taps[0][g], outputs[k - g]);
            }
        }
        CFUND_UNROLL
        for (int g = 0; g < count * gradient; g++)
            add_to(strip.weights + g * spacing,
                   sets > 1 ? vadd(taps[0][g], taps[1][g]) : taps[0][g]);
        strip.source += s->row, strip.weights += s->weight_row;
    } while (--rows > 0);
}

CFUND_INLINE void store_segment(const slide_segment *s, real *to, const vec *outputs,
                                ptrdiff_t lanes) {
    const ptrdiff_t step = s->target_step, count = s->count;
    CFUND_UNROLL
    for (int j = 0; j < SLIDE_OUTPUTS; j++, to += step) {
        CFUND_OPAQUE(to);
        if (j >= count) break;
        store_lanes(to, outputs[j], lanes);
    }
}

/* The vector of channels from c on. */
CFUND_INLINE void slide_vector(const depthwise_job *job, const slide_segment *s, ptrdiff_t c,
                               ptrdiff_t lanes, int gradient) {
    vec outputs[SLIDE_OUTPUTS], bias = gradient ? vset(0) : vload(job->bias + c);
    const real *dy = s->target + c;
    CFUND_UNROLL
    for (int j = 0; j < SLIDE_OUTPUTS; j++) outputs[j] = bias;
    CFUND_UNROLL
    for (int j = 0; j < SLIDE_OUTPUTS * gradient; j++, dy += s->target_step) {
        CFUND_OPAQUE(dy);
        if (j >= s->count) break;
        outputs[j] = load_lanes(dy, lanes);
        bias = vadd(bias, outputs[j]);
    }

    for (ptrdiff_t plane = 0; plane < s->planes; plane++) {
        for (const slide_term *term = s->terms; term < s->terms_end; term++) {
            const ptrdiff_t taps = term->taps;
            const slide_strip strip = {.source = s->source + plane * s->plane + term->source + c,
                                       .weights = job->weights + c * s->taps + s->first_weight +
                                                  plane * s->weight_plane + term->first_tap * LANES,
                                       .begin = term->begin - s->x,
                                       .end = least(term->end - s->x, s->count + taps - 1),
                                       .lanes = lanes};
            EACH_ROW(i, SLIDE_TAPS, if (taps == i + 1) slide(outputs, s, strip, i + 1, gradient));
        }
    }

    if (gradient) {
        add_to(job->bias + c, bias);
        return;
    }
    finish_line(outputs, 8, 1, &job->end, c, lanes);
    if (SLIDE_OUTPUTS > 8 && s->count > 8)
        finish_line(outputs + SLIDE_OUTPUTS - 8, 8, 1, &job->end, c, lanes);
    store_segment(s, s->target + c, outputs, lanes);
}

CFUND_INLINE void slide_vectors(const depthwise_job *job, const slide_segment *s, int gradient) {
    const ptrdiff_t rest = (size_t)job->channels % LANES, whole = job->channels - rest;
    for (ptrdiff_t c = 0; c < whole; c += LANES) {
        if (gradient) fetch_lines(s->fetch, ceil_div(s->count * s->fetch_bytes, LINE_BYTES));
        slide_vector(job, s, c, LANES, gradient);
    }
    if (rest) slide_vector(job, s, whole, rest, gradient);
}

CFUND_NOINLINE void slide_forward(const depthwise_job *job, const slide_segment *s) {
    slide_vectors(job, s, 0);
}

CFUND_NOINLINE void slide_gradient(const depthwise_job *job, const slide_segment *s) {
    slide_vectors(job, s, 1);
}

/* For grid point j of an axis: how many taps meet the source, the first of them, and its cell. */
static inline ptrdiff_t taps_inside(const depthwise_job *job, int axis, ptrdiff_t j,
                                    ptrdiff_t *first, ptrdiff_t *cell) {
    const ptrdiff_t tap_step = job->axes[axis].tap_step;
    ptrdiff_t end = job->phase->taps[axis];
    *cell = job->source->start[axis] + job->phase->shift[axis] + j * job->axes[axis].step;
    while (end > 0 && *cell + (end - 1) * tap_step >= job->source->cells[axis]) end--;
    for (*first = 0; *first < end && *cell < 0; ++*first) *cell += tap_step;
    return end - *first;
}

/* `terms` has room for one a tap. */
static void slide_block(const depthwise_job *job, slide_term *terms) {
    const conv_view source = job->source->view, target = job->phase->target;
    const ptrdiff_t *points = job->phase->points, *from = source.stride, *to = target.stride;
    slide_segment s = begin_slide(job, terms);
    const conv_axis *down = &job->axes[2], *across = &job->axes[3];
    const ptrdiff_t width = job->source->cells[3];
    const ptrdiff_t lead = (down->kernel - 1) * width + least(width, 2 * SLIDE_OUTPUTS); /* cells */
    fetch_cursor fetch =
        fetch_rows(source.data + lead * from[3], from[3], PTRDIFF_MAX, job->channels);
    s.fetch = &fetch;
    s.fetch_bytes =
        least(down->step, down->kernel) * least(across->step, across->kernel) * sizeof(vec);
    for (ptrdiff_t n = 0; n < points[0]; n++) {
        for (ptrdiff_t z = 0, plane, depth; z < points[1]; z++) {
            const ptrdiff_t planes = taps_inside(job, 1, z, &plane, &depth);
            for (ptrdiff_t y = 0, row, height; y < points[2]; y++) {
                s.rows = taps_inside(job, 2, y, &row, &height);
                s.planes = s.rows ? planes : 0;
                s.source = source.data + n * from[0] + depth * from[1] + height * from[2];
                s.target = target.data + n * to[0] + z * to[1] + y * to[2];
                s.first_weight = plane * s.weight_plane + row * s.weight_row;
                for (s.x = 0; s.x < points[3]; s.x += SLIDE_OUTPUTS) {
                    s.count = least(SLIDE_OUTPUTS, points[3] - s.x);
                    (job->is_gradient ? slide_gradient : slide_forward)(job, &s);
                    s.source += SLIDE_OUTPUTS * s.cell, s.target += SLIDE_OUTPUTS * to[3];
                }
            }
        }
    }
}

#endif
