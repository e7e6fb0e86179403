/* The sweeps of a batch normalisation over its data. api/batch_norm.h names the terms, and g is dy
 * times the activation's slope.
 *
 * A *strip* is a few vectors that share their terms: channels-last, the same channels of successive
 * rows, and otherwise successive positions of one channel. A clamp is applied in registers. Any
 * other activation, or an addend, takes the strip through the stack. The CPU cannot foresee this
 * order, so each strip fetches one further down. */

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

typedef struct {
    const real *x, *dy;
    real *out;
    ptrdiff_t x_step, dy_step, out_step, count, ahead;
    norm_clamp clamp;
    int is_measured; /* If not, dx does not depend on x, even where that is infinite. */
    vec terms[NORM_TERMS];
} norm_strip;

CFUND_INLINE int norm_term_count(norm_sweep sweep) {
    return sweep == NORM_MOMENTS ? NORM_PIVOT + 1 : sweep == NORM_DX ? NORM_TERMS : NORM_SHIFT + 1;
}

CFUND_INLINE int norm_sums(norm_sweep sweep) {
    return sweep == NORM_MOMENTS || sweep == NORM_GRADIENTS;
}

/* Vector i, of n lanes: adds to the two sums, or writes. */
CFUND_INLINE void norm_step(const norm_strip *s, norm_sweep sweep, ptrdiff_t i, ptrdiff_t n,
                            vec *sums) {
    const vec *terms = s->terms, zero = vset(0), x = load_lanes(s->x + i * s->x_step, n);
    vec centred = vfma(x, terms[NORM_UNIT], vsub(zero, terms[NORM_PIVOT])), value;
    cfund_prefetch(s->x + (i + s->ahead) * s->x_step);
    if (sweep == NORM_MOMENTS) {
        value = centred = keep_lanes(centred, n, 0);
    } else {
        const vec z = vfma(centred, terms[NORM_SCALE], terms[NORM_SHIFT]);
        if (sweep == NORM_OUTPUT) {
            cfund_prefetch(s->out + (i + s->ahead) * s->out_step);
            store_lanes(s->out + i * s->out_step, vclamp(z, s->clamp.floor, s->clamp.ceiling), n);
            return;
        }
        cfund_prefetch(s->dy + (i + s->ahead) * s->dy_step);
        value =
            vselect(vless(z, vset(s->clamp.first)), zero, load_lanes(s->dy + i * s->dy_step, n));
        value = vselect(vless(vset(s->clamp.last), z), zero, value);
    }
    if (norm_sums(sweep)) {
        sums[0] = vadd(sums[0], value);
        sums[1] = vfma(value, centred, sums[1]);
        return;
    }
    const vec drift = s->is_measured ? vfma(centred, terms[NORM_SLOPE], terms[NORM_OFFSET]) : zero;
    cfund_prefetch(s->out + (i + s->ahead) * s->out_step);
    store_lanes(s->out + i * s->out_step,
                vmul(vfma(value, terms[NORM_SCALE], drift), terms[NORM_UNIT]), n);
}

