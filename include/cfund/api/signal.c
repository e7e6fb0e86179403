/* Checks and plans filters. */
#include "cfund/api/signal.h"

#define MOST_CHANNELS 40
/* A piece's taps stay in L1, and no chain of additions is long enough to lose much to rounding. */
#define PIECE_TAPS 2048
#define STAGED_BYTES (256 << 10)
/* Blocks are cut until threads can share them evenly, but not to below a task's own cost. */
#define WANTED_BLOCKS 16
#define LEAST_BLOCK_CYCLES 10000
/* With no more outputs than this, threads share the pieces before they share the outputs. */
#define FEW_OUTPUTS 1024

static int is_within(ptrdiff_t value, ptrdiff_t low) {
    return low <= value && value < CFUND_SIZE_LIMIT;
}

static cfund_status check_filter(const cfund_context *context, const cfund_filter *filter) {
    if (!context || !filter || !is_dtype(filter->dtype) || filter->rank < 1 ||
        filter->rank > CFUND_FILTER_MAX_RANK || (unsigned)filter->boundary > CFUND_BOUNDARY_WRAP)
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
static ptrdiff_t lay_out(filter_plan *plan, int lanes, int one_tile) {
    ptrdiff_t count = plan->channels;
    for (int i = plan->rank - 1; i >= 0; i--) {
        filter_axis *axis = &plan->axes[i];
        axis->pitch = count;
        count = capped_product(count, filter_reach(axis, one_tile ? 1 : axis->block, axis->piece));
        /* An odd number of vectors spreads a tile's rows over the sets of the cache. */
        if (i == plan->rank - 1) count = ((count + lanes - 1) & -lanes) | lanes;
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
        if (taps == 1 || (taps <= most_taps && lay_out(plan, lanes, 1) <= most_staged)) return taps;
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
        const ptrdiff_t staged = lay_out(plan, lanes, 0);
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

static cfund_status plan_filter(const cfund_context *context, const cfund_filter *filter,
                                filter_plan *plan) {
    const cfund_status status = check_filter(context, filter);
    if (status != CFUND_OK) return status;
    const cfund_kernels *kernels = context->kernels[filter->dtype];
    const ptrdiff_t item = dtype_bytes(filter->dtype);
    plan->boundary = filter->boundary;
    plan->blocks = plan->share_bytes = plan->worker_bytes = 0;
    plan->pieces = plan->shares = 1;
    plan->cycles = 0;
    for (int i = 0; i < filter->rank; i++)
        if (filter->axes[i].outputs == 0) return CFUND_OK;

    take_axes(plan, filter, kernels->signal->plane_vecs * kernels->lanes);
    choose_tile(plan, kernels);
    const ptrdiff_t budget = filter->dtype == CFUND_FLOAT32 ? STAGED_BYTES / 4 : STAGED_BYTES / 8;
    const ptrdiff_t taps = cut_kernel(plan, kernels->lanes, budget);
    /* A kernel that reaches far needs larger blocks, or staging would outweigh the sums. */
    const ptrdiff_t most_staged = most(budget, 4 * lay_out(plan, kernels->lanes, 1));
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
    return CFUND_OK;
}

static int filter_workers(const cfund_context *context, const filter_plan *plan) {
    return (int)least(workers_for(context, plan->cycles), plan->blocks * plan->shares);
}

cfund_status cfund_filter_needs(const cfund_context *context, const cfund_filter *filter,
                                ptrdiff_t *workspace_bytes, double *cycles) {
    if (!workspace_bytes || !cycles) return CFUND_BAD_ARGUMENT;
    filter_plan plan;
    const cfund_status status = plan_filter(context, filter, &plan);
    if (status != CFUND_OK) return status;
    *workspace_bytes =
        plan.shares * plan.share_bytes + plan.worker_bytes * filter_workers(context, &plan);
    *cycles = plan.cycles;
    return CFUND_OK;
}

cfund_status cfund_filter_apply(const cfund_context *context, const cfund_filter *filter,
                                const void *x, const void *kernel, void *y, void *workspace,
                                ptrdiff_t workspace_bytes) {
    filter_plan plan;
    const cfund_status status = plan_filter(context, filter, &plan);
    if (status != CFUND_OK || plan.blocks == 0) return status;
    if (!x || !kernel || !y) return CFUND_BAD_ARGUMENT;
    const ptrdiff_t sums_bytes = plan.shares * plan.share_bytes;
    if (!workspace || !is_aligned(workspace) || workspace_bytes < sums_bytes + plan.worker_bytes)
        return CFUND_SMALL_WORKSPACE;
    const int workers = (int)least(filter_workers(context, &plan),
                                   (workspace_bytes - sums_bytes) / plan.worker_bytes);
    context->kernels[filter->dtype]->signal->filter(context->pool, workers, &plan, x, kernel, y,
                                                    workspace);
    return CFUND_OK;
}

cfund_status cfund_filter_spectra(const cfund_context *context, const cfund_spectra *spectra,
                                  void *x, const void *kernel) {
    if (!context || !spectra || !is_dtype(spectra->dtype) || !x || !kernel)
        return CFUND_BAD_ARGUMENT;
    if (!is_within(spectra->batch, 0) || !is_within(spectra->rows, 0) ||
        !is_within(spectra->taps, 1) || !is_within(spectra->bins, 0) ||
        (spectra->kernels != 1 && spectra->kernels != spectra->batch))
        return CFUND_BAD_SHAPE;
    const ptrdiff_t rows = capped_product(most(spectra->batch, 1), spectra->rows + spectra->taps);
    if (capped_product(rows, 16 * spectra->bins) == CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
    context->kernels[spectra->dtype]->signal->spectra(context, spectra, x, kernel);
    return CFUND_OK;
}

cfund_status cfund_filter_range(const cfund_context *context, cfund_dtype dtype, const void *x,
                                ptrdiff_t count, double range[2]) {
    if (!context || !is_dtype(dtype) || !x || !range) return CFUND_BAD_ARGUMENT;
    if (!is_within(count, 1)) return CFUND_BAD_SHAPE;
    context->kernels[dtype]->signal->range(context, x, count, range);
    return CFUND_OK;
}

cfund_status cfund_filter_census(const cfund_context *context, cfund_dtype dtype, const void *x,
                                 ptrdiff_t count, const double limits[CFUND_CENSUS_LIMITS],
                                 ptrdiff_t below[CFUND_CENSUS_LIMITS]) {
    if (!context || !is_dtype(dtype) || !x || !limits || !below) return CFUND_BAD_ARGUMENT;
    if (!is_within(count, 0)) return CFUND_BAD_SHAPE;
    context->kernels[dtype]->signal->census(context, x, count, limits, below);
    return CFUND_OK;
}

cfund_status cfund_filter_tasks(const cfund_context *context, int workers, ptrdiff_t count,
                                cfund_task *run, void *job) {
    if (!context || !run || workers < 1 || !is_within(count, 0)) return CFUND_BAD_ARGUMENT;
    context->kernels[CFUND_FLOAT32]->signal->run_tasks(context->pool, workers, count, run, job);
    return CFUND_OK;
}
