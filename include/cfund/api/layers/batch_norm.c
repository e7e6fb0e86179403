/* Plans a batch normalisation. */
#include "cfund/api/batch_norm.h"

/* Enough tasks for any machine; and the rows, and the elements, that pay for a set of sums. */
#define MOST_PARTS 64
#define PART_ROWS 256
#define FEWEST_ELEMENTS (4 * LAYER_CHUNK)

/* The arrays of both passes, and then those of each. */
enum { X, LENGTHS, WEIGHT, BIAS, MEAN, VARIANCE, ADDEND, OWN_ARRAYS };
enum { Y = OWN_ARRAYS, RUNNING, BATCHES = RUNNING + 2, NEW_RUNNING, NEW_BATCHES = NEW_RUNNING + 2 };
enum { FAULT = NEW_BATCHES + 1, MOST_ARRAYS };
enum { DY = OWN_ARRAYS, DX, DWEIGHT, DBIAS, DADDEND };

typedef struct {
    cfund_plan header;
    batch_norm_job job;
    ptrdiff_t sums_at;
    /* With `sample_groups`, the job is that of one sample, and each has its own workspace. */
    ptrdiff_t samples, sample_bytes;
} batch_norm_plan;

/* Channels-last memory is cut by rows, as the layers around it cut it, unless those are few. Only
 * the parts affect the order of sums, so the groups can be as wide as the workers allow. */
static void choose_tasks(batch_norm_job *job, int workers) {
    const cfund_layout layout = job->spec.layout;
    const ptrdiff_t rows = most(capped_product(layout.samples, layout.positions), 1);
    const ptrdiff_t channels = most(layout.channels, 1);
    const ptrdiff_t useful = layout_size(layout) / FEWEST_ELEMENTS;
    const ptrdiff_t limit = layout.channels_last ? MOST_PARTS : ceil_div(MOST_PARTS / 2, channels);
    ptrdiff_t parts = 1;
    while (2 * parts <= least(useful, limit) &&
           rows >= parts * (parts > 1 ? 2 * PART_ROWS : PART_ROWS / 2))
        parts *= 2;
    job->part = ceil_div(rows, parts);
    job->parts = ceil_div(rows, job->part);
    const ptrdiff_t groups =
        layout.channels_last ? ceil_div(workers, parts) : most(useful / parts, workers);
    /* A task that makes all the sweeps needs whole pools. No group may end within a vector, since a
     * partial one sums in another order. */
    ptrdiff_t unit = job->parts == 1 ? job->pooled : 1;
    while (layout.channels_last && unit % GROUP_UNIT) unit *= 2;
    job->group = round_up(ceil_div(channels, groups), unit);
    job->groups = ceil_div(layout.channels, job->group);
}

/* Takes the arrays that both passes have, and checks the lengths. */
static cfund_status start_job(const cfund_plan *header, void *const *arrays, char *workspace,
                              batch_norm_job *job) {
    const batch_norm_plan *plan = (const batch_norm_plan *)header;
    const cfund_layout layout = plan->job.spec.layout;
    const ptrdiff_t *lengths = arrays[LENGTHS];
    if (lengths && plan->job.spec.sample_groups) return CFUND_BAD_ARGUMENT;
    if (plan->job.spec.window[0] && (lengths || arrays[ADDEND])) return CFUND_BAD_ARGUMENT;
    *job = plan->job;
    job->count = lengths ? 0 : (double)layout.samples * (double)layout.positions;
    for (ptrdiff_t i = 0; lengths && i < layout.samples; i++) {
        if (lengths[i] < 0 || lengths[i] > layout.positions) return CFUND_BAD_SHAPE;
        job->count += (double)lengths[i];
    }
    job->plan = header, job->lengths = lengths;
    job->x = arrays[X], job->addend = arrays[ADDEND];
    job->weight = arrays[WEIGHT], job->bias = arrays[BIAS];
    job->mean = arrays[MEAN], job->variance = arrays[VARIANCE];
    job->terms = workspace;
    job->sums = layout.channels ? (double *)(workspace + plan->sums_at) : NULL;
    if (layout.channels_last && !lengths && layout.channels > 0)
        job->spec.layout = (cfund_layout){1, layout.channels, layout.samples * layout.positions, 1};
    return CFUND_OK;
}

