/* One task's share of a convolution, and the copies between the caller's arrays and staged ones. */
#ifndef CFUND_CONV_BLOCKS_H
#define CFUND_CONV_BLOCKS_H

#include "cfund/api/conv.h"
#include "cfund/kernels/product.h"

/* Pixels with channels, in the caller's memory or in scratch. */
typedef struct {
    real *data;
    ptrdiff_t channel, stride[CONV_AXES];
} conv_view;

/* A block's source. Grid point j, tap t and channel c are at j * step + t * tap + c * channel,
 * plus (origin - low) * cell for a phase. */
typedef struct {
    const real *data;
    ptrdiff_t channel, cell[CONV_AXES], step[CONV_AXES], tap[CONV_AXES];
} conv_window;

typedef struct {
    const conv_call *call;
    const conv_plan *plan;
    char *scratch;
    ptrdiff_t first[CONV_AXES], points[CONV_AXES];
    ptrdiff_t first_group, groups, first_source, sources, first_target, targets;
    real *packed;
    ptrdiff_t packed_target; /* the column of the packed weights that first_target is */

    conv_view addend; /* the block's part of the caller's; its data is NULL if there is none */
    /* What a kernel does to its sums in registers. This addend has the layout of `out`, to which
     * the kernel writes, and may be the same memory. */
    struct {
        const real *out, *addend;
        epilogue end; /* for the task's channels */
    } fused;
} conv_task;

#define CONV_SCRATCH(task, type, part) ((type *)((task)->scratch + (task)->plan->scratch.part))

/* Takes the last digit off *index, and returns the start and length of that part of `total`. */
static inline ptrdiff_t take_part(ptrdiff_t *index, ptrdiff_t total, ptrdiff_t size,
                                  ptrdiff_t *length) {
    ptrdiff_t first = 0;
    if (size < total) {
        const ptrdiff_t parts = ceil_div(total, size);
        first = *index % parts * size;
        *index /= parts;
    }
    *length = least(size, total - first);
    return first;
}

/* Functions here that return a struct are inlined, with their loops unrolled. Copying a struct
 * whose members have just been stored stalls the CPU, and those stalls would be half of a small
 * call. */
CFUND_INLINE conv_task begin_task(const conv_call *call, ptrdiff_t slice, int worker) {
    const conv_plan *p = call->plan;
    ptrdiff_t targets, sources, groups;
    const ptrdiff_t target = take_part(&slice, p->targets, p->slice_targets, &targets);
    const ptrdiff_t source = take_part(&slice, p->sources, p->slice_sources, &sources);
    const ptrdiff_t group = take_part(&slice, p->groups, p->slice_groups, &groups);
    return (conv_task){.call = call,
                       .plan = p,
                       .scratch = call->workspace + worker * call->worker_stride,
                       .first_group = group,
                       .groups = groups,
                       .first_source = source,
                       .sources = sources,
                       .first_target = target,
                       .targets = targets,
                       .packed = call->packed,
                       .packed_target = target};
}

static ptrdiff_t first_block(const conv_plan *p, ptrdiff_t chunk) {
    return p->chunks == p->blocks ? chunk : p->blocks * chunk / p->chunks;
}

static void move_to_block(conv_task *t, ptrdiff_t block) {
    for (int i = CONV_AXES - 1; i >= 0; i--) {
        const conv_axis *a = &t->plan->axes[i];
        t->first[i] = take_part(&block, a->grid, a->block, &t->points[i]);
    }
}

CFUND_INLINE conv_view view_from_channel(conv_array array, ptrdiff_t channel) {
    const ptrdiff_t *s = array.strides;
    return (conv_view){(real *)array.data + channel * s[1], s[1], {s[0], s[2], s[3], s[4]}};
}

