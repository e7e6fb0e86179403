/* Pooling, upsampling and their gradients. Each target cell reduces a box of source cells, so a
 * task owns its outputs and writes each once. Lanes are channels: planes in C order are transposed,
 * a band at a time, which costs less than the trip to memory. */

#define GATHER_MAX_VECS 4
/* The sum over a large window moves to double after this many cells. */
#define GATHER_RUN 32

/* Channels-last cells of `width` channels. Indices are those of the whole image, less the origin.
 * The winners have no gaps. */
typedef struct {
    const real *source;
    real *target, *winners;
    ptrdiff_t width, source_pitch, target_pitch, source_origin, target_origin;
} gather_image;

/* The channels in registers: `vecs` vectors from channel `first` on, with `last` lanes in the last.
 * The mode and `vecs` must be constants once inlined. */
typedef struct {
    gather_mode mode;
    int vecs;
    ptrdiff_t first, last;
} gather_lanes;

CFUND_INLINE ptrdiff_t gather_lane_count(gather_lanes lanes, int v) {
    return v < lanes.vecs - 1 ? LANES : lanes.last;
}

/* Takes in one source cell. `value` is its mark, its weight, or the mark of the target. In routing,
 * `winner` is the source's own. */
CFUND_INLINE void gather_take(gather_mode mode, vec x, vec value, vec *result, vec *winner) {
    if (mode == GATHER_MEAN) {
        *result = vadd(*result, x);
    } else if (mode == GATHER_SHARE) {
        *result = vfma(x, value, *result);
    } else if (mode == GATHER_ROUTE) {
        *result = vselect(vequal(*winner, value), vadd(*result, x), *result);
    } else {
        const vmask is_number = vequal(x, x);
        if (mode == GATHER_WINNER)
            *winner = vselect(vless(*result, x), value, vselect(is_number, *winner, value));
        *result = vselect(is_number, vmax(x, *result), x);
    }
}

CFUND_INLINE void gather_tap(gather_image image, gather_lanes lanes, ptrdiff_t cell, vec value,
                             vec *result, vec *winner) {
    const real *source =
        image.source + ((cell - image.source_origin) * image.source_pitch + lanes.first);
    CFUND_UNROLL
    for (int v = 0; v < lanes.vecs; v++) {
        const ptrdiff_t n = gather_lane_count(lanes, v);
        if (lanes.mode == GATHER_ROUTE)
            winner[v] = load_lanes(image.winners + cell * image.width + lanes.first + v * LANES, n);
        gather_take(lanes.mode, load_lanes(source + v * LANES, n), value, &result[v], &winner[v]);
    }
}

/* The mark or the weight of a cell. */
CFUND_INLINE vec gather_value(const gather_job *job, gather_mode mode, ptrdiff_t d, ptrdiff_t h,
                              ptrdiff_t w) {
    const real *deep = job->values[0], *high = job->values[1], *wide = job->values[2];
    const int is_mark = mode == GATHER_WINNER || mode == GATHER_ROUTE;
    return vset(is_mark ? deep[d] + high[h] + wide[w] : deep[d] * high[h] * wide[w]);
}

/* What to add to a source's index along an axis, to find its weight for this target. */
CFUND_INLINE ptrdiff_t weight_shift(const gather_job *job, int axis, ptrdiff_t target,
                                    cell_span span) {
    return job->own_weights[axis] ? target * job->own_weights[axis] - span.first : 0;
}

/* Adds cells `first` to `end` of source row (z, y) to the totals. */
CFUND_INLINE void gather_run(const gather_job *job, gather_image image, gather_lanes lanes,
                             ptrdiff_t z, ptrdiff_t y, ptrdiff_t first, ptrdiff_t end,
                             const ptrdiff_t *shift, double *totals) {
    const ptrdiff_t row = (z * job->from[1] + y) * job->from[2];
    vec part[GATHER_MAX_VECS] = {vset(0), vset(0), vset(0), vset(0)}, unused[GATHER_MAX_VECS];
    for (ptrdiff_t x = first; x < end; x++) {
        const vec weight = job->mode == GATHER_MEAN ? vset(1)
                                                    : gather_value(job, GATHER_SHARE, z + shift[0],
                                                                   y + shift[1], x + shift[2]);
        gather_tap(image, lanes, row + x, weight, part, unused);
    }
    real sums[GATHER_MAX_VECS * LANES];
    CFUND_UNROLL
    for (int v = 0; v < lanes.vecs; v++) vstore(sums + v * LANES, part[v]);
    for (int c = 0; c < lanes.vecs * LANES; c++) totals[c] += sums[c];
}

