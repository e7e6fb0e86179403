/* The direct filter: one task for each block and share. api/signal.h describes the plan. */
#ifndef CFUND_SIGNAL_FILTER_H
#define CFUND_SIGNAL_FILTER_H

#include "cfund/kernels/signal/stage.h"

typedef struct {
    const filter_plan *plan;
    const real *x, *kernel;
    real *y;
    char *workspace;
} filter_job;

/* Covers the axes of a block from `level` on with tiles. */
static void filter_cover(const filter_plan *plan, const filter_span *spans, int level,
                         const filter_runs *runs, const real *x, real *y, int add) {
    const filter_axis *axis = &plan->axes[level];
    const filter_span *last = &spans[plan->rank - 1];
    const ptrdiff_t count = spans[level].outputs, cols = last->outputs * plan->channels;
    for (ptrdiff_t i = 0; i < count; i += axis->tile) {
        const real *input = x + i * spans[level].pitch;
        real *output = y + i * axis->y_stride;
        if (level < plan->rank - 2)
            filter_cover(plan, spans, level + 1, runs, input, output, add);
        else if (plan->tile == FILTER_PLANE)
            filter_strip(runs, input, spans[level].pitch, output, axis->y_stride, count - i, cols,
                         add);
        else if (plan->tile == FILTER_LINE)
            filter_line(runs, input, plan->channels, output, cols, add);
        else
            filter_dots(runs, last->taps, input, output, cols, add);
    }
}

/* What a block and a piece read and write. */
typedef struct {
    filter_span spans[CFUND_FILTER_MAX_RANK + 1];
    const real *x, *kernel;
    real *y, *staged, *packed;
    filter_runs runs;
    int add;
} filter_part;

/* Outputs `start` to `end` of the last axis. */
static void filter_columns(const filter_plan *plan, filter_part *part, ptrdiff_t start,
                           ptrdiff_t end, int in_place) {
    if (start == end) return;
    filter_span *spans = part->spans, *last = &spans[plan->rank - 1];
    const filter_span whole = *last;
    last->from += start, last->outputs = end - start;
    const real *x = in_place ? part->x : part->staged;
    for (int i = 0; i < plan->rank; i++) {
        spans[i].pitch = in_place ? plan->axes[i].given.x_stride : plan->axes[i].pitch;
        if (in_place) x += spans[i].from * spans[i].pitch;
    }
    if (!in_place) filter_stage(plan, spans, 0, part->staged, part->x);
    filter_pack(plan, spans, part->kernel, part->packed, &part->runs);
    filter_cover(plan, spans, 0, &part->runs, x, part->y + start * plan->channels, part->add);
    *last = whole;
}

/* Where the plan allows, only the tiles that reach beyond the input are staged. */
static void filter_piece(const filter_plan *plan, filter_part *part) {
    const filter_axis *axis = plan->axes;
    const filter_span *span = part->spans;
    int in_place = plan->in_place;
    for (; axis < plan->axes + plan->rank - 1; axis++, span++)
        in_place &= span->from >= 0 &&
                    span->from + filter_reach(axis, span->outputs, span->taps) <= axis->given.size;
    ptrdiff_t start = (most(-span->from, 0) + axis->tile - 1) & -axis->tile;
    ptrdiff_t end = least(span->outputs, axis->given.size - span->from - span->taps + 1);
    end &= -axis->tile;
    if (!in_place || start >= end) start = end = 0;
    filter_columns(plan, part, 0, start, 0);
    filter_columns(plan, part, start, end, 1);
    filter_columns(plan, part, end, span->outputs, 0);
}

/* Takes the lowest digit off *index, which counts parts of `size`, and returns where it starts. */
CFUND_INLINE ptrdiff_t filter_next_digit(ptrdiff_t *index, ptrdiff_t size, ptrdiff_t part) {
    if (*index == 0 || part >= size) return 0;
    const ptrdiff_t parts = ceil_div(size, part), digit = *index % parts;
    *index /= parts;
    return digit * part;
}

CFUND_INLINE real *filter_share(const filter_job *job, ptrdiff_t share) {
    return (real *)(job->workspace + share * job->plan->share_bytes);
}

static void filter_block(void *argument, ptrdiff_t task, int worker) {
    const filter_job *job = argument;
    const filter_plan *plan = job->plan;
    const ptrdiff_t block = task / plan->shares, share = task % plan->shares;
    const ptrdiff_t end = plan->pieces * (share + 1) / plan->shares;
    char *memory = job->workspace + plan->shares * plan->share_bytes + worker * plan->worker_bytes;
    filter_part part;
    part.x = job->x;
    part.staged = (real *)memory;
    part.packed = (real *)(memory + plan->taps_offset);
    part.runs.offsets = (ptrdiff_t *)(memory + plan->runs_offset);
    part.add = 0;

    for (ptrdiff_t piece = plan->pieces * share / plan->shares; piece < end; piece++) {
        part.kernel = job->kernel;
        part.y = plan->shares > 1 ? filter_share(job, share) : job->y;
        int outside = 0;
        ptrdiff_t block_digits = block, piece_digits = piece;
        for (int i = plan->rank - 1; i >= 0; i--) {
            const filter_axis *axis = &plan->axes[i];
            const cfund_filter_axis *given = &axis->given;
            const ptrdiff_t output = filter_next_digit(&block_digits, given->outputs, axis->block);
            const ptrdiff_t tap = filter_next_digit(&piece_digits, given->taps, axis->piece);
            filter_span *span = &part.spans[i];
            span->outputs = least(axis->block, given->outputs - output);
            span->taps = least(axis->piece, given->taps - tap);
            span->from = given->first + output + tap;
            outside |= span->from >= given->size || span->from + span->outputs + span->taps <= 1;
            part.kernel += output * given->kernel_step + tap * given->kernel_stride;
            part.y += output * axis->y_stride;
        }
        /* A piece that meets only zeros is skipped, unless the block would stay unwritten. */
        if (outside && plan->boundary == CFUND_BOUNDARY_ZEROS && (part.add || piece < end - 1))
            continue;
        if (part.add && cfund_is_interrupted()) return;
        filter_piece(plan, &part);
        part.add = 1;
    }
}

static void filter_run(const filter_plan *plan, const void *x, const void *kernel, void *y,
                       void *workspace) {
    filter_job job = {plan, x, kernel, y, workspace};
    run_on_workers(&plan->header, plan->blocks * plan->shares, filter_block, &job);
    if (plan->shares == 1) return;
    for (ptrdiff_t i = 0; i < plan->outputs; i += LANES) {
        const ptrdiff_t n = plan->outputs - i;
        vec sum = vset(0);
        for (ptrdiff_t share = 0; share < plan->shares; share++)
            sum = vadd(sum, load_lanes(filter_share(&job, share) + i, n));
        store_lanes(job.y + i, sum, n);
    }
}

#endif
