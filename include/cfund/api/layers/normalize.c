/* Batch and layer normalisation. Kernels sweep the data; what is per channel is here, in double. */
#include "cfund/api/layers.h"

/* The rows that share a set of partial sums: enough that adding the sets costs little. */
static ptrdiff_t part_rows(ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t fewest) {
    const ptrdiff_t enough = most(fewest, ceil_div(2 * LAYER_CHUNK, most(columns, 1)));
    return ceil_div(most(rows, 1), most(least(rows / enough, 64), 1));
}

/* Leaves the total of `parts` sets of sums in the first. */
static void add_parts(double *sums, ptrdiff_t parts, ptrdiff_t count) {
    for (ptrdiff_t part = 1; part < parts; part++)
        for (ptrdiff_t i = 0; i < count; i++) sums[i] += sums[part * count + i];
}

/* ---- Batch normalisation ---- */

/* Splits the batch into tasks. The workspace holds the terms, and then the sums at *sums_at. */
static ptrdiff_t plan_batch(cfund_dtype dtype, cfund_layout layout, batch_norm_job *job,
                            ptrdiff_t *sums_at) {
    const ptrdiff_t rows = capped_product(layout.samples, layout.positions);
    layout.channels_last = layout.channels_last || layout.positions == 1;
    job->layout = layout;
    job->part = part_rows(rows, layout.channels, layout.channels_last ? 128 : 1024);
    if (!layout.channels_last && job->part > layout.positions)
        job->part = round_up(job->part, most(layout.positions, 1));
    job->parts = most(ceil_div(rows, job->part), 1);
    job->group = round_up(ceil_div(most(layout.channels, 1), ceil_div(16, job->parts)),
                          layout.channels_last ? 256 : 1);
    job->groups = ceil_div(layout.channels, job->group);

    ptrdiff_t bytes = 0;
    reserve(&bytes, NORM_TERMS * layout.channels, dtype_bytes(dtype));
    *sums_at = reserve(&bytes, job->parts * 2 * layout.channels, sizeof(double));
    return bytes;
}

cfund_status cfund_batch_norm_workspace(cfund_dtype dtype, cfund_layout layout, ptrdiff_t *bytes) {
    const cfund_status status = bytes ? check_layout(dtype, layout) : CFUND_BAD_ARGUMENT;
    if (status != CFUND_OK) return status;
    batch_norm_job job;
    ptrdiff_t sums_at;
    *bytes = plan_batch(dtype, layout, &job, &sums_at);
    return *bytes < CFUND_SIZE_LIMIT ? CFUND_OK : CFUND_TOO_LARGE;
}

/* Checks the arguments, completes the job, and counts the values that each channel has. */
static cfund_status start_batch(const cfund_context *context, cfund_dtype dtype,
                                const cfund_batch_norm *layer, char *workspace, ptrdiff_t bytes,
                                batch_norm_job *job, double *count) {
    if (!context || !layer || !layer->mean || !layer->variance || !job->x)
        return CFUND_BAD_ARGUMENT;
    const cfund_layout layout = layer->layout;
    const cfund_status status = check_layout(dtype, layout);
    if (status != CFUND_OK) return status;
    ptrdiff_t sums_at;
    if (bytes < plan_batch(dtype, layout, job, &sums_at) || !workspace || !is_aligned(workspace))
        return CFUND_SMALL_WORKSPACE;
    job->terms = workspace;
    job->sums = (double *)(workspace + sums_at);
    job->lengths = layer->lengths;
    job->relu = layer->relu;

    *count = layer->lengths ? 0 : (double)layout.samples * (double)layout.positions;
    for (ptrdiff_t i = 0; layer->lengths && i < layout.samples; i++) {
        if (layer->lengths[i] < 0 || layer->lengths[i] > layout.positions) return CFUND_BAD_SHAPE;
        *count += (double)layer->lengths[i];
    }
    *count = fmax(*count, 1); /* An empty batch has sums of zero. */
    if (job->layout.channels_last && !layer->lengths && layout.channels > 0)
        job->layout = (cfund_layout){1, layout.channels, layout.samples * layout.positions, 1};
    return CFUND_OK;
}

static void sweep(const cfund_context *context, cfund_dtype dtype, batch_norm_job *job,
                  norm_pass pass) {
    job->pass = pass;
    run_layer(context, dtype,
              workers_for(context, STREAM_CYCLES * (double)layout_size(job->layout)),
              job->parts * job->groups, layer_kernels(context, dtype)->batch_norm, job);
    if (pass <= NORM_GRADIENTS) add_parts(job->sums, job->parts, 2 * job->layout.channels);
}

