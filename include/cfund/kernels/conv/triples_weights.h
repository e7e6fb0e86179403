/* The weights of the algorithm of triples, which triples.h explains.
 *
 * A matrix is a series of panels of two vectors, and then a factor for each step of the sum. A
 * panel has three rows for each triple of steps, and then the rows named below. */
#ifndef CFUND_CONV_TRIPLES_WEIGHTS_H
#define CFUND_CONV_TRIPLES_WEIGHTS_H

#include "cfund/kernels/conv/blocks.h"

/* The planner offers it for no other vectors, so it need not be compiled for them. */
#define HAS_TRIPLES (CFUND_BITS == 32 && LANES == 16)
#define TRIPLE_COLS (2 * LANES)

/* Each column's scale, minus the sum of its u v, and the greatest energy of any in the panel. */
enum { SCALE_ROW, OFFSET_ROW, ERROR_ROW };

/* Steps go in groups of three vectors, and a triple takes one lane of each. The last group has
 * shorter thirds. Returns their length, for the group that starts at step `first`. */
static inline ptrdiff_t third_of_group(ptrdiff_t depth, ptrdiff_t first) {
    return least((depth - first + 2) / 3, LANES);
}

static inline real *triple_panel(const conv_plan *p, real *packed, ptrdiff_t col) {
    return packed + col * (3 * count_triples(p) + TRIPLE_EXTRA_ROWS);
}

static inline real *source_factors(const conv_plan *p, real *packed) {
    return triple_panel(p, packed, p->matrix.pitch);
}

/* The weights of `count` columns from `first` on, each as [tap][source channel]. */
static const real *order_columns(const conv_task *t, ptrdiff_t first, ptrdiff_t count) {
    const conv_plan *p = t->plan;
    const real *weights = (const real *)t->call->weights + first * direct_depth(p);
    if (p->taps == 1) return weights;
    real *ordered = CONV_SCRATCH(t, real, direct_panel);
    for (ptrdiff_t at = 0; at < count * direct_depth(p); at += direct_depth(p))
        copy_matrix(ordered + at, 1, p->sources, weights + at, p->taps, 1, p->sources, p->taps);
    return ordered;
}

/* The power of two nearest to a root mean square, as its exponent. It stays within ±`limit`. */
CFUND_INLINE vec exponent_of_root(vec mean_square, real limit) {
    return vclamp(vround(vfma(vexponent(mean_square), vset(0.5), vset(0.25))), -limit, limit);
}

/* Weights that are pruned or masked are packed and summed by the direct algorithm, so that no input
 * adds error to an output that gives it no weight. Their first factor is then 0. */
static inline int takes_triples(const conv_plan *p, real *packed) {
    return HAS_TRIPLES && p->algorithm == CONV_TRIPLES && source_factors(p, packed)[0] != 0;
}

/* Notes that. Zeros that fill a whole column or a whole row do no harm, and so do not count. */
static void look_for_pruning(const conv_call *call) {
    const conv_plan *p = call->plan;
    const ptrdiff_t depth = direct_depth(p);
    real *counts = source_factors(p, call->packed); /* of the weights in each row that are not 0 */
    double columns = 0, rows = 0, weights = 0;
    fill(counts, 0, triple_pitch(p));
    for (const real *w = call->weights, *end = w + p->targets * depth; w < end; w += depth) {
        vec any = vset(0);
        for (ptrdiff_t k = 0; k < depth; k += LANES) {
            const vec ones =
                vselect(vequal(load_lanes(w + k, depth - k), vset(0)), vset(0), vset(1));
            vstore(counts + k, vadd(vload(counts + k), ones));
            any = vadd(any, ones);
        }
        columns += vsum(any) > 0;
    }
    for (ptrdiff_t k = 0; k < depth; k++) rows += counts[k] > 0, weights += counts[k];
    counts[0] = weights >= 15.0 / 16 * rows * columns;
}

/* Finds scales for the columns, and then for the rows, that bring the weights' mean squares near 1.
 * Those of the rows get scattered signs, so that the products of pairs cancel in any sum. */
