/* Winograd's method on one block: the forward and transposed passes, and the weight gradient. */
#ifndef CFUND_WINOGRAD_H
#define CFUND_WINOGRAD_H

#include "cfund/kernels/conv/winograd_compact.h"

/* ---- Forward and transposed ---- */

CFUND_INLINE void store_outputs(real *to, ptrdiff_t down, ptrdiff_t across, const vec *y, vec bias,
                                ptrdiff_t height, ptrdiff_t width, ptrdiff_t lanes) {
    CFUND_UNROLL
    for (int i = 0; i < 5; i++, to += down) {
        CFUND_OPAQUE(to);
        CFUND_UNROLL
        for (int j = 0; j < 5; j++)
            if (i < height && j < width)
                store_lanes(to + j * across, vadd(y[6 * i + j], bias), lanes);
    }
}

/* Turns planes[tile][point][channel] into the tiles' outputs. */
CFUND_INLINE void collect_outputs(const winograd_block *b, const winograd_tile *tiles,
                                  ptrdiff_t count, const real *planes, const real *bias,
                                  real *target, int rows, int m) {
    const ptrdiff_t channels = b->task->targets, pitch = b->task->plan->winograd.pitch;
    const ptrdiff_t plane = b->task->plan->winograd.plane;
    const ptrdiff_t down = b->target[0], across = b->target[1];
    for (const winograd_tile *at = tiles; at < tiles + count; at++, planes += pitch) {
        const int height = at->outputs[0], width = at->outputs[1];
        real *corner = target + at->target;
        for (ptrdiff_t c = 0; c < channels; c += LANES) {
            patch y;
            collect_patch(y, rows, m, planes + c, plane, 0);
            if (width == m && height == (rows > 1 ? m : 1) && c + LANES <= channels)
                store_outputs(corner + c, down, across, y, vload(bias + c), rows > 1 ? m : 1, m,
                              LANES);
            else
                store_outputs(corner + c, down, across, y, vload(bias + c),
                              rows > 1 ? least(height, m) : 1, least(width, m), channels - c);
        }
    }
}

/* The direct sum for a tile that is not safe. Its outputs go across the vectors, which lets it read
 * the weights as the caller has them. */
CFUND_NOINLINE void sum_tile_directly(const winograd_block *b, const winograd_tile *at,
                                      const real *source, const real *weights, const real *bias,
                                      real *target) {
    enum { WIDE = WINOGRAD_MOST_OUTPUTS };
    const conv_task *t = b->task;
    const int height = at->outputs[0], width = at->outputs[1];
    real *sums = CONV_SCRATCH(t, real, exact), *cells = sums + t->targets * WIDE;
    for (ptrdiff_t o = 0; o < t->targets; o++) fill(sums + o * WIDE, bias[o], WIDE);
    product job = {.rows = t->targets,
                   .cols = round_up(height * width, LANES),
                   .depth = t->sources,
                   .a_row = t->plan->target_stride,
                   .a_step = t->plan->source_stride,
                   .b = cells,
                   .b_step = WIDE,
                   .c = sums,
                   .c_row = WIDE,
                   .accumulate = 1};
    for (const winograd_term *term = b->list.terms; term < b->list.terms + b->list.count; term++) {
        for (int tap = 0; tap < term->taps[0] * term->taps[1]; tap++) {
            const int i = tap / term->taps[1], j = tap % term->taps[1];
            const real *from = source + at->source + term->source + i * b->cell[0] + j * b->cell[1];
            for (int y = 0; y < height; y++)
                copy_matrix(cells + y * width, 1, WIDE, from + y * b->cell[0], b->cell[1], 1, width,
                            t->sources);
            job.a = weights + term->weight + i * b->list.weight[0] + j * b->list.weight[1];
            multiply(&job);
        }
    }
    for (int y = 0; y < height; y++)
        copy_matrix(target + at->target + y * b->target[0], b->target[1], 1, sums + y * width, 1,
                    WIDE, width, t->targets);
}

/* Each point's product overwrites the source of the point before it, which is in cache. */
static void multiply_points(const winograd_block *b, const real *weights, real *planes,
                            ptrdiff_t tiles) {
    const conv_task *t = b->task;
    const conv_plan *p = t->plan;
    const ptrdiff_t depth = p->winograd.terms * p->sources;
    product job = {.rows = tiles,
                   .cols = round_up(t->targets, LANES),
                   .a_row = p->winograd.pitch,
                   .a_step = 1,
                   .c_row = p->winograd.pitch};
    if (job.cols <= PANEL) job.b_step = job.cols; /* One panel is a plain matrix. */
    for (int point = 0; point < p->winograd.points; point++) {
        job.depth = terms_at(b, point) * p->sources;
        job.unused_rows = depth - job.depth;
        job.c = planes + point * p->winograd.plane;
        job.a = job.c + p->winograd.plane;
        job.b = weights + point * p->winograd.weight_plane + t->packed_target * depth;
        if (p->streams_weights) job.next_b = job.b + p->winograd.weight_plane;
        multiply(&job);
    }
}

