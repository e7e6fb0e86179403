/* The order of a batch normalisation's sweeps, and the work on each channel between them. */

/* One sweep over a part of the positions. Its sums go to the part's own set. */
CFUND_NOINLINE void sweep_part(const batch_norm_job *job, norm_sweep sweep, ptrdiff_t part,
                               cell_span group) {
    const cfund_layout *layout = &job->spec.layout;
    const ptrdiff_t channels = layout->channels, positions = layout->positions;
    const ptrdiff_t end = least((part + 1) * job->part, layout->samples * positions);
    double *totals = job->sums + part * 2 * channels;
    /* Another core may have written the terms. Fetched together, they cost one wait. */
    for (int i = 0; i < norm_term_count(sweep) && job->parts > 1; i++)
        for (ptrdiff_t c = 0; c < group.count; c += LINE_BYTES / sizeof(real))
            cfund_prefetch((const real *)job->terms + i * channels + group.first + c);
    for (int i = 0; i < 2 && norm_sums(sweep); i++)
        memset(totals + i * channels + group.first, 0, (size_t)group.count * sizeof *totals);
    if (job->spec.window[0] && sweep != NORM_MOMENTS) {
        sweep_pooled(job, sweep, part, group, totals);
        return;
    }

    for (ptrdiff_t row = part * job->part, count; row < end; row += count) {
        const ptrdiff_t sample = row / positions, first = row % positions;
        count = least(end - row, positions - first);
        const cell_span cells = {
            first, job->lengths ? least(count, most(job->lengths[sample] - first, 0)) : count};
        if (layout->channels_last && channels < GROUP_UNIT)
            sweep_narrow(job, sweep, sample, cells, totals);
        else
            sweep_box(job, sweep, sample, group, cells, totals);
        real *written = !norm_sums(sweep)         ? job->out
                        : sweep == NORM_GRADIENTS ? job->daddend
                                                  : NULL;
        if (written && cells.count < count)
            clear_box(layout, written, sweep == NORM_OUTPUT ? job->spec.y_pitch : channels, sample,
                      group, (cell_span){first + cells.count, count - cells.count});
    }
}

typedef struct {
    const batch_norm_job *job;
    norm_sweep sweep;
} norm_sweep_job;

static inline cell_span channel_group(const batch_norm_job *job, ptrdiff_t index) {
    const ptrdiff_t first = index * job->group;
    return (cell_span){first, least(job->group, job->spec.layout.channels - first)};
}

/* Each thread sums from its last rows to its first, and then writes from the first. So each sweep,
 * and the next layer too, starts on rows that are still in the thread's cache. */
static void norm_sweep_task(void *argument, ptrdiff_t task, int worker) {
    const norm_sweep_job *each = argument;
    const batch_norm_job *job = each->job;
    (void)worker;
    if (norm_sums(each->sweep)) task = mirrored_task(job->plan, job->parts * job->groups, task);
    sweep_part(job, each->sweep, task / job->groups, channel_group(job, task % job->groups));
}

/* With several parts, the group is all the channels. Sums end in the first set. */
static void sweep_group(const batch_norm_job *job, norm_sweep sweep, cell_span group) {
    if (job->parts == 1) {
        sweep_part(job, sweep, 0, group);
        return;
    }
    norm_sweep_job each = {job, sweep};
    run_on_workers(job->plan, job->parts * job->groups, norm_sweep_task, &each);
    if (norm_sums(sweep)) add_parts(job->sums, job->parts, 2 * group.count);
}

/* ---- Channels ---- */

static inline real *group_terms(const batch_norm_job *job, int term, cell_span group) {
    return (real *)job->terms + term * job->spec.layout.channels + group.first;
}

/* Updates any running statistics, and returns whether they and the batch's are all finite. */
static int track_group(const batch_norm_job *job, cell_span group) {
    const ptrdiff_t end = group.first + group.count;
    const double keep = 1 - job->share;
    int faults = 0;
    for (ptrdiff_t c = group.first; c < end; c++) faults |= job->variance[c] != job->variance[c];
    for (int i = 0; i < 2 && job->running[0]; i++) {
        const double take = job->share * (i ? job->count / fmax(job->count - 1, 1) : 1);
        const double *measured = i ? job->variance : job->mean;
        const real *old = job->running[i];
        real *updated = job->new_running[i];
        CFUND_AS_VECTORS
        for (ptrdiff_t c = group.first; c < end; c++) {
            updated[c] = (real)(keep * old[c] + take * measured[c]);
            faults |= updated[c] - updated[c] != 0;
        }
    }
    return !faults;
}

/* Gives the channels of each pool the mean and the variance of them all. */
static void pool_moments(double *mean, double *variance, ptrdiff_t count, ptrdiff_t pooled) {
    for (ptrdiff_t first = 0; first < count; first += pooled) {
        const double share = 1 / (double)pooled, origin = mean[first];
        double shift = 0, spread = 0;
        for (ptrdiff_t c = first; c < first + pooled; c++) shift += mean[c] - origin;
        const double middle = origin + shift * share;
        for (ptrdiff_t c = first; c < first + pooled; c++)
            spread += variance[c] + (mean[c] - middle) * (mean[c] - middle);
        for (ptrdiff_t c = first; c < first + pooled; c++)
            mean[c] = middle, variance[c] = spread * share + 0 * spread;
    }
}

