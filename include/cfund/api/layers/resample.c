/* Pooling and upsampling: turns a layer's windows into the tables of a gather. */
#include <stdlib.h>

#include "cfund/api/windows.h"

/* Cells along an axis are fewer, so that products of two such numbers cannot overflow. */
#define AXIS_LIMIT (PTRDIFF_MAX > INT32_MAX ? (ptrdiff_t)INT32_MAX : (ptrdiff_t)INT16_MAX)
/* A CPU prefetches this many bytes past the end of a transpose, which must not be another stage. */
#define STAGE_GAP 65536

/* A plan keeps tables of up to this size. Each run makes larger ones. */
#define KEPT_TABLE_BYTES 16384

static int is_linear(const cfund_resampling *layer) {
    return layer->windows == CFUND_LINEAR || layer->windows == CFUND_LINEAR_CORNERS;
}

/* Where output i lies among the inputs of linear windows. */
static double place_of(const cfund_resampling *layer, int axis, ptrdiff_t i) {
    const double n = (double)layer->input[axis], m = (double)layer->output[axis];
    const double scale = layer->scale[axis] > 0 ? layer->scale[axis] : n / m;
    const double place = layer->windows == CFUND_LINEAR ? ((double)i + 0.5) * scale - 0.5
                                                        : (double)i * ((n - 1) / fmax(m - 1, 1));
    return fmin(fmax(place, 0), n - 1);
}