/* Two sets of sums hide the latency of each. */
CFUND_INLINE void norm_steps(const norm_strip *s, norm_sweep sweep, ptrdiff_t n, vec *sums) {
    vec odd[2] = {vset(0), vset(0)};
    ptrdiff_t i = 0;
    for (; norm_sums(sweep) && n == LANES && i + 1 < s->count; i += 2) {
        norm_step(s, sweep, i, n, sums);
        norm_step(s, sweep, i + 1, n, odd);
    }
    for (; i < s->count; i++) norm_step(s, sweep, i, n, sums);
    for (int k = 0; k < 2 && norm_sums(sweep); k++) sums[k] = vadd(sums[k], odd[k]);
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

static inline int is_staged(const batch_norm_job *job) {
    const cfund_activation_kind kind = job->spec.activation.kind;
    return job->addend || job->daddend ||
           !(kind == CFUND_IDENTITY || kind == CFUND_RELU || kind == CFUND_RELU6);
}

static inline norm_clamp clamp_of(const batch_norm_job *job) {
    if (is_staged(job) || job->spec.activation.kind == CFUND_IDENTITY) return NO_CLAMP;
    if (job->spec.activation.kind == CFUND_RELU)
        return (norm_clamp){0, INFINITY, REAL_MIN, INFINITY};
    return (norm_clamp){0, 6, REAL_MIN, 6 - 4 * BY_DTYPE(FLT_EPSILON, DBL_EPSILON)};
}

/* Leaves in `stage` the output or, going backward, g; and stores that where the job wants it. The
 * sweep for dx then finds g there, and need not work it out again. */
CFUND_NOINLINE void activate_strip(const batch_norm_job *job, const norm_place *where,
                                   const real *terms, real *stage) {
    const cfund_batch_norm_spec *spec = &job->spec;
    const norm_place place = *where;
    const ptrdiff_t n = place.n, size = place.count * LANES;
    const real *x = job->x, *addend = job->addend, *dy = job->dy;
    const vec unit = vload(terms + NORM_UNIT * LANES), scale = vload(terms + NORM_SCALE * LANES);
    const vec below = vsub(vset(0), vload(terms + NORM_PIVOT * LANES));
    const vec shift = vload(terms + NORM_SHIFT * LANES);
    CFUND_ALIGNED real gradient[NORM_DEPTH * LANES];
#define AT(i, pitch) (strip_start(place, pitch) + (i) * strip_step(place, pitch))
    const ptrdiff_t x_pitch = spec->x_pitch, y_pitch = spec->y_pitch,
                    addend_pitch = spec->addend_pitch;
    for (ptrdiff_t i = 0; i < place.count; i++) {
        vec z = vfma(vfma(load_lanes(x + AT(i, x_pitch), n), unit, below), scale, shift);
        cfund_prefetch(x + AT(i + place.ahead, x_pitch));
        if (addend) {
            cfund_prefetch(addend + AT(i + place.ahead, addend_pitch));
            z = vadd(z, load_lanes(addend + AT(i, addend_pitch), n));
        }
        if (dy) {
            cfund_prefetch(dy + AT(i + place.ahead, y_pitch));
            vstore(gradient + i * LANES, load_lanes(dy + AT(i, y_pitch), n));
        }
        vstore(stage + i * LANES, z);
    }
    const cfund_activation_kind kind = spec->activation.kind;
    if (!dy || kind == CFUND_SIGMOID || kind == CFUND_TANH)
        activate(stage, stage, size, spec->activation);
    if (dy) activate_backward(stage, gradient, stage, size, spec->activation);

    real *out = job->daddend ? job->daddend : job->out;
    const ptrdiff_t out_pitch = dy ? spec->layout.channels : y_pitch;
    for (ptrdiff_t i = 0; out && i < place.count; i++) {
        cfund_prefetch(out + AT(i + place.ahead, out_pitch));
        store_lanes(out + AT(i, out_pitch), vload(stage + i * LANES), n);
    }
#undef AT
}

/* The job's arrays, as a sweep takes them: a strip from the first row on. */
CFUND_INLINE norm_strip arrays_for(const batch_norm_job *job, norm_sweep sweep) {
    const cfund_batch_norm_spec *spec = &job->spec;
    norm_strip arrays = {job->x,
                         job->dy,
                         job->out,
                         spec->x_pitch,
                         spec->y_pitch,
                         spec->y_pitch,
                         .clamp = clamp_of(job),
                         .is_measured = spec->measure};
    if (sweep == NORM_DX) arrays.out_step = spec->layout.channels;
    if (sweep == NORM_DX && is_staged(job)) {
        arrays.dy = job->daddend ? job->daddend : job->out;
        arrays.dy_step = spec->layout.channels;
    }
    return arrays;
}

CFUND_INLINE void sweep_strip(const batch_norm_job *job, const norm_strip *arrays, int staged,
                              norm_sweep sweep, norm_place place, vec *sums) {
    CFUND_ALIGNED real stage[NORM_DEPTH * LANES], terms[NORM_TERMS * LANES];
    norm_strip s = *arrays;
    s.count = place.count, s.ahead = place.ahead;
    s.x += strip_start(place, s.x_step), s.x_step = strip_step(place, s.x_step);
    if (sweep == NORM_GRADIENTS || sweep == NORM_DX)
        s.dy += strip_start(place, s.dy_step), s.dy_step = strip_step(place, s.dy_step);
    if (!norm_sums(sweep))
        s.out += strip_start(place, s.out_step), s.out_step = strip_step(place, s.out_step);
    if (staged && (sweep == NORM_OUTPUT || sweep == NORM_GRADIENTS)) {
        const norm_place where = place;
        for (int i = 0; i <= NORM_SHIFT; i++) vstore(terms + i * LANES, s.terms[i]);
        activate_strip(job, &where, terms, stage);
        if (sweep == NORM_OUTPUT) return;
        s.dy = stage, s.dy_step = LANES;
    }
    if (place.n == LANES)
        norm_steps(&s, sweep, LANES, sums);
    else
        norm_steps(&s, sweep, place.n, sums);
}

/* ---- Boxes: some channels at some positions of one sample ---- */

/* `sweep` must be a constant once inlined. One that sums adds to the totals. */
CFUND_INLINE void sweep_rows(const batch_norm_job *job, norm_sweep sweep, ptrdiff_t sample,
                             cell_span group, cell_span cells, double *totals) {
    const ptrdiff_t channels = job->spec.layout.channels, end = group.first + group.count;
    const ptrdiff_t first = sample * job->spec.layout.positions + cells.first;
    const real *terms = job->terms;
    const int staged = is_staged(job);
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
            sweep_strip(job, &arrays, staged, sweep, place, sums);
            for (int i = 0; i < 2 && norm_sums(sweep); i++)
                add_lanes(totals + i * channels + c, sums[i], n);
        }
    }
}

