/* The cost model: about how many cycles one core would spend on a plan. It assumes two vector
 * multiply-adds and two loads a cycle, and has only to rank the algorithms and the cuts. */
#ifndef CFUND_CONV_COST_H
#define CFUND_CONV_COST_H

#include <math.h>

#include "cfund/api/conv_layout.h"

#define STREAMED_BYTES_PER_CYCLE 24.0
#define PACKED_BYTES_PER_CYCLE 12.0
#define MEMORY_BYTES_PER_CYCLE 4.0
#define PREFETCHED_BYTES_PER_CYCLE 10.0 /* from memory, ahead of their use */

static double larger(double a, double b) { return a > b ? a : b; }

/* Arithmetic, while this many bytes of weights are prefetched. The longer hides most of the other.
 */
static double with_weights(const conv_plan *p, double arithmetic, double bytes) {
    return bytes > resident_bytes(p->l2_bytes) ? hypot(arithmetic, bytes / STREAMED_BYTES_PER_CYCLE)
                                               : arithmetic;
}

static double vectors(const conv_plan *p, ptrdiff_t count) {
    return (double)ceil_div(count, p->kernels->lanes);
}

static double tile_cycles(const conv_plan *p, ptrdiff_t rows, ptrdiff_t vecs, double depth) {
    const double latency = 4, sums = (double)(rows * vecs);
    double loads = (double)(rows + vecs);
    /* Vectors of shifted pixels straddle two cache lines. */
    if (p->algorithm == CONV_PLANAR && p->taps > 1) loads += 2.5 * (double)vecs;
    if (p->in_bfloat16) /* Half as many steps, each of which is ready later. */
        return depth / 2 * larger(larger(sums * p->context->dot_time, loads) / 2, 6) + sums + 8;
    return depth * larger(larger(sums, loads) / 2, latency) + sums + 8;
}

static ptrdiff_t tile_rows(const conv_plan *p, ptrdiff_t vecs) {
    return least(p->kernels->tile_sums / vecs, 8);
}

static double panel_cycles(const conv_plan *p, ptrdiff_t rows, ptrdiff_t vecs, double depth) {
    const ptrdiff_t full = tile_rows(p, vecs);
    return (double)(rows / full) * tile_cycles(p, full, vecs, depth) +
           (rows % full ? tile_cycles(p, rows % full, vecs, depth) : 0) + 30;
}

static double product_cycles(const conv_plan *p, ptrdiff_t rows, ptrdiff_t cols, double depth) {
    const ptrdiff_t vecs = ceil_div(cols, p->kernels->lanes), wide = p->kernels->panel_vecs;
    return (double)(vecs / wide) * panel_cycles(p, rows, wide, depth) +
           (vecs % wide ? panel_cycles(p, rows, vecs % wide, depth) : 0);
}

/* Moving one pixel between the caller's memory and a staged array. */
static double move_cycles(const conv_plan *p, ptrdiff_t channels, int channels_last) {
    const double share = (double)channels / p->kernels->lanes;
    const int planar = is_planar(p);
    if (channels_last != planar || channels <= (planar ? 1 : FEW_CHANNELS)) return 2.5 * share;
    if (2 * channels <= p->kernels->lanes) return channels <= 2 ? (double)channels : 2 + 4 * share;
    return 7 * vectors(p, channels);
}

static double winograd_cycles(const conv_plan *p) {
    const ptrdiff_t tiles = block_tiles(p), at_once = least(p->winograd.tiles_at_once, tiles);
    const ptrdiff_t depth = winograd_depth(p);
    const double points = p->winograd.points, rounds = (double)tiles / (double)at_once;
    const double source_vectors = (double)p->winograd.terms * vectors(p, p->slice_sources);
    /* Transforms take about twice as long once a round's tiles no longer fit L2. */
    const ptrdiff_t row = is_gradient(p) ? depth + p->slice_targets : most(depth, p->slice_targets);
    const int spills =
        points * (double)(at_once * row * item_bytes(p)) > resident_bytes(p->l2_bytes) / 2;
    /* Each cell is squared for the tests of accuracy, and a part of a vector is slow to load. */
    const int has_part = p->slice_sources % p->kernels->lanes != 0;
    const double reading = points * (source_vectors + 2 * has_part * (double)p->winograd.terms);
    const double transforms = (1 + spills) * (source_vectors * (3 * points + 6) +
                                              vectors(p, p->slice_targets) * (4 * points + 6)) +
                              reading + 25;
    if (p->winograd.compact_rows) {
        const ptrdiff_t at_a_time = p->kernels->tile_sums / WINOGRAD_POINTS;
        const double steps = (double)(ceil_div(tiles, at_a_time) * WINOGRAD_POINTS * depth);
        /* The sums are cleared, and stored once for each block of the depth. */
        const double stores =
            (double)tiles * points * (double)(1 + ceil_div(depth, compact_depth(p)));
        const double step = p->kernels->tile_sums / 2 + (p->winograd.compact_rows == 3 ? 5.5 : 3.7);
        const double products = vectors(p, p->slice_targets) * (steps * step + stores);
        const double bytes = (double)(3 * p->winograd.compact_rows * depth) *
                             (double)(p->slice_targets * item_bytes(p));
        return (double)tiles * transforms + rounds * with_weights(p, products / rounds, bytes);
    }
    const double products = is_gradient(p)
                                ? product_cycles(p, depth, p->slice_targets, (double)at_once)
                                : product_cycles(p, at_once, p->slice_targets, (double)depth);
    const double bytes = points * (double)(depth * p->slice_targets * item_bytes(p));
    const int adds_to_l3 = is_gradient(p) && bytes > resident_bytes(p->l2_bytes);
    const double round = is_gradient(p)
                             ? points * products + adds_to_l3 * 3 * bytes / STREAMED_BYTES_PER_CYCLE
                             : with_weights(p, points * products, bytes);
    /* The last terms, if short of taps, skip the points at infinity: one in six along an axis.
     * Phases gain nothing by that, as measured. */
    const double terms = (double)(p->phases * p->winograd.terms), r = p->winograd.taps;
    const int two_axes = p->winograd.axis[0] > 0;
    const int is_short = !p->is_phased && (double)p->taps < terms * r * (two_axes ? r : 1);
    const double used = 1 - is_short * (1 + 2 * two_axes) / terms / WINOGRAD_POINTS;
    return (double)tiles * transforms + rounds * round * used;
}

