/* Cuts a convolution's tasks further, so that its workers finish soonest. No cut here changes the
 * order of a sum. */
#ifndef CFUND_CONV_SHARING_H
#define CFUND_CONV_SHARING_H

#include "cfund/api/conv_blocking.h"

/* A task's lists and tests of accuracy, in each phase. */
#define SETUP_CYCLES 1000
#define WINOGRAD_SETUP_CYCLES 4000
/* Work counts a little even where it delays nothing, since cores share their memory, and often
 * their arithmetic units. */
#define WORK_WEIGHT 0.25

/* Tasks in a slice. Each takes an equal run of the blocks. */
static ptrdiff_t tasks_per_slice(const conv_plan *p) {
    return is_gradient(p) ? p->chunks : p->keeps_slices_whole ? 1 : p->blocks;
}

/* The cycles of all tasks together, and of the longest. */
typedef struct {
    double tasks, total, longest;
} workload;

/* Each slice of a Winograd gradient transforms its block's sources anew and passes over them for
 * fewer products, which costs more than their arithmetic shows. */
static double repeated_cycles(const conv_plan *p) {
    if (p->algorithm != CONV_WINOGRAD || !is_gradient(p)) return 0;
    const ptrdiff_t points = block_tiles(p) * p->winograd.terms * p->winograd.points;
    return 8 * (double)(points * p->slice_groups) * vectors(p, p->slice_sources);
}

static workload weigh(const conv_plan *p, int source_last, int target_last) {
    const double blocks = (double)p->blocks * (double)p->slices;
    const int has_tiles = p->algorithm == CONV_WINOGRAD && !is_gradient(p);
    const double setup = (has_tiles ? WINOGRAD_SETUP_CYCLES : SETUP_CYCLES) * (double)p->phases;
    /* Each tapwise block, short as it is, packs or fetches all the weights of its slice. */
    const double rate = p->shape.prepacked ? STREAMED_BYTES_PER_CYCLE : PACKED_BYTES_PER_CYCLE;
    const double full = block_cycles(p, source_last, target_last) +
                        (p->algorithm == CONV_TAPWISE ? (double)slice_weight_bytes(p) / rate : 0) +
                        repeated_cycles(p);
    /* Blocks and slices at the far edges are smaller, though not quite in proportion. */
    const double channels = (double)p->groups * (double)p->sources * (double)p->targets;
    const double in_slice = (double)(p->slice_groups * p->slice_sources * p->slice_targets);
    const double whole = 0.8 * whole_blocks(p) * channels / in_slice + 0.2 * blocks;
    const double tasks = (double)tasks_per_slice(p) * (double)p->slices;
    return (workload){tasks, whole * full + blocks * setup, blocks / tasks * (full + setup)};
}

static double finishing_cycles(const conv_plan *p, workload w) {
    const double workers = p->workers, mean = w.total / w.tasks;
    /* Each worker fetches or packs the weights of the slices that it meets. */
    const double rate = p->packs_by_slice ? PACKED_BYTES_PER_CYCLE : STREAMED_BYTES_PER_CYCLE;
    const double fetching =
        (double)slice_weight_bytes(p) / rate * larger((double)p->slices / workers, 1);
    /* The more cores there are, the likelier that a slow one is left with a last task. */
    const double straggling = 0.4 * (1 - 2 / workers) * w.longest;
    return (ceil(w.tasks / workers) - 1) * mean + w.longest + fetching + straggling +
           WORK_WEIGHT * w.total / workers;
}

/* Each of these makes more tasks, or returns 0. */
static int cut_grid(conv_plan *p) {
    return !is_gradient(p) && !p->keeps_slices_whole && shrink_block(p);
}

static int cut_targets(conv_plan *p) {
    if (p->slice_groups > 1) return shrink_slice(p);
    /* Packed weights come in panels. A gradient's sums, and weights that a task packs as it goes,
     * can be cut between any two vectors. */
    const int is_free = is_gradient(p) || (p->algorithm == CONV_TAPWISE && !p->shape.prepacked);
    const int within_panel = is_free && p->slice_targets <= panel_cols(p);
    return shrink_side(p, &p->slice_targets, p->targets,
                       within_panel ? p->kernels->lanes : target_unit(p));
}

