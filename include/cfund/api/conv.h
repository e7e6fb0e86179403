/* The plan of a convolution, which the planner fills and the kernels follow.
 *
 * Every pass walks a grid. At each grid point it multiplies the *source* cells under the taps:
 *
 *   pass              source   target   result
 *   forward           x        y        the target
 *   transposed        dy       dx       the target
 *   weight gradient   x        dy       the sum of source times target, for each tap
 *
 * A task takes one block of the grid and one slice of the channels. It first *stages* its part of
 * the source: a copy in cache, with the padding filled in, in the layout that its algorithm wants.
 * So the arithmetic never meets a border or a user's strides. Where that copy would change
 * nothing, or Winograd's tiles can take zeros for the padding, the source is read in place. */
#ifndef CFUND_CONV_H
#define CFUND_CONV_H

#include "cfund/api/plan.h"

/* The batch is axis 0, with a kernel of one tap. */
enum { CONV_AXES = 4, CONV_WIDTH_AXIS = 3, WINOGRAD_POINTS = 6 };

/* So few channels are read straight from their planes, since they would not fill a transpose. */
enum { FEW_CHANNELS = 4 };

/* Direct and planar sum in the same order, so choosing between them changes no bits. */
typedef enum {
    CONV_DIRECT,    /* vectors run over target channels */
    CONV_PLANAR,    /* vectors run over pixels: for few target channels, or channels-first memory */
    CONV_DEPTHWISE, /* vectors run over groups of one channel */
    CONV_SHIFT_ADD, /* as planar, but sums over channels first: for very few target channels */
    CONV_WINOGRAD,
    CONV_TAPWISE, /* as direct, a tap at a time, so as to skip the padding: for few pixels */
    CONV_TRIPLES, /* as direct, with additions in the place of a third of the multiplications */
    CONV_NARROW,  /* as direct, with two lanes for each of a few target channels */
} conv_algorithm;

/* A transposed pass with stride s is s interleaved passes of stride 1, its *phases*. Grid point j
 * of phase p is target cell j * period + p, and its tap i reads source cell
 * j * step + origin + i * tap_step, with the weight first_weight + i * weight_step. */
typedef struct {
    ptrdiff_t source, target, kernel, dilation, pad;
    ptrdiff_t grid, period, phases, step, tap_step, weight_step;
    ptrdiff_t low, reach; /* taps of all phases lie from low to low + reach, at j = 0 */

    /* A Winograd tile takes every spacing-th grid point and every tap_spacing-th tap. These keep
     * its cells evenly spaced under any stride and dilation. On other axes spacing is 0. */
    ptrdiff_t spacing, tap_spacing;

    ptrdiff_t unit, block; /* grid points: a block is a whole number of units */

    /* The staged copy is one run of cells, or, where taps lie far apart, one run a tap. */
    int run_per_tap;
    ptrdiff_t cells, cell_stride, run_stride;
} conv_axis;

typedef struct {
    ptrdiff_t taps, origin, first_weight;
} conv_phase;

/* A Winograd tile of a block: where it starts, and its outputs on each transformed axis. */
typedef struct {
    ptrdiff_t source, target; /* `source` is in the staged copy */
    ptrdiff_t unstaged;       /* the same, in the caller's memory */
    unsigned char outputs[2];
    unsigned char padding[2]; /* bit i says that cell i is not in the caller's memory */
    double energy;            /* the sum of the squares of its cells */
} winograd_tile;

/* A tile whose outputs did not stand, in the panel that starts at this column. */
typedef struct {
    ptrdiff_t tile, col;
} winograd_fallen;

/* The taps that one transform covers. Terms are summed like further source channels. */
typedef struct {
    ptrdiff_t source, weight; /* offsets of its first tap */
    int taps[2];
} winograd_term;

/* Terms that adjoin in the staged source. The first `witnesses` elements vouch for its safety. */
typedef struct {
    ptrdiff_t source, length, witnesses;
} winograd_run;

/* Taps of a depthwise kernel's row that lie one output step apart. Of the cells at that spacing
 * from `source`, those from `begin` up to `end` exist. */
typedef struct {
    ptrdiff_t source, first_tap, taps, begin, end;
} slide_term;

struct conv_plan {
    const cfund_context *context;
    const cfund_kernels *kernels;
    cfund_conv shape;
    int source_channels_last, target_channels_last;
    cfund_conv_pass pass;
    conv_algorithm algorithm;