/* Lists sum of index[i] * strides[i] over all indices, the last varying fastest. */
static ptrdiff_t list_offsets(ptrdiff_t *list, const ptrdiff_t *counts, const ptrdiff_t *strides) {
    ptrdiff_t length = 1;
    list[0] = 0;
    for (int i = CONV_AXES - 1; i >= 0; i--) {
        const ptrdiff_t count = counts[i], stride = strides[i];
        if (count == 0) return 0;
        if (length == 1) {
            for (ptrdiff_t n = 1; n < count; n++) list[n] = n * stride;
        } else {
            for (ptrdiff_t n = 1; n < count; n++) {
                ptrdiff_t *restrict shifted = list + n * length;
                for (ptrdiff_t j = 0; j < length; j++) shifted[j] = list[j] + n * stride;
            }
        }
        length *= count;
    }
    return length;
}

/* Repeats the last of `count` pixels in both lists, up to the end of a tile. */
static inline void fill_last_tile(ptrdiff_t *sources, ptrdiff_t *targets, ptrdiff_t count) {
    for (ptrdiff_t i = count; i % TILE_MAX_ROWS; i++)
        sources[i] = sources[i - 1], targets[i] = targets[i - 1];
}

/* Axes of a box that continue its rows in both views become part of them. */
CFUND_INLINE void join_to_rows(conv_view *a, conv_view *b, ptrdiff_t *size) {
    for (int i = 2; i >= 0; i--) {
        if (size[3] == 1) a->stride[3] = a->stride[i], b->stride[3] = b->stride[i];
        if (size[i] != 1 &&
            (a->stride[i] != size[3] * a->stride[3] || b->stride[i] != size[3] * b->stride[3]))
            break;
        size[3] *= size[i];
        size[i] = 1;
    }
}

CFUND_INLINE real *row_of(conv_view v, ptrdiff_t n, ptrdiff_t z, ptrdiff_t y) {
    return v.data + n * v.stride[0] + z * v.stride[1] + y * v.stride[2];
}

static void copy_box(conv_view to, conv_view from, const ptrdiff_t *extent, ptrdiff_t channels) {
    ptrdiff_t size[CONV_AXES] = {extent[0], extent[1], extent[2], extent[3]};
    join_to_rows(&to, &from, size);
    /* Channels-first memory goes a vector of channels at a time: few enough streams to prefetch. */
    const ptrdiff_t at_once = to.channel == 1 && from.channel == 1 ? channels : LANES;
    for (ptrdiff_t n = 0; n < size[0]; n++)
        for (ptrdiff_t c = 0; c < channels; c += at_once)
            for (ptrdiff_t z = 0; z < size[1]; z++)
                for (ptrdiff_t y = 0; y < size[2]; y++)
                    copy_matrix(row_of(to, n, z, y) + c * to.channel, to.stride[3], to.channel,
                                row_of(from, n, z, y) + c * from.channel, from.stride[3],
                                from.channel, size[3], least(at_once, channels - c));
}

/* Zeroes the cells of a staged array that lie outside begin to end, on this axis or a later one. */
static void zero_border(real *at, const conv_axis *axes, const ptrdiff_t *cells,
                        const ptrdiff_t *begin, const ptrdiff_t *end, int axis) {
    const ptrdiff_t stride = axes[axis].cell_stride;
    fill(at, 0, begin[axis] * stride);
    for (ptrdiff_t i = begin[axis]; axis + 1 < CONV_AXES && i < end[axis]; i++)
        zero_border(at + i * stride, axes, cells, begin, end, axis + 1);
    fill(at + end[axis] * stride, 0, (cells[axis] - end[axis]) * stride);
}

