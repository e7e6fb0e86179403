/* Chooses a convolution's algorithm and cuts it into tasks.
 *
 * Whatever changes the order of a sum (Winograd or not; a weight gradient's blocks and chunks)
 * depends on the shape alone. The thread count and the layouts decide only the rest. */
#include "cfund/api/conv_cost.h"

#include <stdio.h>
#include <stdlib.h>
static ptrdiff_t knob(const char *name, ptrdiff_t value) {
    return getenv(name) ? atol(getenv(name)) : value;
}

/* What one task's staged arrays should take, and what they may take for the sake of wide rows. */
#define BLOCK_BYTES (knob("K_BLOCK", 128) << 10)
#define MOST_BLOCK_BYTES (4 << 20)
/* What the transformed tiles in flight, and the sums of a weight gradient's slice, should take. */
#define TILE_BYTES (knob("K_TILE", 112) << 10)
#define SUM_BYTES (knob("K_SUM", 1200) << 10)
#define MOST_GRADIENT_TASKS 32

static ptrdiff_t gcd(ptrdiff_t a, ptrdiff_t b) { return b ? gcd(b, a % b) : a; }
static ptrdiff_t floor_div(ptrdiff_t a, ptrdiff_t b) { return a / b - (a % b < 0); }

/* ---- The walk ---- */

static conv_axis describe_axis(int transposed, ptrdiff_t input, ptrdiff_t output, ptrdiff_t kernel,
                               ptrdiff_t stride, ptrdiff_t dilation, ptrdiff_t pad) {
    const ptrdiff_t span = (kernel - 1) * dilation, shared = gcd(stride, dilation);
    conv_axis a = {.kernel = kernel, .dilation = dilation, .pad = pad, .unit = 1};
    a.source = transposed ? output : input;
    a.target = transposed ? input : output;
    a.period = transposed ? stride : 1;
    a.phases = least(a.period, most(a.target, 1));
    a.grid = ceil_div(a.target, a.period);
    a.step = transposed ? 1 : stride;
    a.tap_step = transposed ? dilation / shared : dilation;
    a.weight_step = transposed ? -stride / shared : 1;
    a.low = transposed ? -floor_div(span - pad, stride) : -pad;
    a.reach = transposed ? most((a.phases - 1 + pad) / stride - a.low, 0) : span;
    return a;
}

static conv_plan describe(conv_plan p, conv_algorithm algorithm, int transposed) {
    const cfund_conv_shape *s = &p.shape;
    p.algorithm = algorithm;
    p.transposed = transposed;
    p.planar_source = is_planar(&p);
    p.axes[0] = describe_axis(transposed, s->batch, s->batch, 1, 1, 1, 0);
    p.taps = p.phases = 1;
    for (int i = 0; i < 3; i++) {
        p.axes[i + 1] = describe_axis(transposed, s->input[i], s->output[i], s->kernel[i],
                                      s->stride[i], s->dilation[i], s->pad[i]);
        p.taps *= s->kernel[i];
        p.phases *= p.axes[i + 1].phases;
        p.is_phased |= p.axes[i + 1].period > 1;
    }
    const ptrdiff_t in = s->in_channels / s->groups, out = s->out_channels / s->groups;
    p.groups = s->groups;
    p.sources = transposed ? out : in;
    p.targets = transposed ? in : out;
    p.source_stride = transposed ? in * p.taps : p.taps;
    p.target_stride = transposed ? p.taps : in * p.taps;
    return p;
}

/* Transforms the last `count` axes that have taps enough. Returns whether there were that many. */
static int use_winograd(conv_plan *p, int taps, int count) {
    p->winograd.taps = taps;
    p->winograd.outputs = WINOGRAD_POINTS + 1 - taps;
    p->winograd.points = count == 2 ? WINOGRAD_POINTS * WINOGRAD_POINTS : WINOGRAD_POINTS;
    p->winograd.terms = 1;
    int found = 0;
    for (int i = CONV_AXES - 1; i > 0; i--) {
        conv_axis *a = &p->axes[i];
        const ptrdiff_t shared = gcd(a->step, a->tap_step), tap_spacing = a->step / shared;
        const ptrdiff_t kernel = ceil_div(a->kernel, a->period); /* of a phase */
        /* Every phase must exist, and have taps. */
        if (a->period > least(a->kernel, a->phases) || (a->period > 1 && a->dilation > 1)) return 0;
        if (found < count && ceil_div(kernel, tap_spacing) >= taps) {
            p->winograd.axis[1 - found++] = i;
            a->spacing = a->tap_step / shared;
            a->tap_spacing = tap_spacing;
            a->unit = p->winograd.outputs * a->spacing;
        }
        ptrdiff_t terms = 0, last = 0;
        for (ptrdiff_t t = 0; t < kernel; t = next_term(a, taps, t)) terms++, last = t;
        p->winograd.terms *= terms;
        /* The last term reaches as far as a full one, and a phase may start a cell late. */
        if (a->spacing)
            a->reach = (last + (taps - 1) * a->tap_spacing) * a->tap_step + (a->period > 1);
    }
    return found == count;
}

