/* The phases of a block. A pass that is not a strided transposed one has a single phase. */
#ifndef CFUND_CONV_PHASES_H
#define CFUND_CONV_PHASES_H

#include "cfund/kernels/conv/weights.h"

typedef struct {
    conv_view target;
    ptrdiff_t points[CONV_AXES], taps[CONV_AXES];
    ptrdiff_t shift[CONV_AXES]; /* of its first tap, in source cells from the axis's `low` */
    ptrdiff_t first_row;        /* of its packed weights */
} block_phase;

static block_phase begin_phase(const conv_task *t, conv_view target, const ptrdiff_t *extent,
                               ptrdiff_t index) {
    ptrdiff_t first_weight[CONV_AXES], unused;
    block_phase b = {.target = target, .points = {t->points[0]}, .taps = {1}};
    for (int i = CONV_AXES - 1; i > 0; i--) {
        const conv_axis *a = &t->plan->axes[i];
        const ptrdiff_t offset = take_part(&index, a->phases, 1, &unused);
        const conv_phase phase = phase_of(t->plan, i, offset);
        b.taps[i] = phase.taps;
        b.shift[i] = phase.origin - a->low;
        first_weight[i] = phase.first_weight;
        b.points[i] = a->period == 1 ? extent[i] : ceil_div(most(extent[i] - offset, 0), a->period);
        if (b.points[i] > 0) b.target.data += offset * target.stride[i];
        if (b.points[i] > 1) b.target.stride[i] *= a->period;
    }
    if (t->plan->is_phased) b.first_row = place_tap(t->plan, first_weight).first * t->sources;
    return b;
}

static const real *phase_source(const conv_window *w, const block_phase *b) {
    return w->data + b->shift[1] * w->cell[1] + b->shift[2] * w->cell[2] + b->shift[3] * w->cell[3];
}

#endif