/* Stages the run that starts at source cell `start`. A planar array must be zeroed beforehand. */
static void stage_run(const conv_task *t, real *to, conv_view from, const ptrdiff_t *start) {
    const conv_plan *p = t->plan;
    conv_view staged = {to, p->channel_stride, {0}};
    ptrdiff_t cells[CONV_AXES], begin[CONV_AXES], end[CONV_AXES], inside[CONV_AXES];
    int is_empty = 0, has_border = 0;
    for (int i = 0; i < CONV_AXES; i++) {
        const conv_axis *a = &p->axes[i];
        const ptrdiff_t skip = a->run_per_tap ? a->step : 1;
        cells[i] = a->run_per_tap ? t->points[i] : a->cells;
        if (t->points[i] < a->block && !a->run_per_tap)
            cells[i] = (round_up(t->points[i], a->unit) - 1) * a->step + a->reach + 1;
        begin[i] = least(ceil_div(most(-start[i], 0), skip), cells[i]);
        end[i] = most(least(ceil_div(most(a->source - start[i], 0), skip), cells[i]), begin[i]);
        inside[i] = end[i] - begin[i];
        is_empty |= inside[i] == 0;
        has_border |= inside[i] < cells[i];
        staged.stride[i] = a->cell_stride;
    }
    if (has_border && !p->planar_source) zero_border(to, p->axes, cells, begin, end, 0);
    if (is_empty) return;
    for (int i = 0; i < CONV_AXES; i++) {
        const ptrdiff_t skip = p->axes[i].run_per_tap ? p->axes[i].step : 1;
        staged.data += begin[i] * staged.stride[i];
        from.data += (start[i] + begin[i] * skip) * from.stride[i];
        if (inside[i] > 1) from.stride[i] *= skip;
    }
    copy_box(staged, from, inside, t->groups * t->sources);
}

static int reads_padding(const conv_task *t) {
    for (int i = 0; i < CONV_AXES; i++) {
        const conv_axis *a = &t->plan->axes[i];
        const ptrdiff_t start = t->first[i] * a->step + a->low;
        if (start < 0 || start + (t->points[i] - 1) * a->step + a->reach >= a->source) return 1;
    }
    return 0;
}

CFUND_INLINE conv_view task_source(const conv_task *t) {
    return view_from_channel(t->call->source, t->first_group * t->plan->sources + t->first_source);
}

/* The block's source where it is, or else where fill_window puts it. */
CFUND_INLINE conv_window source_window(const conv_task *t, int in_place) {
    const conv_plan *p = t->plan;
    const conv_view from = task_source(t);
    conv_window w = {in_place ? from.data : CONV_SCRATCH(t, real, source),
                     in_place ? from.channel : p->channel_stride,
                     {0},
                     {0},
                     {0}};
    CFUND_UNROLL
    for (int i = 0; i < CONV_AXES; i++) {
        const conv_axis *a = &p->axes[i];
        const int run_per_tap = a->run_per_tap && !in_place;
        w.cell[i] = in_place ? from.stride[i] : a->cell_stride;
        w.step[i] = run_per_tap || a->block == 1 ? w.cell[i] : w.cell[i] * a->step;
        w.tap[i] = run_per_tap ? a->run_stride : a->kernel == 1 ? 0 : w.cell[i] * a->tap_step;
        if (a->spacing) w.step[i] = w.cell[i] * a->step;
        if (in_place) w.data += (t->first[i] * a->step + a->low) * from.stride[i];
    }
    return w;
}

static void fill_window(const conv_task *t) {
    const conv_plan *p = t->plan;
    real *staged = CONV_SCRATCH(t, real, source);
    ptrdiff_t runs = 1;
    for (int i = 0; i < CONV_AXES; i++) runs *= p->axes[i].run_per_tap ? p->axes[i].kernel : 1;
    if (p->planar_source && reads_padding(t)) fill(staged, 0, p->staged_size);
    for (ptrdiff_t run = 0; run < runs; run++) {
        ptrdiff_t start[CONV_AXES], rest = run, unused;
        for (int i = CONV_AXES - 1; i >= 0; i--) {
            const conv_axis *a = &p->axes[i];
            const ptrdiff_t tap = a->run_per_tap ? take_part(&rest, a->kernel, 1, &unused) : 0;
            start[i] = t->first[i] * a->step + a->low + tap * a->tap_step;
        }
        stage_run(t, staged + run * p->axes[CONV_WIDTH_AXIS].run_stride, task_source(t), start);
    }
}

/* With may_skip, a source that needs neither padding nor another layout is read where it is. */
CFUND_INLINE conv_window stage_source(const conv_task *t, int may_skip) {
    const int in_place =
        may_skip && !reads_padding(t) &&
        (task_source(t).channel == 1 || reads_planes(t->plan, t->groups * t->sources));
    if (!in_place) fill_window(t);
    return source_window(t, in_place);
}