/* ---- Samples that are measured apart ---- */

static void sample_task(void *argument, ptrdiff_t sample, int worker) {
    batch_norm_job *first = argument;
    const batch_norm_plan *plan = (const batch_norm_plan *)first->plan;
    const cfund_batch_norm_spec *spec = &first->spec;
    const ptrdiff_t channels = spec->layout.channels, own = sample * plan->sample_bytes;
    batch_norm_job job = moved_by_rows(first, sample * spec->layout.positions);
    (void)worker;
    job.mean += sample * channels, job.variance += sample * channels;
    job.terms = moved(job.terms, own), job.sums = moved(job.sums, own);
    job.dweight = job.dbias = NULL; /* They stay among the sums. */
    layer_kernels(&plan->header.context, spec->dtype)->batch_norm(&job);
}

/* Workers take whole samples, unless sharing each in turn repays the further jobs. */
static int takes_whole_samples(const batch_norm_plan *plan) {
    const double cycles = plan->header.info.cycles, cycles_of_jobs = 30000;
    const ptrdiff_t workers = plan->header.info.workers, samples = most(plan->samples, 1);
    return cycles * ((double)ceil_div(samples, workers) / (double)samples) <=
           cycles / (double)workers + cycles_of_jobs * (double)(samples - 1);
}

static void run_job(batch_norm_job *job) {
    const batch_norm_plan *plan = (const batch_norm_plan *)job->plan;
    const ptrdiff_t samples = plan->samples, channels = job->spec.layout.channels;
    if (!job->spec.sample_groups) {
        layer_kernels(&plan->header.context, job->spec.dtype)->batch_norm(job);
        return;
    }
    if (takes_whole_samples(plan))
        run_on_workers(job->plan, samples, sample_task, job);
    else
        for (ptrdiff_t sample = 0; sample < samples; sample++) sample_task(job, sample, 0);
    job->is_suspect = job->spec.measure && !job->dy;
    for (ptrdiff_t i = 0; job->dy && i < 2 * channels; i++) {
        void *gradient = i < channels ? job->dbias : job->dweight;
        double total = 0;
        for (ptrdiff_t sample = 0; gradient && sample < samples; sample++)
            total += ((const double *)moved(job->sums, sample * plan->sample_bytes))[i];
        if (gradient) put_real(job->spec.dtype, gradient, i < channels ? i : i - channels, total);
    }
}

/* ---- The two passes ---- */

/* Whether finite data, and finite running statistics, have given one that is not. */
static int has_overflowed(const batch_norm_job *job, ptrdiff_t c) {
    const cfund_dtype dtype = job->spec.dtype;
    int overflowed = !isfinite(job->variance[c]);
    for (int i = 0; i < 2 && job->running[0]; i++)
        overflowed |= isfinite(get_real(dtype, job->running[i], c)) &&
                      !isfinite(get_real(dtype, job->new_running[i], c));
    return overflowed && isfinite(job->mean[c]);
}

