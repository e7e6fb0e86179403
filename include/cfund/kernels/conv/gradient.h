/* The weight gradient: what each task does, whatever the algorithm, and how their sums meet. */
#ifndef CFUND_CONV_GRADIENT_H
#define CFUND_CONV_GRADIENT_H

#include <string.h>

#include "cfund/kernels/conv/depthwise.h"
#include "cfund/kernels/conv/gradient_direct.h"
#include "cfund/kernels/conv/tapwise.h"
#include "cfund/kernels/conv/winograd.h"

static real *chunk_sums(const conv_call *call, ptrdiff_t chunk) {
    return (real *)call->shared + chunk * call->plan->chunk_size;
}

/* These follow the chunks' sums: see gradient_stands. */
static double *chunk_scales(const conv_call *call, ptrdiff_t chunk) {
    return (double *)chunk_sums(call, call->plan->chunks) + chunk * scales_per_chunk(call->plan);
}

/* The block's target as one list of evenly spaced pixels, which can be read in whole vectors. */
static conv_view stage_target(const conv_task *t) {
    ptrdiff_t extent[CONV_AXES];
    const conv_view target = target_box(t, extent);
    if (t->plan->algorithm == CONV_DEPTHWISE && target.channel == 1)
        return target; /* It takes any. */
    ptrdiff_t span = target.stride[CONV_WIDTH_AXIS];
    int in_place =
        target.channel == 1 && (t->targets % LANES == 0 || is_rounded(t->plan)) && span != 0;
    /* A product with many rows reads the target many times, so it should not straddle cache lines.
     */
    if (t->plan->algorithm == CONV_DIRECT && !is_rounded(t->plan) &&
        t->sources * t->plan->taps > 2 * TILE_MAX_ROWS)
        in_place &= is_aligned(target.data) && span <= t->plan->target_pitch;
    for (int i = CONV_AXES - 1; i >= 0; span *= extent[i--])
        in_place &= extent[i] == 1 || target.stride[i] == span;
    if (in_place) return target;
    const conv_view staged = staged_target(t, extent);
    copy_box(staged, target, extent, t->groups * t->targets);
    return staged;
}

/* The bias's gradient is the sum of dy, taken by the first of the slices that see each channel. */
static void sum_bias(const conv_task *t, const conv_window *w, conv_view target, real *sums,
                     int accumulate) {
    const conv_plan *p = t->plan;
    const ptrdiff_t pixels = t->points[0] * t->points[1] * t->points[2] * t->points[3];
    if (!p->transposed && t->first_source == 0) {
        sum_pixels(sums + t->first_group * p->targets + t->first_target, accumulate, target.data,
                   NULL, target.stride[CONV_WIDTH_AXIS], pixels, t->groups * t->targets);
    } else if (p->transposed && t->first_target == 0) {
        const real *aligned = w->data; /* under the tap that pairs dy[j] with x[j] */
        for (int i = 1; i < CONV_AXES; i++)
            aligned -= p->axes[i].low / p->axes[i].tap_step * w->tap[i];
        const ptrdiff_t channels = t->groups * t->sources, at_once = w->channel == 1 ? channels : 1;
        for (ptrdiff_t c = 0; c < channels; c += at_once)
            sum_pixels(sums + t->first_group * p->sources + t->first_source + c, accumulate,
                       aligned + c * w->channel, CONV_SCRATCH(t, ptrdiff_t, source_list), 0, pixels,
                       at_once);
    }
}

/* Moves sums[source channel, tap][target channel] to the weights' layout. */
static void unpack_sums(const conv_plan *p, real *dw, const real *sums, ptrdiff_t sources,
                        ptrdiff_t cols) {
    const ptrdiff_t taps = p->taps, pitch = p->matrix.pitch;
    if (!p->transposed) {
        copy_matrix(dw, 1, p->target_stride, sums, pitch, 1, sources * taps, cols);
        return;
    }
    for (ptrdiff_t c = 0; c < sources; c++)
        copy_matrix(dw + c * p->source_stride, 1, p->target_stride, sums + c * taps * pitch, pitch,
                    1, taps, cols);
}

/* With one chunk a task's sums are final, and it moves them while they are in its core's cache. */
static void unpack_slice(const conv_task *t, const real *sums) {
    const conv_plan *p = t->plan;
    const int depthwise = p->algorithm == CONV_DEPTHWISE;
    const ptrdiff_t group_size = p->sources * p->targets * p->taps;
    real *dw = (real *)t->call->weight_gradient + t->first_group * group_size +
               t->first_source * p->source_stride + t->first_target * p->target_stride;
    for (ptrdiff_t g = 0; g < (depthwise ? 1 : t->groups); g++)
        unpack_sums(p, dw + g * group_size, sums + g * p->matrix.size, t->sources,
                    depthwise ? t->groups : t->targets);
}

