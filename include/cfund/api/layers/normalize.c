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

typedef struct {
    cfund_plan header;
    cfund_batch_norm_spec spec;
    batch_norm_job job;
    ptrdiff_t sums_at;
} batch_norm_plan;

/* One run's arrays with a value for each channel, and the number of values in a channel. */
typedef struct {
    const cfund_plan *plan;
    cfund_batch_norm_spec spec;
    const void *weight, *bias;
    double *mean, *variance;
    double count;
} batch_norm_call;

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

/* Takes the arrays that both passes start with, and checks the lengths. */
static cfund_status start_batch(const cfund_plan *plan, void *const *arrays, char *workspace,
                                batch_norm_call *call, batch_norm_job *job) {
    const batch_norm_plan *p = (const batch_norm_plan *)plan;
    const cfund_layout layout = p->spec.layout;
    const ptrdiff_t *lengths = arrays[1];
    double count = lengths ? 0 : (double)layout.samples * (double)layout.positions;
    for (ptrdiff_t i = 0; lengths && i < layout.samples; i++) {
        if (lengths[i] < 0 || lengths[i] > layout.positions) return CFUND_BAD_SHAPE;
        count += (double)lengths[i];
    }
    count = fmax(count, 1); /* An empty batch has sums of zero. */
    *call = (batch_norm_call){plan, p->spec, arrays[2], arrays[3], arrays[4], arrays[5], count};
    *job = p->job;
    job->x = arrays[0];
    job->lengths = lengths;
    job->terms = workspace;
    job->sums = layout.channels ? (double *)(workspace + p->sums_at) : NULL;
    if (job->layout.channels_last && !lengths && layout.channels > 0)
        job->layout = (cfund_layout){1, layout.channels, layout.samples * layout.positions, 1};
    return CFUND_OK;
}

static void sweep(const batch_norm_call *call, batch_norm_job *job, norm_pass pass) {
    job->pass = pass;
    run_on_workers(call->plan, job->parts * job->groups,
                   layer_kernels(&call->plan->context, call->spec.dtype)->batch_norm, job);
    if (pass == NORM_MOMENTS || pass == NORM_GRADIENTS)
        add_parts(job->sums, job->parts, 2 * job->layout.channels);
}

/* One sweep serves most data. Channels that are done keep their terms, and so their results. */
static void measure(const batch_norm_call *call, batch_norm_job *job) {
    const cfund_dtype dtype = call->spec.dtype;
    const double count = call->count;
    const ptrdiff_t channels = call->spec.layout.channels;
    for (ptrdiff_t c = 0; c < channels; c++) {
        put_real(dtype, job->terms, NORM_UNIT * channels + c, 1);
        put_real(dtype, job->terms, NORM_PIVOT * channels + c, 0);
    }
    for (int attempt = 0, accurate = 0; attempt < NORM_ATTEMPTS && !accurate; attempt++) {
        sweep(call, job, NORM_MOMENTS);
        accurate = 1;
        for (ptrdiff_t c = 0; c < channels; c++) {
            norm_moments m = {get_real(dtype, job->terms, NORM_UNIT * channels + c),
                              get_real(dtype, job->terms, NORM_PIVOT * channels + c), 0, 0};
            accurate &= refine_moments(&m, dtype, call->spec.eps, job->sums[c] / count,
                                       job->sums[channels + c] / count);
            put_real(dtype, job->terms, NORM_UNIT * channels + c, m.unit);
            put_real(dtype, job->terms, NORM_PIVOT * channels + c, m.pivot);
            const double size = 1 / m.unit, variance = m.variance * size * size;
            call->mean[c] = (m.pivot + m.rest) * size;
            /* An infinite variance would pass for a result, by making every output the bias. */
            call->variance[c] = variance <= DBL_MAX ? variance : NAN;
        }
    }
}

/* A channel's statistics as the kernels take them. The pivot is the mean, rounded. */
static norm_moments moments_of(const batch_norm_call *call, ptrdiff_t c) {
    const cfund_dtype dtype = call->spec.dtype;
    const double mean = call->mean[c], variance = call->variance[c];
    const double unit = norm_unit(dtype, mean * mean + variance + call->spec.eps);
    const double pivot = dtype == CFUND_FLOAT32 ? (float)(mean * unit) : mean * unit;
    return (norm_moments){unit, pivot, mean * unit - pivot, variance * unit * unit};
}

