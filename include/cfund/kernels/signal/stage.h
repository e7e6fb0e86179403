/* Copies what a block needs to where its tiles read it: the input, and a piece of the kernel. */
#ifndef CFUND_SIGNAL_STAGE_H
#define CFUND_SIGNAL_STAGE_H

#include "cfund/kernels/signal/tiles.h"

/* A block and a piece, along one axis. */
typedef struct {
    ptrdiff_t outputs, taps;
    ptrdiff_t from;  /* the first input that they see */
    ptrdiff_t pitch; /* of the input that the tiles read, staged or in place */
} filter_span;

/* The index that stands for i, or -1 for a zero. */
static ptrdiff_t filter_source(cfund_boundary boundary, ptrdiff_t i, ptrdiff_t size) {
    if (0 <= i && i < size) return i;
    if (boundary == CFUND_BOUNDARY_ZEROS) return -1;
    if (boundary == CFUND_BOUNDARY_EDGE || size == 1) return i < 0 ? 0 : size - 1;
    const ptrdiff_t period = boundary == CFUND_BOUNDARY_WRAP        ? size
                             : boundary == CFUND_BOUNDARY_SYMMETRIC ? 2 * size
                                                                    : 2 * size - 2;
    i %= period;
    if (i < 0) i += period;
    return i < size ? i : period - i - (boundary == CFUND_BOUNDARY_SYMMETRIC);
}

/* Positions `from` to `end` of a row, all beyond its ends. */
CFUND_INLINE void filter_stage_margin(const filter_plan *plan, real *to, const real *x,
                                      ptrdiff_t from, ptrdiff_t end) {
    const cfund_filter_axis *axis = &plan->axes[plan->rank - 1].given;
    if (plan->boundary == CFUND_BOUNDARY_ZEROS) {
        fill(to, 0, (end - from) * plan->channels);
        return;
    }
    for (ptrdiff_t i = from; i < end; i++) {
        const real *source = x + filter_source(plan->boundary, i, axis->size) * axis->x_stride;
        for (ptrdiff_t c = 0; c < plan->channels; c++) *to++ = source[c * plan->channel_stride];
    }
}

/* Lanes that no output needs get zeros, since stale denormals would slow them. */
CFUND_INLINE void filter_stage_row(const filter_plan *plan, const filter_span *span, real *to,
                                   const real *x) {
    const filter_axis *axis = &plan->axes[plan->rank - 1];
    const ptrdiff_t channels = plan->channels, stride = axis->given.x_stride;
    const ptrdiff_t from = span->from, end = from + span->outputs + span->taps - 1;
    const ptrdiff_t low = least(most(from, 0), end), high = most(least(end, axis->given.size), low);
    real *inside = to + (low - from) * channels;
    filter_stage_margin(plan, to, x, from, low);
    if (high > low && stride == channels && plan->channel_stride == 1)
        copy_run(inside, x + low * stride, (high - low) * channels);
    else if (high > low)
        copy_matrix(inside, channels, 1, x + low * stride, stride, plan->channel_stride, high - low,
                    channels);
    filter_stage_margin(plan, to + (high - from) * channels, x, high, end);
    fill(to + (end - from) * channels, 0,
         (filter_reach(axis, span->outputs, span->taps) - (end - from)) * channels);
}

/* Stages the axes from `level` on. */
static void filter_stage(const filter_plan *plan, const filter_span *spans, int level, real *to,
                         const real *x) {
    const filter_axis *axis = &plan->axes[level];
    const filter_span *span = &spans[level];
    const ptrdiff_t needed = span->outputs + span->taps - 1;
    const ptrdiff_t reach = filter_reach(axis, span->outputs, span->taps);
    for (ptrdiff_t i = 0; i < reach; i++, to += axis->pitch) {
        const ptrdiff_t source =
            i < needed ? filter_source(plan->boundary, span->from + i, axis->given.size) : -1;
        if (source < 0)
            fill(to, 0, axis->pitch);
        else if (level == plan->rank - 2)
            filter_stage_row(plan, span + 1, to, x + source * axis->given.x_stride);
        else
            filter_stage(plan, spans, level + 1, to, x + source * axis->given.x_stride);
    }
}

/* The taps of a piece's last two axes that lie a tile's pitch apart form chains. Chain c starts at
 * tap c of the first row, and has `taps` taps, or one more if c is below `longer`. */