static void gradient_task(void *job, ptrdiff_t index, int worker) {
    const conv_call *call = job;
    const conv_plan *p = call->plan;
    const ptrdiff_t chunk = index / p->slices;
    const ptrdiff_t first = first_block(p, chunk), end = first_block(p, chunk + 1);
    const int winograd = p->algorithm == CONV_WINOGRAD && !call->direct;
    int is_finite = 1;
    conv_task t = begin_task(call, index % p->slices, worker);
    real *all_sums = chunk_sums(call, chunk);
    real *sums = (p->sums_in_place ? (real *)call->weight_gradient : all_sums) +
                 t.first_source * p->taps * p->matrix.pitch + t.first_target +
                 t.first_group * (p->algorithm == CONV_DEPTHWISE ? 1 : p->matrix.size);

    for (ptrdiff_t row = 0; winograd && row < t.groups * t.sources * p->taps; row++)
        fill(sums + row * p->matrix.pitch, 0, round_up(t.targets, LANES));
    for (ptrdiff_t block = first; block < end && is_finite && !cfund_is_interrupted(); block++) {
        move_to_block(&t, block);
        const conv_view target = stage_target(&t);
        if (p->algorithm == CONV_DEPTHWISE) {
            depthwise_gradient_block(&t, target, sums, all_sums + p->packed_bias + t.first_group,
                                     block > first);
            continue;
        }
        const conv_window w = stage_source(&t, !winograd);
        if (winograd)
            is_finite = winograd_gradient_block(&t, &w, target, sums, chunk_scales(call, chunk),
                                                block > first);
        else
            direct_gradient_block(&t, &w, target, sums, block > first);
        if (call->bias_gradient) sum_bias(&t, &w, target, all_sums + p->packed_bias, block > first);
    }
    if (winograd) finish_winograd_gradient(&t, sums);
    if (p->chunks == 1 && !p->sums_in_place) unpack_slice(&t, sums);
}

/* Adds the other chunks' sums to the first's, in their order. */
static void add_chunks(const conv_plan *p, real *sums, ptrdiff_t count) {
    for (ptrdiff_t i = 0; i < count && p->chunks > 1; i += LANES) {
        vec sum = vload(sums + i);
        for (ptrdiff_t chunk = 1; chunk < p->chunks; chunk++)
            sum = vadd(sum, vload(sums + chunk * p->chunk_size + i));
        vstore(sums + i, sum);
    }
}

/* Source channels that give each of dw's rows a few cache lines, unless that leaves workers idle.
 */
static ptrdiff_t sources_to_gather(const conv_plan *p) {
    const ptrdiff_t even = p->matrix.count * p->sources / (4 * p->workers);
    return least(most(even, ceil_div(16, p->taps)), 16);
}

/* Finishes a few source channels of one matrix, and moves them to the weights' layout. */
static void gather_task(void *job, ptrdiff_t index, int worker) {
    const conv_call *call = job;
    const conv_plan *p = call->plan;
    const ptrdiff_t taps = p->taps, pitch = p->matrix.pitch;
    ptrdiff_t sources;
    const ptrdiff_t first = take_part(&index, p->sources, sources_to_gather(p), &sources);
    real *sums = chunk_sums(call, 0) + index * p->matrix.size + first * taps * pitch;
    real *dw = (real *)call->weight_gradient + index * p->sources * p->targets * taps +
               first * p->source_stride;
    (void)worker;
    add_chunks(p, sums, sources * taps * pitch);
    unpack_sums(p, dw, sums, sources, p->matrix.cols);
}

static void sum_weight_gradient(conv_call *call) {
    const conv_plan *p = call->plan;
    cfund_pool *pool = p->context->pool;
    if (p->blocks == 0) fill(chunk_sums(call, 0), 0, p->chunk_size);
    if (p->blocks > 0) cfund_pool_run(pool, p->workers, p->chunks * p->slices, gradient_task, call);

    const double cycles = 6.0 * (double)(p->chunks + 3) * (double)p->chunk_size / LANES;
    if (p->chunks > 1 || p->blocks == 0)
        cfund_pool_run(pool, workers_for(p->context, cycles),
                       p->matrix.count * ceil_div(p->sources, sources_to_gather(p)), gather_task,
                       call);
    if (call->bias_gradient) {
        real *sums = chunk_sums(call, 0) + p->packed_bias;
        add_chunks(p, sums, p->shape.out_channels);
        copy_run(call->bias_gradient, sums, p->shape.out_channels);
    }
}

static void tapwise_gradient_task(void *job, ptrdiff_t slice, int worker) {
    conv_task t = begin_task(job, slice, worker);
    move_to_block(&t, 0);
    tapwise_gradient_block(&t);
}

static void conv_weight_gradient(conv_call *call) {
    const conv_plan *p = call->plan;
    if (p->algorithm == CONV_TAPWISE) {
        cfund_pool_run(p->context->pool, p->workers, p->slices, tapwise_gradient_task, call);
        return;
    }
    const int winograd = p->algorithm == CONV_WINOGRAD;
    if (winograd)
        memset(chunk_scales(call, 0), 0,
               (size_t)(p->chunks * scales_per_chunk(p)) * sizeof(double));
    sum_weight_gradient(call);
    if (!winograd || p->blocks == 0 || cfund_is_interrupted()) return;
    call->direct = !gradient_stands(p, call->weight_gradient, chunk_scales(call, 0));
    if (call->direct) sum_weight_gradient(call);
}

#endif
