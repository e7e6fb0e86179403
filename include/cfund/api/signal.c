/* Checks and plans filters. */
#include "cfund/api/signal.h"

#include "cfund/runtime/caches.h"

#define MOST_CHANNELS 40
/* A piece's taps stay in L1, and no chain of additions is long enough to lose much to rounding. */
#define PIECE_TAPS 2048
#define STAGED_BYTES (L2_BYTES / 4)
/* Blocks are cut until threads can share them evenly, but not to below a task's own cost. */
#define WANTED_BLOCKS 16
#define LEAST_BLOCK_CYCLES 10000
/* With no more outputs than this, threads share the pieces before they share the outputs. */
#define FEW_OUTPUTS 1024

static cfund_status check_filter(const cfund_filter *filter) {
    if (!is_dtype(filter->dtype) || filter->rank < 1 || filter->rank > CFUND_FILTER_MAX_RANK ||
        (unsigned)filter->boundary >= CFUND_BOUNDARY_COUNT)
        return CFUND_BAD_ARGUMENT;
    ptrdiff_t outputs = 8, taps = 8;
    for (int i = 0; i < filter->rank; i++) {
        const cfund_filter_axis *axis = &filter->axes[i];
        if (axis->size < 1 || axis->taps < 1 || axis->outputs < 0) return CFUND_BAD_SHAPE;
        if (!is_within(axis->size, 1) || !is_within(axis->first, -CFUND_SIZE_LIMIT))
            return CFUND_TOO_LARGE;
        outputs = capped_product(outputs, most(axis->outputs, 1));
        taps = capped_product(taps, axis->taps);
    }
    return most(outputs, taps) < CFUND_SIZE_LIMIT ? CFUND_OK : CFUND_TOO_LARGE;
}

static int passes_through(const cfund_filter_axis *axis) {
    return axis->taps == 1 && axis->first == 0 && axis->outputs == axis->size &&
           (axis->kernel_step == 0 || axis->size == 1);
}

/* Drops the axes of one element, folds channels in, and pads the rank to 2. */
static void take_axes(filter_plan *plan, const cfund_filter *filter, ptrdiff_t plane_width) {
    static const cfund_filter_axis single = {1, 1, 1, 0, 0, 0, 0};
    filter_axis *axes = plan->axes;
    int rank = 0;
    for (int i = 0; i < filter->rank; i++)
        if (filter->axes[i].size > 1 || !passes_through(&filter->axes[i]))
            axes[rank++].given = filter->axes[i];

    plan->channels = plan->channel_stride = 1;
    if (rank >= 2) {
        const cfund_filter_axis *last = &axes[rank - 1].given;
        if (passes_through(last) && last->size <= MOST_CHANNELS && last->size % plane_width != 0 &&
            axes[rank - 2].given.kernel_step == 0) {
            plan->channels = last->size;
            plan->channel_stride = last->x_stride;
            rank--;
        }
    }
    for (; rank < 2; rank++) {
        axes[1].given = rank ? axes[0].given : single;
        axes[0].given = single;
    }
    plan->rank = rank;
    ptrdiff_t stride = plan->channels;
    for (int i = rank - 1; i >= 0; i--) {
        axes[i].y_stride = stride;
        axes[i].tile = 1;
        axes[i].block = axes[i].given.kernel_step ? 1 : axes[i].given.outputs;
        axes[i].piece = axes[i].given.taps;
        stride *= axes[i].given.outputs;
    }
    plan->outputs = stride;
}

/* Cycles for a tile's pass over `taps` that lie in `runs`: two FMAs a cycle, or one load that
 * straddles cache lines. */
static double tile_cycles(int rows, int vecs, double taps, double runs) {
    const double fmas = rows * vecs * taps, loads = vecs * (runs * (rows - 1) + taps);
    return fmas / 2 > loads ? fmas / 2 : loads;
}