CFUND_INLINE void sweep_planes(const batch_norm_job *job, norm_sweep sweep, ptrdiff_t sample,
                               cell_span group, cell_span cells, double *totals) {
    const ptrdiff_t channels = job->spec.layout.channels, positions = job->spec.layout.positions;
    const real *terms = job->terms;
    const int staged = is_staged(job);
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
                sweep_strip(job, &arrays, staged, sweep, place, sums);
                done += place.count * n;
            }
            for (int i = 0; i < 2 && norm_sums(sweep); i++)
                totals[i * channels + c] += vsum(sums[i]);
        }
    }
}

static void clear_box(const cfund_layout *layout, real *array, ptrdiff_t pitch, ptrdiff_t sample,
                      cell_span group, cell_span cells) {
    const int last = layout->channels_last;
    const cell_span outer = last ? cells : group, inner = last ? group : cells;
    real *out = array + sample * layout->positions * pitch + inner.first;
    for (ptrdiff_t i = outer.first; i < outer.first + outer.count; i++)
        fill(out + i * (last ? pitch : layout->positions), 0, inner.count);
}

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

    for (ptrdiff_t row = part * job->part, count; row < end; row += count) {
        const ptrdiff_t sample = row / positions, first = row % positions;
        count = least(end - row, positions - first);
        const cell_span cells = {
            first, job->lengths ? least(count, most(job->lengths[sample] - first, 0)) : count};
#define CASE(sweep)                                                                                \
    case sweep:                                                                                    \
        if (layout->channels_last)                                                                 \
            sweep_rows(job, sweep, sample, group, cells, totals);                                  \
        else                                                                                       \
            sweep_planes(job, sweep, sample, group, cells, totals);                                \
        break
        switch (sweep) {
            CASE(NORM_MOMENTS);
            CASE(NORM_GRADIENTS);
            CASE(NORM_OUTPUT);
            CASE(NORM_DX);
        }
#undef CASE
        real *written = !norm_sums(sweep)         ? job->out
                        : sweep == NORM_GRADIENTS ? job->daddend
                                                  : NULL;
        if (written && cells.count < count)
            clear_box(layout, written, sweep == NORM_OUTPUT ? job->spec.y_pitch : channels, sample,
                      group, (cell_span){first + cells.count, count - cells.count});
    }
}
