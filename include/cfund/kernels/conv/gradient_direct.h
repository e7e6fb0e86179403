/* The direct sum for the weight gradient. */
#ifndef CFUND_CONV_GRADIENT_DIRECT_H
#define CFUND_CONV_GRADIENT_DIRECT_H

#include "cfund/kernels/conv/bfloat16.h"
#include "cfund/kernels/conv/narrow.h"

/* Four sums take turns, to hide the latency. */
CFUND_INLINE vec sum_vectors(const real *from, const ptrdiff_t *list, ptrdiff_t stride,
                             ptrdiff_t pixels, ptrdiff_t lanes) {
    vec part[4] = {vset(0), vset(0), vset(0), vset(0)};
    ptrdiff_t i = 0;
#define PIXEL(i) load_lanes(from + (list ? list[i] : (i) * stride), lanes)
    for (; i + 4 <= pixels; i += 4) {
        EACH_ROW(k, 4, part[k] = vadd(part[k], PIXEL(i + k)));
    }
    for (; i < pixels; i++) part[0] = vadd(part[0], PIXEL(i));
#undef PIXEL
    return vadd(vadd(part[0], part[1]), vadd(part[2], part[3]));
}

/* Adds up pixels that are listed, or else `stride` apart. */
static void sum_pixels(real *sums, int accumulate, const real *from, const ptrdiff_t *list,
                       ptrdiff_t stride, ptrdiff_t pixels, ptrdiff_t channels) {
    for (ptrdiff_t c = 0; c < channels; c += LANES) {
        const ptrdiff_t lanes = channels - c;
        const vec sum = lanes < LANES ? sum_vectors(from + c, list, stride, pixels, lanes)
                        : list        ? sum_vectors(from + c, list, 0, pixels, LANES)
                                      : sum_vectors(from + c, NULL, stride, pixels, LANES);
        store_lanes(sums + c, accumulate ? vadd(sum, load_lanes(sums + c, lanes)) : sum, lanes);
    }
}

/* x was kept from the forward pass, so it has left the caches. This gives the address of the
 * block's x and, as the step, its bytes for each grid point: 0 unless the task reads it all, in
 * order. */
static lookahead find_x(const conv_task *t) {
    const conv_plan *p = t->plan;
    const conv_view x = view_from_channel(p->transposed ? t->call->target : t->call->source, 0);
    const ptrdiff_t channels = t->groups * (p->transposed ? t->targets : t->sources);
    lookahead found = {(uintptr_t)x.data, (uintptr_t)channels * sizeof(real)};
    if (channels < p->shape.in_channels || (channels > 1 && x.channel != 1)) found.step = 0;
    for (int i = 0; i < CONV_AXES; i++) {
        const conv_axis *a = &p->axes[i];
        found.at += (uintptr_t)(t->first[i] * a->step * x.stride[i]) * sizeof(real);
        found.step *= a->step <= a->kernel ? (uintptr_t)a->step : 0;
    }
    return found;
}

/* Tiles that a product takes for its rows and columns. */
static ptrdiff_t count_tiles(const product *job) {
    const ptrdiff_t last = ceil_div(job->cols % PANEL, LANES);
    return job->cols / PANEL * ceil_div(job->rows, TILE_ROWS(PANEL_VECS)) +
           (last ? ceil_div(job->rows, TILE_ROWS(last)) : 0);
}

/* sums[c, tap][o] += source[pixel + tap, c] * target[pixel, o], for one group. The `count` pixels
 * are those of source_list, and lie `target_step` apart in the target. `fetch` has its step for
 * each pixel. */
static void sum_over_pixels(const conv_task *t, const conv_window *w, const real *source,
                            const real *target, ptrdiff_t target_step, ptrdiff_t count, real *sums,
                            int accumulate, lookahead fetch) {
    const conv_plan *p = t->plan;
    ptrdiff_t *rows = CONV_SCRATCH(t, ptrdiff_t, tap_list);

    /* Rows follow the source's memory, so that those of a tile share a cache line: channels come
     * last, or else first. A transposed walk takes the weights' taps backwards. */
    const ptrdiff_t deep = p->axes[1].kernel, high = p->axes[2].kernel, wide = p->axes[3].kernel;
    const ptrdiff_t pitch = p->matrix.pitch, tap = p->transposed ? -pitch : pitch;
    const ptrdiff_t all_counts[] = {t->sources, deep, high, wide, t->sources};
    const ptrdiff_t all_strides[] = {w->channel, w->tap[1], w->tap[2], w->tap[3], w->channel};
    const ptrdiff_t all_sum_strides[] = {p->taps * pitch, high * wide * tap, wide * tap, tap,
                                         p->taps * pitch};
    const int first = w->channel == 1 && t->sources > 1;
    const ptrdiff_t *counts = all_counts + first, *strides = all_strides + first;
    const ptrdiff_t adjoining = strides[CONV_AXES - 1] == 1 ? counts[CONV_AXES - 1] : 1;
    ptrdiff_t *sum_rows = rows + p->taps * t->sources;
    list_offsets(sum_rows, counts, all_sum_strides + first);
    product job = {.kind = A_LISTED,
                   .rows = list_offsets(rows, counts, strides),
                   .cols = t->targets,
                   .steps = CONV_SCRATCH(t, ptrdiff_t, source_list),
                   .a = source,
                   .a_rows = rows,
                   .b = target,
                   .b_step = target_step,
                   .c = sums + (p->transposed ? (p->taps - 1) * pitch : 0),
                   .c_rows = sum_rows,
                   .accumulate = accumulate};
    if (is_rounded(p)) fetch.step *= 2; /* A step then takes two pixels. */
    fetch.step = (uintptr_t)least(ceil_div((ptrdiff_t)fetch.step, count_tiles(&job)), LINE_BYTES);
    job.fetch = fetch.step ? &fetch : NULL;
    for (ptrdiff_t left = count, run = depth_block(count); left > 0; left -= run) {
        job.depth = least(run, left);
        if (is_rounded(p))
            multiply_rounded_steps(t, &job);
        else if (suits_row_pairs(&job, adjoining))
            multiply_row_pairs(&job, adjoining);
        else
            multiply(&job);
        job.steps += job.depth, job.b += job.depth * target_step, job.accumulate = 1;
    }
}

static void direct_gradient_block(const conv_task *t, const conv_window *w, conv_view target,
                                  real *sums, int accumulate) {
    const conv_plan *p = t->plan;
    const ptrdiff_t count =
        list_offsets(CONV_SCRATCH(t, ptrdiff_t, source_list), t->points, w->step);
    /* A staged x is needed a whole block ahead, and one that is read in place a run ahead. */
    const int is_staged = p->transposed ? target.data == CONV_SCRATCH(t, real, target)
                                        : w->data == CONV_SCRATCH(t, real, source);
    lookahead fetch = t->groups == 1 ? find_x(t) : (lookahead){0, 0};
    fetch.at += fetch.step * (uintptr_t)(is_staged ? count : depth_block(count));
    for (ptrdiff_t g = 0; g < t->groups; g++)
        sum_over_pixels(t, w, w->data + g * p->sources * w->channel, target.data + g * p->targets,
                        target.stride[CONV_WIDTH_AXIS], count, sums + g * p->matrix.size,
                        accumulate, fetch);
}

#endif
