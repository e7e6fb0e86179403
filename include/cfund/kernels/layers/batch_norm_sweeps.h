/* The sweeps of a batch normalisation over its data. api/batch_norm.h names the terms, and g is dy
 * times the activation's slope.
 *
 * A *strip* is a few vectors that share their terms: channels-last, the same channels of successive
 * rows, and otherwise successive positions of one channel. The CPU cannot foresee this
 * order, so each strip fetches one further down.
 *
 * A clamp with no addend has the quickest loops. In the *general* ones, the sweep that sums g also
 * stores it, and the sweep for dx reads it in place of dy. */

typedef enum {
    NORM_MOMENTS,   /* sums c and c c */
    NORM_GRADIENTS, /* sums g and g c */
    NORM_OUTPUT,
    NORM_DX
} norm_sweep;

/* The most vectors in a strip. Its sums then move to double. */
#define NORM_DEPTH 16
/* Elements on their way from memory: enough to hide its latency. */
#define FETCH_AHEAD 1024

/* A clamp's bounds, and the first and the last value that have a slope. */
typedef struct {
    real floor, ceiling, first, last;
} norm_clamp;

static const norm_clamp NO_CLAMP = {-INFINITY, INFINITY, -INFINITY, INFINITY};
static const norm_clamp RELU_CLAMP = {0, INFINITY, REAL_MIN, INFINITY};

typedef struct {
    const real *x, *dy, *addend;
    real *out;
    ptrdiff_t x_step, dy_step, addend_step, out_step, count, ahead;
    norm_clamp clamp;
    cfund_activation_kind kind;
    real parameter;
    int has_output;
    int is_measured; /* If not, dx does not depend on x, even where that is infinite. */
    vec terms[NORM_TERMS];
} norm_strip;

CFUND_INLINE int norm_term_count(norm_sweep sweep) {
    return sweep == NORM_MOMENTS ? NORM_PIVOT + 1 : sweep == NORM_DX ? NORM_TERMS : NORM_SHIFT + 1;
}

CFUND_INLINE int norm_sums(norm_sweep sweep) {
    return sweep == NORM_MOMENTS || sweep == NORM_GRADIENTS;
}

/* The activation of z or, given dy, g. */
CFUND_INLINE vec norm_activate(const norm_strip *s, vec z, const vec *dy) {
    const cfund_activation_kind kind = s->kind;
    if (!dy) return vactivate(z, kind, s->parameter);
    if (kind == CFUND_SIGMOID && !s->has_output) z = vsigmoid(z);
    if (kind == CFUND_TANH && !s->has_output) z = vtanh(z);
    return vactivate_backward(*dy, z, kind, s->parameter);
}

CFUND_INLINE vec norm_load(const real *first, ptrdiff_t step, ptrdiff_t i, ptrdiff_t ahead,
                           ptrdiff_t n) {
    cfund_prefetch(first + (i + ahead) * step);
    return load_lanes(first + i * step, n);
}

CFUND_INLINE void norm_store(const norm_strip *s, ptrdiff_t i, vec value, ptrdiff_t n) {
    cfund_prefetch(s->out + (i + s->ahead) * s->out_step);
    store_lanes(s->out + i * s->out_step, value, n);
}

