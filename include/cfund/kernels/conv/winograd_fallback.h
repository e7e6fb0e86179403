/* Where Winograd's method is not accurate enough, and the direct sums that replace it there.
 *
 * Its rounding error follows the size that a result would have if the signs of its terms were
 * random: the *scale*, sqrt(sum of w^2 x^2). That harms only results whose terms cancel, such as
 * the derivative of a field with an offset. So results stand if some of them reach a share of their
 * scale. Overflow and underflow fail the same test, since they make the scale huge beside them. */
#ifndef CFUND_WINOGRAD_FALLBACK_H
#define CFUND_WINOGRAD_FALLBACK_H

#include "cfund/kernels/conv/direct.h"
#include "cfund/kernels/conv/gradient_direct.h"
#include "cfund/kernels/conv/weights.h"
#include "cfund/kernels/conv/winograd_source.h"

/* The square of that share: the largest errors, in units of the scale, over the error that is
 * promised. Those are 2e-5 in float32, and 1e-12 in float64. */
static inline double least_square(const conv_plan *p) {
    const double error =
        (p->winograd.points > WINOGRAD_POINTS ? 256 : 96) * BY_DTYPE(0x1p-24, 0x1p-53);
    const double share = error / BY_DTYPE(2e-5, 1e-12);
    return share * share;
}

typedef enum { ALL_ZERO, TOO_SMALL, LARGE_ENOUGH } result_size;

/* Compares the squares of n results with a limit. Those that are not finite come from the direct
 * sum, or else the limit is not finite either, so they count as zeros. */
static inline result_size size_of_results(const real *results, ptrdiff_t n, real limit) {
    result_size size = ALL_ZERO;
    for (ptrdiff_t i = 0; i < n; i += LANES) {
        vec y = vabs(load_lanes(results + i, n - i));
        y = vselect(vless(y, vset((real)INFINITY)), y, vset(0));
        if (vany(vless(vset(limit), vmul(y, y)))) return LARGE_ENOUGH;
        if (vany(vless(vset(0), y))) size = TOO_SMALL;
    }
    return size;
}

/* The greatest of n channels' energies, each summed over `count` tiles. A NaN comes through. */
static double greatest_energy(const real *energies, ptrdiff_t pitch, ptrdiff_t count, ptrdiff_t n) {
    vec greatest = vset(0), zero = vset(0);
    for (ptrdiff_t c = 0; c < n; c += LANES) {
        vec sum = vset(0);
        for (ptrdiff_t i = 0; i < count; i++)
            sum = vadd(sum, load_lanes(energies + i * pitch + c, n - c));
        greatest = vmax(greatest, sum);
        zero = vfma(sum, vset(0), zero);
    }
    return (double)vsum(greatest_lane(greatest)) / LANES + vsum(zero);
}

/* Lists a tile's pixels in source_list and target_list from place `count` on; returns the end. */
static inline ptrdiff_t list_pixels(const winograd_block *b, const winograd_tile *at,
                                    ptrdiff_t count) {
    ptrdiff_t *sources = CONV_SCRATCH(b->task, ptrdiff_t, source_list);
    ptrdiff_t *targets = CONV_SCRATCH(b->task, ptrdiff_t, target_list);
    for (int y = 0; y < at->outputs[0]; y++) {
        for (int x = 0; x < at->outputs[1]; x++, count++) {
            sources[count] = at->source + y * b->cell[0] + x * b->cell[1];
            targets[count] = at->target + y * b->target[0] + x * b->target[1];
        }
    }
    return count;
}

/* ---- Forward and transposed ---- */

/* Target channels of one group that are judged together. Blocks and slices hold whole tiles and
 * panels, so whether a tile's outputs stand in one does not depend on the threads. */
typedef struct {
    ptrdiff_t first, cols; /* among the task's targets */
    ptrdiff_t channel;     /* the first, among those of all its groups */
    real *target;
    const real *bias, *energies;
    real share;   /* the limit on the outputs' squares, over the square of their scale */
    double bound; /* the most that the limit can be, over the tile's energy */
} output_panel;