/* One sweep serves most data. Channels that are done keep their terms, and so their results. */
static void measure(const cfund_context *context, cfund_dtype dtype, const cfund_batch_norm *layer,
                    batch_norm_job *job, double count) {
    const ptrdiff_t channels = layer->layout.channels;
    for (ptrdiff_t c = 0; c < channels; c++) {
        put_real(dtype, job->terms, NORM_UNIT * channels + c, 1);
        put_real(dtype, job->terms, NORM_PIVOT * channels + c, 0);
    }
    for (int attempt = 0, accurate = 0; attempt < NORM_ATTEMPTS && !accurate; attempt++) {
        sweep(context, dtype, job, NORM_MOMENTS);
        accurate = 1;
        for (ptrdiff_t c = 0; c < channels; c++) {
            norm_moments m = {get_real(dtype, job->terms, NORM_UNIT * channels + c),
                              get_real(dtype, job->terms, NORM_PIVOT * channels + c), 0, 0};
            accurate &= refine_moments(&m, dtype, layer->eps, job->sums[c] / count,
                                       job->sums[channels + c] / count);
            put_real(dtype, job->terms, NORM_UNIT * channels + c, m.unit);
            put_real(dtype, job->terms, NORM_PIVOT * channels + c, m.pivot);
            const double size = 1 / m.unit, variance = m.variance * size * size;
            layer->mean[c] = (m.pivot + m.rest) * size;
            /* An infinite variance would pass for a result, by making every output the bias. */
            layer->variance[c] = variance <= DBL_MAX ? variance : NAN;
        }
    }
}

/* A channel's statistics as the kernels take them. The pivot is the mean, rounded. */
static norm_moments moments_of(cfund_dtype dtype, const cfund_batch_norm *layer, ptrdiff_t c) {
    const double mean = layer->mean[c], variance = layer->variance[c];
    const double unit = norm_unit(dtype, mean * mean + variance + layer->eps);
    const double pivot = dtype == CFUND_FLOAT32 ? (float)(mean * unit) : mean * unit;
    return (norm_moments){unit, pivot, mean * unit - pivot, variance * unit * unit};
}

static void set_output_terms(cfund_dtype dtype, const cfund_batch_norm *layer, void *terms) {
    const ptrdiff_t channels = layer->layout.channels;
    for (ptrdiff_t c = 0; c < channels; c++) {
        const norm_moments m = moments_of(dtype, layer, c);
        const double weight = layer->weight ? get_real(dtype, layer->weight, c) : 1;
        const double bias = layer->bias ? get_real(dtype, layer->bias, c) : 0;
        const double scale = weight * inverse_deviation(m, layer->eps);
        put_real(dtype, terms, NORM_UNIT * channels + c, m.unit);
        put_real(dtype, terms, NORM_PIVOT * channels + c, m.pivot);
        put_real(dtype, terms, NORM_SCALE * channels + c, scale);
        put_real(dtype, terms, NORM_SHIFT * channels + c, bias - m.rest * scale);
    }
}

cfund_status cfund_batch_norm_forward(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_batch_norm *layer, const void *x, void *y,
                                      void *workspace, ptrdiff_t bytes) {
    batch_norm_job job = {.x = x, .out = y};
    double count;
    if (!y) return CFUND_BAD_ARGUMENT;
    const cfund_status status = start_batch(context, dtype, layer, workspace, bytes, &job, &count);
    if (status != CFUND_OK) return status;
    if (layer->measure) measure(context, dtype, layer, &job, count);
    set_output_terms(dtype, layer, job.terms);
    sweep(context, dtype, &job, NORM_OUTPUT);
    return CFUND_OK;
}

/* With h the normalised input, dbias = sum g and dweight = sum g h. Through measured statistics,
 * dx = scale (g - (dbias + h dweight) / count). */