/* Channels that need no further sweep keep their terms, and so their results. */
static void measure_group(batch_norm_job *job, cell_span group) {
    const double *sum = job->sums + group.first, *squares = sum + job->spec.layout.channels;
    const double share = 1 / fmax(job->count, 1);
    real *unit = group_terms(job, NORM_UNIT, group), *pivot = group_terms(job, NORM_PIVOT, group);
    double *mean = job->mean + group.first, *variance = job->variance + group.first;
    fill(unit, 1, group.count);
    fill(pivot, 0, group.count);
    do sweep_group(job, NORM_MOMENTS, group);
    while (refine_terms(unit, pivot, sum, squares, group.count, share, share, job->spec.eps));
    CFUND_AS_VECTORS
    for (ptrdiff_t c = 0; c < group.count; c++) {
        const norm_moments m =
            measured_moments(unit[c], pivot[c], sum[c] * share, squares[c] * share);
        const double size = 1 / m.unit, spread = m.variance * size * size;
        mean[c] = (m.pivot + m.rest) * size;
        /* An infinite variance would pass for a result, by making every output the bias. */
        variance[c] = spread + 0 * spread;
    }
    if (job->pooled > 1) pool_moments(mean, variance, group.count, job->pooled);
    if (!track_group(job, group)) cfund_atomic_store(&job->is_suspect, 1);
}

static void take_parameter(real *to, const real *given, real otherwise, cell_span group) {
    if (given)
        copy_run(to, given + group.first, group.count);
    else
        fill(to, otherwise, group.count);
}

static void set_output_terms(const batch_norm_job *job, cell_span group) {
    const double *mean = job->mean + group.first, *variance = job->variance + group.first;
    const double eps = job->spec.eps;
    real *unit = group_terms(job, NORM_UNIT, group), *pivot = group_terms(job, NORM_PIVOT, group);
    real *scale = group_terms(job, NORM_SCALE, group), *shift = group_terms(job, NORM_SHIFT, group);
    take_parameter(scale, job->weight, 1, group);
    take_parameter(shift, job->bias, 0, group);
    CFUND_AS_VECTORS
    for (ptrdiff_t c = 0; c < group.count; c++) {
        const norm_moments m = moments_of(mean[c], variance[c], eps);
        const double gain = scale[c] * inverse_deviation(m, eps);
        unit[c] = (real)m.unit, pivot[c] = (real)m.pivot;
        scale[c] = (real)gain, shift[c] = (real)(shift[c] - m.rest * gain);
    }
}

/* With h the normalised input, dbias = sum g and dweight = sum g h. Through measured statistics,
 * dx = scale (g - (dbias + h dweight) / count). */
static void set_gradient_terms(const batch_norm_job *job, cell_span group) {
    const double *mean = job->mean + group.first, *variance = job->variance + group.first;
    const double share = 1 / fmax(job->count, 1), eps = job->spec.eps;
    const real *scale = group_terms(job, NORM_SCALE, group);
    real *slopes = group_terms(job, NORM_SLOPE, group),
         *offset = group_terms(job, NORM_OFFSET, group);
    double *sum = job->sums + group.first, *along = sum + job->spec.layout.channels;
    CFUND_AS_VECTORS
    for (ptrdiff_t c = 0; c < group.count; c++) {
        const norm_moments m = moments_of(mean[c], variance[c], eps);
        const double inverse = inverse_deviation(m, eps), gain = -scale[c] * share;
        along[c] = (along[c] - m.rest * sum[c]) * inverse;
        const double slope = gain * along[c] * inverse;
        slopes[c] = (real)slope, offset[c] = (real)(gain * sum[c] - m.rest * slope);
    }
    /* The channels of a pool share their pivot, so each takes the mean of their terms. */
    for (ptrdiff_t first = 0; job->pooled > 1 && first < group.count; first += job->pooled) {
        double slope = 0, drift = 0;
        for (ptrdiff_t c = first; c < first + job->pooled; c++)
            slope += slopes[c], drift += offset[c];
        fill(slopes + first, (real)(slope / (double)job->pooled), job->pooled);
        fill(offset + first, (real)(drift / (double)job->pooled), job->pooled);
    }
    for (int i = 0; i < 2; i++) {
        real *gradient = i ? job->dweight : job->dbias;
        for (ptrdiff_t c = 0; gradient && c < group.count; c++)
            gradient[group.first + c] = (real)(i ? along : sum)[c];
    }
}

static void normalize_group(batch_norm_job *job, cell_span group) {
    if (job->spec.measure && !job->dy) measure_group(job, group);
    set_output_terms(job, group);
    if (job->dy && (job->spec.measure || job->dweight || job->dbias || keeps_gradient(job))) {
        sweep_group(job, NORM_GRADIENTS, group);
        set_gradient_terms(job, group);
    }
    if (job->out) sweep_group(job, job->dy ? NORM_DX : NORM_OUTPUT, group);
}

static void norm_group_task(void *job, ptrdiff_t task, int worker) {
    (void)worker;
    normalize_group(job, channel_group(job, task));
}

static void batch_norm(batch_norm_job *job) {
    if (job->parts == 1)
        run_on_workers(job->plan, job->groups, norm_group_task, job);
    else
        normalize_group(job, (cell_span){0, job->spec.layout.channels});
}