    int transposed; /* in a weight gradient: dy is the source, so vectors run over x's channels */
    int dense_rows; /* planar: stages a run for each tap, so that no position is wasted */
    int planar_source;      /* the staged source holds one plane a channel */
    int packs_by_slice;     /* each worker packs the slices that it meets, for itself */
    int keeps_slices_whole; /* one task has all the blocks of a slice, so that it is packed once */
    int streams_weights;    /* a slice of them does not stay in L2 */
    int streams_source;     /* it is too large to be found in the last cache */
    int sums_in_place;      /* a weight gradient's one chunk has the layout of dw, and goes there */
    int is_lone_pixel;      /* direct, for inference, with one grid point and one tap */
    int in_bfloat16;   /* direct or tapwise, with rounded operands: see kernels/conv/bfloat16.h */
    int keeps_weights; /* bfloat16: a slice of them stays in L2 from strip to strip */
    int is_phased;     /* some period is above 1 */
    conv_axis axes[CONV_AXES];
    ptrdiff_t groups, sources, targets; /* the last two are channels a group */
    ptrdiff_t taps, phases;
    ptrdiff_t source_stride, target_stride; /* between channels, in the weights */

    struct {
        int taps, outputs; /* along one axis; they add up to WINOGRAD_POINTS + 1 */
        int axis[2];       /* the transformed axes; axis[0] is 0 if there is only one */
        int points;
        /* If not 0, all terms are 3×3, and are kept as this many rows of 3: as they come, or
         * transformed to 6. The rest of the transform happens as they are used. */
        int compact_rows;
        int is_narrow; /* its products are those of the narrow algorithm */
        /* Target channels whose accuracy is judged together, and so the unit of a slice: a panel,
         * or half of one if the weights are compact and packed whole. */
        ptrdiff_t judged_cols;
        ptrdiff_t terms;                     /* of the phase with the most */
        ptrdiff_t tiles_at_once, most_tiles; /* in a round; in a block's last round */
        /* Elements between the points of a transformed tile, between tiles, and between the points
         * of the transformed weights. */
        ptrdiff_t plane, pitch, weight_plane;
        /* Between the energies of two tiles or two panels; where a matrix has those of its panels.
         */
        ptrdiff_t energy_pitch, weight_energies;
    } winograd;

    /* A slice is some whole groups, or part of one. Only a weight gradient slices the sources,
     * and a deep product, whose parts have their sums at these strides. */
    ptrdiff_t part_strides[5];
    ptrdiff_t slice_groups, slice_sources, slice_targets;
    ptrdiff_t piece_sources; /* tapwise: the source channels whose weights are taken together */
    ptrdiff_t strip_pixels;  /* triples, bfloat16: those that are staged together */
    ptrdiff_t pair_pitch;    /* bfloat16: between the pixels of a strip, or pairs of them */
    ptrdiff_t blocks, slices;
    ptrdiff_t chunks; /* runs of blocks, one a task; a weight gradient sums each apart */
    double cycles;    /* of one core, by the cost model */
    int workers;
    ptrdiff_t l2_bytes; /* the typical size, until the order of the sums is settled */

    ptrdiff_t channel_stride, staged_size; /* of the staged source */
    ptrdiff_t target_pitch;                /* between pixels (channels, if planar) of the target */

    /* The weights as `count` matrices of taps * rows by cols, to pack or to sum gradients in. */
    struct {
        ptrdiff_t count, rows, cols, panel, pitch, size;
    } matrix;
    ptrdiff_t packed_bias, chunk_size; /* where the bias starts; one chunk's sums, bias included */

    /* Offsets in bytes into one worker's scratch memory. */
    struct {
        ptrdiff_t source, target, addend, source_list, target_list, tap_list;
        ptrdiff_t tiles, terms, runs, planes, target_planes, sums, weights, packed, packed_slice;
        ptrdiff_t energies, target_energies, zeros, fallen, direct_panel, pair_steps, bytes;
    } scratch;
    ptrdiff_t workspace_bytes, packed_bytes;
};

typedef struct conv_plan conv_plan;

/* The planner copies its candidates, so the header stays out of them. */
typedef struct {
    cfund_plan header;
    conv_plan conv;
} headed_conv_plan;

/* Its strides are as in a cfund_tensor. */
typedef struct {
    void *data;
    const ptrdiff_t *strides;
} conv_array;

/* The arguments of one call. */
typedef struct {
    const conv_plan *plan;
    conv_array source, target, addend;
    const void *weights, *bias, *scale, *shift;
    void *packed, *weight_gradient, *bias_gradient;
    cfund_activation activation;
    char *workspace, *shared; /* the workers' scratch; the packed weights or the chunks' sums */
    ptrdiff_t worker_stride;
    int direct; /* a Winograd plan's weight gradient is being taken again, by the direct sum */
} conv_call;

struct conv_kernels {
    void (*pack)(conv_call *call);
    void (*run)(conv_call *call);
    void (*weight_gradient)(conv_call *call);
};

/* Chooses the algorithm and the blocks, given the plan's context, kernels, shape and pass. */
void cfund_conv_choose(conv_plan *plan);

/* Source channels in a compact Winograd product: their weights stay in L1 for all its tiles. */
static inline ptrdiff_t compact_depth(const conv_plan *plan) {
    return plan->winograd.compact_rows == WINOGRAD_POINTS ? 128 : 32;
}

