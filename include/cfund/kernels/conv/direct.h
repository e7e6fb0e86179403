/* The direct sum over taps and channels, with vectors across channels or across pixels. */
#ifndef CFUND_CONV_DIRECT_H
#define CFUND_CONV_DIRECT_H

#include "cfund/kernels/activation.h"
#include "cfund/kernels/conv/weights.h"

/* One phase of a block: its taps, and the part of the source and the target that they join. */
typedef struct {
    const real *source;
    conv_view target;
    ptrdiff_t points[CONV_AXES];
    const ptrdiff_t *steps;     /* into the source, for each tap and channel */
    ptrdiff_t depth, first_row; /* of its packed weights */
} block_phase;

static block_phase begin_phase(const conv_task *t, const conv_window *w, conv_view target,
                               const ptrdiff_t *extent, ptrdiff_t index) {
    ptrdiff_t *steps = CONV_SCRATCH(t, ptrdiff_t, tap_list);
    ptrdiff_t counts[CONV_AXES] = {0, 0, 0, t->sources}, first_weight[CONV_AXES], unused;
    const ptrdiff_t strides[CONV_AXES] = {w->tap[1], w->tap[2], w->tap[3], w->channel};
    block_phase b = {w->data, target, {t->points[0]}, steps, 0, 0};
    for (int i = CONV_AXES - 1; i > 0; i--) {
        const conv_axis *a = &t->plan->axes[i];
        const ptrdiff_t offset = take_part(&index, a->phases, 1, &unused);
        const conv_phase phase = phase_of(t->plan, i, offset);
        counts[i - 1] = phase.taps;
        first_weight[i] = phase.first_weight;
        b.source += (phase.origin - a->low) * w->cell[i];
        b.points[i] = a->period == 1 ? extent[i] : ceil_div(most(extent[i] - offset, 0), a->period);
        if (b.points[i] > 0) b.target.data += offset * target.stride[i];
        if (b.points[i] > 1) b.target.stride[i] *= a->period;
    }
    b.depth = list_offsets(steps, counts, strides);
    if (t->plan->is_phased) b.first_row = place_tap(t->plan, first_weight).first * t->sources;
    return b;
}

/* Rows are pixels and columns are target channels. The target must be channels-last. */
static void direct_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    const int depthwise = p->algorithm == CONV_DEPTHWISE;
    const conv_window w = stage_source(t, !depthwise);
    const real *packed = t->call->packed;
    ptrdiff_t *source_rows = CONV_SCRATCH(t, ptrdiff_t, source_list);
    ptrdiff_t *target_rows = CONV_SCRATCH(t, ptrdiff_t, target_list);

    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase b = begin_phase(t, &w, target, extent, index);
        const real *weights = packed + b.first_row * p->matrix.pitch;
        list_offsets(target_rows, b.points, b.target.stride);
        product job = {.kind = depthwise ? LANEWISE : A_LISTED,
                       .rows = list_offsets(source_rows, b.points, w.step),
                       .cols = depthwise ? t->groups : t->targets,
                       .depth = b.depth,
                       .steps = b.steps,
                       .a_rows = source_rows,
                       .c_rows = target_rows};
        for (ptrdiff_t g = 0; g < (depthwise ? 1 : t->groups); g++) {
            const ptrdiff_t group = t->first_group + g;
            job.a = b.source + g * p->sources;
            job.b = weights + (depthwise ? group * b.depth
                                         : group * p->matrix.size + t->first_target * b.depth);
            job.c = b.target.data + g * p->targets;
            job.bias = packed + p->packed_bias + group * p->targets + t->first_target;
            multiply(&job);
        }
    }
}

/* Rows are target channels and columns are positions in the staged planes. Positions between the
 * end of one row of pixels and the start of the next are computed too, and left behind. */
static void planar_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    const conv_window w = stage_source(t, 0);
    const real *packed = t->call->packed;
    const ptrdiff_t channels = t->groups * t->targets;

    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase b = begin_phase(t, &w, target, extent, index);
        const real *weights = packed + b.first_row * p->targets;
        conv_view out = {CONV_SCRATCH(t, real, target), p->target_pitch, {0}};
        ptrdiff_t span = 1, pixels = 1;
        int in_place = 1;
        for (int i = 0; i < CONV_AXES; i++) {
            out.stride[i] = w.cell[i];
            span += (b.points[i] - 1) * w.cell[i];
            pixels *= b.points[i];
            in_place &= b.points[i] == 1 || b.target.stride[i] == w.cell[i];
        }
        if (pixels == 0) continue;
        if ((in_place &= span == pixels)) out = b.target;

        product job = {.kind = B_LISTED,
                       .rows = t->targets,
                       .cols = span,
                       .depth = b.depth,
                       .steps = b.steps,
                       .a_row = b.depth,
                       .c_row = out.channel};
        for (ptrdiff_t g = 0; g < t->groups; g++) {
            const ptrdiff_t group = t->first_group + g;
            job.a = weights + group * p->matrix.size + t->first_target * b.depth;
            job.b = b.source + g * p->sources * w.channel;
            job.c = out.data + g * p->targets * out.channel;
            job.bias = packed + p->packed_bias + group * p->targets + t->first_target;
            multiply(&job);
        }
        for (ptrdiff_t c = 0; c < channels && t->call->activation.kind != CFUND_IDENTITY; c++)
            activate(out.data + c * out.channel, out.data + c * out.channel, span,
                     t->call->activation);
        if (!in_place) copy_box(b.target, out, b.points, channels);
    }
}

/* sums[c, tap][o] += source[pixel + tap, c] * target[pixel, o], over the block's pixels. */
static void direct_gradient_block(const conv_task *t, const conv_window *w, conv_view target,
                                  real *sums, int accumulate) {
    const conv_plan *p = t->plan;
    const int depthwise = p->algorithm == CONV_DEPTHWISE;
    ptrdiff_t *rows = CONV_SCRATCH(t, ptrdiff_t, tap_list);
    ptrdiff_t *pixels = CONV_SCRATCH(t, ptrdiff_t, source_list);

    /* Rows follow the weights' order, which a transposed walk takes backwards. */
    const real *source = w->data;
    ptrdiff_t counts[CONV_AXES] = {t->sources}, strides[CONV_AXES] = {w->channel};
    for (int i = 1; i < CONV_AXES; i++) {
        counts[i] = p->axes[i].kernel;
        strides[i] = p->transposed ? -w->tap[i] : w->tap[i];
        if (p->transposed) source += (counts[i] - 1) * w->tap[i];
    }
    product job = {.kind = depthwise ? LANEWISE : A_LISTED,
                   .rows = list_offsets(rows, counts, strides),
                   .cols = depthwise ? t->groups : t->targets,
                   .depth = list_offsets(pixels, t->points, w->step),
                   .steps = pixels,
                   .a_rows = rows,
                   .b_step = target.stride[CONV_WIDTH_AXIS],
                   .c_row = p->matrix.pitch,
                   .accumulate = accumulate};
    for (ptrdiff_t g = 0; g < (depthwise ? 1 : t->groups); g++) {
        job.a = source + g * p->sources;
        job.b = target.data + g * p->targets;
        job.c = sums + g * p->matrix.size;
        multiply(&job);
    }
}

#endif