static cfund_status run_forward(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    batch_norm_job job;
    const cfund_status status = start_job(plan, arrays, workspace, &job);
    (void)bytes;
    if (status != CFUND_OK) return status;
    for (int i = RUNNING; i <= NEW_BATCHES; i++)
        if (!arrays[i] != !arrays[RUNNING] ||
            (arrays[i] && (!job.spec.measure || job.spec.sample_groups)))
            return CFUND_BAD_ARGUMENT;
    job.out = arrays[Y];
    if (arrays[RUNNING]) {
        const size_t batches = *(const size_t *)arrays[BATCHES] + (job.count > 0);
        *(size_t *)arrays[NEW_BATCHES] = batches;
        job.share = job.spec.momentum < 0 ? 1 / (double)batches : job.spec.momentum;
        if (job.count == 0) job.share = 0;
        for (int i = 0; i < 2; i++)
            job.running[i] = arrays[RUNNING + i], job.new_running[i] = arrays[NEW_RUNNING + i];
    }
    run_job(&job);

    ptrdiff_t fault = 0;
    const ptrdiff_t channels = job.spec.layout.channels;
    for (ptrdiff_t i = 0;
         job.is_suspect && !fault && i < ((const batch_norm_plan *)plan)->samples * channels; i++)
        if (has_overflowed(&job, i)) fault = i % channels + 1;
    if (arrays[FAULT]) *(ptrdiff_t *)arrays[FAULT] = fault;
    return fault && !arrays[FAULT] ? CFUND_BAD_ARGUMENT : CFUND_OK;
}

static cfund_status run_backward(const cfund_plan *plan, void *const *arrays, char *workspace,
                                 ptrdiff_t bytes) {
    batch_norm_job job;
    const cfund_status status = start_job(plan, arrays, workspace, &job);
    (void)bytes;
    if (status != CFUND_OK) return status;
    if (job.spec.window[0] && arrays[DADDEND]) return CFUND_BAD_ARGUMENT;
    job.dy = arrays[DY], job.out = arrays[DX], job.daddend = arrays[DADDEND];
    job.dweight = arrays[DWEIGHT], job.dbias = arrays[DBIAS];
    run_job(&job);
    return CFUND_OK;
}

static void add_batch(batch_norm_plan *plan, const char *name, ptrdiff_t pitch, int use) {
    add_pitched(&plan->header, name, plan->job.spec.dtype, plan->job.spec.layout, pitch, use);
}

static void add_output(batch_norm_plan *plan, const char *name, int use) {
    const cfund_batch_norm_spec *spec = &plan->job.spec;
    cfund_layout layout = spec->layout;
    if (spec->window[0]) layout.positions = pooled_positions(spec), layout.samples = 1;
    add_pitched(&plan->header, name, spec->dtype, layout, spec->y_pitch, use);
}

static void add_arrays(batch_norm_plan *plan) {
    const cfund_batch_norm_spec *spec = &plan->job.spec;
    const cfund_elements elements = reals(spec->dtype);
    const ptrdiff_t channels = spec->layout.channels;
    const int statistics = spec->measure && !spec->backward ? ARRAY_WRITTEN : ARRAY_READ;
    const int maybe_written = ARRAY_WRITTEN | ARRAY_OPTIONAL;
    cfund_plan *header = &plan->header;
    add_batch(plan, "x", spec->x_pitch, ARRAY_READ);
    add_array(header, "lengths", CFUND_INTEGERS, spec->layout.samples, ARRAY_OPTIONAL);
    add_array(header, "weight", elements, channels, ARRAY_OPTIONAL);
    add_array(header, "bias", elements, channels, ARRAY_OPTIONAL);
    add_array(header, "mean", CFUND_DOUBLES, plan->samples * channels, statistics);
    add_array(header, "variance", CFUND_DOUBLES, plan->samples * channels, statistics);
    add_batch(plan, "addend", spec->addend_pitch, ARRAY_OPTIONAL);
    if (spec->backward) {
        add_output(plan, "dy", ARRAY_READ);
        add_batch(plan, "dx", channels, maybe_written);
        add_array(header, "dweight", elements, channels, maybe_written);
        add_array(header, "dbias", elements, channels, maybe_written);
        add_batch(plan, "daddend", channels, maybe_written);
        return;
    }
    add_output(plan, "y", ARRAY_WRITTEN);
    for (int is_new = 0; is_new < 2; is_new++) {
        const int use = is_new ? maybe_written : ARRAY_OPTIONAL;
        add_array(header, is_new ? "new_mean" : "running_mean", elements, channels, use);
        add_array(header, is_new ? "new_var" : "running_var", elements, channels, use);
        add_array(header, is_new ? "new_batches" : "batches", CFUND_INTEGERS, 1, use);
    }
    add_array(header, "fault", CFUND_INTEGERS, 1, maybe_written);
}

