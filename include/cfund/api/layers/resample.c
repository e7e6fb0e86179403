/* Pooling and upsampling: turns a layer's windows into the tables of a gather. */
#include "cfund/api/windows.h"

/* Cells along an axis are fewer, so that products of two such numbers cannot overflow. */
#define AXIS_LIMIT (PTRDIFF_MAX > INT32_MAX ? (ptrdiff_t)INT32_MAX : (ptrdiff_t)INT16_MAX)
/* A CPU prefetches this many bytes past the end of a transpose, which must not be another stage. */
#define STAGE_GAP 65536

CFUND_INLINE cell_window window_of(const cfund_resampling *layer, int axis, ptrdiff_t i) {
    const ptrdiff_t n = layer->input[axis], m = layer->output[axis];
    if (layer->windows == CFUND_SLIDING) return sliding_window(layer, axis, i);
    if (layer->windows == CFUND_ADAPTIVE) return (cell_window){i * n / m, ceil_div((i + 1) * n, m)};

    /* Rounded to float32, to pick the cells that PyTorch picks. */
    const float scale = layer->scale[axis] > 0 ? (float)layer->scale[axis] : (float)n / (float)m;
    const float at = (float)(((double)i + (layer->windows == CFUND_NEAREST ? 0 : 0.5)) * scale);
    const ptrdiff_t start = (double)at < (double)n ? (ptrdiff_t)at : n - 1;
    return (cell_window){start, start + 1};
}

static ptrdiff_t step_of(const cfund_resampling *layer, int axis) {
    return layer->windows == CFUND_SLIDING ? layer->dilation[axis] : 1;
}

/* A run of k target cells reads within (k - 1) pace + reach source cells. */
typedef struct {
    ptrdiff_t pace, reach;
} footprint;

/* Finds the source cells of each target cell, and writes them to `spans` unless that is NULL.
 * Going backward, they are the outputs whose window lies around an input. */
static footprint trace_axis(const cfund_resampling *layer, int axis, int backward,
                            cell_span *spans) {
    const ptrdiff_t n = layer->input[axis], m = layer->output[axis];
    footprint widest = {1, 1};
    cell_window cells = {0, 0};
    for (ptrdiff_t i = 0; i < (backward ? n : m); i++) {
        const ptrdiff_t previous = cells.start;
        if (backward) {
            while (cells.start < m && window_of(layer, axis, cells.start).end <= i) cells.start++;
            while (cells.end < m && window_of(layer, axis, cells.end).start <= i) cells.end++;
        } else {
            cells = window_of(layer, axis, i);
        }
        if (i > 0) widest.pace = most(widest.pace, cells.start - previous);
        widest.reach = most(widest.reach, cells.end - cells.start);
        if (spans)
            spans[i] =
                backward ? cells_inside(cells, m, 1) : cells_inside(cells, n, step_of(layer, axis));
    }
    return widest;
}

/* No window holds two inputs that are this far apart. */
static ptrdiff_t mark_period(const cfund_resampling *layer, int axis) {
    const cell_window first = window_of(layer, axis, 0);
    return least(first.end - first.start + (layer->windows == CFUND_ADAPTIVE), layer->input[axis]);
}

/* A mark is an input's place within a tiling by periods. One more, negative, is for no input. */
static void fill_marks(cfund_dtype dtype, const cfund_resampling *layer, int axis, void *marks) {
    const ptrdiff_t n = layer->input[axis], period = mark_period(layer, axis);
    double unit = 1;
    for (int later = axis + 1; later < 3; later++) unit *= (double)mark_period(layer, later);
    for (ptrdiff_t i = 0, place = 0; i < n; i++, place = place + 1 < period ? place + 1 : 0)
        put_real(dtype, marks, i, unit * (double)place);
    put_real(dtype, marks, n, -1e30);
}

static void fill_weights(cfund_dtype dtype, const cfund_resampling *layer, int axis,
                         void *weights) {
    for (ptrdiff_t i = 0; i < layer->output[axis]; i++)
        put_real(dtype, weights, i, window_weight(layer, axis, window_of(layer, axis, i)));
}

