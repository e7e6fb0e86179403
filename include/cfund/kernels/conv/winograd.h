/* Winograd's method on one block: the forward and transposed passes, and the weight gradient. */
#ifndef CFUND_WINOGRAD_H
#define CFUND_WINOGRAD_H

#include "cfund/kernels/conv/winograd_compact.h"
#include "cfund/kernels/conv/winograd_fallback.h"

/* ---- Forward and transposed ---- */

/* Where the outputs of a tile go. */
typedef struct {
    real *data;
    const real *addend; /* or NULL */
    ptrdiff_t down, across;
    const epilogue *end;
} output_patch;

/* Finishes up to m outputs that lie `s` apart in y, and `step` apart from `at` on. */
CFUND_INLINE void store_line(const output_patch *to, ptrdiff_t at, ptrdiff_t step, vec *y, int s,
                             int m, int count, ptrdiff_t c, ptrdiff_t lanes) {
    CFUND_OPAQUE(at);
    if (to->addend) {
        const real *addend = to->addend + at;
        EACH_ROW(i, m,
                 if (i < count) y[i * s] = vadd(y[i * s], load_lanes(addend + i * step, lanes)));
    }
    finish_line(y, m, s, to->end, c, lanes);
    real *out = to->data + at;
    EACH_ROW(i, m, if (i < count) store_lanes(out + i * step, y[i * s], lanes));
}

/* Turns planes[tile][point][channel] into the outputs of `count` tiles, in one panel. Outputs that
 * do not clearly stand take the place of their points instead, for settle_outputs. */
CFUND_INLINE void collect_outputs(winograd_block *b, const output_panel *panel, ptrdiff_t first,
                                  ptrdiff_t count, real *planes, int rows, int m) {
    const conv_task *t = b->task;
    const ptrdiff_t plane = t->plan->winograd.plane;
    const epilogue end = from_column(t->fused.end, panel->channel), nothing = {0};
    /* A line of outputs is a column of the tile, or its only row. */
    const int lines = rows > 1 ? m : 1, s = rows > 1 ? 6 : 1;
    for (ptrdiff_t i = first; i < first + count; i++, planes += t->plan->winograd.pitch) {
        const winograd_tile *at = &b->tiles[i];
        const int length = at->outputs[rows == 1];
        output_patch to = {panel->target + at->target, addend_for(t, panel->target + at->target),
                           b->target[0], b->target[1], &end};
        for (ptrdiff_t c = 0; c < panel->cols; c += LANES) {
            patch y;
            collect_rows(y, rows, m, planes + c, plane, 0);
            const vec bias = vload(panel->bias + c);
            const ptrdiff_t lanes = panel->cols - c;
            CFUND_UNROLL
            for (int j = 0; j < lines; j++) {
                if (j > 0 && j >= at->outputs[1]) break;
                if (rows > 1) collect_from_points(y + j, 6, m);
                EACH_ROW(k, m, y[j + k * s] = vadd(y[j + k * s], bias));
                if (j == 0 && c == 0 && !clearly_stand(at, panel, y[0]))
                    to = (output_patch){planes, NULL, 6 * plane, plane, &nothing};
                const ptrdiff_t start = c + j * to.across, step = rows > 1 ? to.down : to.across;
                if (length == m && lanes >= LANES)
                    store_line(&to, start, step, y + j, s, m, m, c, LANES);
                else
                    store_line(&to, start, step, y + j, s, m, length, c, lanes);
            }
        }
        if (to.data == planes) settle_outputs(b, panel, i, planes);
    }
}

CFUND_NOINLINE void finish_tiles(winograd_block *b, const output_panel *panel, ptrdiff_t first,
                                 ptrdiff_t count, real *planes) {
    const conv_plan *p = b->task->plan;
    WITH_CONSTANT_SIZES(p, p->winograd.outputs, collect_outputs, b, panel, first, count, planes);
}

/* One register tile's rows, at all points. Only an offset changes from one point to the next. */
CFUND_INLINE void multiply_shallow_tile(const winograd_block *b, const real *weights, real *planes,
                                        int vecs) {
    const conv_plan *p = b->task->plan;
    const int rows = TILE_ROWS(vecs);
    real *a[TILE_MAX_ROWS];
    find_rows(a, rows, planes, NULL, p->winograd.pitch, 0);
    for (int point = 0; point < p->winograd.points; point++) {
        const real *w = weights + point * p->winograd.weight_plane;
        tile sums;
        EACH_ROW(r, rows, EACH_VEC(v, vecs, sums[r][v] = vset(0)));
        ptrdiff_t at = (point + 1) * p->winograd.plane;
        for (const ptrdiff_t end = at + b->depths[point]; at < end; at++, w += vecs * LANES) {
            CFUND_OPAQUE(at);
            tile_step(sums, rows, vecs, (const real *const *)a, at, w);
        }
        at = point * p->winograd.plane;
        CFUND_OPAQUE(at);
        EACH_ROW(r, rows, EACH_VEC(v, vecs, vstore(a[r] + at + v * LANES, sums[r][v])));
        if (!b->outputs) continue;
        const uintptr_t from = b->outputs->at, end = b->outputs->at += b->outputs->step;
        for (uintptr_t line = from; line < end; line += LINE_BYTES)
            cfund_prefetch_far((const void *)line);
    }
}