/* The source cells that a block reads and that exist, for algorithms that skip the padding. */
typedef struct {
    conv_view view;
    ptrdiff_t cells[CONV_AXES], count;
    ptrdiff_t start[CONV_AXES]; /* the block's first cell: negative, if in the padding */
} unpadded_source;

static unpadded_source stage_unpadded(const conv_task *t) {
    const conv_plan *p = t->plan;
    const ptrdiff_t channels = t->groups * t->sources;
    conv_view from =
        view_from_channel(t->call->source, t->first_group * p->sources + t->first_source);
    unpadded_source s = {.view = {CONV_SCRATCH(t, real, source), p->channel_stride, {0}},
                         .count = 1};
    for (int i = CONV_AXES - 1; i >= 0; i--) {
        const conv_axis *a = &p->axes[i];
        const ptrdiff_t start = t->first[i] * a->step + a->low, begin = most(start, 0);
        const ptrdiff_t end = least(start + (t->points[i] - 1) * a->step + a->reach + 1, a->source);
        s.cells[i] = most(end - begin, 0);
        s.start[i] = start - begin;
        s.view.stride[i] = s.count * p->axes[CONV_WIDTH_AXIS].cell_stride;
        s.count *= s.cells[i];
        if (s.count > 0) from.data += begin * from.stride[i];
    }
    if (!is_planar(p) && from.channel == 1)
        s.view = from;
    else if (s.count > 0)
        copy_box(s.view, from, s.cells, channels);
    return s;
}

/* The block's part of an array that has the target's shape, and its size in cells. */
CFUND_INLINE conv_view block_box(const conv_task *t, conv_array array, ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    conv_view v = view_from_channel(array, t->first_group * p->targets + t->first_target);
    CFUND_UNROLL
    for (int i = 0; i < CONV_AXES; i++) {
        const conv_axis *a = &p->axes[i];
        v.data += t->first[i] * a->period * v.stride[i];
        extent[i] = least(t->points[i] * a->period, a->target - t->first[i] * a->period);
    }
    return v;
}

CFUND_INLINE conv_view target_box(const conv_task *t, ptrdiff_t *extent) {
    return block_box(t, t->call->target, extent);
}

/* A channels-last array of that size in scratch. */
static conv_view staged_target(const conv_task *t, const ptrdiff_t *extent) {
    conv_view v = {CONV_SCRATCH(t, real, target), 1, {0, 0, 0, t->plan->target_pitch}};
    for (int i = CONV_AXES - 1; i > 0; i--) v.stride[i - 1] = v.stride[i] * extent[i];
    return v;
}

/* Copies a box of the addend to scratch, in the layout of the staged target. */
static conv_view stage_addend(const conv_task *t, conv_view addend, conv_view staged,
                              const ptrdiff_t *extent) {
    staged.data = CONV_SCRATCH(t, real, addend);
    copy_box(staged, addend, extent, t->groups * t->targets);
    return staged;
}

/* Those that are the same for all of a task's sums. */
CFUND_INLINE stored_sums epilogue_operands(const conv_task *t) {
    const ptrdiff_t first = t->first_group * t->plan->targets + t->first_target;
    const int scales = t->plan->shape.scales;
    return (stored_sums){.adds_last = t->plan->shape.adds_last,
                         .scale = scales ? (const real *)t->call->scale + first : NULL,
                         .shift = scales ? (const real *)t->call->shift + first : NULL};
}

/* What a kernel adds to the sums that it stores at `out`, or NULL. */
static inline const real *addend_for(const conv_task *t, const real *out) {
    return t->fused.addend ? t->fused.addend + (out - t->fused.out) : NULL;
}

/* Moves one pixel's sums, from the task's channel `first` on, from scratch to the target. */
CFUND_NOINLINE void finish_pixel(const conv_task *t, real *to, const real *sums, ptrdiff_t first,
                                 ptrdiff_t cols) {
    const real *addend = addend_for(t, to);
    for (ptrdiff_t c = 0; c < cols; c += LANES) {
        vec y = vload(sums + c);
        if (addend) y = vadd(y, load_lanes(addend + c, cols - c));
        finish_line(&y, 1, 1, &t->fused.end, first + c, cols - c);
        store_lanes(to + c, y, cols - c);
    }
}

#endif
