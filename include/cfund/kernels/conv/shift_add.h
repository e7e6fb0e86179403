/* Layers with very few target channels, such as the input's gradient of a first layer.
 *
 * One target channel gives the register tile a single row. So the taps become its rows: a product
 * sums over the source channels for each tap, on the unpadded source, and the resulting planes are
 * then shifted and added. Every step must be 1. */
#ifndef CFUND_CONV_SHIFT_ADD_H
#define CFUND_CONV_SHIFT_ADD_H

#include "cfund/kernels/conv/direct.h"

/* to[y][x] += from[tap][y][x + shift + tap * tap_step], wherever that lies within `width`. */
CFUND_INLINE void add_shifted(real *to, ptrdiff_t to_row, const real *from, ptrdiff_t rows,
                              ptrdiff_t count, ptrdiff_t width, ptrdiff_t shift, ptrdiff_t taps,
                              ptrdiff_t tap_step, ptrdiff_t plane) {
    for (ptrdiff_t x = 0; x < count; x += LANES) {
        for (ptrdiff_t tap = 0, at = x + shift; tap < taps; tap++, at += tap_step) {
            if (at <= -LANES || at >= width) continue;
            const vmask inside = lanes_between(most(-at, 0), least(width - at, LANES));
            const real *cells = from + tap * plane + at;
            real *sums = to + x;
            for (ptrdiff_t y = 0; y < rows; y++, cells += width, sums += to_row)
                vstore(sums, vadd(vload(sums), vselect(inside, vload(cells), vset(0))));
        }
    }
}

/* Adds the planes of one phase's taps to one channel of `out`. */
static void add_planes(const conv_task *t, const unpadded_source *s, const block_phase *b,
                       const real *planes, conv_view out) {
    const conv_axis *a = t->plan->axes;
    const ptrdiff_t plane = t->plan->channel_stride;
    for (ptrdiff_t row = 0; row < b->taps[1] * b->taps[2]; row++, planes += b->taps[3] * plane) {
        const ptrdiff_t dz = s->start[1] + b->shift[1] + row / b->taps[2] * a[1].tap_step;
        const ptrdiff_t dy = s->start[2] + b->shift[2] + row % b->taps[2] * a[2].tap_step;
        const ptrdiff_t y = most(-dy, 0), rows = least(b->points[2], s->cells[2] - dy) - y;
        for (ptrdiff_t n = 0; n < b->points[0] && rows > 0; n++)
            for (ptrdiff_t z = most(-dz, 0); z < least(b->points[1], s->cells[1] - dz); z++)
                add_shifted(out.data + n * out.stride[0] + z * out.stride[1] + y * out.stride[2],
                            out.stride[2],
                            planes + n * s->view.stride[0] + (z + dz) * s->view.stride[1] +
                                (y + dy) * s->view.stride[2],
                            rows, b->points[3], s->cells[3], s->start[3] + b->shift[3], b->taps[3],
                            a[3].tap_step, plane);
    }
}

static void shift_add_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    const unpadded_source s = stage_unpadded(t);
    const real *packed = t->packed;
    real *planes = CONV_SCRATCH(t, real, planes) + LANES; /* Shifted loads start before them. */

    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase b = begin_phase(t, target, extent, index);
        conv_view out = {CONV_SCRATCH(t, real, target),
                         p->target_pitch,
                         {0, 0, round_up(b.points[3], LANES), 1}};
        out.stride[1] = out.stride[2] * b.points[2];
        out.stride[0] = out.stride[1] * b.points[1];
        const ptrdiff_t size = out.stride[0] * b.points[0];
        if (size == 0) continue;

        product job = {.rows = b.taps[1] * b.taps[2] * b.taps[3],
                       .cols = round_up(s.count, LANES),
                       .depth = p->sources,
                       .a_row = p->sources,
                       .a_step = 1,
                       .b_step = p->channel_stride,
                       .c = planes,
                       .c_row = p->channel_stride};
        conv_view channel = out;
        for (ptrdiff_t g = 0; g < t->groups; g++) {
            const ptrdiff_t group = t->first_group + g;
            job.b = s.view.data + g * p->sources * p->channel_stride;
            for (ptrdiff_t o = t->first_target; o < t->first_target + t->targets;
                 o++, channel.data += out.channel) {
                job.a = packed + group * p->matrix.size + b.first_row * p->targets +
                        o * job.rows * p->sources;
                multiply(&job);
                fill(channel.data, packed[p->packed_bias + group * p->targets + o], size);
                if (s.count > 0) add_planes(t, &s, &b, planes, channel);
            }
        }
        finish_planes(t, extent, index, out, size);
        copy_box(b.target, out, b.points, t->groups * t->targets);
    }
}

#endif
