/* Packing the weights. Each group's matrix holds:
 *
 *   direct              [phase][panel][tap, source channel][target channel]
 *   narrow              as direct, with each two rows interleaved
 *   tapwise                    [panel][source channel, tap][target channel]
 *   depthwise           [phase][vector of channels][tap][channel]
 *   planar, shift-add                [phase][target channel][tap, source channel]
 *   Winograd            [phase][point][panel][term, source channel][target channel]
 *   compact Winograd    [vector of target channels][term, source channel][tap][target channel]
 *     with six rows     [vector of target channels][row][term, source channel][3][target channel]
 *
 * In bfloat16, each two rows of a direct panel are one row of pairs.
 * Both kinds of Winograd matrix end in energies: [panel][phase][term, source channel].
 * The bias follows the last matrix. */
#ifndef CFUND_CONV_WEIGHTS_H
#define CFUND_CONV_WEIGHTS_H

#include "cfund/kernels/conv/bfloat16.h"
#include "cfund/kernels/conv/narrow.h"
#include "cfund/kernels/conv/triples_weights.h"
#include "cfund/kernels/conv/winograd_tiles.h"
#include "cfund/kernels/fetch.h"

/* A task packs this many source channels of one panel: fewer, if workers would be left idle. */
static ptrdiff_t sources_to_pack(const conv_plan *p) {
    const ptrdiff_t panels = p->matrix.count * ceil_div(p->matrix.cols, p->matrix.panel);
    if (HAS_BFLOAT16 && packs_pairs(p) && p->taps > 1)
        return p->sources; /* A pair may span two taps. */
    return panels * ceil_div(p->sources, 64) >= 2 * p->workers ? 64 : 16;
}

/* Comes before pack_panel. */
static void place_taps(const conv_task *task) {
    const conv_plan *p = task->plan;
    tap_place *places = CONV_SCRATCH(task, tap_place, tap_list);
    if (p->algorithm == CONV_WINOGRAD || p->algorithm == CONV_TAPWISE) return;
    if (!p->is_phased) {
        for (ptrdiff_t i = 0; i < p->taps; i++)
            places[i] = (tap_place){0, p->taps, p->transposed ? p->taps - 1 - i : i};
        return;
    }
    ptrdiff_t t[CONV_AXES];
    for (t[1] = 0; t[1] < p->axes[1].kernel; t[1]++)
        for (t[2] = 0; t[2] < p->axes[2].kernel; t[2]++)
            for (t[3] = 0; t[3] < p->axes[3].kernel; t[3]++) *places++ = place_tap(p, t);
}

/* Some source channels by one vector of target channels, out of a panel that is packed by source.
 */
typedef struct {
    const conv_plan *plan;
    const real *turned; /* each weight is a vector, `width` after that of the tap before */
    ptrdiff_t first_source, sources;
    ptrdiff_t panel, width, col; /* the panel's first column and width; the column within it */
    real *matrix;
    fetch_cursor *next; /* the weights that will be packed after these */
} weight_strip;

/* For some source channels and `cols` target channels of the caller's weights. */
static fetch_cursor fetch_weights(const conv_plan *p, const real *first, ptrdiff_t sources,
                                  ptrdiff_t cols) {
    return p->transposed ? fetch_rows(first, p->source_stride, sources, cols * p->taps)
                         : fetch_rows(first, p->target_stride, cols, sources * p->taps);
}

/* Some source channels of a panel of `cols` target channels, as [source channel, tap][target]. */
static void pack_by_source(const conv_plan *p, real *to, const real *from, ptrdiff_t sources,
                           ptrdiff_t cols) {
    const ptrdiff_t taps = p->taps, width = round_up(cols, LANES);
    for (ptrdiff_t row = 1; cols < width && row <= sources * taps; row++)
        vstore(to + row * width - LANES, vset(0));
    if (taps == 1 || p->source_stride == taps) {
        copy_matrix(to, width, 1, from, taps == 1 ? p->source_stride : 1, p->target_stride,
                    sources * taps, cols);
        return;
    }
    for (ptrdiff_t c = 0; c < sources; c++)
        copy_matrix(to + c * taps * width, width, 1, from + c * p->source_stride, 1, taps, taps,
                    cols);
}

static void pack_direct(const weight_strip *s, const tap_place *places) {
    const ptrdiff_t taps = s->plan->taps, sources = s->plan->sources, width = s->width;
    for (ptrdiff_t t = 0; t < taps; t++) {
        const tap_place at = places[t];
        const real *from = s->turned + t * width;
        real *to = s->matrix + sources * (at.first * s->plan->matrix.pitch + at.count * s->panel) +
                   (at.index * sources + s->first_source) * width + s->col;
        for (ptrdiff_t c = s->sources; c > 0; c--, to += width, from += taps * width)
            vstore(to, vload(from));
    }
}