/* Whether a Winograd tile is safe depends on all the source channels of its slice. */
static int cut_sources(conv_plan *p) {
    return is_gradient(p) && p->algorithm != CONV_WINOGRAD && p->slice_groups == 1 &&
           shrink_side(p, &p->slice_sources, p->sources, p->kernels->lanes);
}

/* What the cuts change, which is far quicker to copy than the plan. */
typedef struct {
    ptrdiff_t block[CONV_AXES], groups, sources, targets;
} conv_cut;

static conv_cut cut_of(const conv_plan *p) {
    conv_cut cut = {{0}, p->slice_groups, p->slice_sources, p->slice_targets};
    for (int i = 0; i < CONV_AXES; i++) cut.block[i] = p->axes[i].block;
    return cut;
}

/* The layout is left for lay_out_block. */
static void set_cut(conv_plan *p, conv_cut cut) {
    for (int i = 0; i < CONV_AXES; i++) p->axes[i].block = cut.block[i];
    p->slice_groups = cut.groups, p->slice_sources = cut.sources, p->slice_targets = cut.targets;
}

/* Walks towards smaller tasks, each time by the cut that adds the least work for the tasks that it
 * gains, and keeps the soonest finish on the way. The walk is the same for any number of workers.
 */
static void find_soonest_cut(conv_plan *p, int source_last, int target_last) {
    int (*const cuts[])(conv_plan *) = {cut_grid, cut_targets, cut_sources};
    workload now = weigh(p, source_last, target_last);
    conv_cut at = cut_of(p), best = at;
    double soonest = finishing_cycles(p, now);
    /* The work only grows, so the walk ends once even a perfect share of it would gain little. */
    while ((1 + WORK_WEIGHT) * now.total / p->workers < 0.98 * soonest) {
        const conv_cut from = at;
        const workload before = now;
        double least_price = INFINITY;
        for (size_t i = 0; i < sizeof cuts / sizeof *cuts; i++) {
            set_cut(p, from);
            if (!cuts[i](p)) continue;
            const workload w = weigh(p, source_last, target_last);
            const double finish = finishing_cycles(p, w);
            const double price = (w.total / before.total - 1) / (1 - before.tasks / w.tasks);
            if (finish < 0.99 * soonest) soonest = finish, best = cut_of(p);
            if (price < least_price) least_price = price, at = cut_of(p), now = w;
        }
        if (least_price == INFINITY) break;
    }
    set_cut(p, best);
    lay_out_block(p);
}

/* For weights that serve one call. Workers share the packing only of those of middling size. */
static void choose_packing(conv_plan *p) {
    const int has_one_matrix = p->groups == 1 && !is_planar(p) && p->algorithm != CONV_TAPWISE;
    /* Large ones would leave the cache before they were used. */
    p->keeps_slices_whole = has_one_matrix && p->targets >= 2 * p->workers * panel_cols(p) &&
                            slice_weight_bytes(p) > WHOLE_PACK_BYTES;
    while (p->keeps_slices_whole && slice_weight_bytes(p) > SLICE_PACK_BYTES && shrink_slice(p))
        continue;
    /* Small ones take less time to pack again than to pass from core to core. */
    p->packs_by_slice =
        p->keeps_slices_whole || p->algorithm == CONV_DEPTHWISE ||
        (has_one_matrix && slice_weight_bytes(p) <= 2 * SLICE_PACK_BYTES / p->workers);
}

static void share_among_workers(conv_plan *p, int source_last, int target_last) {
    if (!is_gradient(p) && !p->shape.prepacked) choose_packing(p);
    if (p->workers > 1 && p->blocks > 0) find_soonest_cut(p, source_last, target_last);
    p->chunks = tasks_per_slice(p);
    /* Each worker has its own scratch memory, so there are no more of them than tasks. */
    p->workers = (int)least(p->workers, most(capped_product(p->chunks, p->slices), 1));
}

#endif