typedef struct {
    ptrdiff_t count, taps, longer;
    ptrdiff_t kernel_stride, pitch; /* from one tap of a chain to the next */
    int level;                      /* of the first axis that a chain spans */
    /* Where the next run of each length goes. */
    ptrdiff_t *offsets[FILTER_RUN + 1];
    real *packed[FILTER_RUN + 1];
} filter_chains;

/* Chains are cut into runs of nearly equal length, since a short run reuses little. */
CFUND_INLINE ptrdiff_t filter_next_run(ptrdiff_t left) {
    return left <= FILTER_RUN ? left : left <= 2 * FILTER_RUN ? left / 2 : FILTER_RUN;
}

static void filter_pack_chains(const filter_plan *plan, const filter_span *spans, int level,
                               filter_chains *chains, const real *kernel, ptrdiff_t offset) {
    const filter_axis *axis = &plan->axes[level], *last = &plan->axes[plan->rank - 1];
    if (level < chains->level) {
        for (ptrdiff_t t = 0; t < spans[level].taps; t++)
            filter_pack_chains(plan, spans, level + 1, chains,
                               kernel + t * axis->given.kernel_stride,
                               offset + t * spans[level].pitch);
    } else if (plan->tile == FILTER_DOT) {
        *chains->offsets[0]++ = offset;
        if (plan->taps_in_place) return;
        real *row = chains->packed[0];
        const ptrdiff_t taps = chains->taps;
        if (last->given.kernel_stride == -1) /* A constant stride lets compilers vectorise. */
            for (ptrdiff_t t = 0; t < taps; t++) row[t] = kernel[-t];
        else
            copy_matrix(row, 1, 1, kernel, last->given.kernel_stride, 1, taps, 1);
        chains->packed[0] += taps;
    } else {
        for (ptrdiff_t c = 0; c < chains->count; c++) {
            const real *chain = kernel + c * last->given.kernel_stride;
            const ptrdiff_t taps = chains->taps + (c < chains->longer);
            for (ptrdiff_t t = 0; t < taps;) {
                const ptrdiff_t length = filter_next_run(taps - t);
                *chains->offsets[length]++ = offset + c * plan->channels + t * chains->pitch;
                for (const ptrdiff_t end = t + length; t < end; t++)
                    *chains->packed[length]++ = chain[t * chains->kernel_stride];
            }
        }
    }
}

/* Sorts the piece that starts at `kernel` into runs, whose taps go to `packed`. */
static void filter_pack(const filter_plan *plan, const filter_span *spans, const real *kernel,
                        real *packed, filter_runs *runs) {
    const int last = plan->rank - 1;
    const ptrdiff_t cols = spans[last].taps;
    filter_chains chains;
    chains.level = plan->tile == FILTER_PLANE ? last - 1 : last;
    chains.kernel_stride = plan->axes[chains.level].given.kernel_stride;
    chains.pitch = spans[chains.level].pitch;
    chains.count = cols, chains.taps = spans[chains.level].taps, chains.longer = 0;
    if (plan->tile == FILTER_LINE) {
        chains.count = least(cols, LANES), chains.taps = cols / LANES, chains.longer = cols % LANES;
        chains.kernel_stride *= LANES, chains.pitch *= LANES;
    }

    ptrdiff_t repeats = 1;
    for (int i = 0; i < chains.level; i++) repeats *= spans[i].taps;
    memset(runs->counts, 0, sizeof runs->counts);
    if (plan->tile == FILTER_DOT) runs->counts[0] = repeats;
    for (int extra = 0; extra < 2 && plan->tile != FILTER_DOT; extra++)
        for (ptrdiff_t left = chains.taps + extra; left > 0; left -= filter_next_run(left))
            runs->counts[filter_next_run(left)] +=
                repeats * (extra ? chains.longer : chains.count - chains.longer);

    chains.offsets[0] = chains.offsets[1] = runs->offsets;
    chains.packed[0] = chains.packed[1] = packed;
    runs->taps = plan->taps_in_place ? kernel : packed;
    for (int length = 1; length < FILTER_RUN; length++) {
        chains.offsets[length + 1] = chains.offsets[length] + runs->counts[length];
        chains.packed[length + 1] = chains.packed[length] + runs->counts[length] * length;
    }
    filter_pack_chains(plan, spans, 0, &chains, kernel, 0);
}

#endif