CFUND_INLINE void pack_terms(const weight_strip *s, real *planes, const term_list *list, int rows,
                             int r) {
    const conv_plan *p = s->plan;
    const ptrdiff_t plane = p->winograd.weight_plane;
    const ptrdiff_t down = list->weight[0] * s->width, across = list->weight[1] * s->width;
    real *panel = planes + s->panel * p->winograd.terms * p->sources + s->col;
    for (ptrdiff_t n = 0; n < list->count; n++) {
        const winograd_term term = list->terms[n];
        for (ptrdiff_t c = 0; c < s->sources; c++) {
            const real *from = s->turned + (c * p->taps + term.weight) * s->width;
            fetch_lines(s->next, ceil_div(patch_size(rows, r) * sizeof(vec), LINE_BYTES));
            patch w;
            CFUND_UNROLL
            for (int k = 0; k < patch_size(rows, r); k++) {
                const int i = k / r, j = k % r;
                w[6 * i + j] = i < term.taps[0] && j < term.taps[1]
                                   ? vload(from + i * down + j * across)
                                   : vset(0);
            }
            evaluate_patch(w, rows, r);
            scale_patch(w, rows);
            store_patch(panel + (n * p->sources + s->first_source + c) * s->width, plane, w, rows);
        }
    }
}

static void pack_compact(const weight_strip *s, const term_list *list) {
    const conv_plan *p = s->plan;
    const ptrdiff_t rows = p->winograd.compact_rows, depth = list->count * p->sources;
    const ptrdiff_t step = (rows == 3 ? 9 : 3) * LANES,
                    row_step = (rows == 3 ? 1 : depth) * 3 * LANES;
    for (ptrdiff_t n = 0; n < list->count; n++) {
        real *to = s->matrix + (s->panel + s->col) * 3 * rows * depth +
                   (n * p->sources + s->first_source) * step;
        for (ptrdiff_t c = 0; c < s->sources; c++, to += step) {
            const real *from = s->turned + (c * p->taps + list->terms[n].weight) * s->width;
            EACH_ROW(j, 3, {
                vec column[WINOGRAD_POINTS];
                EACH_ROW(i, 3,
                         column[i] =
                             vload(from + (i * list->weight[0] + j * list->weight[1]) * s->width));
                const double factor = j == 1 ? POINT_P : 1; /* See value_at. */
                real *top = to + j * LANES;
                if (rows == 3) {
                    EACH_ROW(i, 3,
                             vstore(top + i * row_step,
                                    times(factor * (i == 1 ? POINT_P : 1), column[i])));
                } else {
                    evaluate_at_points(column, 1, 3);
                    EACH_ROW(i, 6,
                             vstore(top + i * row_step, times(factor * point_scale(i), column[i])));
                }
            });
        }
    }
}

/* The energy of one term's taps, for each target channel of a vector. */
CFUND_INLINE vec term_energy(const real *from, ptrdiff_t width, const term_list *list,
                             winograd_term term, int rows, int r) {
    vec squares = vset(LOST_ENERGY);
    CFUND_UNROLL
    for (int k = 0; k < patch_size(rows, r); k++) {
        const int i = k / r, j = k % r;
        if (i >= term.taps[0] || j >= term.taps[1]) continue;
        const vec w =
            vload(from + (term.weight + i * list->weight[0] + j * list->weight[1]) * width);
        squares = vfma(w, w, squares);
    }
    return squares;
}

/* Widens the panel's energies by those of the strip. A transpose takes the greatest lane of a
 * vector's worth of source channels at once. */
CFUND_INLINE void pack_energies(const weight_strip *s, real *energies, const term_list *list,
                                int rows, int r) {
    const conv_plan *p = s->plan;
    real by_source[LANES * LANES], by_target[LANES * LANES];
    for (ptrdiff_t n = 0; n < list->count; n++) {
        for (ptrdiff_t first = 0; first < s->sources; first += LANES) {
            const ptrdiff_t count = least(LANES, s->sources - first);
            const real *from = s->turned + first * p->taps * s->width;
            for (ptrdiff_t c = 0; c < count; c++, from += p->taps * s->width)
                vstore(by_source + c * LANES,
                       term_energy(from, s->width, list, list->terms[n], rows, r));
            copy_matrix(by_target, 1, LANES, by_source, LANES, 1, count, LANES);
            real *to = energies + n * p->sources + s->first_source + first;
            vec greatest = s->col ? load_lanes(to, count) : vset(0);
            for (int o = 0; o < LANES; o++)
                greatest = vmax(greatest, load_lanes(by_target + o * LANES, count));
            store_lanes(to, greatest, count);
        }
    }
}