static int in_range(ptrdiff_t value, ptrdiff_t lowest) {
    return value >= lowest && value <= AXIS_LIMIT;
}

static ptrdiff_t cells_from(const ptrdiff_t *shape, int axis) {
    return axis == 3 ? 1 : capped_product(shape[axis], cells_from(shape, axis + 1));
}

static cfund_status check_layer(const cfund_context *context, cfund_dtype dtype,
                                const cfund_resampling *layer) {
    if (!context || !layer || (unsigned)layer->windows > CFUND_NEAREST_EXACT)
        return CFUND_BAD_ARGUMENT;
    for (int axis = 0; axis < 3; axis++) {
        if (!in_range(layer->input[axis], 1) || !in_range(layer->output[axis], 1))
            return CFUND_BAD_SHAPE;
        if (layer->windows != CFUND_SLIDING) continue;
        if (!in_range(layer->kernel[axis], 1) || !in_range(layer->stride[axis], 1) ||
            !in_range(layer->padding[axis], 0) || !in_range(layer->dilation[axis], 1) ||
            (!layer->maximum && layer->dilation[axis] > 1))
            return CFUND_BAD_ARGUMENT;
        if (window_of(layer, axis, 0).end <= 0 ||
            window_of(layer, axis, layer->output[axis] - 1).start >= layer->input[axis])
            return CFUND_BAD_SHAPE;
    }
    if (layer->relu && !layer->maximum) return CFUND_BAD_ARGUMENT;
    const ptrdiff_t cells = most(cells_from(layer->input, 0), cells_from(layer->output, 0));
    return check_layout(dtype, (cfund_layout){layer->samples, layer->channels, cells, 0});
}

/* The outputs along a row whose windows hold no padding. */
static cell_span whole_windows(const cfund_resampling *layer) {
    const ptrdiff_t stride = layer->stride[2], first = ceil_div(layer->padding[2], stride);
    const ptrdiff_t room = layer->input[2] - sliding_window(layer, 2, first).end;
    return (cell_span){first, room < 0 ? 0 : least(room / stride + 1, layer->output[2] - first)};
}

/* Do windows of a row fill vectors better than channels do? Both passes must agree, since the
 * two kernels write their winners differently. */
static int suits_rows(const cfund_resampling *layer, int lanes) {
    return layer->windows == CFUND_SLIDING && (!layer->channels_last || layer->channels == 1) &&
           layer->samples * layer->channels < lanes && layer->kernel[2] <= GATHER_DEPTH &&
           (layer->maximum || layer->kernel[0] * layer->kernel[1] <= GATHER_DEPTH) &&
           layer->stride[2] <= GATHER_DEPTH && whole_windows(layer).count >= 2 * lanes;
}

/* Upsampling by powers of two, where float32 picks cells exactly, is the gradient of a pooled sum.
 * Returns that pooling if there is one, and otherwise the layer. */
static cfund_resampling pooling_behind(const cfund_resampling *layer) {
    cfund_resampling sum = *layer;
    if (layer->windows < CFUND_NEAREST || layer->maximum || layer->divisor != 0) return *layer;
    sum.windows = CFUND_SLIDING;
    sum.divisor = 1;
    for (int axis = 0; axis < 3; axis++) {
        const ptrdiff_t n = layer->input[axis], m = layer->output[axis], factor = m / n;
        if (m != factor * n || (factor & (factor - 1)) || m > 1 << 22 ||
            (layer->scale[axis] > 0 && layer->scale[axis] != 1 / (double)factor))
            return *layer;
        sum.input[axis] = m;
        sum.output[axis] = n;
        sum.kernel[axis] = sum.stride[axis] = factor;
        sum.padding[axis] = 0;
        sum.dilation[axis] = 1;
    }
    return sum;
}

typedef struct {
    gather_job job;
    cfund_resampling layer; /* and the pass of it that gives the result */
    int backward;
    int workers, whole_planes, by_rows;
    ptrdiff_t spans[3], values[3], stages; /* offsets in the workspace */
} resample_plan;

