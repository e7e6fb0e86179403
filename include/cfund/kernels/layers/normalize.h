/* The passes of batch and layer normalisation, which api/layers.h defines. A run is a stretch of
 * one channel, whose terms fill all lanes; in channels-last rows each lane has its own terms. */

/* Sums move to double after this many vectors. */
#define NORM_DEPTH 32

typedef struct {
    const real *x, *dy;
    real *out;
    int relu;
    vec terms[NORM_TERMS];
} norm_view;

CFUND_INLINE int norm_term_count(norm_pass pass) {
    return pass == NORM_MOMENTS ? NORM_PIVOT + 1 : pass == NORM_DX ? NORM_TERMS : NORM_SHIFT + 1;
}

/* Does one vector of a pass: adds to the two sums, or writes. */
CFUND_INLINE void norm_step(const norm_view *view, norm_pass pass, ptrdiff_t at, ptrdiff_t n,
                            vec *sums) {
    const vec *terms = view->terms;
    const vec x = load_lanes(view->x + at, n);
    vec centred = vfma(x, terms[NORM_UNIT], vsub(vset(0), terms[NORM_PIVOT])), value;
    if (pass == NORM_MOMENTS) {
        value = centred = keep_lanes(centred, n, 0);
    } else {
        const vec z = vfma(centred, terms[NORM_SCALE], terms[NORM_SHIFT]);
        value = pass == NORM_OUTPUT ? z : load_lanes(view->dy + at, n);
        if (view->relu)
            value = pass == NORM_OUTPUT ? vactivate(z, CFUND_RELU, 0)
                                        : vactivate_backward(value, z, CFUND_RELU, 0);
    }
    if (pass <= NORM_GRADIENTS) {
        sums[0] = vadd(sums[0], value);
        sums[1] = vfma(value, centred, sums[1]);
        return;
    }
    if (pass == NORM_FIXED_DX) value = vmul(value, terms[NORM_SCALE]);
    if (pass == NORM_DX)
        value =
            vfma(value, terms[NORM_SCALE], vfma(centred, terms[NORM_SLOPE], terms[NORM_OFFSET]));
    store_lanes(view->out + at, pass == NORM_OUTPUT ? value : vmul(value, terms[NORM_UNIT]), n);
}

/* `count` vectors, `stride` apart. Two sets of sums hide the latency of each. */
CFUND_INLINE void norm_strip(const norm_view *view, norm_pass pass, ptrdiff_t at, ptrdiff_t stride,
                             ptrdiff_t count, ptrdiff_t n, vec *sums) {
    vec odd[2] = {vset(0), vset(0)};
    sums[0] = sums[1] = vset(0);
    for (; count > 1; count -= 2, at += 2 * stride) {
        norm_step(view, pass, at, n, sums);
        norm_step(view, pass, at + stride, n, odd);
    }
    if (count) norm_step(view, pass, at, n, sums);
    sums[0] = vadd(sums[0], odd[0]);
    sums[1] = vadd(sums[1], odd[1]);
}

/* A pass that sums adds to *first and *second. */
CFUND_INLINE void norm_run(const norm_view *view, norm_pass pass, ptrdiff_t at, ptrdiff_t count,
                           double *first, double *second) {
    for (const ptrdiff_t end = at + count; at < end; at += 2 * NORM_DEPTH * LANES) {
        const ptrdiff_t length = least(end - at, 2 * NORM_DEPTH * LANES), rest = length % LANES;
        vec sums[2];
        norm_strip(view, pass, at, LANES, length / LANES, LANES, sums);
        if (rest) norm_step(view, pass, at + length - rest, rest, sums);
        if (pass <= NORM_GRADIENTS) *first += vsum(sums[0]), *second += vsum(sums[1]);
    }
}

/* ---- Batch normalisation ---- */

/* n channels from c on, of `rows` channels-last rows. */
CFUND_INLINE void batch_norm_columns(const batch_norm_job *job, norm_view *view, norm_pass pass,
                                     ptrdiff_t row, ptrdiff_t rows, ptrdiff_t c, ptrdiff_t n,
                                     double *totals) {
    const ptrdiff_t channels = job->layout.channels;
    vec sums[2];
    for (int i = 0; i < norm_term_count(pass); i++)
        view->terms[i] = load_lanes((const real *)job->terms + i * channels + c, n);
    norm_strip(view, pass, row * channels + c, channels, rows, n, sums);
    for (int i = 0; i < 2 && pass <= NORM_GRADIENTS; i++) {
        real lanes[LANES];
        vstore(lanes, sums[i]);
        for (ptrdiff_t lane = 0; lane < n; lane++) totals[i * channels + c + lane] += lanes[lane];
    }
}

/* A box of one sample: its channels and its positions, each as a first and a count. */
CFUND_INLINE void batch_norm_box(const batch_norm_job *job, norm_pass pass, ptrdiff_t sample,
                                 cell_span group, cell_span cells, double *totals) {
    const ptrdiff_t channels = job->layout.channels, positions = job->layout.positions;
    const ptrdiff_t end = group.first + group.count;
    norm_view view = {job->x, job->dy, job->out, .relu = job->relu};
    if (!job->layout.channels_last) {
        for (ptrdiff_t c = group.first; c < end; c++) {
            for (int i = 0; i < norm_term_count(pass); i++)
                view.terms[i] = vset(((const real *)job->terms)[i * channels + c]);
            norm_run(&view, pass, (sample * channels + c) * positions + cells.first, cells.count,
                     totals + c, totals + channels + c);
        }
        return;
    }
    const ptrdiff_t depth = pass <= NORM_GRADIENTS ? NORM_DEPTH : 4;
    for (ptrdiff_t i = 0; i < cells.count; i += depth) {
        const ptrdiff_t row = sample * positions + cells.first + i;
        const ptrdiff_t rows = least(depth, cells.count - i);
        ptrdiff_t c = group.first;
        for (; c + LANES <= end; c += LANES)
            batch_norm_columns(job, &view, pass, row, rows, c, LANES, totals);
        if (c < end) batch_norm_columns(job, &view, pass, row, rows, c, end - c, totals);
    }
}