static void pack_winograd(const conv_task *t, const weight_strip *s) {
    const conv_plan *p = t->plan;
    for (ptrdiff_t index = 0; index < p->phases; index++) {
        const block_phase phase = phase_taps(p, index);
        const term_list list = list_terms(t, &phase, NULL);
        WITH_CONSTANT_SIZES(p, p->winograd.taps, pack_energies, s,
                            s->matrix + panel_energies(p, &phase, s->panel), &list);
        if (p->winograd.compact_rows)
            pack_compact(s, &list);
        else
            WITH_CONSTANT_SIZES(p, p->winograd.taps, pack_terms, s,
                                s->matrix + first_plane(p, &phase), &list);
    }
}

static void pack_planar(const weight_strip *s, const tap_place *places, ptrdiff_t lanes) {
    const conv_plan *p = s->plan;
    for (ptrdiff_t t = 0; t < p->taps; t++) {
        const tap_place at = places[t];
        const ptrdiff_t first_row = at.first * p->targets + at.count * (s->panel + s->col);
        copy_matrix(s->matrix + (first_row + at.index) * p->sources + s->first_source, 1,
                    at.count * p->sources, s->turned + t * s->width, p->taps * s->width, 1,
                    s->sources, lanes);
    }
}

static void pack_direct_panel(const conv_task *t, const real *weights, real *to, ptrdiff_t cols);

/* A panel in bfloat16, whose weights start at `from`: whole, if it has several taps. */
static inline void pack_pairs(const conv_task *t, const real *from, real *matrix, ptrdiff_t panel,
                              ptrdiff_t cols, ptrdiff_t first_source, ptrdiff_t sources) {
    const conv_plan *p = t->plan;
    const struct bfloat16_kernels *kernels = p->context->bfloat16;
    const ptrdiff_t width = round_up(cols, LANES);
    if (p->taps > 1) {
        real *plain = CONV_SCRATCH(t, real, direct_panel);
        pack_direct_panel(t, from, plain, cols);
        for (ptrdiff_t index = 0; index < p->phases; index++) {
            const block_phase b = phase_taps(p, index);
            const ptrdiff_t depth = b.taps[1] * b.taps[2] * b.taps[3] * sources;
            const ptrdiff_t row = p->is_phased ? place_tap(p, b.first_weight).first * sources : 0;
            kernels->pair_across(matrix + row / 2 * p->matrix.pitch + panel * packed_rows(p, depth),
                                 width,
                                 &(float_rows){plain + row * width, NULL, width, depth, cols});
        }
        return;
    }
    real *to = matrix + panel * packed_rows(p, p->sources) + first_source / 2 * width;
    from += first_source * p->source_stride;
    if (p->transposed) {
        kernels->pair_across(to, width, &(float_rows){from, NULL, p->source_stride, sources, cols});
        return;
    }
    enum { PAIRS = 32 };
    CFUND_ALIGNED real rows[PANEL * PAIRS];
    fill(rows + cols * PAIRS, 0, (width - cols) * PAIRS);
    for (ptrdiff_t c = 0; c < sources; c += 2 * PAIRS, to += PAIRS * width) {
        const ptrdiff_t count = least(2 * PAIRS, sources - c);
        kernels->pair_along(rows, PAIRS, 0,
                            &(float_rows){from + c, NULL, p->target_stride, cols, count});
        transpose(to, width, rows, PAIRS, width, ceil_div(count, 2));
    }
}