static void plan_rows(resample_plan *plan) {
    const cfund_resampling *layer = &plan->layer;
    gather_job *job = &plan->job;
    job->regular = whole_windows(layer);
    if (plan->backward) { /* The inputs between the windows on either side of those. */
        const ptrdiff_t after = job->regular.first + job->regular.count;
        const ptrdiff_t first = most(sliding_window(layer, 2, job->regular.first - 1).end, 0);
        const ptrdiff_t end = least(sliding_window(layer, 2, after).start, layer->input[2]);
        job->regular = (cell_span){first, end - first};
    }
    job->bands = ceil_div(job->to[2], 2 * LAYER_CHUNK);
    job->band = ceil_div(job->to[2], job->bands);
    job->width = ceil_div(LAYER_CHUNK, job->band);
}

/* Fills all of the job but its pointers and mode. */
static resample_plan make_plan(const cfund_context *context, cfund_dtype dtype,
                               const cfund_resampling *layer, int backward) {
    const ptrdiff_t item = dtype_bytes(dtype);
    resample_plan plan = {.job = {.relu = layer->relu, .planes = layer->samples * layer->channels}};
    gather_job *job = &plan.job;
    const cfund_resampling pooling = pooling_behind(layer);
    plan.by_rows = suits_rows(&pooling, context->kernels[dtype]->lanes);
    plan.layer = plan.by_rows ? pooling : *layer;
    if (plan.layer.windows != layer->windows) backward = !backward;
    plan.backward = backward;
    layer = &plan.layer;
    for (int axis = 0; axis < 3; axis++) {
        job->from[axis] = backward ? layer->output[axis] : layer->input[axis];
        job->to[axis] = backward ? layer->input[axis] : layer->output[axis];
        job->step[axis] = backward ? 1 : step_of(layer, axis);
        if (plan.by_rows && axis == 2) break;
        plan.spans[axis] = reserve(&plan.stages, job->to[axis], sizeof(cell_span));
        plan.values[axis] = reserve(&plan.stages, most(job->from[axis], job->to[axis]) + 1, item);
    }
    const ptrdiff_t sources = cells_from(job->from, 0), targets = cells_from(job->to, 0);
    plan.workers = workers_for(context, (layer->channels_last ? 1 : 2) * STREAM_CYCLES *
                                            (double)job->planes * (double)(sources + targets));
    if (plan.by_rows) {
        plan_rows(&plan);
        return plan;
    }
    plan.whole_planes = !layer->channels_last && !layer->maximum && layer->divisor == 0 &&
                        layer->windows == CFUND_ADAPTIVE && cells_from(layer->output, 0) == 1;
    const int staged = !layer->channels_last && !plan.whole_planes && job->planes > 1;

    job->is_slow = layer->windows == CFUND_SLIDING && cells_from(layer->kernel, 0) > LAYER_CHUNK;
    while (job->axis < 2 && job->from[job->axis] == 1 && job->to[job->axis] == 1) job->axis++;
    const ptrdiff_t length = job->to[job->axis];
    job->width = staged ? least(job->planes, 2 * context->kernels[dtype]->lanes) : layer->channels;
    const ptrdiff_t slab = most(job->width, 1) * ceil_div(most(sources, targets), length);
    job->band = least(ceil_div((staged ? 8 : 2) * LAYER_CHUNK, slab), length);
    if (staged) {
        /* Bands that are long against a window transpose few cells twice. */
        const footprint reads = trace_axis(layer, job->axis, backward, NULL);
        job->band = least(most(job->band, 3 * (reads.reach / reads.pace - 1)), length);
        const ptrdiff_t rows =
            least((job->band - 1) * reads.pace + reads.reach, job->from[job->axis]);
        reserve(&job->stage_bytes, rows * cells_from(job->from, job->axis + 1) * job->width, item);
        job->staged_target =
            reserve(&job->stage_bytes, job->band * (targets / length) * job->width, item);
        reserve(&job->stage_bytes, least(job->stage_bytes, STAGE_GAP), 1);
    }
    job->bands = ceil_div(length, job->band);
    return plan;
}

