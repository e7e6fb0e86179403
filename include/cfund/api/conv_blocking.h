/* Cuts a convolution into blocks of the grid and slices of the channels, to fit the caches. */
#ifndef CFUND_CONV_BLOCKING_H
#define CFUND_CONV_BLOCKING_H

#include "cfund/api/conv_cost.h"

/* Shares of L2. A task's staged arrays, where each cell is read many times, and where the cells
 * around a block matter more; the Winograd tiles of one round; and weights that need no prefetch.
 */
#define SMALL_BLOCK_SHARE 0.125
#define LARGE_BLOCK_SHARE 0.390625
#define TILE_SHARE 0.109375
#define UNFETCHED_SHARE 0.125

static ptrdiff_t l2_share(const conv_plan *p, double share) {
    return (ptrdiff_t)(share * (double)p->l2_bytes);
}

enum {
    /* A block may grow to this, for the sake of enough rows in a product. */
    MOST_BLOCK_BYTES = 4 * L2_BYTES,
    FEWEST_ROWS = 96,
    FEWEST_TAPWISE_ROWS = 256, /* Each of its blocks may pack the weights anew. */

    SUM_BYTES = L2_BYTES / 64 * 75, /* the sums of a weight gradient's slice */
    /* Weights that serve one call are packed by slice above the first size, in slices of the
       second. */
    WHOLE_PACK_BYTES = L3_BYTES / 3,
    SLICE_PACK_BYTES = L3_BYTES / 5,

    /* Channels in a slice of groups: staged; and in a depthwise weight gradient whose sums are
     * visited so often that they must stay in L1. */
    STAGED_CHANNELS = 32,
    GRADIENT_CHANNELS = 64,

    MOST_TARGETS = 2048, /* in a slice, which leaves the block room for rows */
    MOST_GRADIENT_TASKS = 32
};

/* The next smaller size that cuts `total` into nearly equal parts of whole units, or 0. */
static ptrdiff_t next_cut(ptrdiff_t total, ptrdiff_t size, ptrdiff_t unit) {
    const ptrdiff_t units = ceil_div(size, unit), all = ceil_div(total, unit);
    return units > 1 ? unit * ceil_div(all, ceil_div(all, units - 1 - units / 4)) : 0;
}

/* Shrinks the block along the axis that adds the least staging. Returns 0 if none can shrink. */
static int shrink_block(conv_plan *p) {
    const double row_overhead = 48; /* in cells: long rows copy faster */

    /* A halo adds to the source alone. */
    const double source_share =
        2 * (double)p->slice_sources / (double)(p->slice_sources + p->slice_targets);
    conv_axis *best = NULL;
    double least_growth = 0;
    for (conv_axis *a = p->axes; a < p->axes + CONV_AXES; a++) {
        const ptrdiff_t cut = next_cut(a->grid, a->block, a->unit);
        if (!cut) continue;
        const double halo =
            (a->run_per_tap ? 0 : source_share * larger((double)(a->reach + 1 - a->step), 0)) +
            (a == &p->axes[CONV_WIDTH_AXIS] ? row_overhead : 0);
        const double growth = halo / ((double)a->block * (double)a->step + halo);
        if (!best || growth < least_growth) best = a, least_growth = growth;
    }
    if (best) best->block = next_cut(best->grid, best->block, best->unit);
    lay_out_block(p);
    return best != NULL;
}

/* Shrinks *size, a side of the slice, which is part of `total`. Returns 0 if it is one unit. */
static int shrink_side(conv_plan *p, ptrdiff_t *size, ptrdiff_t total, ptrdiff_t unit) {
    const ptrdiff_t cut = next_cut(total, *size, unit);
    if (!cut) return 0;
    *size = cut;
    lay_out_block(p);
    return 1;
}

/* Target channels that fill the register tile: as its rows, if planar. */
static ptrdiff_t target_unit(const conv_plan *p) {
    return is_planar(p)                    ? 6
           : p->algorithm == CONV_WINOGRAD ? p->winograd.judged_cols
                                           : panel_cols(p);
}

/* Shrinks the slice: to fewer groups, or else along its longer side. */
static int shrink_slice(conv_plan *p) {
    const ptrdiff_t lanes = p->kernels->lanes, unit = target_unit(p);
    if (p->slice_groups > 1)
        return shrink_side(p, &p->slice_groups, p->groups, ceil_div(lanes, p->sources));
    const int sources_first =
        is_gradient(p) && (p->slice_sources > p->slice_targets || p->slice_targets <= unit);
    return (sources_first && shrink_side(p, &p->slice_sources, p->sources, lanes)) ||
           shrink_side(p, &p->slice_targets, p->targets, unit);
}

static ptrdiff_t block_bytes(const conv_plan *p) {
    const ptrdiff_t lists = 2 * block_points(p) * (ptrdiff_t)sizeof(ptrdiff_t);
    const ptrdiff_t planes =
        p->algorithm == CONV_SHIFT_ADD ? capped_product(p->taps / p->phases, p->channel_stride) : 0;
    /* However far apart its taps lie, a tapwise block reads one cell for each. */
    const ptrdiff_t read = capped_product(block_points(p), p->taps * p->slice_sources);
    const ptrdiff_t source =
        p->algorithm == CONV_TAPWISE ? least(p->staged_size, read) : p->staged_size;
    return (source + target_size(p) + planes) * item_bytes(p) + lists;
}

static ptrdiff_t slice_weight_bytes(const conv_plan *p) {
    return capped_product(weights_per_pair(p) * weight_bytes(p),
                          p->slice_groups * p->slice_sources * p->slice_targets);
}