cfund_status cfund_batch_norm_backward(const cfund_context *context, cfund_dtype dtype,
                                       const cfund_batch_norm *layer, const void *dy, const void *x,
                                       void *dx, void *dweight, void *dbias, void *workspace,
                                       ptrdiff_t bytes) {
    batch_norm_job job = {.x = x, .dy = dy, .out = dx};
    double count;
    if (!dy || !dweight != !dbias) return CFUND_BAD_ARGUMENT;
    const cfund_status status = start_batch(context, dtype, layer, workspace, bytes, &job, &count);
    if (status != CFUND_OK) return status;
    set_output_terms(dtype, layer, job.terms);

    if (dweight || layer->measure) {
        const ptrdiff_t channels = layer->layout.channels;
        sweep(context, dtype, &job, NORM_GRADIENTS);
        for (ptrdiff_t c = 0; c < channels; c++) {
            const norm_moments m = moments_of(dtype, layer, c);
            const double inverse = inverse_deviation(m, layer->eps), rest = m.rest;
            const double share = get_real(dtype, job.terms, NORM_SCALE * channels + c) / count;
            const double sum = job.sums[c], along = (job.sums[channels + c] - rest * sum) * inverse;
            const double slope = -share * along * inverse;
            put_real(dtype, job.terms, NORM_SLOPE * channels + c, slope);
            put_real(dtype, job.terms, NORM_OFFSET * channels + c, -share * sum - rest * slope);
            if (dweight) put_real(dtype, dweight, c, along), put_real(dtype, dbias, c, sum);
        }
    }
    if (dx) sweep(context, dtype, &job, layer->measure ? NORM_DX : NORM_FIXED_DX);
    return CFUND_OK;
}

/* ---- Layer normalisation ---- */

static cfund_status check_rows(cfund_dtype dtype, const cfund_layer_norm *layer) {
    if (!layer) return CFUND_BAD_ARGUMENT;
    if (layer->columns < 1) return CFUND_BAD_SHAPE;
    return check_layout(dtype, (cfund_layout){layer->rows, layer->columns, 1, 0});
}

static ptrdiff_t layer_parts(const cfund_layer_norm *layer) {
    return most(ceil_div(layer->rows, part_rows(layer->rows, layer->columns, 16)), 1);
}

static cfund_status sweep_rows(const cfund_context *context, cfund_dtype dtype, ptrdiff_t parts,
                               layer_norm_job job) {
    const double cycles = 2 * STREAM_CYCLES * (double)job.layer->columns + 50;
    job.part = ceil_div(job.layer->rows, most(parts, 1));
    return run_layer(context, dtype, workers_for(context, cycles * (double)job.layer->rows), parts,
                     layer_kernels(context, dtype)->layer_norm, &job);
}

cfund_status cfund_layer_norm_workspace(const cfund_layer_norm *layer, ptrdiff_t *bytes) {
    const cfund_status status = bytes ? check_rows(CFUND_FLOAT64, layer) : CFUND_BAD_ARGUMENT;
    if (status != CFUND_OK) return status;
    *bytes = 0;
    reserve(bytes, layer_parts(layer) * 2 * layer->columns, sizeof(double));
    return *bytes < CFUND_SIZE_LIMIT ? CFUND_OK : CFUND_TOO_LARGE;
}

cfund_status cfund_layer_norm_forward(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_layer_norm *layer, const void *x, void *y) {
    const cfund_status status = context && x && y ? check_rows(dtype, layer) : CFUND_BAD_ARGUMENT;
    if (status != CFUND_OK) return status;
    const ptrdiff_t parts = ceil_div(layer->rows, ceil_div(LAYER_CHUNK, layer->columns));
    return sweep_rows(context, dtype, parts, (layer_norm_job){layer, .x = x, .out = y});
}

cfund_status cfund_layer_norm_backward(const cfund_context *context, cfund_dtype dtype,
                                       const cfund_layer_norm *layer, const void *dy, const void *x,
                                       void *dx, void *dweight, void *dbias, void *workspace,
                                       ptrdiff_t bytes) {
    if (!context || !is_dtype(dtype) || !dy || !x || !dx || !dweight != !dbias)
        return CFUND_BAD_ARGUMENT;
    ptrdiff_t needed;
    const cfund_status status = cfund_layer_norm_workspace(layer, &needed);
    if (status != CFUND_OK) return status;
    if (bytes < needed || !workspace || !is_aligned(workspace)) return CFUND_SMALL_WORKSPACE;

    const layer_norm_job job = {layer, .x = x, .dy = dy, .out = dx,
                                .sums = dweight ? workspace : NULL};
    sweep_rows(context, dtype, layer_parts(layer), job);
    if (!dweight) return CFUND_OK;
    add_parts(job.sums, layer_parts(layer), 2 * layer->columns);
    for (ptrdiff_t i = 0; i < layer->columns; i++) {
        put_real(dtype, dbias, i, job.sums[i]);
        put_real(dtype, dweight, i, job.sums[layer->columns + i]);
    }
    return CFUND_OK;
}