/* Picks the cheapest kind of tile, and estimates the whole job. */
static void choose_tile(filter_plan *plan, const cfund_kernels *kernels) {
    const struct signal_kernels *signal = kernels->signal;
    filter_axis *down = &plan->axes[plan->rank - 2], *across = down + 1;
    const cfund_filter_axis *rows = &down->given, *cols = &across->given;
    const int lanes = kernels->lanes, vecs = signal->plane_vecs, height = signal->sums / vecs;
    const double channels = (double)plan->channels, taps = (double)cols->taps;

    double planes = 1, tap_rows = (double)rows->taps;
    for (const filter_axis *axis = plan->axes; axis < down; axis++) {
        planes *= (double)axis->given.outputs;
        tap_rows *= (double)axis->given.taps;
    }
    const double per_tile = 3 * signal->sums, per_row = 30;

    /* A kernel for each output of the last axis leaves one output to a block. */
    const ptrdiff_t width = cols->kernel_step ? 1 : cols->outputs;
    const double lines = planes * (double)rows->outputs * (double)(cols->outputs / most(width, 1));
    const double line_runs =
        (double)most(least(cols->taps, lanes), cols->taps / signal->longest_run);
    plan->tile = FILTER_LINE;
    plan->cycles = lines * channels * (double)ceil_div(width, signal->sums * lanes) *
                   (per_tile + tap_rows * tile_cycles(signal->sums, 1, taps, line_runs));

    if (down->block > 1) {
        const double runs = (double)ceil_div(rows->taps, signal->longest_run) / (double)rows->taps;
        const double tiles = planes * (double)ceil_div(rows->outputs, height) *
                             (double)ceil_div(cols->outputs * plan->channels, vecs * lanes);
        const double cycles =
            tiles * (per_tile + tap_rows * taps * tile_cycles(height, vecs, 1, runs));
        if (cycles < plan->cycles && !cols->kernel_step)
            plan->tile = FILTER_PLANE, plan->cycles = cycles;
    }
    if (plan->channels == 1) {
        const double loads = (double)(width + ceil_div(width, FILTER_DOTS)) * taps / lanes;
        const double cycles = lines * ((double)width * (per_row + 8 * tap_rows) + tap_rows * loads);
        if (cycles < plan->cycles) plan->tile = FILTER_DOT, plan->cycles = cycles;
    }
    plan->cycles += lines * (per_row + 4 * channels * (double)(width + cols->taps) / lanes);

    if (plan->tile == FILTER_LINE) across->tile = signal->sums * lanes;
    if (plan->tile == FILTER_PLANE) down->tile = height, across->tile = vecs * lanes;
}

/* Sets the pitches for blocks as planned, or of one tile, and returns the elements staged. */
static ptrdiff_t lay_out(filter_plan *plan, int one_tile) {
    ptrdiff_t count = plan->channels;
    for (int i = plan->rank - 1; i >= 0; i--) {
        filter_axis *axis = &plan->axes[i];
        axis->pitch = count;
        count = capped_product(count, filter_reach(axis, one_tile ? 1 : axis->block, axis->piece));
        if (i == plan->rank - 1) count = spread(count, plan->dtype);
    }
    return count;
}

/* Halves the kernel until a piece is small, keeping rows long. Returns the taps in a piece. */
static ptrdiff_t cut_kernel(filter_plan *plan, int lanes, ptrdiff_t most_staged) {
    filter_axis *last = &plan->axes[plan->rank - 1];
    /* Taps that are read once need not stay in L1, and each lane has chains of its own. */
    const int read_once = plan->tile == FILTER_DOT && plan->outputs <= FILTER_DOTS;
    const ptrdiff_t most_taps = most(PIECE_TAPS, read_once ? 512 * lanes : 0);
    for (;;) {
        filter_axis *longest = last;
        ptrdiff_t taps = last->piece, length = last->piece / 4;
        for (filter_axis *axis = plan->axes; axis < last; axis++) {
            taps *= axis->piece;
            if (axis->piece > most(length, 1)) longest = axis, length = axis->piece;
        }
        if (taps == 1 || (taps <= most_taps && lay_out(plan, 1) <= most_staged)) return taps;
        longest->piece = (longest->piece + 1) / 2;
        plan->pieces = 1;
        for (const filter_axis *axis = plan->axes; axis <= last; axis++)
            plan->pieces *= ceil_div(axis->given.taps, axis->piece);
    }
}