CFUND_INLINE ptrdiff_t multiply_shallow_tiles(const winograd_block *b, const real *weights,
                                              real *planes, ptrdiff_t tiles, int vecs) {
    ptrdiff_t done = 0;
    for (; done + TILE_ROWS(vecs) <= tiles; done += TILE_ROWS(vecs))
        multiply_shallow_tile(b, weights, planes + done * b->task->plan->winograd.pitch, vecs);
    return done;
}

/* Products of one or two vectors, so short that setting up each would show. Returns how many of the
 * tiles it took. */
CFUND_NOINLINE ptrdiff_t multiply_shallow(const winograd_block *b, const real *weights,
                                          real *planes, ptrdiff_t tiles) {
    return b->task->targets <= LANES ? multiply_shallow_tiles(b, weights, planes, tiles, 1)
                                     : multiply_shallow_tiles(b, weights, planes, tiles, 2);
}

/* Each point's product overwrites the source of the point before it, which is in cache. */
static void multiply_points(const winograd_block *b, const real *weights, real *planes,
                            ptrdiff_t tiles) {
    const conv_task *t = b->task;
    const conv_plan *p = t->plan;
    const ptrdiff_t depth = p->winograd.terms * p->sources;
    weights += t->packed_target * depth;
    const int is_shallow = t->targets <= 2 * LANES && depth <= 64;
    const ptrdiff_t done = is_shallow ? multiply_shallow(b, weights, planes, tiles) : 0;
    product job = {.rows = tiles - done,
                   .cols = round_up(t->targets, LANES),
                   .a_row = p->winograd.pitch,
                   .a_step = 1,
                   .c_row = p->winograd.pitch};
    if (job.cols <= PANEL) job.b_step = job.cols; /* One panel is a plain matrix. */
    for (int point = 0; point < p->winograd.points && job.rows > 0; point++) {
        job.depth = b->depths[point];
        job.unused_rows = depth - job.depth;
        job.c = planes + done * p->winograd.pitch + point * p->winograd.plane;
        job.a = job.c + p->winograd.plane;
        job.b = weights + point * p->winograd.weight_plane;
        if (p->streams_weights) job.next_b = job.b + p->winograd.weight_plane;
        multiply(&job);
    }
}

static void winograd_phase(const conv_task *t, const conv_window *w, const block_phase *phase,
                           const real *zeros) {
    const conv_plan *p = t->plan;
    winograd_block b = begin_winograd(t, w, phase, zeros);
    /* In training y is kept, so its memory has left the caches, and narrow layers would wait for
     * it. The lead is for rounds that end partway along a row of tiles. */
    const int m = p->winograd.outputs, rows = p->winograd.points / WINOGRAD_POINTS;
    const ptrdiff_t bytes =
        TILE_ROWS(2) * patch_size(rows, m) * t->targets * (ptrdiff_t)sizeof(real);
    lookahead outputs = {(uintptr_t)(phase->target.data + m * b.target[0]),
                         (uintptr_t)ceil_div(bytes, p->winograd.points)};
    if (!p->shape.prepacked && !p->transposed && t->groups == 1) b.outputs = &outputs;
    int is_staged = !zeros;
    real *planes = CONV_SCRATCH(t, real, planes), *transformed = planes + p->winograd.plane;
    real *products = p->winograd.compact_rows ? CONV_SCRATCH(t, real, target_planes) : planes;

    for (ptrdiff_t g = 0; g < t->groups; g++) {
        const ptrdiff_t group = t->first_group + g;
        const real *source =
            (zeros ? task_source(t).data : phase_source(w, phase)) + g * p->sources;
        const real *packed = t->packed + group * p->matrix.size + first_plane(p, phase);
        b.kept = b.tile_count, b.fallen = 0;
        for (ptrdiff_t first = 0, count;
             (count = transform_source(&b, first, source, transformed)) > 0; first += count) {
            if (p->winograd.compact_rows)
                multiply_compact(t, packed, transformed, products, count);
            else if (p->winograd.is_narrow)
                multiply_narrow_planes(p, b.depths, packed, planes, count);
            else
                multiply_points(&b, packed, planes, count);
            for (ptrdiff_t o = 0; o < t->targets; o += p->winograd.judged_cols) {
                const output_panel panel = begin_panel(&b, phase, g, o);
                finish_tiles(&b, &panel, first, count, products + o);
            }
        }
        if (b.kept == b.tile_count && !b.fallen) continue;
        if (!is_staged) fill_window(t);
        is_staged = 1;
        mend_outputs(&b, w, phase, g);
    }
}

/* Whether tiles can be read from the caller's source: each as one term of whole vectors, and with
 * padding only on its own axes. */