static void set_output_terms(const batch_norm_call *call, void *terms) {
    const cfund_dtype dtype = call->spec.dtype;
    const ptrdiff_t channels = call->spec.layout.channels;
    for (ptrdiff_t c = 0; c < channels; c++) {
        const norm_moments m = moments_of(call, c);
        const double weight = call->weight ? get_real(dtype, call->weight, c) : 1;
        const double bias = call->bias ? get_real(dtype, call->bias, c) : 0;
        const double scale = weight * inverse_deviation(m, call->spec.eps);
        put_real(dtype, terms, NORM_UNIT * channels + c, m.unit);
        put_real(dtype, terms, NORM_PIVOT * channels + c, m.pivot);
        put_real(dtype, terms, NORM_SCALE * channels + c, scale);
        put_real(dtype, terms, NORM_SHIFT * channels + c, bias - m.rest * scale);
    }
}

static cfund_status run_batch_norm(const cfund_plan *plan, void *const *arrays, char *workspace,
                                   ptrdiff_t bytes) {
    batch_norm_call call;
    batch_norm_job job;
    const cfund_status status = start_batch(plan, arrays, workspace, &call, &job);
    (void)bytes;
    if (status != CFUND_OK) return status;
    job.out = arrays[6];
    if (call.spec.measure) measure(&call, &job);
    set_output_terms(&call, job.terms);
    sweep(&call, &job, NORM_OUTPUT);
    return CFUND_OK;
}

/* With h the normalised input, dbias = sum g and dweight = sum g h. Through measured statistics,
 * dx = scale (g - (dbias + h dweight) / count). */
static void sum_gradients(const batch_norm_call *call, batch_norm_job *job, void *dweight,
                          void *dbias) {
    const cfund_dtype dtype = call->spec.dtype;
    const ptrdiff_t channels = call->spec.layout.channels;
    sweep(call, job, NORM_GRADIENTS);
    for (ptrdiff_t c = 0; c < channels; c++) {
        const norm_moments m = moments_of(call, c);
        const double inverse = inverse_deviation(m, call->spec.eps), rest = m.rest;
        const double share = get_real(dtype, job->terms, NORM_SCALE * channels + c) / call->count;
        const double sum = job->sums[c], along = (job->sums[channels + c] - rest * sum) * inverse;
        const double slope = -share * along * inverse;
        put_real(dtype, job->terms, NORM_SLOPE * channels + c, slope);
        put_real(dtype, job->terms, NORM_OFFSET * channels + c, -share * sum - rest * slope);
        if (dweight) put_real(dtype, dweight, c, along), put_real(dtype, dbias, c, sum);
    }
}

static cfund_status run_batch_norm_backward(const cfund_plan *plan, void *const *arrays,
                                            char *workspace, ptrdiff_t bytes) {
    batch_norm_call call;
    batch_norm_job job;
    void *dweight = arrays[8], *dbias = arrays[9];
    (void)bytes;
    if (!dweight != !dbias) return CFUND_BAD_ARGUMENT;
    const cfund_status status = start_batch(plan, arrays, workspace, &call, &job);
    if (status != CFUND_OK) return status;
    job.dy = arrays[6];
    job.out = arrays[7];
    set_output_terms(&call, job.terms);
    if (dweight || call.spec.measure) sum_gradients(&call, &job, dweight, dbias);
    if (job.out) sweep(&call, &job, call.spec.measure ? NORM_DX : NORM_FIXED_DX);
    return CFUND_OK;
}

static void add_gradients(cfund_plan *plan, cfund_dtype dtype, ptrdiff_t size, int dx_use,
                          ptrdiff_t parameters) {
    add_array(plan, "dy", reals(dtype), size, ARRAY_READ);
    add_array(plan, "dx", reals(dtype), size, ARRAY_WRITTEN | dx_use);
    add_array(plan, "dweight", reals(dtype), parameters, ARRAY_WRITTEN | ARRAY_OPTIONAL);
    add_array(plan, "dbias", reals(dtype), parameters, ARRAY_WRITTEN | ARRAY_OPTIONAL);
}

cfund_status cfund_plan_batch_norm(const cfund_context *context, const cfund_batch_norm_spec *spec,
                                   cfund_plan **plan) {
    if (!can_plan(context, spec, plan)) return CFUND_BAD_ARGUMENT;
    const cfund_dtype dtype = spec->dtype;
    const cfund_status status = check_layout(dtype, spec->layout);
    if (status != CFUND_OK) return status;
    batch_norm_plan *made = cfund_plan_begin(
        context, sizeof *made, 10, spec->backward ? "batch norm backward" : "batch norm",
        spec->backward ? run_batch_norm_backward : run_batch_norm);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    const ptrdiff_t size = layout_size(spec->layout), channels = spec->layout.channels;
    made->spec = *spec;
    made->job.relu = spec->relu;
    header->info.workspace_bytes = plan_batch(dtype, spec->layout, &made->job, &made->sums_at);
    header->info.flops = (spec->backward ? 8 : spec->measure ? 5 : 2) * (double)size;
    choose_workers(header, STREAM_CYCLES * (double)size);

    const int statistics = spec->measure && !spec->backward ? ARRAY_WRITTEN : ARRAY_READ;
    add_array(header, "x", reals(dtype), size, ARRAY_READ);
    add_array(header, "lengths", CFUND_INTEGERS, spec->layout.samples, ARRAY_OPTIONAL);
    add_array(header, "weight", reals(dtype), channels, ARRAY_OPTIONAL);
    add_array(header, "bias", reals(dtype), channels, ARRAY_OPTIONAL);
    add_array(header, "mean", CFUND_DOUBLES, channels, statistics);
    add_array(header, "variance", CFUND_DOUBLES, channels, statistics);
    if (spec->backward)
        add_gradients(header, dtype, size, ARRAY_OPTIONAL, channels);
    else
        add_array(header, "y", reals(dtype), size, ARRAY_WRITTEN);
    return cfund_plan_finish(header, plan);
}