/* Of all grid points and taps, the share whose cell is not in the padding. */
static double live_share(const conv_plan *p) {
    const cfund_conv *s = &p->shape;
    double share = 1;
    for (int i = 0; i < 3; i++) {
        ptrdiff_t pairs = 0;
        for (ptrdiff_t tap = 0; tap < s->kernel[i]; tap++) {
            const ptrdiff_t cell = tap * s->dilation[i] - s->pad[i];
            const ptrdiff_t end = ceil_div(most(s->input[i] - cell, 0), s->stride[i]);
            pairs += most(least(end, s->output[i]) - ceil_div(most(-cell, 0), s->stride[i]), 0);
        }
        share *= (double)pairs / (double)(s->kernel[i] * p->axes[i + 1].grid);
    }
    return share;
}

static double tapwise_cycles(const conv_plan *p) {
    const double pairs = live_share(p) * (double)block_points(p), taps = (double)p->taps;
    const ptrdiff_t cols = p->slice_targets, sources = p->piece_sources;
    const double pieces = (double)p->slice_sources / (double)sources;
    /* Each piece reads the sums once more, and the two lists slow every step. */
    const double products =
        is_gradient(p) ? product_cycles(p, sources, cols, pairs)
                       : product_cycles(p, most((ptrdiff_t)pairs, 4), cols, (double)sources + 4);
    return taps * (1.08 * pieces * products + 2 * pairs + 150);
}

/* A triple takes a cycle for each sum, but a lone vector of columns waits for its loads. */
static double triples_per_pixel(const conv_plan *p, ptrdiff_t cols) {
    const ptrdiff_t vecs = ceil_div(cols, p->kernels->lanes);
    const double sums = 1.09 * (double)vecs + 0.6 * (double)(vecs % 2);
    return 8 + (p->taps > 1 ? 5.5 : 3.5) * vectors(p, triple_pitch(p)) +
           sums * (double)(count_triples(p) + 3);
}

static double triples_cycles(const conv_plan *p) {
    const double pixels = (double)round_up(block_points(p), 4);
    const double bytes = (double)(direct_depth(p) * p->slice_targets * item_bytes(p));
    return with_weights(p, pixels * triples_per_pixel(p, p->slice_targets), bytes);
}

static double narrow_per_pixel(const conv_plan *p) {
    const ptrdiff_t halves = ceil_div(2 * p->targets, p->kernels->lanes);
    const double pairs = (double)direct_depth(p) / 2;
    return pairs * larger((double)halves / 2, 0.62) +
           (double)p->phases * (2 + 1.25 * (double)halves);
}

/* Gathering one pixel's operands as pairs. */
static double rounding_cycles(const conv_plan *p) {
    const double source = (double)p->taps * (1 + vectors(p, p->slice_sources));
    return is_gradient(p) ? source + 1 + vectors(p, p->slice_targets) : source;
}

