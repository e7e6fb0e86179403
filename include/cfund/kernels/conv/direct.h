/* The direct sum over taps and channels, with vectors across channels or across pixels. */
#ifndef CFUND_CONV_DIRECT_H
#define CFUND_CONV_DIRECT_H

#include "cfund/kernels/conv/bfloat16.h"
#include "cfund/kernels/conv/narrow.h"
#include "cfund/kernels/conv/phases.h"

/* Lists where each tap and channel of a phase is in the source, and returns how many there are. */
static ptrdiff_t list_steps(const conv_task *t, const conv_window *w, const block_phase *b) {
    const ptrdiff_t counts[CONV_AXES] = {b->taps[1], b->taps[2], b->taps[3], t->sources};
    const ptrdiff_t strides[CONV_AXES] = {w->tap[1], w->tap[2], w->tap[3], w->channel};
    return list_offsets(CONV_SCRATCH(t, ptrdiff_t, tap_list), counts, strides);
}

/* A layer with one pixel and one tap. Its sums go in another order, in longer blocks. */
static void multiply_lone_pixel(const conv_task *t, const product *whole, ptrdiff_t a_step,
                                ptrdiff_t first) {
    const struct bfloat16_kernels *rounded = rounding_kernels(t->plan);
    const ptrdiff_t depth = rounded ? ceil_div(whole->depth, 2) : whole->depth;
    const real *a = whole->a;
    real sums[PANEL];
    if (rounded) {
        real *pairs = CONV_SCRATCH(t, real, planes);
        rounded->pair_along(pairs, 0, 0, &(float_rows){a, NULL, 0, 1, whole->depth});
        a = pairs;
    }
    for (ptrdiff_t j = 0; j < whole->cols; j += PANEL) {
        const ptrdiff_t cols = least(PANEL, whole->cols - j), block = 4 * DEPTH_BLOCK;
        product part = {.cols = cols, .a_step = a_step, .b_step = round_up(cols, LANES), .c = sums};
        for (ptrdiff_t k = 0; k < depth; k += block) {
            part.depth = least(block, depth - k);
            part.a = a + k * a_step;
            part.b = whole->b + j * depth + k * part.b_step;
            part.bias = k ? NULL : whole->bias + j;
            part.accumulate = k > 0;
            (rounded ? rounded->multiply_lone_row : multiply_lone_row)(&part);
        }
        finish_pixel(t, whole->c + j, sums, first + j, cols);
    }
}

/* Rows are pixels and columns are target channels. The target must be channels-last. */
static void direct_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;

    const conv_window w = stage_source(t, 1);
    const real *packed = t->packed;
    ptrdiff_t *source_rows = CONV_SCRATCH(t, ptrdiff_t, source_list);
    ptrdiff_t *target_rows = CONV_SCRATCH(t, ptrdiff_t, target_list);

    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase b = begin_phase(t, target, extent, index);
        const ptrdiff_t depth = p->is_lone_pixel ? t->sources : list_steps(t, &w, &b);
        const real *weights = packed + packed_rows(p, b.first_row) * p->matrix.pitch;
        list_offsets(target_rows, b.points, b.target.stride);
        product job = {.kind = A_LISTED,
                       .rows = list_offsets(source_rows, b.points, w.step),
                       .cols = t->targets,
                       .depth = depth,
                       .steps = CONV_SCRATCH(t, ptrdiff_t, tap_list),
                       .a_rows = source_rows,
                       .c_rows = target_rows};
        if (p->algorithm == CONV_NARROW) fill_last_tile(source_rows, target_rows, job.rows);
        for (ptrdiff_t g = 0; g < t->groups; g++) {
            const ptrdiff_t group = t->first_group + g;
            job.a = phase_source(&w, &b) + g * p->sources * w.channel;
            job.b = weights + group * p->matrix.size + t->packed_target * packed_rows(p, depth);
            job.c = b.target.data + g * p->targets;
            job.addend = addend_for(t, job.c);
            job.end = from_column(t->fused.end, g * p->targets);
            if (p->streams_weights) job.next_b = job.b;
            job.bias = packed + p->packed_bias + group * p->targets + t->packed_target;
            if (p->is_lone_pixel)
                multiply_lone_pixel(t, &job, w.channel, g * p->targets);
            else if (p->algorithm == CONV_NARROW)
                multiply_narrow(&job);
            else if (is_rounded(p))
                multiply_rounded_pixels(t, &job);
            else
                multiply(&job);
        }
    }
}

/* The epilogue, on the first `count` elements of each of a phase's planes. */
static void finish_planes(const conv_task *t, const ptrdiff_t *extent, ptrdiff_t phase,
                          conv_view planes, ptrdiff_t count) {
    stored_sums s = epilogue_operands(t);
    s.at = planes.data, s.stride = s.addend_stride = planes.channel;
    s.rows = t->groups * t->targets, s.cols = count, s.is_by_row = 1;
    if (t->addend.data) {
        const block_phase b = begin_phase(t, t->addend, extent, phase);
        s.addend = stage_addend(t, b.target, planes, b.points).data;
    }
    finish_rows(s, t->call->activation);
}

/* Rows are target channels and columns are positions in the staged planes. Positions between the
 * end of one row of pixels and the start of the next are computed too, and left behind. */
static void planar_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    const conv_window w = stage_source(t, 0);
    const real *packed = t->packed;

    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase b = begin_phase(t, target, extent, index);
        const ptrdiff_t depth = list_steps(t, &w, &b);
        const real *weights = packed + b.first_row * p->targets;
        conv_view out = {CONV_SCRATCH(t, real, target), p->target_pitch, {0}};
        ptrdiff_t span = 1, pixels = 1;
        int in_place = !t->addend.data;
        for (int i = 0; i < CONV_AXES; i++) {
            out.stride[i] = w.cell[i];
            span += (b.points[i] - 1) * w.cell[i];
            pixels *= b.points[i];
            in_place &= b.points[i] == 1 || b.target.stride[i] == w.cell[i];
        }
        if (pixels == 0) continue;
        if ((in_place &= span == pixels)) out = b.target;

        /* While the source about fits L1, a few planes at a time are written from end to end. */
        const ptrdiff_t strip = p->staged_size * (ptrdiff_t)sizeof(real) <= L1_BYTES * 5 / 4
                                    ? TILE_ROWS(PANEL_VECS)
                                    : t->targets;
        product job = {.kind = B_LISTED,
                       .cols = span,
                       .depth = depth,
                       .steps = CONV_SCRATCH(t, ptrdiff_t, tap_list),
                       .a_row = depth,
                       .c_row = out.channel};
        for (ptrdiff_t g = 0; g < t->groups; g++) {
            const ptrdiff_t group = t->first_group + g;
            job.a = weights + group * p->matrix.size + t->packed_target * depth;
            job.b = phase_source(&w, &b) + g * p->sources * w.channel;
            job.c = out.data + g * p->targets * out.channel;
            job.bias = packed + p->packed_bias + group * p->targets + t->packed_target;
            for (ptrdiff_t left = t->targets; left > 0; left -= job.rows) {
                job.rows = left < 2 * strip ? left : strip;
                multiply(&job);
                job.a += job.rows * depth, job.c += job.rows * out.channel, job.bias += job.rows;
            }
        }
        finish_planes(t, extent, index, out, span);
        if (!in_place) copy_box(b.target, out, b.points, t->groups * t->targets);
    }
}

#endif