static void balance_weights(const conv_task *t) {
    const conv_plan *p = t->plan;
    real *packed = t->packed;
    const ptrdiff_t depth = direct_depth(p);
    real *factors = source_factors(p, packed);
    fill(factors, 0, triple_pitch(p));
    for (ptrdiff_t o = 0; o < p->matrix.pitch; o++) {
        const ptrdiff_t first = o - o % TRIPLE_COLS,
                        width = least(p->matrix.pitch - first, TRIPLE_COLS);
        real *scale = triple_panel(p, packed, first) + 3 * count_triples(p) * width + o - first;
        *scale = 1;
        if (o >= p->targets) continue;
        const real *w = order_columns(t, o, 1);
        vec squares = vset(0);
        for (ptrdiff_t k = 0; k < depth; k += LANES)
            squares = vfma(load_lanes(w + k, depth - k), load_lanes(w + k, depth - k), squares);
        const vec exponent = exponent_of_root(vset(vsum(squares) / (real)depth), 50);
        const vec inverse = vscale(vset(1), vsub(vset(0), exponent));
        vstore_part(scale, vscale(vset(1), exponent), 1);
        for (ptrdiff_t k = 0; k < depth; k += LANES) {
            const vec x = vmul(load_lanes(w + k, depth - k), inverse);
            const vec square = vmin(vset(2 * (real)depth), vmul(x, x)); /* More is off the scale. */
            vstore(factors + k, vadd(vload(factors + k), square));
        }
    }
    for (ptrdiff_t k = 0; k < depth; k += LANES) {
        const vec mean_square = vdiv(vload(factors + k), vset((real)p->targets));
        store_lanes(factors + k, vscale(vset(1), exponent_of_root(mean_square, 16)), depth - k);
    }
    for (uint32_t k = 0, random = 1; k < depth; k++)
        if ((random = random * 1664525u + 1013904223u) >> 31) factors[k] = -factors[k];
}

/* Scales one vector of a panel's columns in place, and sums their offsets. Returns the square of
 * each column's rounding error, in the units that triples.h expects. */
static vec scale_columns(const conv_plan *p, real *w, ptrdiff_t width, const real *factors) {
    real *extra = w + 3 * count_triples(p) * width;
    const vec scale = vload(extra + SCALE_ROW * width), inverse = vdiv(vset(1), scale);
    vec offset = vset(0), of_pairs = vset(0), squares = vset(0);
    for (ptrdiff_t first = 0; first < direct_depth(p); first += 3 * LANES) {
        const ptrdiff_t third = third_of_group(direct_depth(p), first);
        for (ptrdiff_t j = first; j < first + third; j++, w += 3 * width) {
            vec x[3];
            EACH_VEC(i, 3, {
                const ptrdiff_t k = j + i * third;
                x[i] = k < direct_depth(p)
                           ? vmul(vload(w + i * width), vmul(inverse, vset(1 / factors[k])))
                           : vset(0);
                vstore(w + i * width, x[i]);
            });
            const vec pair = vmul(x[0], x[1]);
            offset = vsub(offset, pair), of_pairs = vfma(pair, pair, of_pairs);
            squares = vadd(squares, vfma(x[0], x[0], vfma(x[1], x[1], vmul(x[2], x[2]))));
        }
    }
    vstore(extra + OFFSET_ROW * width, offset);
    /* The sums of a column of zeros hold nothing but error. */
    const vec kept = vselect(vequal(squares, vset(0)), vset(0), scale);
    vstore(extra + SCALE_ROW * width, kept);
    return vmul(vmul(kept, kept), vadd(of_pairs, vmax(vset((real)direct_depth(p)), squares)));
}

static void pack_triple_panel(void *job, ptrdiff_t index, int worker) {
    const conv_call *call = job;
    const conv_plan *p = call->plan;
    const ptrdiff_t depth = direct_depth(p), col = index * TRIPLE_COLS;
    const ptrdiff_t cols = least(p->targets - col, TRIPLE_COLS), width = round_up(cols, LANES);
    const conv_task t = begin_task(call, 0, worker);
    const real *weights = order_columns(&t, col, cols);
    real *panel = triple_panel(p, call->packed, col), *extra = panel + 3 * count_triples(p) * width;
    if (cols < width) fill(panel, 0, extra - panel);
    for (ptrdiff_t first = 0; first < depth; first += 3 * LANES) {
        const ptrdiff_t third = third_of_group(depth, first);
        for (ptrdiff_t i = 0, k = first; i < 3 && k < depth; i++, k += third)
            copy_matrix(panel + (first + i) * width, 3 * width, 1, weights + k, 1, depth,
                        least(third, depth - k), cols);
    }
    vec greatest = vset(0), zero = vset(0); /* A NaN comes through the latter. */
    for (ptrdiff_t c = 0; c < cols; c += LANES) {
        const vec errors = scale_columns(p, panel + c, width, source_factors(p, call->packed));
        greatest = vmax(greatest, errors);
        zero = vfma(errors, vset(0), zero);
    }
    fill(extra + ERROR_ROW * width, vsum(greatest_lane(greatest)) / LANES + vsum(zero), width);
}

static void pack_triples(conv_call *call, int workers) {
    const conv_plan *p = call->plan;
    const conv_task t = begin_task(call, 0, 0);
    balance_weights(&t);
    cfund_pool_run(p->context->pool, workers, ceil_div(p->targets, TRIPLE_COLS), pack_triple_panel,
                   call);
}

#endif