/* The steps of one output's direct sum. */
static inline ptrdiff_t direct_depth(const conv_plan *plan) { return plan->taps * plan->sources; }

/* The algorithm of triples takes those in threes, and each panel has a few more rows. */
enum { TRIPLE_EXTRA_ROWS = 3 };
static inline ptrdiff_t count_triples(const conv_plan *plan) {
    return (direct_depth(plan) + 2) / 3;
}

/* The elements that it stages for a pixel, and for a tile of half a vector's worth of pixels. */
static inline ptrdiff_t triple_pitch(const conv_plan *plan) {
    return 3 * round_up(count_triples(plan), plan->kernels->lanes);
}

static inline ptrdiff_t triple_tile_size(const conv_plan *plan) {
    return plan->kernels->lanes * (triple_pitch(plan) / 2 + 4);
}

/* Whether a slice of so many source channels can do without adjacent ones, which rounding needs. */
static inline int reads_planes(const conv_plan *plan, ptrdiff_t channels) {
    return channels <= FEW_CHANNELS && !plan->in_bfloat16;
}

/* The tapwise algorithm rounds its weights as it uses them. */
static inline int packs_pairs(const conv_plan *plan) {
    return plan->in_bfloat16 && plan->algorithm == CONV_DIRECT &&
           plan->pass != CFUND_CONV_WEIGHT_GRADIENT;
}

/* The rows that so many steps of the direct sum take in the packed weights. */
static inline ptrdiff_t packed_rows(const conv_plan *plan, ptrdiff_t steps) {
    return packs_pairs(plan) ? (steps + 1) / 2 : steps;
}

static inline int is_planar(const conv_plan *plan) {
    return plan->algorithm == CONV_PLANAR || plan->algorithm == CONV_SHIFT_ADD;
}

/* Of a forward or transposed pass: see kernels/conv/deep.h. */
static inline ptrdiff_t count_parts(const conv_plan *plan) {
    return plan->part_strides[0] ? ceil_div(plan->sources, plan->slice_sources) : 0;
}

/* These skip the taps that lie in the padding, so they stage none of it. */
static inline int skips_padding(const conv_plan *plan) {
    return plan->algorithm == CONV_DEPTHWISE || plan->algorithm == CONV_SHIFT_ADD ||
           plan->algorithm == CONV_TAPWISE;
}

/* Whether a depthwise plan suits the kernel for 3×3 taps. */
static inline int walks_bands(const conv_plan *plan) {
    const conv_axis *depth = &plan->axes[1], *down = &plan->axes[2], *across = &plan->axes[3];
    const int is_dilated = down->tap_step > 1 || across->tap_step > 1;
    return plan->algorithm == CONV_DEPTHWISE && !plan->is_phased && depth->kernel == 1 &&
           down->kernel == 3 && across->kernel == 3 && down->step == across->step &&
           down->step <= 2 - is_dilated;
}

/* A Winograd weight gradient keeps a scale for each group, each slice of its sources and each
 * vector of its targets. None of these depends on the threads. */
static inline ptrdiff_t scales_per_chunk(const conv_plan *plan) {
    return plan->groups * ceil_div(plan->sources, plan->slice_sources) *
           ceil_div(plan->targets, plan->kernels->lanes);
}

/* Packing transposes the weights of this many source channels at a time. */
static inline ptrdiff_t sources_to_turn(const conv_plan *plan) {
    return least(plan->sources, plan->taps == 1 ? 64 : plan->taps <= 64 ? 16 : 1);
}

static inline conv_phase phase_of(const conv_plan *plan, int axis, ptrdiff_t phase) {
    const conv_axis *a = &plan->axes[axis];
    if (!plan->transposed) return (conv_phase){a->kernel, a->low, 0};
    if (a->period == 1) return (conv_phase){a->kernel, a->low, a->kernel - 1};
    for (ptrdiff_t t = a->kernel - 1; t >= 0; t--) {
        const ptrdiff_t cell = phase + a->pad - t * a->dilation;
        if (cell % a->period == 0)
            return (conv_phase){t / -a->weight_step + 1, cell / a->period, t};
    }
    return (conv_phase){0, a->low, 0};
}

/* Winograd tiles along `points` grid points of an axis. */
static inline ptrdiff_t tiles_along(const conv_axis *a, ptrdiff_t points) {
    return a->spacing ? points / a->unit * a->spacing + least(points % a->unit, a->spacing)
                      : points;
}

/* The first tap of the Winograd term that follows the one at `tap`. */
static inline ptrdiff_t next_term(const conv_axis *a, int term_taps, ptrdiff_t tap) {
    const int jumps = a->spacing && (tap + 1) % a->tap_spacing == 0;
    return tap + 1 + (jumps ? (term_taps - 1) * a->tap_spacing : 0);
}

#endif