static cell_window window_of(const cfund_resampling *layer, int axis, ptrdiff_t i) {
    const ptrdiff_t n = layer->input[axis], m = layer->output[axis];
    if (layer->windows == CFUND_SLIDING) return sliding_window(layer, axis, i);
    if (layer->windows == CFUND_ADAPTIVE) return (cell_window){i * n / m, ceil_div((i + 1) * n, m)};
    if (is_linear(layer)) { /* A cell of weight zero is left out, since it may be infinite. */
        const double place = place_of(layer, axis, i);
        return (cell_window){(ptrdiff_t)place, (ptrdiff_t)ceil(place) + 1};
    }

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

/* The first output whose window ends after this input. */
static ptrdiff_t first_to_reach(const cfund_resampling *layer, int axis, ptrdiff_t input) {
    ptrdiff_t low = 0, high = layer->output[axis];
    while (low < high) {
        const ptrdiff_t middle = low + (high - low) / 2;
        if (window_of(layer, axis, middle).end <= input)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* One of `count` equal parts of some tables. */
typedef struct {
    ptrdiff_t index, count;
} table_part;

static const table_part WHOLE_TABLES = {0, 1};

static cell_window cells_of(table_part part, ptrdiff_t cells) {
    const ptrdiff_t each = ceil_div(cells, part.count);
    return (cell_window){least(each * part.index, cells), least(each * (part.index + 1), cells)};
}

/* Finds the source cells of each target cell, and writes them to `spans` unless that is NULL.
 * Going backward, they are the outputs whose window lies around an input. */
static footprint trace_axis(const cfund_resampling *layer, int axis, int backward, table_part part,
                            cell_span *spans) {
    const ptrdiff_t n = layer->input[axis], m = layer->output[axis];
    footprint widest = {1, 1};
    const cell_window targets = cells_of(part, backward ? n : m);
    const ptrdiff_t first = backward ? first_to_reach(layer, axis, targets.start) : 0;
    cell_window cells = {first, first};
    for (ptrdiff_t i = targets.start; i < targets.end; i++) {
        const ptrdiff_t previous = cells.start;
        if (backward) {
            while (cells.start < m && window_of(layer, axis, cells.start).end <= i) cells.start++;
            while (cells.end < m && window_of(layer, axis, cells.end).start <= i) cells.end++;
        } else {
            cells = window_of(layer, axis, i);
        }
        if (i > targets.start) widest.pace = most(widest.pace, cells.start - previous);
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
static void fill_marks(cfund_dtype dtype, const cfund_resampling *layer, int axis, table_part part,
                       void *marks) {
    const ptrdiff_t n = layer->input[axis], period = mark_period(layer, axis);
    double unit = 1;
    for (int later = axis + 1; later < 3; later++) unit *= (double)mark_period(layer, later);
    const cell_window inputs = cells_of(part, n);
    for (ptrdiff_t i = inputs.start, place = i % period; i < inputs.end;
         i++, place = place + 1 < period ? place + 1 : 0)
        put_real(dtype, marks, i, unit * (double)place);
    if (part.index == 0) put_real(dtype, marks, n, -1e30);
}

static void fill_weights(cfund_dtype dtype, const cfund_resampling *layer, int axis,
                         table_part part, void *weights) {
    const cell_window outputs = cells_of(part, layer->output[axis]);
    for (ptrdiff_t i = outputs.start; i < outputs.end; i++)
        put_real(dtype, weights, i, window_weight(layer, axis, window_of(layer, axis, i)));
}

/* Each target's weights, `reach` apart, for the cells of its span. */
static void fill_linear_weights(cfund_dtype dtype, const cfund_resampling *layer, int axis,
                                int backward, const cell_span *spans, ptrdiff_t reach,
                                table_part part, void *weights) {
    const cell_window targets = cells_of(part, (backward ? layer->input : layer->output)[axis]);
    for (ptrdiff_t i = targets.start; i < targets.end; i++)
        for (ptrdiff_t k = 0; k < spans[i].count; k++) {
            const ptrdiff_t input = backward ? i : spans[i].first + k,
                            output = backward ? spans[i].first + k : i;
            put_real(dtype, weights, i * reach + k,
                     1 - fabs(place_of(layer, axis, output) - (double)input));
        }
}

static int in_range(ptrdiff_t value, ptrdiff_t lowest) {
    return value >= lowest && value <= AXIS_LIMIT;
}

static ptrdiff_t cells_from(const ptrdiff_t *shape, int axis) {
    return axis == 3 ? 1 : capped_product(shape[axis], cells_from(shape, axis + 1));
}

static int is_nearest(cfund_windows windows) {
    return windows == CFUND_NEAREST || windows == CFUND_NEAREST_EXACT;
}

static cfund_status check_layer(cfund_dtype dtype, const cfund_resampling *layer) {
    if (layer->windows != CFUND_SLIDING && layer->windows != CFUND_ADAPTIVE &&
        !is_nearest(layer->windows) && !is_linear(layer))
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
    if (is_linear(layer) && (layer->maximum || layer->divisor != 0)) return CFUND_BAD_ARGUMENT;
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

/* Whether kernels/layers/enlarge.h serves. Spreading a source row out is slow, so it must give
 * several target rows, unless the planes are too few to fill a vector. */
static int enlarges_planes(const cfund_resampling *layer, int backward, int lanes) {
    const ptrdiff_t fewest_rows = layer->samples * layer->channels < lanes ? 1 : 4;
    return is_linear(layer) && !backward && (!layer->channels_last || layer->channels == 1) &&
           layer->input[0] == 1 && layer->output[0] == 1 && layer->output[2] >= 2 * lanes &&
           layer->output[1] / fewest_rows >= layer->input[1] && layer->output[1] > 1;
}

/* The kernels are quickest along the last axis, so trailing axes of one cell go to the front. */
static cfund_resampling with_long_rows(cfund_resampling layer) {
    ptrdiff_t *const sizes[] = {layer.input,  layer.output,  layer.kernel,
                                layer.stride, layer.padding, layer.dilation};
    for (int turns = 0; turns < 2 && layer.input[2] == 1 && layer.output[2] == 1; turns++) {
        if (layer.windows != CFUND_SLIDING || layer.kernel[2] > 1) break;
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
            const ptrdiff_t last = sizes[i][2];
            sizes[i][2] = sizes[i][1], sizes[i][1] = sizes[i][0], sizes[i][0] = last;
        }
    }
    return layer;
}

/* Upsampling by powers of two, where float32 picks cells exactly, is the gradient of a pooled sum.
 * Returns that pooling if there is one, and otherwise the layer. */
static cfund_resampling pooling_behind(const cfund_resampling *layer) {
    cfund_resampling sum = *layer;
    if (!is_nearest(layer->windows) || layer->maximum || layer->divisor != 0) return *layer;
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
    cfund_plan header;
    cfund_dtype dtype;
    gather_job job;
    cfund_resampling layer; /* and the pass of it that gives the result */
    int backward;
    int whole_planes, by_rows, enlarges;
    ptrdiff_t spans[3], values[3], table_bytes; /* offsets among the tables, and their size */
    char *tables;                               /* or NULL, if they lie in the workspace */
    ptrdiff_t stages;                           /* an offset in the workspace */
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

/* Windows that overlap read each cell many times, and few channels still take a whole vector. */
static double reading_cycles(const cfund_resampling *layer, int by_rows, int lanes) {
    if (layer->windows != CFUND_SLIDING) return 0;
    const double vectors = layer->channels_last && !by_rows
                               ? (double)(layer->samples * ceil_div(layer->channels, lanes))
                               : (double)(layer->samples * layer->channels) / lanes;
    return vectors * (double)cells_from(layer->output, 0) * (double)cells_from(layer->kernel, 0);
}

/* Fills all of the job but its pointers and mode. */
static void plan_gather(resample_plan *plan, const cfund_resample_spec *spec) {
    const cfund_resampling turned = with_long_rows(spec->layer), *layer = &turned;
    int backward = spec->backward;
    const ptrdiff_t item = dtype_bytes(plan->dtype);
    const int lanes = plan->header.context.kernels[plan->dtype]->lanes;
    gather_job *job = &plan->job;
    job->relu = layer->relu;
    job->planes = layer->samples * layer->channels;
    const cfund_resampling pooling = pooling_behind(layer);
    const int has_gaps = most(spec->x_pitch, spec->y_pitch) > layer->channels;
    plan->by_rows = suits_rows(&pooling, lanes);
    plan->layer = plan->by_rows ? pooling : *layer;
    if (plan->layer.windows != layer->windows) backward = !backward;
    plan->backward = backward;
    layer = &plan->layer;
    for (int axis = 0; axis < 3; axis++) {
        job->from[axis] = backward ? layer->output[axis] : layer->input[axis];
        job->to[axis] = backward ? layer->input[axis] : layer->output[axis];
        job->step[axis] = backward ? 1 : step_of(layer, axis);
        if (plan->by_rows && axis == 2) break;
        if (is_linear(layer))
            job->own_weights[axis] =
                backward ? trace_axis(layer, axis, 1, WHOLE_TABLES, NULL).reach : 2;
        const ptrdiff_t values =
            most(most(job->from[axis], job->to[axis]) + 1, job->to[axis] * job->own_weights[axis]);
        plan->spans[axis] = reserve(&plan->table_bytes, job->to[axis], sizeof(cell_span));
        plan->values[axis] = reserve(&plan->table_bytes, values, item);
    }
    const ptrdiff_t sources = cells_from(job->from, 0), targets = cells_from(job->to, 0);
    const double moving = (layer->channels_last ? 1 : 2) * STREAM_CYCLES * (double)job->planes *
                          (double)(sources + targets);
    choose_workers(&plan->header, fmax(moving, reading_cycles(layer, plan->by_rows, lanes)));
    if (plan->by_rows) {
        plan_rows(plan);
        return;
    }
    if ((plan->enlarges = enlarges_planes(layer, backward, lanes))) {
        job->width = 1;
        job->band = least(ceil_div(4 * LAYER_CHUNK, job->to[2]), job->to[1]);
        job->bands = ceil_div(job->to[1], job->band);
        return;
    }
    plan->whole_planes = !layer->channels_last && !layer->maximum && layer->divisor == 0 &&
                         layer->windows == CFUND_ADAPTIVE && cells_from(layer->output, 0) == 1;
    const int staged = !layer->channels_last && !plan->whole_planes && job->planes > 1;

    job->is_slow = layer->windows == CFUND_SLIDING && cells_from(layer->kernel, 0) > LAYER_CHUNK;
    while (job->axis < 2 && job->from[job->axis] == 1 && job->to[job->axis] == 1) job->axis++;
    const ptrdiff_t length = job->to[job->axis];
    job->width = staged ? least(job->planes, 2 * lanes) : layer->channels;
    job->source_pitch =
        has_gaps ? most(backward ? spec->y_pitch : spec->x_pitch, job->width) : job->width;
    job->target_pitch =
        has_gaps ? most(backward ? spec->x_pitch : spec->y_pitch, job->width) : job->width;
    const ptrdiff_t slab = most(job->width, 1) * ceil_div(most(sources, targets), length);
    job->band = least(ceil_div((staged ? 8 : 2) * LAYER_CHUNK, slab), length);
    const ptrdiff_t images = most(job->planes / most(job->width, 1), 1);
    job->band = least(job->band, ceil_div(length, ceil_div(plan->header.info.workers, images)));
    if (staged) {
        /* Bands that are long against a window transpose few cells twice. */
        const footprint reads = trace_axis(layer, job->axis, backward, WHOLE_TABLES, NULL);
        job->band = least(most(job->band, 3 * (reads.reach / reads.pace - 1)), length);
        const ptrdiff_t rows =
            least((job->band - 1) * reads.pace + reads.reach, job->from[job->axis]);
        reserve(&job->stage_bytes, rows * cells_from(job->from, job->axis + 1) * job->width, item);
        job->staged_target =
            reserve(&job->stage_bytes, job->band * (targets / length) * job->width, item);
        reserve(&job->stage_bytes, least(job->stage_bytes, STAGE_GAP), 1);
    }
    job->bands = ceil_div(length, job->band);
}

static void fill_tables(const resample_plan *plan, table_part part, char *tables) {
    const cfund_resampling *layer = &plan->layer;
    for (int axis = 0; axis < 3 - plan->by_rows; axis++) {
        cell_span *spans = (cell_span *)(tables + plan->spans[axis]);
        void *values = tables + plan->values[axis];
        trace_axis(layer, axis, plan->backward, part, spans);
        if (is_linear(layer))
            fill_linear_weights(plan->dtype, layer, axis, plan->backward, spans,
                                plan->job.own_weights[axis], part, values);
        else if (layer->maximum)
            fill_marks(plan->dtype, layer, axis, part, values);
        else
            fill_weights(plan->dtype, layer, axis, part, values);
    }
}

typedef struct {
    const resample_plan *plan;
    char *tables;
} tables_job;

static void tables_task(void *argument, ptrdiff_t task, int worker) {
    const tables_job *job = argument;
    (void)worker;
    fill_tables(job->plan, (table_part){task, job->plan->header.info.workers}, job->tables);
}

static void release_tables(cfund_plan *plan) { free(((resample_plan *)plan)->tables); }

static cfund_status run_gather(const cfund_plan *header, void *const *arrays, char *workspace,
                               ptrdiff_t bytes) {
    const resample_plan *plan = (const resample_plan *)header;
    const cfund_resampling *layer = &plan->layer;
    const cfund_dtype dtype = plan->dtype;
    gather_job job = plan->job;
    (void)bytes;
    job.layer = layer;
    job.source = arrays[0];
    job.winners = arrays[1];
    job.target = arrays[2];
    if (job.planes == 0) return CFUND_OK;
    if (layer->maximum && job.winners && dtype == CFUND_FLOAT32 &&
        mark_period(layer, 0) * mark_period(layer, 1) * mark_period(layer, 2) > 1 << 24)
        return CFUND_BAD_SHAPE;
    if (layer->maximum)
        job.mode = plan->backward ? GATHER_ROUTE : job.winners ? GATHER_WINNER : GATHER_MAX;
    else
        job.mode = plan->backward || is_linear(layer) ? GATHER_SHARE : GATHER_MEAN;

    const struct layer_kernels *kernels = layer_kernels(&header->context, dtype);
    if (plan->whole_planes) {
        job.band = ceil_div(LAYER_CHUNK, cells_from(layer->input, 0));
        run_on_workers(header, ceil_div(job.planes, job.band), kernels->plane_mean, &job);
        return CFUND_OK;
    }
    char *tables = plan->tables ? plan->tables : workspace;
    if (!plan->tables)
        run_on_workers(header, header->info.workers, tables_task, &(tables_job){plan, tables});
    for (int axis = 0; axis < 3 - plan->by_rows; axis++) {
        job.spans[axis] = (cell_span *)(tables + plan->spans[axis]);
        job.values[axis] = tables + plan->values[axis];
    }
    if (job.stage_bytes) job.stages = workspace + plan->stages;
    const ptrdiff_t lines = job.planes * (plan->by_rows ? job.to[0] * job.to[1] : 1);
    cfund_task *const task = plan->by_rows    ? kernels->pool_rows
                             : plan->enlarges ? kernels->enlarge
                                              : kernels->gather;
    run_on_workers(header, ceil_div(lines, job.width) * job.bands, task, &job);
    return CFUND_OK;
}

cfund_status cfund_plan_resample(const cfund_context *context, const cfund_resample_spec *spec,
                                 cfund_plan **plan) {
    if (!can_plan(context, spec, plan)) return CFUND_BAD_ARGUMENT;
    const cfund_resampling *layer = &spec->layer;
    const cfund_status status = check_layer(spec->dtype, layer);
    if (status != CFUND_OK) return status;
    if (!is_pitch(spec->x_pitch, layer->channels, layer->channels_last) ||
        !is_pitch(spec->y_pitch, layer->channels, layer->channels_last))
        return CFUND_BAD_SHAPE;
    resample_plan *made = cfund_plan_begin(
        context, sizeof *made, 3, spec->backward ? "resample backward" : "resample", run_gather);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    made->dtype = spec->dtype;
    plan_gather(made, spec);
    if (made->table_bytes <= KEPT_TABLE_BYTES &&
        (made->tables = malloc((size_t)made->table_bytes))) {
        header->release = release_tables;
        fill_tables(made, WHOLE_TABLES, made->tables);
    }
    made->stages = made->tables ? 0 : made->table_bytes;
    header->info.algorithm = made->by_rows || made->enlarges ? "rows"
                             : made->whole_planes            ? "planes"
                                                             : "gather";
    header->info.workspace_bytes = made->stages;
    reserve(&header->info.workspace_bytes, header->info.workers, made->job.stage_bytes);

    const ptrdiff_t x = capped_product(made->job.planes, cells_from(layer->input, 0));
    const ptrdiff_t y = capped_product(made->job.planes, cells_from(layer->output, 0));
    const cfund_layout x_layout = {layer->samples, layer->channels, cells_from(layer->input, 0), 0};
    const cfund_layout y_layout = {layer->samples, layer->channels, cells_from(layer->output, 0),
                                   0};
    const cfund_elements elements = reals(spec->dtype);
    header->info.flops = layer->windows == CFUND_SLIDING
                             ? (double)y * (double)cells_from(layer->kernel, 0)
                             : (double)most(x, y);
    if (spec->backward) {
        add_pitched(header, "dy", spec->dtype, y_layout, spec->y_pitch, ARRAY_READ);
        add_array(header, "winners", elements, y, layer->maximum ? ARRAY_READ : ARRAY_OPTIONAL);
        add_pitched(header, "dx", spec->dtype, x_layout, spec->x_pitch, ARRAY_WRITTEN);
    } else {
        add_pitched(header, "x", spec->dtype, x_layout, spec->x_pitch, ARRAY_READ);
        add_array(header, "winners", elements, y, ARRAY_WRITTEN | ARRAY_OPTIONAL);
        add_pitched(header, "y", spec->dtype, y_layout, spec->y_pitch, ARRAY_WRITTEN);
    }
    return cfund_plan_finish(header, plan);
}