/* Vector i, of n lanes: adds to the two sums, or writes. */
CFUND_INLINE void norm_step(const norm_strip *s, norm_sweep sweep, int is_general, ptrdiff_t i,
                            ptrdiff_t n, vec *sums) {
    const vec *terms = s->terms, zero = vset(0), x = norm_load(s->x, s->x_step, i, s->ahead, n);
    vec centred = vfma(x, terms[NORM_UNIT], vsub(zero, terms[NORM_PIVOT])), value;
    if (sweep == NORM_MOMENTS) {
        value = centred = keep_lanes(centred, n, 0);
    } else {
        vec z = vfma(centred, terms[NORM_SCALE], terms[NORM_SHIFT]);
        if (is_general && s->addend) {
            const vec addend = norm_load(s->addend, s->addend_step, i, s->ahead, n);
            z = sweep == NORM_GRADIENTS && s->has_output ? addend : vadd(z, addend);
        }
        if (sweep == NORM_OUTPUT) {
            z = is_general ? norm_activate(s, z, NULL)
                           : vclamp(z, s->clamp.floor, s->clamp.ceiling);
            norm_store(s, i, z, n);
            return;
        }
        value = norm_load(s->dy, s->dy_step, i, s->ahead, n);
        if (is_general) {
            value = norm_activate(s, z, &value);
            if (s->out) norm_store(s, i, value, n);
        } else {
            value = vselect(vless(z, vset(s->clamp.first)), zero, value);
            value = vselect(vless(vset(s->clamp.last), z), zero, value);
        }
    }
    if (norm_sums(sweep)) {
        sums[0] = vadd(sums[0], value);
        sums[1] = vfma(value, centred, sums[1]);
        return;
    }
    const vec drift = s->is_measured ? vfma(centred, terms[NORM_SLOPE], terms[NORM_OFFSET]) : zero;
    norm_store(s, i, vmul(vfma(value, terms[NORM_SCALE], drift), terms[NORM_UNIT]), n);
}

/* Two sets of sums hide the latency of each. */
CFUND_INLINE void norm_steps(const norm_strip *s, norm_sweep sweep, ptrdiff_t n, vec *sums) {
    vec odd[2] = {vset(0), vset(0)};
    ptrdiff_t i = 0;
    for (; norm_sums(sweep) && n == LANES && i + 1 < s->count; i += 2) {
        norm_step(s, sweep, 0, i, n, sums);
        norm_step(s, sweep, 0, i + 1, n, odd);
    }
    for (; i < s->count; i++) norm_step(s, sweep, 0, i, n, sums);
    for (int k = 0; k < 2 && norm_sums(sweep); k++) sums[k] = vadd(sums[k], odd[k]);
}

/* Where speed counts most, the commonest activations have a loop each. Others share one. */
CFUND_INLINE void general_steps(norm_strip s, norm_sweep sweep, ptrdiff_t n, int in_rows,
                                vec *sums) {
    const int is_usual = CFUND_BITS == 32 && LANES > 1 && in_rows && n == LANES;
    vec own[2] = {sums[0], sums[1]};
#define LOOP(lanes)                                                                                \
    for (ptrdiff_t i = 0; i < s.count; i++) norm_step(&s, sweep, 1, i, lanes, own)
    if (is_usual && s.kind == CFUND_RELU)
        LOOP(LANES);
    else if (is_usual && s.kind == CFUND_SILU)
        LOOP(LANES);
    else
        LOOP(n);
#undef LOOP
    sums[0] = own[0], sums[1] = own[1];
}

/* ---- Strips of the job's arrays ---- */

/* Where a strip starts. Channels-first, each array is one long row. */
typedef struct {
    ptrdiff_t row, column, count, n, ahead;
    int in_rows;
} norm_place;

CFUND_INLINE ptrdiff_t strip_start(norm_place place, ptrdiff_t pitch) {
    return place.row * pitch + place.column;
}

CFUND_INLINE ptrdiff_t strip_step(norm_place place, ptrdiff_t pitch) {
    return place.in_rows ? pitch : LANES;
}

/* Whether the job takes the general loops. */
static inline int keeps_gradient(const batch_norm_job *job) {
    const cfund_activation_kind kind = job->spec.activation.kind;
    return job->addend || job->daddend ||
           !(kind == CFUND_IDENTITY || kind == CFUND_RELU || kind == CFUND_RELU6);
}

static inline norm_clamp clamp_of(const batch_norm_job *job) {
    if (keeps_gradient(job) || job->spec.activation.kind == CFUND_IDENTITY) return NO_CLAMP;
    if (job->spec.activation.kind == CFUND_RELU) return RELU_CLAMP;
    return (norm_clamp){0, 6, REAL_MIN, 6 - 4 * BY_DTYPE(FLT_EPSILON, DBL_EPSILON)};
}