static int can_pool(const cfund_batch_norm_spec *spec) {
    const cfund_activation f = spec->activation;
    const ptrdiff_t *image = spec->image, *window = spec->window;
    const int never_falls = f.kind == CFUND_IDENTITY || f.kind == CFUND_RELU ||
                            f.kind == CFUND_RELU6 ||
                            (f.kind == CFUND_LEAKY_RELU && f.parameter >= 0);
    for (int i = 0; i < 2; i++)
        if (window[i] < 1 || window[i] > image[i]) return 0;
    return never_falls && spec->measure && spec->layout.channels_last && !spec->sample_groups &&
           spec->layout.channels > 0 &&
           capped_product(image[0], image[1]) == spec->layout.positions &&
           spec->layout.positions < CFUND_SIZE_LIMIT &&
           window[0] * window[1] <= CFUND_NORM_MAX_WINDOW;
}

cfund_status cfund_plan_batch_norm(const cfund_context *context, const cfund_batch_norm_spec *given,
                                   cfund_plan **made) {
    if (!can_plan(context, given, made) ||
        (unsigned)given->activation.kind >= CFUND_ACTIVATION_COUNT)
        return CFUND_BAD_ARGUMENT;
    const cfund_status status = check_layout(given->dtype, given->layout);
    if (status != CFUND_OK) return status;
    cfund_batch_norm_spec spec = *given;
    const ptrdiff_t channels = spec.layout.channels;
    if (spec.sample_groups &&
        (spec.sample_groups < 0 || !channels || channels % spec.sample_groups))
        return CFUND_BAD_ARGUMENT;
    if (capped_product(spec.layout.samples, channels) >= CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
    ptrdiff_t *const pitches[] = {&spec.x_pitch, &spec.y_pitch, &spec.addend_pitch};
    spec.layout.channels_last = spec.layout.channels_last || spec.layout.positions == 1;
    if (spec.window[0] && !can_pool(&spec)) return CFUND_BAD_ARGUMENT;
    for (int i = 0; i < 3; i++) {
        if (!is_pitch(*pitches[i], channels, spec.layout.channels_last)) return CFUND_BAD_SHAPE;
        *pitches[i] = most(*pitches[i], channels);
    }

    batch_norm_plan *plan = cfund_plan_begin(context, sizeof *plan, MOST_ARRAYS,
                                             spec.backward ? "batch norm backward" : "batch norm",
                                             spec.backward ? run_backward : run_forward);
    if (!plan) return CFUND_NO_MEMORY;
    const double size = (double)layout_size(spec.layout);
    const int sweeps = spec.backward ? 3 : spec.measure ? 2 : 1;
    cfund_plan_info *info = &plan->header.info;
    plan->job.spec = spec;
    plan->job.pooled = spec.sample_groups ? channels / spec.sample_groups : 1;
    plan->samples = spec.sample_groups ? spec.layout.samples : 1;
    add_arrays(plan);
    if (spec.sample_groups) plan->job.spec.layout.samples = 1;
    choose_workers(&plan->header,
                   (sweeps * STREAM_CYCLES + activation_cycles(spec.activation.kind)) * size);
    choose_tasks(&plan->job, takes_whole_samples(plan) ? 1 : info->workers);
    reserve(&info->workspace_bytes, NORM_TERMS * channels, dtype_bytes(spec.dtype));
    plan->sums_at = reserve(&info->workspace_bytes, plan->job.parts * 2 * channels, sizeof(double));
    info->flops = (3 * sweeps - 1) * size;
    plan->sample_bytes = info->workspace_bytes;
    info->workspace_bytes = capped_product(plan->samples, plan->sample_bytes);
    return cfund_plan_finish(&plan->header, made);
}