static void winograd_phase(const conv_task *t, const conv_window *w, const block_phase *phase) {
    const conv_plan *p = t->plan;
    const winograd_block b = begin_winograd(t, w, phase);
    real *planes = CONV_SCRATCH(t, real, planes), *transformed = planes + p->winograd.plane;
    real *products = p->winograd.compact ? CONV_SCRATCH(t, real, target_planes) : planes;

    for (ptrdiff_t g = 0; g < t->groups; g++) {
        const ptrdiff_t group = t->first_group + g;
        const real *source = phase_source(w, phase) + g * p->sources;
        const real *packed = t->packed + group * p->matrix.size + first_plane(p, phase);
        const real *bias = t->packed + p->packed_bias + group * p->targets + t->packed_target;
        const real *weights = (const real *)t->call->weights + t->first_target * p->target_stride +
                              group * p->sources * p->targets * p->taps;
        real *out = phase->target.data + g * p->targets;
        for (ptrdiff_t first = 0, count; first < b.tile_count; first += count) {
            winograd_tile *tiles = b.tiles + first;
            count = tiles_in_round(p, b.tile_count - first);
            transform_source(&b, tiles, count, source, transformed);
            if (p->winograd.compact)
                multiply_compact(t, packed + t->packed_target * p->taps * p->sources, transformed,
                                 products, count);
            else
                multiply_points(&b, packed, planes, count);
            WITH_CONSTANT_SIZES(p, p->winograd.outputs, collect_outputs, &b, tiles, count, products,
                                bias, out);
            for (ptrdiff_t i = 0; i < count; i++)
                if (!tiles[i].is_safe) sum_tile_directly(&b, &tiles[i], source, weights, bias, out);
        }
    }
}

/* The target must be channels-last. */
static void winograd_forward_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_window w = stage_source(t, 0);
    for (ptrdiff_t index = 0; index < t->plan->phases; index++) {
        const block_phase phase = begin_phase(t, target, extent, index);
        winograd_phase(t, &w, &phase);
    }
}

/* ---- Weight gradient ---- */

/* Fills planes[tile][point][channel] from the staged dy. */
CFUND_INLINE void evaluate_targets(const winograd_block *b, const winograd_tile *tiles,
                                   ptrdiff_t count, const real *target, real *planes, int rows,
                                   int m) {
    const ptrdiff_t channels = b->task->targets, pitch = b->task->plan->winograd.pitch;
    const ptrdiff_t plane = b->task->plan->winograd.plane;
    const ptrdiff_t down = b->target[0], across = b->target[1];
    for (const winograd_tile *at = tiles; at < tiles + count; at++, planes += pitch) {
        const int height = at->is_safe ? at->outputs[0] : 0, width = at->outputs[1];
        for (ptrdiff_t c = 0; c < channels; c += LANES) {
            const real *corner = target + at->target + c;
            CFUND_OPAQUE(corner);
            patch dy;
            CFUND_UNROLL
            for (int k = 0; k < patch_size(rows, m); k++) {
                const int i = k / m, j = k % m;
                dy[6 * i + j] =
                    i < height && j < width ? vload(corner + i * down + j * across) : vset(0);
            }
            evaluate_patch(dy, rows, m);
            store_patch(planes + c, plane, dy, rows);
        }
    }
}

/* Adds the share of a tile that is not safe to sums[c, tap][o], by the direct sum. */
CFUND_NOINLINE void add_tile_directly(const winograd_block *b, const winograd_tile *at,
                                      const real *source, const real *target, real *sums) {
    const conv_task *t = b->task;
    const conv_plan *p = t->plan;
    const ptrdiff_t width = at->outputs[1], pixels = at->outputs[0] * width;
    const ptrdiff_t pitch = round_up(t->targets, LANES);
    real *dy = CONV_SCRATCH(t, real, exact);
    ptrdiff_t steps[WINOGRAD_MOST_OUTPUTS];
    for (ptrdiff_t k = 0; k < pixels; k++) {
        steps[k] = k / width * b->cell[0] + k % width * b->cell[1];
        copy_run(dy + k * pitch,
                 target + at->target + k / width * b->target[0] + k % width * b->target[1],
                 t->targets);
    }
    product job = {.kind = A_LISTED,
                   .rows = t->sources,
                   .cols = t->targets,
                   .depth = pixels,
                   .steps = steps,
                   .a_row = 1,
                   .b = dy,
                   .b_step = pitch,
                   .c_row = p->taps * p->matrix.pitch,
                   .accumulate = 1};
    for (const winograd_term *term = b->list.terms; term < b->list.terms + b->list.count; term++) {
        for (int tap = 0; tap < term->taps[0] * term->taps[1]; tap++) {
            const int i = tap / term->taps[1], j = tap % term->taps[1];
            job.a = source + at->source + term->source + i * b->cell[0] + j * b->cell[1];
            job.c = sums + (term->weight + i * b->list.weight[0] + j * b->list.weight[1]) *
                               p->matrix.pitch;
            multiply(&job);
        }
    }
}