/* Halves the blocks wherever that stages the least input twice. Returns the elements staged. */
static ptrdiff_t cut_output(filter_plan *plan, int lanes, ptrdiff_t most_staged) {
    const filter_axis *last = &plan->axes[plan->rank - 1];
    for (;;) {
        const ptrdiff_t staged = lay_out(plan, 0);
        plan->blocks = 1;
        for (const filter_axis *axis = plan->axes; axis <= last; axis++)
            if (axis->block < axis->given.outputs)
                plan->blocks *= ceil_div(axis->given.outputs, axis->block);
        const ptrdiff_t tasks = plan->blocks * plan->shares;
        const int shared =
            tasks >= WANTED_BLOCKS || plan->cycles < 2.0 * LEAST_BLOCK_CYCLES * (double)tasks;
        if (shared && staged <= most_staged) return staged;

        filter_axis *best = NULL;
        double least_waste = 0;
        for (filter_axis *axis = plan->axes; axis <= last; axis++) {
            /* Starting a row costs as much as copying several vectors. */
            const ptrdiff_t start = axis == last ? 64 * lanes / plan->channels : 0;
            const double waste = (double)(axis->piece - 1 + start) / (double)axis->block;
            if (axis->block > axis->tile && (!best || waste < least_waste))
                best = axis, least_waste = waste;
        }
        if (!best) return staged;
        best->block = round_up((best->block + 1) / 2, best->tile);
    }
}

/* Reading in place overlaps the loads with the stores. It needs dense rows, long enough to have an
 * inside, and a tile's rows must not crowd into one set of the cache. */
static int reads_in_place(const filter_plan *plan, ptrdiff_t item) {
    const filter_axis *down = &plan->axes[plan->rank - 2], *across = down + 1;
    if (across->given.x_stride != plan->channels || plan->channel_stride != 1) return 0;
    if (plan->tile == FILTER_DOT) return 1;
    const ptrdiff_t crowding_bytes = down->piece > 8 ? 256 : 2048;
    if (plan->tile == FILTER_PLANE && down->given.x_stride * item % crowding_bytes == 0) return 0;
    return across->block >= 8 * across->tile;
}

static int stays_inside(const filter_plan *plan) {
    for (int i = 0; i < plan->rank; i++) {
        const cfund_filter_axis *axis = &plan->axes[i].given;
        if (axis->first < 0 || axis->first + axis->outputs + axis->taps - 1 > axis->size) return 0;
    }
    return 1;
}

static void share_pieces(filter_plan *plan, ptrdiff_t item) {
    while (plan->outputs <= FEW_OUTPUTS && 2 * plan->shares <= least(plan->pieces, WANTED_BLOCKS) &&
           plan->cycles >= 2.0 * LEAST_BLOCK_CYCLES * (double)plan->shares)
        plan->shares *= 2;
    if (plan->shares > 1) reserve(&plan->share_bytes, plan->outputs, item);
}