cfund_status cfund_resample_workspace(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_resampling *layer, int backward,
                                      ptrdiff_t *bytes) {
    const cfund_status status = bytes ? check_layer(context, dtype, layer) : CFUND_BAD_ARGUMENT;
    if (status != CFUND_OK) return status;
    const resample_plan plan = make_plan(context, dtype, layer, backward);
    *bytes = plan.stages;
    reserve(bytes, plan.workers, plan.job.stage_bytes);
    return *bytes < CFUND_SIZE_LIMIT ? CFUND_OK : CFUND_TOO_LARGE;
}

static cfund_status gather(const cfund_context *context, cfund_dtype dtype,
                           const cfund_resampling *layer, int backward, const void *source,
                           void *target, void *winners, char *workspace, ptrdiff_t bytes) {
    const cfund_status status = check_layer(context, dtype, layer);
    if (status != CFUND_OK || layer->samples == 0 || layer->channels == 0) return status;
    if (!source || !target || (backward && layer->maximum && !winners)) return CFUND_BAD_ARGUMENT;
    if (layer->maximum && winners && dtype == CFUND_FLOAT32 &&
        mark_period(layer, 0) * mark_period(layer, 1) * mark_period(layer, 2) > 1 << 24)
        return CFUND_BAD_SHAPE;

    resample_plan plan = make_plan(context, dtype, layer, backward);
    gather_job *job = &plan.job;
    if (!workspace || !is_aligned(workspace) || bytes < plan.stages + job->stage_bytes)
        return CFUND_SMALL_WORKSPACE;
    job->layer = layer = &plan.layer;
    backward = plan.backward;
    job->source = source;
    job->target = target;
    job->winners = winners;
    if (layer->maximum)
        job->mode = backward ? GATHER_ROUTE : winners ? GATHER_WINNER : GATHER_MAX;
    else
        job->mode = backward ? GATHER_SHARE : GATHER_MEAN;

    const struct layer_kernels *kernels = layer_kernels(context, dtype);
    if (plan.whole_planes) {
        job->band = ceil_div(LAYER_CHUNK, cells_from(layer->input, 0));
        return run_layer(context, dtype, plan.workers, ceil_div(job->planes, job->band),
                         kernels->plane_mean, job);
    }
    for (int axis = 0; axis < 3 - plan.by_rows; axis++) {
        cell_span *spans = (cell_span *)(workspace + plan.spans[axis]);
        trace_axis(layer, axis, backward, spans);
        if (!layer->maximum)
            fill_weights(dtype, layer, axis, workspace + plan.values[axis]);
        else if (winners)
            fill_marks(dtype, layer, axis, workspace + plan.values[axis]);
        job->spans[axis] = spans;
        job->values[axis] = workspace + plan.values[axis];
    }
    if (plan.by_rows) {
        const ptrdiff_t groups = ceil_div(job->planes * job->to[0] * job->to[1], job->width);
        return run_layer(context, dtype, plan.workers, groups * job->bands, kernels->pool_rows,
                         job);
    }
    if (job->stage_bytes) {
        job->stages = workspace + plan.stages;
        plan.workers = (int)least(plan.workers, (bytes - plan.stages) / job->stage_bytes);
    }
    return run_layer(context, dtype, plan.workers, ceil_div(job->planes, job->width) * job->bands,
                     kernels->gather, job);
}

cfund_status cfund_resample(const cfund_context *context, cfund_dtype dtype,
                            const cfund_resampling *layer, const void *x, void *y, void *winners,
                            void *workspace, ptrdiff_t bytes) {
    return gather(context, dtype, layer, 0, x, y, winners, workspace, bytes);
}

cfund_status cfund_resample_backward(const cfund_context *context, cfund_dtype dtype,
                                     const cfund_resampling *layer, const void *dy,
                                     const void *winners, void *dx, void *workspace,
                                     ptrdiff_t bytes) {
    return gather(context, dtype, layer, 1, dy, dx, (void *)winners, workspace, bytes);
}