/* Adds one block to the transformed sums in scratch: [group][point][term, c][o]. Tiles that are
 * not safe go to `sums`, which must have been cleared. */
static void winograd_gradient_block(const conv_task *t, const conv_window *w, conv_view target,
                                    real *sums, int accumulate) {
    const conv_plan *p = t->plan;
    const block_phase phase = begin_phase(t, target, t->points, 0);
    const winograd_block b = begin_winograd(t, w, &phase);
    const ptrdiff_t plane = p->winograd.plane, pitch = round_up(t->targets, LANES);
    real *planes = CONV_SCRATCH(t, real, planes), *dy_planes = CONV_SCRATCH(t, real, target_planes);

    for (ptrdiff_t g = 0; g < t->groups; g++) {
        const real *source = w->data + g * p->sources, *dy = target.data + g * p->targets;
        for (ptrdiff_t first = 0, count; first < b.tile_count; first += count) {
            winograd_tile *tiles = b.tiles + first;
            count = tiles_in_round(p, b.tile_count - first);
            transform_source(&b, tiles, count, source, planes);
            WITH_CONSTANT_SIZES(p, p->winograd.outputs, evaluate_targets, &b, tiles, count, dy,
                                dy_planes);
            for (ptrdiff_t i = 0; i < count; i++) {
                if (tiles[i].is_safe) continue;
                add_tile_directly(&b, &tiles[i], source, dy, sums + g * p->matrix.size);
                fill(planes + i * p->winograd.pitch, 0, p->winograd.pitch);
            }
            product job = {.cols = pitch,
                           .depth = count,
                           .a_row = 1,
                           .a_step = p->winograd.pitch,
                           .b_step = p->winograd.pitch,
                           .c_row = pitch,
                           .accumulate = accumulate || first > 0};
            for (int point = 0; point < p->winograd.points; point++) {
                job.rows = terms_at(&b, point) * t->sources;
                job.a = planes + point * plane;
                job.b = dy_planes + point * plane;
                job.c = CONV_SCRATCH(t, real, sums) +
                        (g * p->winograd.points + point) * p->winograd.weight_plane;
                multiply(&job);
            }
        }
    }
}

/* Adds one group's transformed sums to sums[c, tap][o]. */
CFUND_INLINE void collect_gradient(const conv_task *t, const real *from, real *sums, int rows,
                                   int r) {
    const conv_plan *p = t->plan;
    const ptrdiff_t pitch = round_up(t->targets, LANES), tap_pitch = p->matrix.pitch;
    const block_phase phase = phase_taps(p, 0);
    const term_list list = list_terms(t, &phase, NULL);
    for (const winograd_term *term = list.terms; term < list.terms + list.count; term++) {
        for (ptrdiff_t c = 0; c < t->sources; c++) {
            for (ptrdiff_t o = 0; o < pitch; o += LANES, from += LANES) {
                patch dw;
                collect_patch(dw, rows, r, from, p->winograd.weight_plane, 1);
                real *corner = sums + (c * p->taps + term->weight) * tap_pitch + o;
                for (int i = 0; i < term->taps[0]; i++) {
                    for (int j = 0; j < term->taps[1]; j++) {
                        real *to = corner + (i * list.weight[0] + j * list.weight[1]) * tap_pitch;
                        vstore(to, vadd(vload(to), dw[6 * i + j]));
                    }
                }
            }
        }
    }
}

CFUND_NOINLINE void finish_winograd_gradient(const conv_task *t, real *sums) {
    const conv_plan *p = t->plan;
    for (ptrdiff_t g = 0; g < t->groups; g++) {
        const real *from =
            CONV_SCRATCH(t, real, sums) + g * p->winograd.points * p->winograd.weight_plane;
        WITH_CONSTANT_SIZES(p, p->winograd.taps, collect_gradient, t, from,
                            sums + g * p->matrix.size);
    }
}

#endif