static output_panel begin_panel(const winograd_block *b, const block_phase *phase, ptrdiff_t g,
                                ptrdiff_t first) {
    const conv_task *t = b->task;
    const conv_plan *p = t->plan;
    const ptrdiff_t group = t->first_group + g, col = t->packed_target + first;
    output_panel panel = {.first = first,
                          .channel = g * p->targets + first,
                          .cols = least(p->winograd.judged_cols, t->targets - first),
                          .target = phase->target.data + g * p->targets + first,
                          .bias = t->packed + p->packed_bias + group * p->targets + col,
                          .energies =
                              t->packed + group * p->matrix.size + panel_energies(p, phase, col),
                          .share = (real)(least_square(p) / p->winograd.points)};
    panel.bound = panel.share * greatest_energy(panel.energies, 0, 1, b->list.count * t->sources);
    return panel;
}

/* A quick test clears most tiles: the first vector of outputs, against the bound. */
CFUND_INLINE int clearly_stand(const winograd_tile *at, const output_panel *panel, vec y) {
    y = keep_lanes(y, panel->cols, 0);
    return vany(vless(vset((real)(at->energy * panel->bound)), vmul(y, y)));
}

/* Whether the outputs of a safe tile stand. They lie as its points did. */
static int outputs_stand(const winograd_block *b, const output_panel *panel, ptrdiff_t index,
                         const real *outputs) {
    const winograd_tile *at = &b->tiles[index];
    const real *energies = tile_energies(b, index);
    const ptrdiff_t depth = b->list.count * b->task->sources, plane = b->task->plan->winograd.plane;
    vec sum = vset(0);
    for (ptrdiff_t k = 0; k < depth; k += LANES)
        sum = vfma(load_lanes(energies + k, depth - k), load_lanes(panel->energies + k, depth - k),
                   sum);
    const real limit = panel->share * vsum(sum);

    int stands = limit <= REAL_MAX;
    for (int y = 0; y < at->outputs[0]; y++) {
        for (int x = 0; x < at->outputs[1]; x++) {
            const real *pixel = outputs + (6 * y + x) * plane;
            const result_size size = size_of_results(pixel, panel->cols, limit);
            if (size == LARGE_ENOUGH) return 1;
            stands &= size == ALL_ZERO;
        }
    }
    return stands;
}

/* Stores a tile's outputs if they stand, or else lists it for mend_outputs. */
CFUND_NOINLINE void settle_outputs(winograd_block *b, const output_panel *panel, ptrdiff_t index,
                                   const real *outputs) {
    const conv_task *t = b->task;
    const winograd_tile *at = &b->tiles[index];
    if (!outputs_stand(b, panel, index, outputs)) {
        CONV_SCRATCH(t, winograd_fallen, fallen)
        [b->fallen++] = (winograd_fallen){index, panel->first};
        return;
    }
    for (int y = 0; y < at->outputs[0]; y++)
        for (int x = 0; x < at->outputs[1]; x++)
            finish_pixel(t, panel->target + at->target + y * b->target[0] + x * b->target[1],
                         outputs + (6 * y + x) * t->plan->winograd.plane, panel->channel,
                         panel->cols);
}

/* Gives one group's unsafe tiles, and those whose outputs did not stand, the direct sum. */
CFUND_NOINLINE void mend_outputs(const winograd_block *b, const conv_window *w,
                                 const block_phase *phase, ptrdiff_t g) {
    const conv_task *t = b->task;
    const conv_plan *p = t->plan;
    const real *weights = (const real *)t->call->weights + t->first_target * p->target_stride +
                          (t->first_group + g) * p->sources * p->targets * p->taps;
    const winograd_fallen *fallen = CONV_SCRATCH(t, winograd_fallen, fallen);
    const ptrdiff_t *targets = CONV_SCRATCH(t, ptrdiff_t, target_list);
    const ptrdiff_t room = least(p->winograd.most_tiles, b->tile_count) * p->winograd.points;
    real *packed = CONV_SCRATCH(t, real, direct_panel);
    ptrdiff_t unsafe_pixels = 0;
    for (ptrdiff_t i = b->kept; i < b->tile_count; i++)
        unsafe_pixels = list_pixels(b, &b->tiles[i], unsafe_pixels);

    for (ptrdiff_t o = 0; o < t->targets; o += p->winograd.judged_cols) {
        ptrdiff_t pixels = unsafe_pixels;
        for (ptrdiff_t i = 0; i < b->fallen; i++)
            if (fallen[i].col == o) pixels = list_pixels(b, &b->tiles[fallen[i].tile], pixels);
        if (pixels == 0) continue;

        const output_panel panel = begin_panel(b, phase, g, o);
        const ptrdiff_t width = round_up(panel.cols, LANES);
        pack_direct_panel(t, weights + o * p->target_stride, packed, panel.cols);
        product job = {.kind = A_LISTED,
                       .cols = width,
                       .depth = list_steps(t, w, phase),
                       .steps = CONV_SCRATCH(t, ptrdiff_t, tap_list),
                       .a = phase_source(w, phase) + g * p->sources,
                       .b = packed + phase->first_row * width,
                       .c = CONV_SCRATCH(t, real, planes),
                       .c_row = width,
                       .bias = panel.bias};
        for (ptrdiff_t first = 0; first < pixels; first += room) {
            job.rows = least(room, pixels - first);
            job.a_rows = CONV_SCRATCH(t, ptrdiff_t, source_list) + first;
            multiply(&job);
            for (ptrdiff_t i = 0; i < job.rows; i++)
                finish_pixel(t, panel.target + targets[first + i], job.c + i * width, panel.channel,
                             panel.cols);
        }
    }
}