static int needs_no_staging(const conv_task *t) {
    const conv_plan *p = t->plan;
    int suits = p->winograd.terms == 1 && !p->is_phased && task_source(t).channel == 1 &&
                p->sources % LANES == 0;
    for (const conv_axis *a = p->axes; a < p->axes + CONV_AXES; a++)
        suits &= a->spacing || (a->low == 0 && (a->grid - 1) * a->step < a->source);
    return suits;
}

/* The target must be channels-last. */
static void winograd_forward_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_window w = source_window(t, 0);
    real *zeros = needs_no_staging(t) ? CONV_SCRATCH(t, real, zeros) : NULL;
    if (zeros)
        fill(zeros, 0, t->sources);
    else
        fill_window(t);
    for (ptrdiff_t index = 0; index < t->plan->phases; index++) {
        const block_phase phase = begin_phase(t, target, extent, index);
        winograd_phase(t, &w, &phase, zeros);
    }
}

/* ---- Weight gradient ---- */

/* Fills planes[tile][point][channel] and target_energies[tile][channel] from the staged dy. */
CFUND_INLINE void evaluate_targets(const winograd_block *b, const winograd_tile *tiles,
                                   ptrdiff_t count, const real *target, real *planes, int rows,
                                   int m) {
    const ptrdiff_t channels = b->task->targets, pitch = b->task->plan->winograd.pitch;
    const ptrdiff_t plane = b->task->plan->winograd.plane;
    const ptrdiff_t down = b->target[0], across = b->target[1];
    real *energies = CONV_SCRATCH(b->task, real, target_energies);
    for (const winograd_tile *at = tiles; at < tiles + count; at++, planes += pitch) {
        const int height = at->outputs[0], width = at->outputs[1];
        for (ptrdiff_t c = 0; c < channels; c += LANES, energies += LANES) {
            const real *corner = target + at->target + c;
            CFUND_OPAQUE(corner);
            patch dy;
            vec squares[2] = {vset(LOST_ENERGY), vset(0)};
            CFUND_UNROLL
            for (int k = 0; k < patch_size(rows, m); k++) {
                const int i = k / m, j = k % m;
                dy[6 * i + j] =
                    i < height && j < width ? vload(corner + i * down + j * across) : vset(0);
                squares[k % 2] = vfma(dy[6 * i + j], dy[6 * i + j], squares[k % 2]);
            }
            vstore(energies, vadd(squares[0], squares[1]));
            evaluate_patch(dy, rows, m);
            store_patch(planes + c, plane, dy, rows);
        }
    }
}

static void add_products(const winograd_block *b, ptrdiff_t g, ptrdiff_t count, int accumulate) {
    const conv_task *t = b->task;
    const conv_plan *p = t->plan;
    const ptrdiff_t pitch = round_up(t->targets, LANES);
    product job = {.cols = pitch,
                   .depth = count,
                   .a_row = 1,
                   .a_step = p->winograd.pitch,
                   .b_step = p->winograd.pitch,
                   .c_row = pitch,
                   .accumulate = accumulate};
    for (int point = 0; point < p->winograd.points && (count > 0 || !accumulate); point++) {
        job.rows = b->depths[point];
        job.a = CONV_SCRATCH(t, real, planes) + point * p->winograd.plane;
        job.b = CONV_SCRATCH(t, real, target_planes) + point * p->winograd.plane;
        job.c = CONV_SCRATCH(t, real, sums) +
                (g * p->winograd.points + point) * p->winograd.weight_plane;
        multiply(&job);
    }
}

/* Adds one block to the transformed sums in scratch: [group][point][term, c][o]. Tiles that are
 * not safe go to `sums`, which must have been cleared. Returns whether the chunk's scales are still
 * finite. If not, the sums will not stand, so it leaves them unfinished. */
static int winograd_gradient_block(const conv_task *t, const conv_window *w, conv_view target,
                                   real *sums, double *chunk_scales, int accumulate) {
    const conv_plan *p = t->plan;
    const block_phase phase = begin_phase(t, target, t->points, 0);
    winograd_block b = begin_winograd(t, w, &phase, NULL);
    for (ptrdiff_t g = 0; g < t->groups; g++) {
        const real *source = w->data + g * p->sources, *dy = target.data + g * p->targets;
        double *scales = group_scales(t, chunk_scales, g);
        /* The last group's unsafe tiles have changed the order, which is that of the sums. */
        if (g > 0 && b.kept < b.tile_count) list_tiles(&b, w, &phase);
        b.kept = b.tile_count;
        for (ptrdiff_t first = 0, count; first < b.kept; first += count) {
            count = transform_source(&b, first, source, CONV_SCRATCH(t, real, planes));
            WITH_CONSTANT_SIZES(p, p->winograd.outputs, evaluate_targets, &b, b.tiles + first,
                                count, dy, CONV_SCRATCH(t, real, target_planes));
            if (!add_round_scales(&b, first, count, scales)) return 0;
            add_products(&b, g, count, accumulate || first > 0);
        }
        add_unsafe_tiles(&b, w, source, dy, sums + g * p->matrix.size);
    }
    return 1;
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