static void cut_into_tasks(filter_plan *plan, const cfund_filter *filter) {
    const cfund_kernels *kernels = plan->header.context.kernels[filter->dtype];
    const ptrdiff_t item = dtype_bytes(filter->dtype);
    plan->dtype = filter->dtype;
    plan->boundary = filter->boundary;
    plan->pieces = plan->shares = 1;
    take_axes(plan, filter, kernels->signal->plane_vecs * kernels->lanes);
    choose_tile(plan, kernels);
    const ptrdiff_t budget = filter->dtype == CFUND_FLOAT32 ? STAGED_BYTES / 4 : STAGED_BYTES / 8;
    const ptrdiff_t taps = cut_kernel(plan, kernels->lanes, budget);
    /* A kernel that reaches far needs larger blocks, or staging would outweigh the sums. */
    const ptrdiff_t most_staged = most(budget, 4 * lay_out(plan, 1));
    share_pieces(plan, item);
    const ptrdiff_t staged = cut_output(plan, kernels->lanes, most_staged);

    const filter_axis *last = &plan->axes[plan->rank - 1];
    const int dots = plan->tile == FILTER_DOT;
    plan->in_place = reads_in_place(plan, item);
    plan->taps_in_place = dots && taps == last->piece && last->given.kernel_stride == 1;
    reserve(&plan->worker_bytes, dots && plan->in_place && stays_inside(plan) ? 0 : staged, item);
    plan->taps_offset = reserve(&plan->worker_bytes, plan->taps_in_place ? 0 : taps, item);
    plan->runs_offset =
        reserve(&plan->worker_bytes, dots ? taps / last->piece : taps, sizeof(ptrdiff_t));
}

static cfund_status run_filter(const cfund_plan *header, void *const *arrays, char *workspace,
                               ptrdiff_t bytes) {
    const filter_plan *plan = (const filter_plan *)header;
    const struct signal_kernels *kernels = header->context.kernels[plan->dtype]->signal;
    (void)bytes;
    if (plan->blocks) kernels->filter(plan, arrays[0], arrays[1], arrays[2], workspace);
    return CFUND_OK;
}

/* Lists the arrays and counts the products. Returns whether there are any. */
static int add_filter_arrays(cfund_plan *plan, const cfund_filter *filter) {
    ptrdiff_t shape[2 * CFUND_FILTER_MAX_RANK], strides[2 * CFUND_FILTER_MAX_RANK], outputs = 1;
    const cfund_filter_axis *axes = filter->axes;
    const cfund_elements elements = reals(filter->dtype);
    const int rank = filter->rank;
    shape[0] = strides[0] = 0; /* GCC cannot see that the rank is positive. */
    plan->info.flops = 2;
    for (int i = 0; i < rank; i++) {
        shape[i] = axes[i].size, strides[i] = axes[i].x_stride;
        outputs *= axes[i].outputs;
        plan->info.flops *= (double)axes[i].outputs * (double)axes[i].taps;
    }
    const int use = outputs ? ARRAY_READ : ARRAY_OPTIONAL;
    cfund_add_strided_array(plan, "x", elements, rank, shape, strides, use);
    for (int i = 0; i < rank; i++) {
        shape[i] = axes[i].taps, strides[i] = axes[i].kernel_stride;
        shape[rank + i] = most(axes[i].outputs, 1), strides[rank + i] = axes[i].kernel_step;
    }
    cfund_add_strided_array(plan, "kernel", elements, 2 * rank, shape, strides, use);
    add_array(plan, "y", elements, outputs, use | ARRAY_WRITTEN);
    return outputs > 0;
}

cfund_status cfund_plan_filter(const cfund_context *context, const cfund_filter *filter,
                               cfund_plan **plan) {
    const cfund_status status =
        can_plan(context, filter, plan) ? check_filter(filter) : CFUND_BAD_ARGUMENT;
    if (status != CFUND_OK) return status;
    const size_t bytes = sizeof(filter_plan) + (size_t)most(filter->rank, 2) * sizeof(filter_axis);
    filter_plan *made = cfund_plan_begin(context, bytes, 3, "filter", run_filter);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan_info *info = &made->header.info;
    made->header.keeps_denormals = 1;
    if (add_filter_arrays(&made->header, filter)) {
        cut_into_tasks(made, filter);
        choose_workers(&made->header, made->cycles);
        info->workers = (int)least(info->workers, made->blocks * made->shares);
        info->workspace_bytes =
            made->shares * made->share_bytes + info->workers * made->worker_bytes;
        info->algorithm = made->tile == FILTER_LINE    ? "line"
                          : made->tile == FILTER_PLANE ? "plane"
                                                       : "dot";
    }
    return cfund_plan_finish(&made->header, plan);
}