/* The arithmetic for one block and one slice. */
static double arithmetic_cycles(const conv_plan *p) {
    const double groups = (double)p->slice_groups, phases = (double)p->phases;
    if (p->algorithm == CONV_WINOGRAD) return groups * phases * winograd_cycles(p);

    if (p->algorithm == CONV_TAPWISE) return tapwise_cycles(p);
    if (p->algorithm == CONV_TRIPLES) return triples_cycles(p);
    if (p->algorithm == CONV_NARROW)
        return 1.1 * (double)block_points(p) *
               narrow_per_pixel(p); /* as measured beside Winograd */

    const ptrdiff_t cols = p->slice_targets;
    const ptrdiff_t taps = p->taps * p->slice_sources, points = block_points(p);
    const double depth = (double)taps / phases, products = groups * phases;
    if (p->algorithm == CONV_DEPTHWISE) {
        /* The CPU prefetches past a slice's channels, and so takes them from the next slice's core.
         */
        const double overrun = p->slice_groups < p->groups && !is_gradient(p) ? 16 : 0;
        return (vectors(p, p->slice_groups) + overrun) * (double)points *
               (0.6 * (double)taps + phases);
    }
    if (p->algorithm == CONV_SHIFT_ADD) {
        const ptrdiff_t width = p->axes[CONV_WIDTH_AXIS].block;
        const double additions =
            (double)(points / width) * vectors(p, width) * (2 * (double)p->taps + 6 * phases);
        return groups * (double)cols *
               (additions + phases * product_cycles(p, ceil_div(p->taps, p->phases), block_cells(p),
                                                    (double)p->sources));
    }
    const double rounding = p->in_bfloat16 ? groups * (double)points * rounding_cycles(p) : 0;
    if (is_gradient(p)) return rounding + products * product_cycles(p, taps, cols, (double)points);
    const double bytes = (double)taps * (double)(cols * weight_bytes(p));
    const double product = p->algorithm == CONV_PLANAR
                               ? product_cycles(p, cols, planar_span(p), depth)
                               : product_cycles(p, points, cols, depth);
    return rounding + groups * with_weights(p, phases * product, bytes);
}

/* Packing the weights, or clearing and adding up one chunk's sums for them. */
static double weight_cycles(const conv_plan *p) {
    const double count =
        (double)p->matrix.count * (double)weights_per_pair(p) * (double)p->matrix.rows;
    /* With one tap and dy as the source, the sums need no transposing. */
    const int in_order = is_gradient(p) && p->transposed && p->taps == 1;
    const double bytes = count * (double)(p->matrix.cols * item_bytes(p));
    const int leaves_cache = bytes > (is_gradient(p) ? 2 * L2_BYTES : L3_BYTES);
    const double moving = in_order || p->algorithm == CONV_TAPWISE ? 3 : leaves_cache ? 10 : 5;
    /* Several taps are rounded a whole panel at a time, which may not stay in L2. */
    const int is_by_panel = packs_pairs(p) && p->taps > 1 && bytes > L2_BYTES / 2;
    const double rounding = !p->in_bfloat16 || is_gradient(p) ? 0 : is_by_panel ? 25 : 1.5;
    return (moving + rounding) * count * vectors(p, p->matrix.cols);
}

/* One full block of one slice, with its staging. */
static double block_cycles(const conv_plan *p, int source_channels_last, int target_channels_last) {
    const ptrdiff_t sources = p->slice_groups * p->slice_sources;
    const ptrdiff_t targets = p->slice_groups * p->slice_targets;
    const double points = (double)block_points(p);
    /* Planes of every other cell are filled one element at a time. */
    const int is_picked =
        is_planar(p) && p->axes[CONV_WIDTH_AXIS].step > 1 && !source_channels_last;
    /* Planes with gaps between their rows are copied out row by row. */
    const int has_gaps = is_planar(p) && planar_span(p) != block_points(p);
    const double moves =
        (double)block_cells(p) *
            (is_picked ? (double)sources : move_cycles(p, sources, source_channels_last)) +
        points * (double)p->phases * move_cycles(p, targets, target_channels_last) *
            (has_gaps && !target_channels_last ? 3 : 1);
    return arithmetic_cycles(p) + moves + 300;
}

/* The grid's size in full blocks. Those at its far edges are smaller. */
static double whole_blocks(const conv_plan *p) {
    double blocks = 1;
    for (const conv_axis *a = p->axes; a < p->axes + CONV_AXES; a++)
        blocks *= (double)tiles_along(a, a->grid) / (double)tiles_along(a, a->block);
    return blocks;
}

static double plan_cycles(const conv_plan *p, int source_channels_last, int target_channels_last) {
    const double block = block_cycles(p, source_channels_last, target_channels_last);
    const double cycles = whole_blocks(p) * (double)p->slices * block;
    const double bytes = (double)p->packed_bias * (double)item_bytes(p);
    if (p->shape.inference && bytes <= L3_BYTES) {
        /* Other layers run between two calls, so all weights are fetched, at the cost of others. A
         * large layer's model fills the last cache too. */
        const double used = (double)weights_per_pair(p) *
                            (double)(p->groups * p->sources * p->targets * weight_bytes(p));
        const double fetching =
            used / (used > L3_BYTES / 4 ? PREFETCHED_BYTES_PER_CYCLE : STREAMED_BYTES_PER_CYCLE);
        return hypot(cycles, fetching) + 0.2 * fetching;
    }
    const double packing = p->shape.inference ? 0 : weight_cycles(p);
    /* Weights that the last cache cannot hold for long come from memory at every call. */
    return bytes > L3_BYTES && !is_gradient(p)
               ? larger(cycles + packing, bytes / MEMORY_BYTES_PER_CYCLE)
               : cycles + packing;
}

#endif