/* The sum over a large box of source cells. */
CFUND_NOINLINE void gather_large_sum(const gather_job *job, const gather_image *image,
                                     gather_lanes lanes, const cell_span *box,
                                     const ptrdiff_t *shift, real *result) {
    double totals[GATHER_MAX_VECS * LANES] = {0};
    const ptrdiff_t end = box[2].first + box[2].count;
#define CASE(vecs)                                                                                 \
    case vecs:                                                                                     \
        gather_run(job, *image, (gather_lanes){GATHER_SHARE, vecs, lanes.first, lanes.last}, z, y, \
                   x, least(x + GATHER_RUN, end), shift, totals);                                  \
        break
    for (ptrdiff_t z = box[0].first; z < box[0].first + box[0].count; z++) {
        for (ptrdiff_t y = box[1].first; y < box[1].first + box[1].count; y++) {
            for (ptrdiff_t x = box[2].first; x < end; x += GATHER_RUN) {
                switch (lanes.vecs) {
                    CASE(1);
                    CASE(2);
                    CASE(4);
                }
            }
        }
    }
#undef CASE
    for (int c = 0; c < GATHER_MAX_VECS * LANES; c++) result[c] = (real)totals[c];
}

/* Target cell (d, h, w), from its box of source cells. */
CFUND_INLINE void gather_cell(const gather_job *job, gather_image image, gather_lanes lanes,
                              ptrdiff_t d, ptrdiff_t h, ptrdiff_t w, cell_span deep, cell_span high,
                              cell_span wide) {
    const gather_mode mode = lanes.mode;
    const int sums = mode == GATHER_MEAN || mode == GATHER_SHARE;
    const int picks = mode == GATHER_MAX || mode == GATHER_WINNER;
    vec result[GATHER_MAX_VECS], winner[GATHER_MAX_VECS], value = vset(-1);
    if (mode == GATHER_ROUTE) value = gather_value(job, mode, d, h, w);
    /* A ReLU is a zero that comes first, and that no cell's mark names. */
    if (mode == GATHER_WINNER && !job->relu)
        value = gather_value(job, mode, deep.first, high.first, wide.first);
    CFUND_UNROLL
    for (int v = 0; v < lanes.vecs; v++) {
        result[v] = vset(picks && !job->relu ? -(real)INFINITY : 0);
        winner[v] = value;
    }

    const ptrdiff_t shift[3] = {weight_shift(job, 0, d, deep), weight_shift(job, 1, h, high),
                                weight_shift(job, 2, w, wide)};
    const int is_large = sums && deep.count * high.count * wide.count > GATHER_DEPTH;
    if (is_large) {
        const cell_span box[3] = {deep, high, wide};
        const gather_job own_job = *job; /* Copies, so that the originals can stay in registers. */
        const gather_image own_image = image;
        const ptrdiff_t own_shift[3] = {shift[0], shift[1], shift[2]};
        real totals[GATHER_MAX_VECS * LANES];
        gather_large_sum(&own_job, &own_image, lanes, box, own_shift, totals);
        CFUND_UNROLL
        for (int v = 0; v < lanes.vecs; v++) result[v] = vload(totals + v * LANES);
    }
    for (ptrdiff_t i = 0, z = deep.first; !is_large && i < deep.count; i++, z += job->step[0]) {
        for (ptrdiff_t j = 0, y = high.first; j < high.count; j++, y += job->step[1]) {
            const ptrdiff_t row = (z * job->from[1] + y) * job->from[2];
            vec part[GATHER_MAX_VECS] = {vset(0), vset(0), vset(0), vset(0)};
            for (ptrdiff_t k = 0, x = wide.first; k < wide.count; k++, x += job->step[2]) {
                if (mode == GATHER_WINNER) value = gather_value(job, mode, z, y, x);
                if (mode == GATHER_SHARE)
                    value = gather_value(job, mode, z + shift[0], y + shift[1], x + shift[2]);
                gather_tap(image, lanes, row + x, value, sums ? part : result, winner);
            }
            CFUND_UNROLL
            for (int v = 0; v < lanes.vecs; v++)
                if (sums) result[v] = vadd(result[v], part[v]);
        }
    }

    if (mode == GATHER_MEAN) value = gather_value(job, mode, d, h, w);
    const ptrdiff_t cell = (d * job->to[1] + h) * job->to[2] + w;
    real *target = image.target + ((cell - image.target_origin) * image.target_pitch + lanes.first);
    CFUND_UNROLL
    for (int v = 0; v < lanes.vecs; v++) {
        const ptrdiff_t n = gather_lane_count(lanes, v);
        store_lanes(target + v * LANES, mode == GATHER_MEAN ? vmul(result[v], value) : result[v],
                    n);
        if (mode == GATHER_WINNER)
            store_lanes(image.winners + cell * image.width + lanes.first + v * LANES, winner[v], n);
    }
}