/* ---- Blocks and slices ---- */

/* The next smaller size that cuts `total` into nearly equal parts of whole units, or 0. */
static ptrdiff_t next_cut(ptrdiff_t total, ptrdiff_t size, ptrdiff_t unit) {
    const ptrdiff_t units = ceil_div(size, unit), all = ceil_div(total, unit);
    return units > 1 ? unit * ceil_div(all, ceil_div(all, units - 1 - units / 4)) : 0;
}

/* Shrinks the block along the axis that adds the least staging. Returns 0 if none can shrink. */
static int shrink_block(conv_plan *p) {
    const double row_overhead = 48; /* in cells: long rows copy faster */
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
    const ptrdiff_t row = is_gradient(p) ? winograd_depth(p) + p->slice_targets
                                         : most(winograd_depth(p), p->slice_targets);
    const ptrdiff_t fit = TILE_BYTES / (p->winograd.points * item_bytes(p)) / row;
    const ptrdiff_t fewest = is_gradient(p)                     ? knob("K_GT", 64)
                             : slice_weight_bytes(p) > L2_BYTES ? knob("K_BT", 24)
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
    const ptrdiff_t channels = !in_place ? 32 : is_gradient(p) ? 64 : knob("K_GRP", 256);
    while (p->slice_groups > 1 && p->slice_groups * p->sources > channels && shrink_slice(p))
        continue;
    while (is_gradient(p) && slice_weight_bytes(p) > SUM_BYTES && shrink_slice(p)) continue;
    if (winograd) choose_tiles_at_once(p);

    const ptrdiff_t fewest = winograd ? p->winograd.tiles_at_once : knob("K_PTS", 96);
    /* The others do so little with each cell that restaging those around a block would show. */
    const int wide = p->algorithm > CONV_PLANAR || p->taps == 1 ||
                     (!channels_last && p->algorithm == CONV_DIRECT);
    while (block_bytes(p) > (wide ? knob("K_WIDE", 400) << 10 : BLOCK_BYTES)) {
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
                        slice_weight_bytes(p) > (knob("K_PBS", 4) << 20);
    if (p->packs_by_slice) {
        while ((slice_weight_bytes(p) > (knob("K_PB", 2500) << 10) ||
                !shares_evenly(p->slices, p->workers)) &&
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

/* ---- The choice ---- */

typedef struct {
    conv_plan plan;
    double cycles;
} candidate;

static void consider(candidate *best, conv_plan p, int source_channels_last,
                     int target_channels_last) {
    fit_to_cache(&p, source_channels_last && target_channels_last);
    double cycles = plan_cycles(&p, source_channels_last, target_channels_last);
    const ptrdiff_t force = knob("K_ALG", -1);
    if (force == (ptrdiff_t)p.algorithm || force == 100 + p.winograd.points * 10 + p.winograd.taps)
        cycles *= 1e-3;
    /* A dilation can make even the smallest block too large, where taps are not staged apart. */
    if (p.algorithm >= CONV_SHIFT_ADD && block_bytes(&p) > MOST_BLOCK_BYTES) return;
    if (best->cycles < 0 || cycles < best->cycles) *best = (candidate){p, cycles};
}

/* Whether dy can be a weight gradient's source. Its sum for the bias is then taken from the staged
 * copy, so one tap must see each of its cells once. */
static int can_exchange(const cfund_conv_shape *s) {
    for (int i = 0; i < 3; i++) {
        if (s->stride[i] > 1 || s->output[i] > s->input[i] || s->pad[i] % s->dilation[i] ||
            s->pad[i] / s->dilation[i] >= s->kernel[i])
            return 0;
    }
    return 1;
}

static candidate best_direct(const conv_plan *base, int source_last, int target_last) {
    const int transposed = base->pass == CFUND_CONV_TRANSPOSED;
    candidate best = {.cycles = -1};
    consider(&best, describe(*base, CONV_DIRECT, transposed), source_last, target_last);
    if (is_gradient(base)) return best;
    conv_plan planar = describe(*base, CONV_PLANAR, transposed);
    consider(&best, planar, source_last, target_last);
    planar.dense_rows = 1;
    if (base->shape.kernel[2] > 1) consider(&best, planar, source_last, target_last);
    return best;
}

/* The algorithms whose sums go in another order. */
static void consider_others(candidate *best, const conv_plan *base) {
    const cfund_conv_shape *s = &base->shape;
    const int transposed = base->pass == CFUND_CONV_TRANSPOSED;
    if (s->groups == s->in_channels && s->groups == s->out_channels)
        consider(best, describe(*base, CONV_DEPTHWISE, transposed), 1, 1);
    if (is_gradient(base) && s->out_channels < s->in_channels && can_exchange(s))
        consider(best, describe(*base, CONV_DIRECT, 1), 1, 1);
    if (!is_gradient(base) &&
        (transposed || most(s->stride[0], most(s->stride[1], s->stride[2])) == 1))
        consider(best, describe(*base, CONV_SHIFT_ADD, transposed), 1, 1);
    for (int taps = 2; taps < WINOGRAD_POINTS && !s->direct; taps++) {
        for (int axes = 1; axes <= 2; axes++) {
            conv_plan p = describe(*base, CONV_WINOGRAD, transposed);
            if (use_winograd(&p, taps, axes)) consider(best, p, 1, 1);
        }
    }
}

/* Suits the staging to a channels-first source. The blocks stay, so no sum changes its order. */
static void adapt_staging(conv_plan *p, int source_last) {
    if (source_last) return;
    if (p->algorithm == CONV_DIRECT && p->slice_groups * p->slice_sources <= FEW_CHANNELS)
        p->planar_source = 1;
    /* Fewer planes at a time, so that the transposed copies stay in cache. */
    if (p->algorithm == CONV_DEPTHWISE) p->slice_groups = least(p->slice_groups, knob("K_DC", 32));
    lay_out_block(p);
}

/* With one pixel an image, the two layouts are the same. */
static int is_one_pixel(const conv_axis *axes, int in_target) {
    for (int i = 1; i < CONV_AXES; i++)
        if ((in_target ? axes[i].target : axes[i].source) != 1) return 0;
    return 1;
}

void cfund_conv_choose(conv_plan *plan) {
    const cfund_conv_shape *s = &plan->shape;
    candidate best = best_direct(plan, 1, 1);
    consider_others(&best, plan);
    /* A weight gradient that exchanges x and dy has dy as its source. */
    const int exchanged = is_gradient(plan) && best.plan.transposed;
    const int source_last = (exchanged ? s->target_channels_last : s->source_channels_last) ||
                            is_one_pixel(best.plan.axes, 0);
    const int target_last = s->target_channels_last || is_one_pixel(best.plan.axes, 1);
    if (best.plan.algorithm <= CONV_PLANAR && !is_gradient(plan) && !(source_last && target_last))
        best = best_direct(plan, source_last, target_last);
    if (best.plan.algorithm == CONV_DEPTHWISE && !is_gradient(plan) &&
        !(source_last && target_last))
        fit_to_cache(&best.plan, 0);

    *plan = best.plan;
    if (getenv("K_ALG")) best.cycles *= best.cycles < 1e5 ? 1e3 : 1;
    plan->workers = workers_for(plan->context, best.cycles);
    if (is_gradient(plan))
        choose_chunks(plan, best.cycles);
    else
        share_among_workers(plan);
    adapt_staging(plan, source_last);
    plan->streams_weights = slice_weight_bytes(plan) > knob("K_STREAM", 128) << 10;
    lay_out_weights(plan);
    lay_out_workspace(plan);
    if (getenv("K_SHOW"))
        printf("  pass %d alg %d%s r%d p%d T%td block %td,%td,%td,%td slice %td,%td,%td blocks %td "
               "slices %td chunks %td est %.4f ms\n",
               plan->pass, plan->algorithm, plan->transposed ? "T" : "", plan->winograd.taps,
               plan->winograd.points, plan->winograd.tiles_at_once, plan->axes[0].block,
               plan->axes[1].block, plan->axes[2].block, plan->axes[3].block, plan->slice_groups,
               plan->slice_sources, plan->slice_targets, plan->blocks, plan->slices, plan->chunks,
               best.cycles / 8.6e6),
            fflush(stdout);
}
