/* The direct sum for the weight gradient. */
#ifndef CFUND_CONV_GRADIENT_DIRECT_H
#define CFUND_CONV_GRADIENT_DIRECT_H

#include "cfund/kernels/conv/blocks.h"

/* Adds up pixels that are listed, or else `stride` apart. */
static void sum_pixels(real *sums, int accumulate, const real *from, const ptrdiff_t *list,
                       ptrdiff_t stride, ptrdiff_t pixels, ptrdiff_t channels) {
    for (ptrdiff_t c = 0; c < channels; c += LANES) {
        const ptrdiff_t lanes = channels - c;
        vec part[4] = {vset(0), vset(0), vset(0), vset(0)};
        for (ptrdiff_t i = 0; i < pixels; i += 4) {
            CFUND_UNROLL
            for (int k = 0; k < 4; k++) {
                if (i + k >= pixels) break;
                const real *pixel = from + (list ? list[i + k] : (i + k) * stride);
                part[k] = vadd(part[k], load_lanes(pixel + c, lanes));
            }
        }
        const vec sum = vadd(vadd(part[0], part[1]), vadd(part[2], part[3]));
        store_lanes(sums + c, accumulate ? vadd(sum, load_lanes(sums + c, lanes)) : sum, lanes);
    }
}

/* sums[c, tap][o] += source[pixel + tap, c] * target[pixel, o], for one group. The `count` pixels
 * are those of source_list, and lie `target_step` apart in the target. */
static void sum_over_pixels(const conv_task *t, const conv_window *w, const real *source,
                            const real *target, ptrdiff_t target_step, ptrdiff_t count, real *sums,
                            int accumulate) {
    const conv_plan *p = t->plan;
    ptrdiff_t *rows = CONV_SCRATCH(t, ptrdiff_t, tap_list);

    /* Rows go tap by tap, so that a tile's rows share a cache line of the source. A transposed walk
     * takes the weights' taps backwards. */
    const ptrdiff_t counts[CONV_AXES] = {p->axes[1].kernel, p->axes[2].kernel, p->axes[3].kernel,
                                         t->sources};
    const ptrdiff_t strides[CONV_AXES] = {w->tap[1], w->tap[2], w->tap[3], w->channel};
    const ptrdiff_t pitch = p->matrix.pitch, tap = p->transposed ? -pitch : pitch;
    const ptrdiff_t sum_strides[CONV_AXES] = {counts[1] * counts[2] * tap, counts[2] * tap, tap,
                                              p->taps * pitch};
    ptrdiff_t *sum_rows = rows + p->taps * t->sources;
    list_offsets(sum_rows, counts, sum_strides);
    const product job = {.kind = A_LISTED,
                         .rows = list_offsets(rows, counts, strides),
                         .cols = t->targets,
                         .depth = count,
                         .steps = CONV_SCRATCH(t, ptrdiff_t, source_list),
                         .a = source,
                         .a_rows = rows,
                         .b = target,
                         .b_step = target_step,
                         .c = sums + (p->transposed ? (p->taps - 1) * pitch : 0),
                         .c_rows = sum_rows,
                         .accumulate = accumulate};
    multiply(&job);
}

static void direct_gradient_block(const conv_task *t, const conv_window *w, conv_view target,
                                  real *sums, int accumulate) {
    const conv_plan *p = t->plan;
    const ptrdiff_t count =
        list_offsets(CONV_SCRATCH(t, ptrdiff_t, source_list), t->points, w->step);
    for (ptrdiff_t g = 0; g < t->groups; g++)
        sum_over_pixels(t, w, w->data + g * p->sources * w->channel, target.data + g * p->targets,
                        target.stride[CONV_WIDTH_AXIS], count, sums + g * p->matrix.size,
                        accumulate);
}

#endif