static void batch_norm_clear(const batch_norm_job *job, ptrdiff_t sample, cell_span group,
                             cell_span cells) {
    const ptrdiff_t channels = job->layout.channels, positions = job->layout.positions;
    const int last = job->layout.channels_last;
    const cell_span outer = last ? cells : group, inner = last ? group : cells;
    real *out = (real *)job->out + sample * channels * positions + inner.first;
    for (ptrdiff_t i = outer.first; i < outer.first + outer.count; i++)
        fill(out + i * (last ? channels : positions), 0, inner.count);
}

static void batch_norm_task(void *argument, ptrdiff_t task, int worker) {
    const batch_norm_job *job = argument;
    const ptrdiff_t channels = job->layout.channels, positions = job->layout.positions;
    const ptrdiff_t part = task / job->groups, c = task % job->groups * job->group;
    const ptrdiff_t end = least((part + 1) * job->part, job->layout.samples * positions);
    const cell_span group = {c, least(job->group, channels - c)};
    double *totals = job->sums + part * 2 * channels;
    (void)worker;
    for (int i = 0; i < 2 && job->pass <= NORM_GRADIENTS; i++)
        memset(totals + i * channels + c, 0, (size_t)group.count * sizeof *totals);

    for (ptrdiff_t row = part * job->part, count; row < end; row += count) {
        const ptrdiff_t sample = row / positions, first = row % positions;
        count = least(end - row, positions - first);
        const cell_span cells = {
            first, job->lengths ? least(count, most(job->lengths[sample] - first, 0)) : count};
#define CASE(pass)                                                                                 \
    case pass: batch_norm_box(job, pass, sample, group, cells, totals); break
        switch (job->pass) {
            CASE(NORM_MOMENTS);
            CASE(NORM_GRADIENTS);
            CASE(NORM_OUTPUT);
            CASE(NORM_FIXED_DX);
            CASE(NORM_DX);
        }
#undef CASE
        if (job->pass > NORM_GRADIENTS && cells.count < count)
            batch_norm_clear(job, sample, group,
                             (cell_span){first + cells.count, count - cells.count});
    }
}

/* ---- Layer normalisation ---- */

CFUND_INLINE norm_moments measure_row(const real *x, ptrdiff_t count, double eps) {
    const cfund_dtype dtype = BY_DTYPE(CFUND_FLOAT32, CFUND_FLOAT64);
    const double share = 1 / (double)count;
    norm_moments row = {1, 0, 0, 0};
    for (int attempt = 0; attempt < NORM_ATTEMPTS; attempt++) {
        const norm_view view = {x, .terms = {vset((real)row.unit), vset((real)row.pivot)}};
        double sum = 0, squares = 0;
        norm_run(&view, NORM_MOMENTS, 0, count, &sum, &squares);
        if (refine_moments(&row, dtype, eps, sum * share, squares * share)) break;
    }
    return row;
}

static void layer_norm_task(void *argument, ptrdiff_t task, int worker) {
    const layer_norm_job *job = argument;
    const ptrdiff_t count = job->columns;
    const ptrdiff_t end = least((task + 1) * job->part, job->rows);
    const real *restrict weight = job->weight, *restrict bias = job->bias;
    double *restrict totals = job->sums ? job->sums + task * 2 * count : NULL;
    (void)worker;
    if (totals) memset(totals, 0, (size_t)count * 2 * sizeof *totals);

    for (ptrdiff_t i = task * job->part; i < end; i++) {
        const real *x = (const real *)job->x + i * count;
        real *out = (real *)job->out + i * count;
        const norm_moments row = measure_row(x, count, job->eps);
        const double inverse = inverse_deviation(row, job->eps);
        const real unit = (real)row.unit, pivot = (real)row.pivot;
        const real scale = (real)inverse, shift = (real)(-row.rest * inverse);
        if (!job->dy) {
            for (ptrdiff_t j = 0; j < count; j++) {
                const real normal = (x[j] * unit - pivot) * scale + shift;
                out[j] = (weight ? normal * weight[j] : normal) + (bias ? bias[j] : 0);
            }
            continue;
        }

        /* With g = dy weight, the row is one channel of a batch normalisation. */
        const real *dy = (const real *)job->dy + i * count;
        for (ptrdiff_t j = 0; j < count; j++) out[j] = weight ? dy[j] * weight[j] : dy[j];
        for (ptrdiff_t j = 0; totals && j < count; j++) {
            totals[j] += dy[j];
            totals[count + j] += dy[j] * ((x[j] * unit - pivot) * scale + shift);
        }
        norm_view view = {x, out, out, .terms = {vset(unit), vset(pivot), vset(scale)}};
        double sum = 0, along = 0;
        norm_run(&view, NORM_GRADIENTS, 0, count, &sum, &along);
        const double share = inverse / (double)count;
        const double slope = -share * (along - row.rest * sum) * inverse * inverse;
        view.terms[NORM_SLOPE] = vset((real)slope);
        view.terms[NORM_OFFSET] = vset((real)(-share * sum - row.rest * slope));
        norm_run(&view, NORM_DX, 0, count, NULL, NULL);
    }
}