/* Target cells `first` to `end` of row (d, h). In upsampling, and behind windows that do not
 * overlap, boxes have one cell; bilinear ones are squares of four. Those take copies of the
 * code whose loops are compiled away. */
CFUND_INLINE void gather_cells(const gather_job *job, gather_image image, gather_lanes lanes,
                               ptrdiff_t d, ptrdiff_t h, ptrdiff_t first, ptrdiff_t end) {
    const cell_span deep = job->spans[0][d], high = job->spans[1][h], *wide = job->spans[2];
    const int picks = lanes.mode == GATHER_MAX || lanes.mode == GATHER_WINNER;
    ptrdiff_t w = first;
    if (!picks && deep.count == 1 && high.count == 1)
        for (; w < end && wide[w].count == 1; w++)
            gather_cell(job, image, lanes, d, h, w, (cell_span){deep.first, 1},
                        (cell_span){high.first, 1}, (cell_span){wide[w].first, 1});
    const int has_squares = lanes.mode == GATHER_SHARE && deep.count == 1 && high.count == 2;
    for (; w < end; w++) {
        for (; has_squares && w < end && wide[w].count == 2; w++)
            gather_cell(job, image, lanes, d, h, w, (cell_span){deep.first, 1},
                        (cell_span){high.first, 2}, (cell_span){wide[w].first, 2});
        if (w < end) gather_cell(job, image, lanes, d, h, w, deep, high, wide[w]);
    }
}

CFUND_INLINE void gather_row(const gather_job *job, gather_image image, gather_mode mode,
                             ptrdiff_t d, ptrdiff_t h, ptrdiff_t first, ptrdiff_t end) {
    ptrdiff_t c = 0;
    for (; c + 4 * LANES <= image.width; c += 4 * LANES)
        gather_cells(job, image, (gather_lanes){mode, 4, c, LANES}, d, h, first, end);
    for (; c + LANES < image.width; c += 2 * LANES)
        gather_cells(job, image, (gather_lanes){mode, 2, c, image.width - c - LANES}, d, h, first,
                     end);
    if (c < image.width)
        gather_cells(job, image, (gather_lanes){mode, 1, c, image.width - c}, d, h, first, end);
}

/* Target cells `first` to `end` along the job's axis, and all along the later ones. */
static void gather_band(const gather_job *shared, gather_image image, ptrdiff_t first,
                        ptrdiff_t end) {
    const gather_job own = *shared,
                     *job = &own; /* No store can alias it, so it stays in registers. */
    ptrdiff_t low[3] = {0, 0, 0}, high[3] = {job->to[0], job->to[1], job->to[2]};
    low[job->axis] = first;
    high[job->axis] = end;
    const ptrdiff_t stretch = job->is_slow ? 1 : high[2];
#define CASE(mode)                                                                                 \
    case mode: gather_row(job, image, mode, d, h, w, least(w + stretch, high[2])); break
    for (ptrdiff_t d = low[0]; d < high[0]; d++) {
        for (ptrdiff_t h = low[1]; h < high[1]; h++) {
            for (ptrdiff_t w = low[2]; w < high[2]; w += stretch) {
                if (job->is_slow && cfund_is_interrupted()) return;
                switch (job->mode) {
                    CASE(GATHER_MAX);
                    CASE(GATHER_WINNER);
                    CASE(GATHER_MEAN);
                    CASE(GATHER_ROUTE);
                    CASE(GATHER_SHARE);
                }
            }
        }
    }
#undef CASE
}