/* ---- Layer normalisation ---- */

typedef struct {
    cfund_plan header;
    cfund_dtype dtype;
    layer_norm_job job;
    ptrdiff_t parts;
} layer_norm_plan;

static cfund_status run_layer_norm(const cfund_plan *plan, void *const *arrays, char *workspace,
                                   ptrdiff_t bytes) {
    const layer_norm_plan *p = (const layer_norm_plan *)plan;
    layer_norm_job job = p->job;
    (void)workspace, (void)bytes;
    job.x = arrays[0], job.weight = arrays[1], job.bias = arrays[2], job.out = arrays[3];
    run_on_workers(plan, p->parts, layer_kernels(&plan->context, p->dtype)->layer_norm, &job);
    return CFUND_OK;
}

static cfund_status run_layer_norm_backward(const cfund_plan *plan, void *const *arrays,
                                            char *workspace, ptrdiff_t bytes) {
    const layer_norm_plan *p = (const layer_norm_plan *)plan;
    layer_norm_job job = p->job;
    void *dweight = arrays[4], *dbias = arrays[5];
    (void)bytes;
    if (!dweight != !dbias) return CFUND_BAD_ARGUMENT;
    job.x = arrays[0], job.weight = arrays[1], job.dy = arrays[2], job.out = arrays[3];
    job.sums = dweight ? (double *)workspace : NULL;
    run_on_workers(plan, p->parts, layer_kernels(&plan->context, p->dtype)->layer_norm, &job);
    if (!dweight) return CFUND_OK;
    add_parts(job.sums, p->parts, 2 * job.columns);
    for (ptrdiff_t i = 0; i < job.columns; i++) {
        put_real(p->dtype, dbias, i, job.sums[i]);
        put_real(p->dtype, dweight, i, job.sums[job.columns + i]);
    }
    return CFUND_OK;
}

cfund_status cfund_plan_layer_norm(const cfund_context *context, const cfund_layer_norm_spec *spec,
                                   cfund_plan **plan) {
    if (!can_plan(context, spec, plan)) return CFUND_BAD_ARGUMENT;
    const cfund_dtype dtype = spec->dtype;
    const ptrdiff_t rows = spec->rows, columns = spec->columns;
    if (columns < 1) return CFUND_BAD_SHAPE;
    const cfund_status status = check_layout(dtype, (cfund_layout){rows, columns, 1, 0});
    if (status != CFUND_OK) return status;
    layer_norm_plan *made = cfund_plan_begin(
        context, sizeof *made, 6, spec->backward ? "layer norm backward" : "layer norm",
        spec->backward ? run_layer_norm_backward : run_layer_norm);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    made->dtype = dtype;
    made->parts = spec->backward ? most(ceil_div(rows, part_rows(rows, columns, 16)), 1)
                                 : ceil_div(rows, ceil_div(LAYER_CHUNK, columns));
    made->job =
        (layer_norm_job){rows, columns, ceil_div(rows, most(made->parts, 1)), .eps = spec->eps};
    header->info.flops = (spec->backward ? 12 : 7) * (double)(rows * columns);
    choose_workers(header, (2 * STREAM_CYCLES * (double)columns + 50) * (double)rows);

    add_array(header, "x", reals(dtype), rows * columns, ARRAY_READ);
    add_array(header, "weight", reals(dtype), columns, ARRAY_OPTIONAL);
    if (spec->backward) {
        add_gradients(header, dtype, rows * columns, ARRAY_WRITTEN, columns);
        reserve(&header->info.workspace_bytes, made->parts * 2 * columns, sizeof(double));
    } else {
        add_array(header, "bias", reals(dtype), columns, ARRAY_OPTIONAL);
        add_array(header, "y", reals(dtype), rows * columns, ARRAY_WRITTEN);
    }
    return cfund_plan_finish(header, plan);
}