/* The job's arrays, as a sweep takes them: a strip from the first row on. */
CFUND_INLINE norm_strip arrays_for(const batch_norm_job *job, norm_sweep sweep) {
    const cfund_batch_norm_spec *spec = &job->spec;
    const cfund_activation activation = spelt_out(spec->activation);
    real *kept = job->daddend ? job->daddend : job->out;
    norm_strip arrays = {.x = job->x,
                         .dy = job->dy,
                         .addend = job->addend,
                         .out = sweep == NORM_GRADIENTS ? kept : job->out,
                         .x_step = spec->x_pitch,
                         .dy_step = spec->y_pitch,
                         .addend_step = spec->addend_pitch,
                         .out_step = sweep == NORM_OUTPUT ? spec->y_pitch : spec->layout.channels,
                         .clamp = clamp_of(job),
                         .kind = activation.kind,
                         .parameter = (real)activation.parameter,
                         .has_output = spec->has_output && job->addend,
                         .is_measured = spec->measure};
    if (sweep == NORM_DX && keeps_gradient(job))
        arrays.dy = kept, arrays.dy_step = spec->layout.channels;
    return arrays;
}

CFUND_INLINE void sweep_strip(const norm_strip *arrays, norm_sweep sweep, int is_general,
                              norm_place place, vec *sums) {
    norm_strip s = *arrays;
    s.count = place.count, s.ahead = place.ahead;
    CFUND_OPAQUE(s.count); /* Or a compiler would write out every turn of the loops. */
#define MOVE(array, step) array += strip_start(place, step), step = strip_step(place, step)
    MOVE(s.x, s.x_step);
    if (sweep == NORM_GRADIENTS || sweep == NORM_DX) MOVE(s.dy, s.dy_step);
    if (is_general && s.addend) MOVE(s.addend, s.addend_step);
    if (!norm_sums(sweep) || (is_general && s.out)) MOVE(s.out, s.out_step);
#undef MOVE
    if (is_general)
        general_steps(s, sweep, place.n, place.in_rows, sums);
    else if (place.n == LANES)
        norm_steps(&s, sweep, LANES, sums);
    else
        norm_steps(&s, sweep, place.n, sums);
}

/* ---- Boxes: some channels at some positions of one sample ---- */

/* `sweep` and `is_general` must be constants once inlined. One that sums adds to the totals. */
CFUND_INLINE void sweep_rows(const batch_norm_job *job, norm_sweep sweep, int is_general,
                             ptrdiff_t sample, cell_span group, cell_span cells, double *totals) {
    const ptrdiff_t channels = job->spec.layout.channels, end = group.first + group.count;
    const ptrdiff_t first = sample * job->spec.layout.positions + cells.first;
    const real *terms = job->terms;
    norm_strip arrays = arrays_for(job, sweep);
    const ptrdiff_t depth = channels <= 64 ? NORM_DEPTH : NORM_DEPTH / 2; /* to stay in L1 */
    const ptrdiff_t ahead = round_up(ceil_div(FETCH_AHEAD, group.count), depth);
    for (ptrdiff_t row = 0; row < cells.count; row += depth) {
        for (ptrdiff_t c = group.first; c < end; c += LANES) {
            const ptrdiff_t n = least(end - c, LANES);
            const norm_place place = {first + row, c, least(depth, cells.count - row), n, ahead, 1};
            vec sums[2] = {vset(0), vset(0)};
            for (int i = 0; i < norm_term_count(sweep); i++)
                arrays.terms[i] = load_lanes(terms + i * channels + c, n);
            sweep_strip(&arrays, sweep, is_general, place, sums);
            for (int i = 0; i < 2 && norm_sums(sweep); i++)
                add_lanes(totals + i * channels + c, sums[i], n);
        }
    }
}

