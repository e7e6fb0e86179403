/* Chooses a convolution's algorithm and cuts it into tasks.
 *
 * Whatever changes the order of a sum (the algorithm; a weight gradient's blocks and chunks)
 * depends on the shape alone. The thread count, the layouts and the CPU's cache decide only the
 * rest. */
#include "cfund/api/conv_sharing.h"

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
    const cfund_conv *s = &p.shape;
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
    if (walks_bands(&p) && p.axes[2].tap_step == 1) p.axes[2].unit = 4; /* whole bands */
    return p;
}

/* Transforms the last `count` axes that have taps enough. Returns whether there were that many. */
static int use_winograd(conv_plan *p, int taps, int count) {
    p->winograd.taps = taps;
    p->winograd.outputs = WINOGRAD_POINTS + 1 - taps;
    p->winograd.points = count == 2 ? WINOGRAD_POINTS * WINOGRAD_POINTS : WINOGRAD_POINTS;
    p->winograd.terms = 1;
    p->winograd.judged_cols = panel_cols(p);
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

/* A piece of the weights, and the next one on its way, leave most of L2 to the pixels. */
static conv_plan describe_tapwise(const conv_plan *base) {
    conv_plan p = describe(*base, CONV_TAPWISE, base->pass == CFUND_CONV_TRANSPOSED);
    const ptrdiff_t fit = L2_BYTES / 4 / (p.taps * panel_cols(&p) * item_bytes(&p));
    const ptrdiff_t unit = is_gradient(&p) ? 48 : 16; /* whole tiles, and whole vectors */
    p.piece_sources = least(most(fit / unit, 1) * unit, depth_block(p.sources));
    if (p.taps == 1) p.piece_sources = depth_block(p.sources);
    return p;
}

/* ---- The choice ---- */

typedef struct {
    conv_plan plan;
    double cycles;
} candidate;

static void consider(candidate *best, conv_plan p, int source_channels_last,
                     int target_channels_last) {
    fit_to_cache(&p, source_channels_last && target_channels_last);
    /* In training operands are seldom in cache, and rounding them waits for each. */
    const double slowing = p.in_bfloat16 && !p.shape.inference ? 1.15 : 1;
    const double cycles = slowing * plan_cycles(&p, source_channels_last, target_channels_last);
    /* A dilation can make even the smallest block too large, where taps are not staged apart. */
    const int stages_span = p.algorithm == CONV_SHIFT_ADD || p.algorithm == CONV_WINOGRAD;
    if ((stages_span || p.algorithm == CONV_TAPWISE) && block_bytes(&p) > MOST_BLOCK_BYTES) return;
    /* A tapwise block reads little of its span, but each worker has room to stage all of it. */
    if (p.algorithm == CONV_TAPWISE && p.staged_size > 8 * MOST_BLOCK_BYTES / item_bytes(&p))
        return;
    if (best->cycles < 0 || cycles < best->cycles) *best = (candidate){p, cycles};
}

/* Whether dy can be a weight gradient's source. Its sum for the bias is then taken from the staged
 * copy, so one tap must see each of its cells once. */
static int can_exchange(const cfund_conv *s) {
    for (int i = 0; i < 3; i++) {
        if (s->stride[i] > 1 || s->output[i] > s->input[i] || s->pad[i] % s->dilation[i] ||
            s->pad[i] / s->dilation[i] >= s->kernel[i])
            return 0;
    }
    return 1;
}

/* The pixels of y. */
static double count_pixels(const cfund_conv *s) {
    return (double)s->batch * (double)s->output[0] * (double)s->output[1] * (double)s->output[2];
}

static candidate best_direct(const conv_plan *base, int source_last, int target_last) {
    const int transposed = base->pass == CFUND_CONV_TRANSPOSED;
    candidate best = {.cycles = -1};
    consider(&best, describe(*base, CONV_DIRECT, transposed), source_last, target_last);
    if (is_gradient(base) || count_pixels(&base->shape) == 1) return best;
    conv_plan planar = describe(*base, CONV_PLANAR, transposed);
    consider(&best, planar, source_last, target_last);
    planar.dense_rows = 1;
    if (base->shape.kernel[2] > 1) consider(&best, planar, source_last, target_last);
    return best;
}

/* Few pixels, or taps so far apart that many lie in the padding. */
static int suits_tapwise(const conv_plan *p) {
    const cfund_conv *s = &p->shape;
    const int is_empty = count_pixels(s) == 0 || s->input[0] * s->input[1] * s->input[2] == 0;
    return s->groups == 1 && least(s->in_channels, s->out_channels) >= 16 && p->taps <= 64 &&
           !is_empty && (count_pixels(s) <= 640 || (p->taps > 1 && live_share(p) < 0.7));
}

/* With one tap it gives the direct algorithm's bits. So it takes over if there is packing to hide.
 */
static int packs_better_tapwise(const conv_plan *p) {
    return (sums_directly(p) || p->in_bfloat16) && !p->shape.prepacked && p->taps == 1 &&
           suits_tapwise(p) &&
           (count_pixels(&p->shape) <= 192 || slice_weight_bytes(p) > L2_BYTES / 2);
}

/* A pair must not span two phases. Few channels or short sums would gain nothing, and the former
 * are often raw inputs. */
static int may_round(const conv_plan *p) {
    return p->shape.bfloat16 && p->shape.dtype == CFUND_FLOAT32 && p->context->bfloat16 &&
           least(p->sources, p->targets) > FEW_CHANNELS && direct_depth(p) >= 16 * p->phases &&
           !(p->is_phased && p->sources % 2);
}

static conv_plan in_bfloat16(conv_plan p) {
    p.in_bfloat16 = 1;
    /* A tapwise piece has whole pairs, and with one tap it is a block of the direct sum. */
    p.piece_sources =
        p.taps == 1 ? 2 * depth_block(ceil_div(p.sources, 2)) : round_up(p.piece_sources, 2);
    return p;
}

/* In inference, the choice between bfloat16 and other direct sums has a rule of its own. */
static void consider_bfloat16(candidate *best, conv_plan p) {
    if (may_round(&p) && !p.shape.inference) consider(best, in_bfloat16(p), 1, 1);
}

/* The algorithms whose sums go in another order. */
static void consider_others(candidate *best, const conv_plan *base) {
    const cfund_conv *s = &base->shape;
    const int transposed = base->pass == CFUND_CONV_TRANSPOSED;
    if (s->groups == s->in_channels && s->groups == s->out_channels)
        consider(best, describe(*base, CONV_DEPTHWISE, transposed), 1, 1);
    if (is_gradient(base) && can_exchange(s) &&
        (s->out_channels < s->in_channels || best->plan.taps == 1)) {
        consider(best, describe(*base, CONV_DIRECT, 1), 1, 1);
        consider_bfloat16(best, describe(*base, CONV_DIRECT, 1));
    }
    if (s->bfloat16) consider_bfloat16(best, describe(*base, CONV_DIRECT, transposed));
    if (!is_gradient(base) &&
        (transposed || most(s->stride[0], most(s->stride[1], s->stride[2])) == 1))
        consider(best, describe(*base, CONV_SHIFT_ADD, transposed), 1, 1);
    if (best->plan.taps > 1 && suits_tapwise(&best->plan)) {
        consider(best, describe_tapwise(base), 1, 1);
        if (!is_gradient(base)) consider_bfloat16(best, describe_tapwise(base));
    }
    for (int taps = 2; taps < WINOGRAD_POINTS && !s->direct; taps++) {
        for (int axes = 1; axes <= 2; axes++) {
            conv_plan p = describe(*base, CONV_WINOGRAD, transposed);
            if (!use_winograd(&p, taps, axes)) continue;
            consider(best, p, 1, 1);
            if (taps != 3 || axes != 2 || p.taps != 9 * p.winograd.terms || p.is_phased ||
                is_gradient(base))
                continue;
            if (s->inference) p.winograd.judged_cols /= 2;
            for (int rows = 3; rows <= WINOGRAD_POINTS; rows += 3) {
                p.winograd.compact_rows = rows;
                consider(best, p, 1, 1);
            }
        }
    }
}

/* Whether the algorithm of triples is the faster. Beyond a few tiles of pixels that depends on the
 * channels alone, so that a part of an image is summed as the whole is. */
static int suits_triples(const conv_plan *p) {
    const cfund_conv *s = &p->shape;
    const int applies = p->context->has_spare_adders && s->dtype == CFUND_FLOAT32 &&
                        p->kernels->lanes == 16 && s->inference && s->groups == 1 &&
                        s->pass == CFUND_CONV_FORWARD && p->sources >= 16 &&
                        direct_depth(p) <= 5000;
    const double directly = product_cycles(p, 96, p->targets, (double)direct_depth(p)) / 96;
    return applies && count_pixels(s) >= 16 && triples_per_pixel(p, p->targets) < 0.96 * directly;
}

/* Whether the products can be those of kernels/conv/narrow.h. */
static int has_lane_pairs(const conv_plan *p) {
    return p->shape.dtype == CFUND_FLOAT32 && p->kernels->lanes == 16 && p->shape.inference &&
           p->sources % 2 == 0 && p->sources > FEW_CHANNELS;
}

static int suits_narrow_winograd(const conv_plan *p) {
    const int fewest = p->targets <= 16 ? 16 : 24; /* steps, to pay for adding the two lanes */
    return p->algorithm == CONV_WINOGRAD && !p->winograd.compact_rows && has_lane_pairs(p) &&
           p->targets <= 24 && winograd_depth(p) >= fewest && winograd_depth(p) <= 2 * DEPTH_BLOCK;
}

/* Whether the narrow algorithm is the faster, by the channels as for triples. `slowing` makes up
 * for the costs, which leave out that a lone vector's loads fall behind. */
static int suits_narrow(const conv_plan *p) {
    const cfund_conv *s = &p->shape;
    const double phases = (double)p->phases, depth = (double)direct_depth(p) / phases;
    const int applies = has_lane_pairs(p) && p->targets <= panel_cols(p) && depth <= 2048;
    const double slowing = p->targets <= p->kernels->lanes ? 1.15 : 0.97;
    const double directly = slowing * phases * product_cycles(p, 96, p->targets, depth) / 96;
    return applies && count_pixels(s) >= 16 && narrow_per_pixel(p) < directly;
}

/* Whether bfloat16 is the faster in inference. As for triples, the pixels count only if they are
 * few: then the weights' size is what matters. */
static int suits_bfloat16(const conv_plan *base) {
    if (!base->shape.bfloat16 || !base->shape.inference) return 0;
    conv_plan plain = describe(*base, CONV_DIRECT, base->pass == CFUND_CONV_TRANSPOSED);
    plain.slice_sources = plain.sources;
    const conv_plan rounded = in_bfloat16(plain);
    const double phases = (double)plain.phases, steps = (double)direct_depth(&plain);
    const double weights = steps * (double)plain.targets;
    if (!may_round(&plain)) return 0;
    if (count_pixels(&plain.shape) < 16) return weights * (double)item_bytes(&plain) > L1_BYTES;
    const double planar = 0.75 * weights / plain.kernels->lanes;
    /* With one vector of targets, the narrow algorithm is about as fast. */
    const double direct =
        suits_narrow(&plain) && plain.targets <= plain.kernels->lanes
            ? 0.85 * narrow_per_pixel(&plain)
            : phases * product_cycles(&plain, 96, plain.targets, steps / phases) / 96;
    const double cycles = phases * product_cycles(&rounded, 96, plain.targets, steps / phases) / 96;
    return cycles + rounding_cycles(&rounded) < 0.9 * (planar < direct ? planar : direct);
}

/* With one pixel an image, the two layouts are the same. */
static int is_one_pixel(const conv_axis *axes, int in_target) {
    for (int i = 1; i < CONV_AXES; i++)
        if ((in_target ? axes[i].target : axes[i].source) != 1) return 0;
    return 1;
}

/* One row of sums would wait on the latency of each step, unless its sum is short. */
static int is_lone_pixel(const conv_plan *p) {
    return p->shape.inference && p->algorithm == CONV_DIRECT && p->taps == 1 && !p->is_phased &&
           p->shape.batch == 1 && is_one_pixel(p->axes, 0) && is_one_pixel(p->axes, 1) &&
           p->sources >= 64;
}

/* A linear layer's transposed pass, with few sums and long ones: see kernels/conv/deep.h. */
static int is_deep(const conv_plan *p) {
    return p->pass == CFUND_CONV_TRANSPOSED && !p->shape.inference && !p->shape.adds &&
           !p->shape.scales && p->taps == 1 && !p->is_phased && is_one_pixel(p->axes, 0) &&
           is_one_pixel(p->axes, 1) && suits_tapwise(p) && p->shape.batch * p->targets <= 32768 &&
           p->sources >= most(8 * p->targets, 16 * DEPTH_BLOCK);
}

static conv_plan describe_deep(const conv_plan *base) {
    conv_plan p = describe_tapwise(base);
    fit_to_cache(&p, 1);
    p.slice_sources = ceil_div(p.sources, p.sources < 64 * DEPTH_BLOCK ? 8 : 32);
    p.piece_sources = depth_block(p.slice_sources);
    p.part_strides[0] = spread(p.targets, p.shape.dtype), p.part_strides[1] = 1;
    lay_out_block(&p);
    return p;
}

/* Makes one axis of the last two, if the taps are single cells and each array's rows adjoin. Then
 * workers can have equal shares of a small image. Returns whether it did. */
static int join_rows(cfund_conv *s) {
    ptrdiff_t *const strides[] = {s->source_strides, s->target_strides, s->addend_strides};
    int joins = s->input[1] > 1 && s->input[2] > 1;
    for (int i = 1; i < 3; i++)
        joins &=
            s->kernel[i] == 1 && s->stride[i] == 1 && !s->pad[i] && s->input[i] == s->output[i];
    for (int i = 0; i < (s->adds ? 3 : 2); i++)
        joins &= strides[i][3] == capped_product(strides[i][4], s->input[2]);
    if (!joins) return 0;
    s->input[2] = s->output[2] *= s->output[1];
    s->input[1] = s->output[1] = 1;
    return 1;
}

void cfund_conv_choose(conv_plan *plan) {
    plan->l2_bytes = L2_BYTES;
    candidate best = best_direct(plan, 1, 1);
    if (suits_bfloat16(plan)) {
        join_rows(&plan->shape);
        const int transposed = plan->pass == CFUND_CONV_TRANSPOSED;
        best.cycles = -1;
        consider(&best, in_bfloat16(describe(*plan, CONV_DIRECT, transposed)), 1, 1);
        consider_others(&best, plan);
    } else if (suits_narrow(&best.plan) || suits_triples(&best.plan)) {
        const conv_algorithm algorithm = suits_narrow(&best.plan) ? CONV_NARROW : CONV_TRIPLES;
        join_rows(&plan->shape);
        best.cycles = -1;
        consider(&best, describe(*plan, algorithm, plan->pass == CFUND_CONV_TRANSPOSED), 1, 1);
        if (best.plan.taps > 1) consider_others(&best, plan);
    } else {
        consider_others(&best, plan);
    }
    /* A weight gradient that exchanges x and dy has dy as its source. */
    const int exchanged = is_gradient(plan) && best.plan.transposed;
    const int source_last = (exchanged ? plan->target_channels_last : plan->source_channels_last) ||
                            is_one_pixel(best.plan.axes, 0);
    const int target_last = plan->target_channels_last || is_one_pixel(best.plan.axes, 1);
    if (!is_gradient(plan)) {
        const int both_last = source_last && target_last;
        best.plan.l2_bytes = plan->l2_bytes = plan->context->l2_bytes;
        const int is_direct = sums_directly(&best.plan);
        const int is_joined = is_direct && plan->shape.inference && join_rows(&plan->shape);
        if (is_joined || (is_direct && !both_last))
            best = best_direct(plan, source_last, target_last);
        else
            fit_to_cache(&best.plan, both_last);
        if (packs_better_tapwise(&best.plan)) {
            const conv_plan tapwise = describe_tapwise(plan);
            best.plan = best.plan.in_bfloat16 ? in_bfloat16(tapwise) : tapwise;
            fit_to_cache(&best.plan, both_last);
        }
        if (is_deep(&best.plan)) best.plan = describe_deep(plan);
    }

    *plan = best.plan;
    plan->chunks = 1;
    if (is_gradient(plan) && plan->algorithm != CONV_TAPWISE) choose_chunks(plan, best.cycles);
    if (!source_last) stage_from_planes(plan);
    plan->cycles = best.cycles;
    plan->workers = workers_for(plan->context, best.cycles);
    share_among_workers(plan, source_last, exchanged ? plan->source_channels_last : target_last);
    plan->is_lone_pixel = is_lone_pixel(plan);
    plan->winograd.is_narrow = suits_narrow_winograd(plan);
    plan->sums_in_place = exchanged && plan->taps == 1 && plan->chunks == 1 && plan->blocks > 0;
    /* In a model, even small weights have left L2 since their last use. */
    plan->streams_weights = slice_weight_bytes(plan) >
                            (plan->shape.inference ? L1_BYTES : l2_share(plan, UNFETCHED_SHARE));
    const ptrdiff_t staged_pixels = plan->l2_bytes / 3 / item_bytes(plan) / direct_depth(plan);
    plan->strip_pixels = least(most(staged_pixels / 16 * 16, 32), 128);
    double source_bytes = (double)(plan->groups * plan->sources * item_bytes(plan));
    for (int i = 0; i < CONV_AXES; i++) source_bytes *= (double)plan->axes[i].source;
    plan->streams_source = source_bytes > L3_BYTES / 4;
    lay_out_weights(plan);
    lay_out_workspace(plan);
}
