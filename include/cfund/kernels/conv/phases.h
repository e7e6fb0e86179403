/* The phases of a block. A pass that is not a strided transposed one has a single phase. */
#ifndef CFUND_CONV_PHASES_H
#define CFUND_CONV_PHASES_H

#include "cfund/kernels/conv/blocks.h"

/* A tap is number `index` of its phase's `count` taps, which start at tap `first` of the matrix. */
typedef struct {
    ptrdiff_t first, count, index;
} tap_place;

/* Along an axis, the taps of a phase are those with one remainder modulo the weight step. */
static tap_place place_tap(const conv_plan *p, const ptrdiff_t *tap) {
    tap_place place = {0, 1, 0};
    ptrdiff_t inner_taps = 1;
    for (int i = CONV_AXES - 1; i > 0; i--) {
        const ptrdiff_t kernel = p->axes[i].kernel, step = most(-p->axes[i].weight_step, 1);
        const ptrdiff_t remainder = tap[i] % step, count = ceil_div(kernel - remainder, step);
        const ptrdiff_t before = remainder * (kernel / step) + least(remainder, kernel % step);
        place.index += place.count * (p->transposed ? count - 1 - tap[i] / step : tap[i]);
        place.first = before * inner_taps + count * place.first;
        place.count *= count;
        inner_taps *= kernel;
    }
    return place;
}

typedef struct {
    ptrdiff_t offset[CONV_AXES], taps[CONV_AXES], first_weight[CONV_AXES];
    ptrdiff_t shift[CONV_AXES]; /* of its first tap, in source cells from the axis's `low` */

    /* In one block: */
    conv_view target;
    ptrdiff_t points[CONV_AXES];
    ptrdiff_t first_row; /* of its packed weights */
} block_phase;

/* The part of a phase that is the same in every block. */
static block_phase phase_taps(const conv_plan *p, ptrdiff_t index) {
    block_phase b = {.taps = {1}};
    for (int i = CONV_AXES - 1; i > 0; i--) {
        ptrdiff_t unused;
        b.offset[i] = take_part(&index, p->axes[i].phases, 1, &unused);
        const conv_phase phase = phase_of(p, i, b.offset[i]);
        b.taps[i] = phase.taps;
        b.shift[i] = phase.origin - p->axes[i].low;
        b.first_weight[i] = phase.first_weight;
    }
    return b;
}

static block_phase any_phase(const conv_task *t, conv_view target, const ptrdiff_t *extent,
                             ptrdiff_t index) {
    block_phase b = phase_taps(t->plan, index);
    b.target = target;
    for (int i = 0; i < CONV_AXES; i++) {
        const ptrdiff_t period = t->plan->axes[i].period;
        b.points[i] = period == 1 ? extent[i] : ceil_div(most(extent[i] - b.offset[i], 0), period);
        if (b.points[i] > 0) b.target.data += b.offset[i] * target.stride[i];
        if (b.points[i] > 1) b.target.stride[i] *= period;
    }
    if (t->plan->is_phased) b.first_row = place_tap(t->plan, b.first_weight).first * t->sources;
    return b;
}

CFUND_INLINE block_phase begin_phase(const conv_task *t, conv_view target, const ptrdiff_t *extent,
                                     ptrdiff_t index) {
    const conv_plan *p = t->plan;
    if (p->transposed) return any_phase(t, target, extent, index);
    return (block_phase){.taps = {1, p->axes[1].kernel, p->axes[2].kernel, p->axes[3].kernel},
                         .target = target,
                         .points = {extent[0], extent[1], extent[2], extent[3]}};
}

static const real *phase_source(const conv_window *w, const block_phase *b) {
    return w->data + b->shift[1] * w->cell[1] + b->shift[2] * w->cell[2] + b->shift[3] * w->cell[3];
}

#endif