/* The source cells, along the job's axis, that target cells `first` to `end` read. */
static cell_span gather_reach(const gather_job *job, ptrdiff_t first, ptrdiff_t end) {
    ptrdiff_t low = job->from[job->axis], high = 0;
    for (ptrdiff_t i = first; i < end; i++) {
        const cell_span span = job->spans[job->axis][i];
        low = least(low, span.first);
        if (span.count) high = most(high, span.first + (span.count - 1) * job->step[job->axis] + 1);
    }
    return (cell_span){low, most(high - low, 0)};
}

static void gather_band_task(void *argument, ptrdiff_t task, int worker) {
    const gather_job *job = argument;
    const ptrdiff_t sources = job->from[0] * job->from[1] * job->from[2];
    const ptrdiff_t targets = job->to[0] * job->to[1] * job->to[2];
    const ptrdiff_t plane = task / job->bands * job->width, first = task % job->bands * job->band;
    const ptrdiff_t end = least(first + job->band, job->to[job->axis]);
    const ptrdiff_t width = least(job->width, job->planes - plane);
    const real *source =
        (const real *)job->source + task / job->bands * job->source_pitch * sources;
    real *target = (real *)job->target + task / job->bands * job->target_pitch * targets;
    real *winners = job->winners;
    /* The winners stay channels-last, since only these kernels read them. */
    if (winners) winners += plane * (job->mode == GATHER_ROUTE ? sources : targets);
    if (!job->stages) {
        gather_band(job,
                    (gather_image){source, target, winners, width, job->source_pitch,
                                   job->target_pitch, 0, 0},
                    first, end);
        return;
    }

    const ptrdiff_t source_slab = sources / job->from[job->axis];
    const ptrdiff_t target_slab = targets / job->to[job->axis];
    const cell_span reach = gather_reach(job, first, end);
    char *stage = job->stages + worker * job->stage_bytes;
    const gather_image image = {(real *)stage,
                                (real *)(stage + job->staged_target),
                                winners,
                                width,
                                width,
                                width,
                                reach.first * source_slab,
                                first * target_slab};
    copy_matrix((real *)stage, width, 1, source + reach.first * source_slab, 1, sources,
                reach.count * source_slab, width);
    gather_band(job, image, first, end);
    copy_matrix(target + first * target_slab, 1, targets, image.target, width, 1,
                (end - first) * target_slab, width);
}

/* Two chains of sums hide each other's latency. */
CFUND_INLINE double plane_sum(const real *x, ptrdiff_t count) {
    double total = 0;
    for (ptrdiff_t i = 0; i < count;) {
        const ptrdiff_t end = least(i + 2 * GATHER_RUN * LANES, count);
        vec even = vset(0), odd = vset(0);
        for (; i + 2 * LANES <= end; i += 2 * LANES)
            even = vadd(even, vload(x + i)), odd = vadd(odd, vload(x + i + LANES));
        for (; i < end; i += LANES) even = vadd(even, load_lanes(x + i, end - i));
        total += vsum(vadd(even, odd));
    }
    return total;
}

/* The mean of whole planes in C order, or its gradient. A task takes `band` planes. */
static void plane_mean_task(void *argument, ptrdiff_t task, int worker) {
    const gather_job *job = argument;
    const ptrdiff_t *shape = job->mode == GATHER_MEAN ? job->from : job->to;
    const ptrdiff_t cells = shape[0] * shape[1] * shape[2];
    const ptrdiff_t end = least((task + 1) * job->band, job->planes);
    const double share = 1 / (double)cells;
    const real *source = job->source;
    real *target = job->target;
    (void)worker;
    for (ptrdiff_t plane = task * job->band; plane < end; plane++) {
        if (job->mode == GATHER_MEAN) {
            target[plane] = (real)(plane_sum(source + plane * cells, cells) * share);
        } else {
            fill(target + plane * cells, (real)(source[plane] * share), cells);
        }
    }
}
