/* Cuts a convolution into blocks of the grid and slices of the channels: first to fit the caches,
 * and then to share evenly among the workers. The budgets suit an L2 of 1 MB. */
#ifndef CFUND_CONV_BLOCKING_H
#define CFUND_CONV_BLOCKING_H

#include "cfund/api/conv_cost.h"

enum {
    /* A task's staged arrays: where each cell is read many times; where the cells around a block
     * matter more; and at most, for the sake of enough rows in a product. */
    SMALL_BLOCK_BYTES = 128 << 10,
    LARGE_BLOCK_BYTES = 400 << 10,
    MOST_BLOCK_BYTES = 4 << 20,
    FEWEST_ROWS = 96,

    TILE_BYTES = 112 << 10,       /* the Winograd tiles of one round */
    SUM_BYTES = 1200 << 10,       /* the sums of a weight gradient's slice */
    PREFETCHED_BYTES = 128 << 10, /* larger weights are prefetched */
    /* Weights that serve one call are packed by slice above the first size, in slices of the
       second. */
    WHOLE_PACK_BYTES = 4 << 20,
    SLICE_PACK_BYTES = 2500 << 10,

    /* Channels in a slice of groups: staged; and, where a depthwise layer reads them in place,
     * in its weight gradient and in its other passes. */
    STAGED_CHANNELS = 32,
    GRADIENT_CHANNELS = 64,
    IN_PLACE_CHANNELS = 256,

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

/* Shrinks the slice: to fewer groups, or else along its longer side. */
static int shrink_slice(conv_plan *p) {
    const ptrdiff_t panel = panel_cols(p), lanes = p->kernels->lanes;
    const int planar = is_planar(p);
    const ptrdiff_t groups =
        next_cut(p->groups, p->slice_groups,
                 p->algorithm == CONV_DEPTHWISE ? lanes : ceil_div(lanes, p->sources));
    const ptrdiff_t targets = next_cut(p->targets, p->slice_targets, planar ? 6 : panel);
    const ptrdiff_t sources = is_gradient(p) ? next_cut(p->sources, p->slice_sources, lanes) : 0;
    if (groups)
        p->slice_groups = groups;
    else if (p->slice_groups > 1 || !(targets || sources))
        return 0;
    else if (!sources || (targets && p->slice_targets >= p->slice_sources))
        p->slice_targets = targets;
    else
        p->slice_sources = sources;
    lay_out_block(p);
    return 1;
}

static ptrdiff_t block_bytes(const conv_plan *p) {
    const ptrdiff_t lists = 2 * block_points(p) * (ptrdiff_t)sizeof(ptrdiff_t);
    const ptrdiff_t planes =
        p->algorithm == CONV_SHIFT_ADD ? capped_product(p->taps / p->phases, p->channel_stride) : 0;
    return (p->staged_size + target_size(p) + planes) * item_bytes(p) + lists;
}

static ptrdiff_t slice_weight_bytes(const conv_plan *p) {
    return capped_product(weights_per_pair(p) * item_bytes(p),
                          p->slice_groups * p->slice_sources * p->slice_targets);
}

/* Each round of tiles reads all the weights, so the larger those are, the more tiles it takes. */
static void choose_tiles_at_once(conv_plan *p) {
    const ptrdiff_t row = most(winograd_depth(p), p->slice_targets);
    const ptrdiff_t fit = TILE_BYTES / (p->winograd.points * item_bytes(p)) / row;
    const ptrdiff_t weights = slice_weight_bytes(p);
    const int is_shallow = winograd_depth(p) < 32; /* Its products would be mostly overhead. */
    const ptrdiff_t fewest = is_gradient(p)                     ? (weights > L2_BYTES / 2 ? 64 : 32)
                             : weights > L2_BYTES || is_shallow ? 24
                                                                : 12;
    p->winograd.tiles_at_once = most(fit >= 24 ? least(fit / 24 * 24, 96) : fit / 6 * 6, fewest);
    p->winograd.most_tiles = p->winograd.tiles_at_once * 3 / 2;
}

static void fit_to_cache(conv_plan *p, int channels_last) {
    const int winograd = p->algorithm == CONV_WINOGRAD;
    for (int i = 0; i < CONV_AXES; i++) p->axes[i].block = most(p->axes[i].grid, 1);
    p->slice_groups = p->groups;
    p->slice_sources = p->sources;
    p->slice_targets = p->targets;
    lay_out_block(p);

    /* Groups share nothing, so slicing them is free while pixels stay a few cache lines long. */
    const int in_place = p->algorithm == CONV_DEPTHWISE && channels_last;
    const ptrdiff_t channels = !in_place        ? STAGED_CHANNELS
                               : is_gradient(p) ? GRADIENT_CHANNELS
                                                : IN_PLACE_CHANNELS;
    while (p->slice_groups > 1 && p->slice_groups * p->sources > channels && shrink_slice(p))
        continue;
    while (is_gradient(p) && slice_weight_bytes(p) > SUM_BYTES && shrink_slice(p)) continue;
    while (p->slice_targets > MOST_TARGETS && shrink_slice(p)) continue;
    if (winograd) choose_tiles_at_once(p);

    const ptrdiff_t fewest = winograd ? p->winograd.tiles_at_once : FEWEST_ROWS;

    const int large = p->algorithm > CONV_PLANAR || p->taps == 1 ||
                      (!channels_last && p->algorithm == CONV_DIRECT);
    while (block_bytes(p) > (large ? LARGE_BLOCK_BYTES : SMALL_BLOCK_BYTES)) {
        conv_plan smaller = *p;
        if (!shrink_block(&smaller)) break;
        if (block_tiles(&smaller) < fewest && block_bytes(p) < MOST_BLOCK_BYTES) break;
        *p = smaller;
    }
    lay_out_weights(p);
}

static int shares_evenly(ptrdiff_t tasks, ptrdiff_t ways) {
    return tasks % ways == 0 || tasks >= 12 * ways;
}

/* Cuts whichever makes workers repeat the least reading: the weights or the grid. */
static void share_among_workers(conv_plan *p) {
    p->packs_by_slice = !p->shape.prepacked && p->groups == 1 && !is_planar(p) &&
                        p->targets >= 2 * p->workers * panel_cols(p) &&
                        slice_weight_bytes(p) > WHOLE_PACK_BYTES;
    if (p->packs_by_slice) {
        while (
            (slice_weight_bytes(p) > SLICE_PACK_BYTES || !shares_evenly(p->slices, p->workers)) &&
            shrink_slice(p))
            continue;
        return;
    }
    while (!shares_evenly(p->blocks * p->slices, p->workers)) {
        const int slice_first = slice_weight_bytes(p) > 4 * p->staged_size * item_bytes(p);
        if (!(slice_first && shrink_slice(p)) && !shrink_block(p) && !shrink_slice(p)) break;
    }
}

/* A power of two, as large as keeps the chunks' own cost to a few percent. */
static void choose_chunks(conv_plan *p, double cycles) {
    const double overhead = weight_cycles(p) + 500;
    p->chunks = 1;
    while (2 * p->chunks * p->slices <= MOST_GRADIENT_TASKS &&
           2 * (double)p->chunks * overhead < 0.025 * cycles)
        p->chunks *= 2;
    if (p->chunks == 1 && p->slices % 2 && cycles > 20000 && !shrink_slice(p)) p->chunks = 2;
    while (!shares_evenly(p->blocks, p->chunks) && shrink_block(p)) continue;
    p->chunks = least(p->chunks, most(p->blocks, 1));
}

/* Suits the staging to a channels-first source. The blocks stay, so no sum changes its order. */
static void stage_from_planes(conv_plan *p) {
    if (p->algorithm == CONV_DIRECT && p->slice_groups * p->slice_sources <= FEW_CHANNELS)
        p->planar_source = 1;
    if (p->algorithm == CONV_DEPTHWISE) p->slice_groups = least(p->slice_groups, STAGED_CHANNELS);
    lay_out_block(p);
}

#endif