/* Packs some source channels of one panel. `weights` is where the matrix's first column starts. */
static void pack_panel(const conv_task *t, const real *weights, real *matrix, ptrdiff_t panel,
                       ptrdiff_t cols, ptrdiff_t first_source, ptrdiff_t sources) {
    const conv_plan *p = t->plan;
    if (HAS_BFLOAT16 && packs_pairs(p)) {
        pack_pairs(t, weights + panel * p->target_stride, matrix, panel, cols, first_source,
                   sources);
        return;
    }
    if (p->algorithm == CONV_TAPWISE || (p->algorithm == CONV_DIRECT && p->taps == 1)) {
        pack_by_source(
            p, matrix + p->taps * (panel * p->sources + first_source * round_up(cols, LANES)),
            weights + first_source * p->source_stride + panel * p->target_stride, sources, cols);
        return;
    }
    real *turned = CONV_SCRATCH(t, real, weights);
    const tap_place *places = CONV_SCRATCH(t, tap_place, tap_list);

    const ptrdiff_t at_once = sources_to_turn(p);
    fetch_cursor next;
    weight_strip s = {
        .next = &next, .plan = p, .panel = panel, .width = round_up(cols, LANES), .matrix = matrix};
    for (ptrdiff_t c = 0; c < sources; c += at_once) {
        s.first_source = first_source + c;
        s.sources = least(at_once, sources - c);
        pack_by_source(p, turned,
                       weights + s.first_source * p->source_stride + panel * p->target_stride,
                       s.sources, cols);
        const ptrdiff_t after = s.first_source + s.sources;
        const int is_last =
            after == p->sources; /* The next panel is then the likeliest to follow. */
        next =
            fetch_weights(p,
                          weights + (is_last ? (panel + cols) * p->target_stride
                                             : after * p->source_stride + panel * p->target_stride),
                          at_once, cols);
        for (s.col = 0; s.col < cols; s.col += LANES) {
            s.turned = turned + s.col;
            if (p->algorithm == CONV_WINOGRAD)
                pack_winograd(t, &s);
            else if (is_planar(p))
                pack_planar(&s, places, least(LANES, cols - s.col));
            else
                pack_direct(&s, places);
        }
    }
}

/* Packs one panel as the direct algorithm would, whichever the plan has. */
static void pack_direct_panel(const conv_task *t, const real *weights, real *to, ptrdiff_t cols) {
    conv_plan plan = *t->plan;
    conv_task task = *t;
    plan.algorithm = CONV_DIRECT, plan.in_bfloat16 = 0;
    plan.matrix.pitch = round_up(cols, LANES);
    task.plan = &plan;
    place_taps(&task);
    pack_panel(&task, weights, to, 0, cols, 0, plan.sources);
}

static void pack_bias(const conv_call *call, real *to, ptrdiff_t first, ptrdiff_t count) {
    fill(to, 0, count + LANES);
    if (call->bias) copy_run(to, (const real *)call->bias + first, count);
}

static void pack_task(void *job, ptrdiff_t index, int worker) {
    const conv_call *call = job;
    const conv_plan *p = call->plan;
    const conv_task t = begin_task(call, 0, worker);
    ptrdiff_t sources, cols;
    const ptrdiff_t first_source = take_part(&index, p->sources, sources_to_pack(p), &sources);
    const ptrdiff_t panel = take_part(&index, p->matrix.cols, p->matrix.panel, &cols);
    place_taps(&t);
    pack_panel(&t, (const real *)call->weights + index * p->sources * p->targets * p->taps,
               t.packed + index * p->matrix.size, panel, cols, first_source, sources);
}

static void conv_pack(conv_call *call) {
    const conv_plan *p = call->plan;
    const ptrdiff_t tasks = p->matrix.count * ceil_div(p->matrix.cols, p->matrix.panel) *
                            ceil_div(p->sources, sources_to_pack(p));
    const int workers = workers_for(p->context, 16.0 * (double)p->packed_bias / LANES);
    pack_bias(call, (real *)call->packed + p->packed_bias, 0, p->groups * p->targets);
    if (HAS_TRIPLES && p->algorithm == CONV_TRIPLES) look_for_pruning(call);
    if (takes_triples(p, call->packed))
        pack_triples(call, (int)least(workers, p->workers));
    else
        cfund_pool_run(p->context->pool, (int)least(workers, p->workers), tasks, pack_task, call);
    pack_narrow(p, call->packed);
}

/* A worker's scratch memory holds the packed weights of one slice, and that slice's number. */
static void forget_own_weights(const conv_call *call) {
    for (int worker = 0; worker < call->plan->workers; worker++) {
        char *scratch = call->workspace + worker * call->worker_stride;
        *(ptrdiff_t *)(scratch + call->plan->scratch.packed_slice) = -1;
    }
}

static void use_own_weights(conv_task *t, ptrdiff_t slice) {
    const conv_plan *p = t->plan;
    ptrdiff_t *packed_slice = CONV_SCRATCH(t, ptrdiff_t, packed_slice);
    t->packed = CONV_SCRATCH(t, real, packed);
    t->packed_target = 0;
    if (*packed_slice == slice) return;
    *packed_slice = slice;

    /* The columns are the targets of the only group, or the groups of a depthwise layer. */
    const ptrdiff_t first = t->first_group + t->first_target, cols = t->groups * t->targets;
    const real *weights = (const real *)t->call->weights + first * p->target_stride;
    pack_bias(t->call, t->packed + p->packed_bias, first, cols);
    place_taps(t);
    for (ptrdiff_t panel = 0; panel < cols; panel += p->matrix.panel)
        pack_panel(t, weights, t->packed, panel, least(p->matrix.panel, cols - panel), 0,
                   p->sources);
}

#endif