CFUND_INLINE void sweep_planes(const batch_norm_job *job, norm_sweep sweep, int is_general,
                               ptrdiff_t sample, cell_span group, cell_span cells, double *totals) {
    const ptrdiff_t channels = job->spec.layout.channels, positions = job->spec.layout.positions;
    const real *terms = job->terms;
    norm_strip arrays = arrays_for(job, sweep);
    for (ptrdiff_t c = group.first; c < group.first + group.count; c++) {
        const ptrdiff_t first = (sample * channels + c) * positions + cells.first;
        for (int i = 0; i < norm_term_count(sweep); i++)
            arrays.terms[i] = vset(terms[i * channels + c]);
        for (ptrdiff_t done = 0; done < cells.count;) {
            vec sums[2] = {vset(0), vset(0)};
            for (int k = 0; k < 4 && done < cells.count; k++) {
                const ptrdiff_t left = cells.count - done, n = least(left, LANES);
                const norm_place place = {
                    0, first + done,        least(most(left / LANES, 1), NORM_DEPTH),
                    n, FETCH_AHEAD / LANES, 0};
                sweep_strip(&arrays, sweep, is_general, place, sums);
                done += place.count * n;
            }
            for (int i = 0; i < 2 && norm_sums(sweep); i++)
                totals[i * channels + c] += vsum(sums[i]);
        }
    }
}

CFUND_NOINLINE void sweep_box(const batch_norm_job *job, norm_sweep sweep, ptrdiff_t sample,
                              cell_span group, cell_span cells, double *totals) {
#define SWEEP(sweep, is_general)                                                                   \
    (job->spec.layout.channels_last                                                                \
         ? sweep_rows(job, sweep, is_general, sample, group, cells, totals)                        \
         : sweep_planes(job, sweep, is_general, sample, group, cells, totals))
    const int is_general = keeps_gradient(job);
    switch (sweep) {
    case NORM_MOMENTS: SWEEP(NORM_MOMENTS, 0); break;
    case NORM_GRADIENTS: is_general ? SWEEP(NORM_GRADIENTS, 1) : SWEEP(NORM_GRADIENTS, 0); break;
    case NORM_OUTPUT: is_general ? SWEEP(NORM_OUTPUT, 1) : SWEEP(NORM_OUTPUT, 0); break;
    case NORM_DX: SWEEP(NORM_DX, 0); break;
    }
#undef SWEEP
}

/* Few channels waste lanes. Where rows have no gaps, several make one that fills its vectors. */
CFUND_NOINLINE void sweep_narrow(const batch_norm_job *job, norm_sweep sweep, ptrdiff_t sample,
                                 cell_span cells, double *totals) {
    const cfund_batch_norm_spec *spec = &job->spec;
    const ptrdiff_t channels = spec->layout.channels;
    ptrdiff_t width = channels;
    while (width % LANES) width *= 2;
    const ptrdiff_t fold = width / channels, rows = cells.count / fold;
    if (fold > 1 && rows >= NORM_DEPTH &&
        most(spec->x_pitch, most(spec->y_pitch, spec->addend_pitch)) == channels) {
        real terms[NORM_TERMS * GROUP_UNIT * LANES];
        double sums[2 * GROUP_UNIT * LANES];
        batch_norm_job wide = moved_by_rows(job, sample * spec->layout.positions + cells.first);
        wide.spec.layout = (cfund_layout){1, width, rows, 1}, wide.terms = terms;
        wide.spec.x_pitch = wide.spec.y_pitch = wide.spec.addend_pitch = width;
        for (ptrdiff_t i = 0; i < norm_term_count(sweep) * fold; i++)
            copy_run(terms + i * channels, (real *)job->terms + i / fold * channels, channels);
        memset(sums, 0, 2 * (size_t)width * sizeof *sums);
        sweep_box(&wide, sweep, 0, (cell_span){0, width}, (cell_span){0, rows}, sums);
        for (ptrdiff_t i = 0; i < 2 * fold && norm_sums(sweep); i++)
            for (ptrdiff_t c = 0; c < channels; c++)
                totals[i / fold * channels + c] += sums[i * channels + c];
        cells.first += rows * fold, cells.count -= rows * fold;
    }
    sweep_box(job, sweep, sample, (cell_span){0, channels}, cells, totals);
}

static void clear_box(const cfund_layout *layout, real *array, ptrdiff_t pitch, ptrdiff_t sample,
                      cell_span group, cell_span cells) {
    const int last = layout->channels_last;
    const cell_span outer = last ? cells : group, inner = last ? group : cells;
    real *out = array + sample * layout->positions * pitch + inner.first;
    for (ptrdiff_t i = outer.first; i < outer.first + outer.count; i++)
        fill(out + i * (last ? pitch : layout->positions), 0, inner.count);
}