/* Each round of tiles reads all the weights, so the larger those are, the more tiles it takes. */
static void choose_tiles_at_once(conv_plan *p) {
    const ptrdiff_t row = most(winograd_depth(p), p->slice_targets);
    const ptrdiff_t fit = l2_share(p, TILE_SHARE) / (p->winograd.points * item_bytes(p)) / row;
    const ptrdiff_t weights = slice_weight_bytes(p);
    const ptrdiff_t resident = resident_bytes(p->l2_bytes);
    const int is_shallow = winograd_depth(p) < 32; /* Its products would be mostly overhead. */
    const ptrdiff_t fewest = is_gradient(p)                     ? (weights > resident / 2 ? 64 : 32)
                             : weights > resident || is_shallow ? 24
                                                                : 12;
    const ptrdiff_t height =
        tile_rows(p, least(ceil_div(p->slice_targets, p->kernels->lanes), p->kernels->panel_vecs));
    p->winograd.tiles_at_once = most(fit >= 24 ? least(fit / 24 * 24, 96) : fit / 6 * 6, fewest);
    if (!is_gradient(p)) p->winograd.tiles_at_once = round_up(p->winograd.tiles_at_once, height);
    p->winograd.most_tiles = p->winograd.tiles_at_once * 3 / 2;
}

static void fit_to_cache(conv_plan *p, int channels_last) {
    const int winograd = p->algorithm == CONV_WINOGRAD;
    for (int i = 0; i < CONV_AXES; i++) p->axes[i].block = most(p->axes[i].grid, 1);
    p->slice_groups = p->groups;
    p->slice_sources = p->sources;
    p->slice_targets = p->targets;
    lay_out_block(p);

    /* Groups share nothing, so slicing them is free, unless their pixels are read in place. */
    const int in_place = p->algorithm == CONV_DEPTHWISE && channels_last;
    const ptrdiff_t channels = !in_place                           ? STAGED_CHANNELS
                               : is_gradient(p) && !walks_bands(p) ? GRADIENT_CHANNELS
                                                                   : MOST_TARGETS;
    while (p->slice_groups > 1 && p->slice_groups * p->sources > channels && shrink_slice(p))
        continue;
    if (p->algorithm == CONV_TAPWISE && is_gradient(p)) { /* Its sums take one block. */
        lay_out_weights(p);
        return;
    }
    /* Winograd's sums are visited in every round. With several, they must fit beside its tiles. */
    const ptrdiff_t sum_bytes = winograd && block_tiles(p) > 96 ? SUM_BYTES / 2 : SUM_BYTES;
    while (is_gradient(p) && slice_weight_bytes(p) > sum_bytes && shrink_slice(p)) continue;
    while (p->slice_targets > MOST_TARGETS && shrink_slice(p)) continue;
    if (winograd) choose_tiles_at_once(p);

    const ptrdiff_t fewest = winograd                       ? p->winograd.tiles_at_once
                             : p->algorithm == CONV_TAPWISE ? FEWEST_TAPWISE_ROWS
                                                            : FEWEST_ROWS;

    const int large =
        !sums_directly(p) || p->taps == 1 || (!channels_last && p->algorithm == CONV_DIRECT);
    const double share = in_place ? 2 * LARGE_BLOCK_SHARE
                         : large  ? LARGE_BLOCK_SHARE
                                  : SMALL_BLOCK_SHARE;
    while (block_bytes(p) > l2_share(p, share)) {
        conv_plan smaller = *p;
        if (!shrink_block(&smaller)) break;
        if (block_tiles(&smaller) < fewest && block_bytes(p) < MOST_BLOCK_BYTES) break;
        *p = smaller;
    }
    lay_out_weights(p);
}

static int shares_evenly(ptrdiff_t tasks, ptrdiff_t ways) {
    return tasks % ways == 0 || tasks >= most(3 * ways, 24);
}

/* A power of two, as large as keeps the chunks' own cost to a few percent. The first tasks are
 * worth more of that, since fewer CPUs have cores for the later ones. */
static void choose_chunks(conv_plan *p, double cycles) {
    /* Sums that one chunk would leave in dw need no other pass at all. */
    const double overhead = (p->transposed && p->taps == 1 ? 2 : 1) * weight_cycles(p) + 500;
    for (p->chunks = 1; 2 * p->chunks * p->slices <= MOST_GRADIENT_TASKS; p->chunks *= 2) {
        const ptrdiff_t tasks = 2 * p->chunks * p->slices;
        /* A slice would repeat some of Winograd's transforms. */
        const double share = tasks == 2 && p->algorithm == CONV_WINOGRAD ? 0.15
                             : tasks <= MOST_GRADIENT_TASKS / 4          ? 0.06
                                                                         : 0.025;
        if (2 * (double)p->chunks * overhead > share * cycles) break;
    }
    /* Two workers need two tasks. Only Winograd's sources cannot be sliced for them later. */
    conv_plan sliced = *p;
    if (p->chunks == 1 && p->slices % 2 && cycles > 20000) {
        if (!shrink_slice(&sliced))
            p->chunks = 2;
        else if (p->algorithm == CONV_WINOGRAD)
            *p = sliced;
    }
    while (!shares_evenly(p->blocks, p->chunks) && shrink_block(p)) continue;
    p->chunks = least(p->chunks, most(p->blocks, 1));
}

/* Suits the staging to a channels-first source. The blocks stay, so no sum changes its order. */
static void stage_from_planes(conv_plan *p) {
    if (p->algorithm == CONV_DIRECT && reads_planes(p, p->slice_groups * p->slice_sources))
        p->planar_source = 1;
    if (p->algorithm == CONV_DEPTHWISE) p->slice_groups = least(p->slice_groups, STAGED_CHANNELS);
    lay_out_block(p);
}

#endif