/* ---- Weight gradient ---- */

/* Adds the share of one group's unsafe tiles to sums[c, tap][o], by the direct sum. */
CFUND_NOINLINE void add_unsafe_tiles(const winograd_block *b, const conv_window *w,
                                     const real *source, const real *target, real *sums) {
    const conv_task *t = b->task;
    const ptrdiff_t pitch = round_up(t->targets, LANES);
    const ptrdiff_t *targets = CONV_SCRATCH(t, ptrdiff_t, target_list);
    real *dy = CONV_SCRATCH(t, real, target_planes); /* It has room for a round's pixels. */
    for (ptrdiff_t i = b->kept; i < b->tile_count;) {
        ptrdiff_t pixels = 0;
        for (const ptrdiff_t end = i + tiles_in_round(t->plan, b->tile_count - i); i < end; i++)
            pixels = list_pixels(b, &b->tiles[i], pixels);
        for (ptrdiff_t k = 0; k < pixels; k++)
            copy_run(dy + k * pitch, target + targets[k], t->targets);
        sum_over_pixels(t, w, source, dy, pitch, pixels, sums, 1, (lookahead){0, 0});
    }
}

/* The squares of the scales in dw, for one group of the task: one for each vector of its targets.
 */
static double *group_scales(const conv_task *t, double *chunk_scales, ptrdiff_t g) {
    const conv_plan *p = t->plan;
    const ptrdiff_t row = (t->first_group + g) * ceil_div(p->sources, p->slice_sources) +
                          t->first_source / p->slice_sources;
    return chunk_scales + row * ceil_div(p->targets, LANES) + t->first_target / LANES;
}

/* Adds a round of safe tiles to those. Returns whether they are still finite. */
static int add_round_scales(const winograd_block *b, ptrdiff_t first, ptrdiff_t count,
                            double *scales) {
    const conv_task *t = b->task;
    const conv_plan *p = t->plan;
    if (count == 0) return 1;
    const double x = greatest_energy(tile_energies(b, first), p->winograd.energy_pitch, count,
                                     b->list.count * t->sources) /
                     (double)(count * p->winograd.points);
    for (ptrdiff_t o = 0; o < t->targets; o += LANES, scales++) {
        const double dy =
            greatest_energy(CONV_SCRATCH(t, real, target_energies) + o, round_up(t->targets, LANES),
                            count, least(LANES, t->targets - o));
        if (!((*scales += x * dy + DBL_MIN) <= REAL_MAX)) return 0;
    }
    return 1;
}

/* Terms can cancel between tasks, so this tests the whole of dw, with the scales of all chunks. */
static int gradient_stands(const conv_plan *p, const real *dw, const double *scales) {
    const ptrdiff_t per_chunk = scales_per_chunk(p);
    double greatest = 0;
    for (ptrdiff_t i = 0; i < per_chunk; i++) {
        double sum = 0;
        for (ptrdiff_t chunk = 0; chunk < p->chunks; chunk++) sum += scales[chunk * per_chunk + i];
        if (!(sum <= REAL_MAX)) return 0;
        if (sum > greatest) greatest = sum;
    }
    const ptrdiff_t count = p->groups * p->sources * p->targets * p->taps;
    return greatest == 0 ||
           size_of_results(dw, count, (real)(least_square(p) * greatest)) != TOO_SMALL;
}

#endif
