/* Layers with one channel a group. Nothing is summed across channels, so the register tile would
 * load a vector for every multiply-add, and these layers have kernels of their own. Those do so
 * little with a cell that a padded copy would double their time, so they skip the padding and can
 * read the source where it is. */
#ifndef CFUND_CONV_DEPTHWISE_H
#define CFUND_CONV_DEPTHWISE_H

#include "cfund/kernels/conv/depthwise_3x3.h"

static void run_depthwise(const conv_task *t, const unpadded_source *source,
                          const block_phase *phase, real *weights, real *bias) {
    const conv_plan *p = t->plan;
    const depthwise_job job = {.has_cold_array =
                                   !p->shape.prepacked && !p->transposed && p->slices == 1,
                               .axes = p->axes,
                               .source = source,
                               .phase = phase,
                               .is_gradient = p->pass == CFUND_CONV_WEIGHT_GRADIENT,
                               .channels = t->groups,
                               .weights = weights,
                               .bias = bias,
                               .end = t->fused.end};
    if (walks_bands(p))
        walk_block(&job);
    else
        slide_block(&job, CONV_SCRATCH(t, slide_term, terms));
}

/* The target must be channels-last. */
static void depthwise_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    const unpadded_source s = stage_unpadded(t);
    const ptrdiff_t first = p->packs_by_slice ? 0 : t->first_group;
    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase b = begin_phase(t, target, extent, index);
        const ptrdiff_t taps = b.taps[1] * b.taps[2] * b.taps[3];
        run_depthwise(t, &s, &b, t->packed + b.first_row * p->matrix.pitch + first * taps,
                      t->packed + p->packed_bias + first);
    }
}

/* sums[tap][c] += source[pixel + tap, c] * dy[pixel, c], and bias_sums[c] += dy[pixel, c] */
static void depthwise_gradient_block(const conv_task *t, conv_view dy, real *sums, real *bias_sums,
                                     int accumulate) {
    const conv_plan *p = t->plan;
    const unpadded_source s = stage_unpadded(t);
    const block_phase b = begin_phase(t, dy, t->points, 0);
    const ptrdiff_t channels = round_up(t->groups, LANES);
    real *weights = CONV_SCRATCH(t, real, sums), *bias = weights + p->taps * channels;
    fill(weights, 0, (p->taps + 1) * channels);
    run_depthwise(t, &s, &b, weights, bias);
    for (ptrdiff_t c = 0; c < channels; c += LANES) {
        for (ptrdiff_t tap = 0; tap <= p->taps; tap++) {
            real *to = (tap < p->taps ? sums + tap * p->matrix.pitch : bias_sums) + c;
            const vec sum = vload(tap < p->taps ? weights + c * p->taps + tap * LANES : bias + c);
            vstore(to, accumulate ? vadd(vload(to), sum) : sum);
        }
    }
}

#endif
