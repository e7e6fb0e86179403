/* Sliding windows over planes in C order that are too few to fill a vector. Lanes are windows of
 * one row, which have one shape away from its ends; there they go one at a time. A cell's mark
 * along the row is its distance from the start of the window. */

/* One row of targets, and the rows of sources that it reads. */
typedef struct {
    const real *source, *won; /* the plane of sources and, going backward, of their winners */
    real *target, *winners;   /* the row */
    ptrdiff_t d, h;
    cell_span deep, high;
} pool_row;

/* The first lane's sources along the row, and how their mark or weight starts and goes on. */
typedef struct {
    cell_span cells;
    ptrdiff_t step, spacing; /* from one source to the next, and from one lane to the next */
    real mark, mark_step, weight;
} pool_taps;

/* One cell or, if n is LANES, that many at `spacing` from each other. */
CFUND_INLINE vec load_spaced(const real *at, ptrdiff_t spacing, int n) {
    if (spacing == 1 || n == 1) return load_lanes(at, n);
    if (spacing == 2) {
        vec pair[2] = {vload(at), vload_part(at + LANES, LANES - 1)};
        unzip(pair);
        return pair[0];
    }
    real cells[LANES];
    CFUND_UNROLL
    for (int lane = 0; lane < LANES; lane++) cells[lane] = at[lane * spacing];
    return vload(cells);
}

/* The mode and n must be constants once inlined. */
CFUND_INLINE vec pool_reduce(const gather_job *job, pool_row row, gather_mode mode, int n,
                             pool_taps taps, vec *winner) {
    const real *deep = job->values[0], *high = job->values[1];
    const int sums = mode == GATHER_MEAN || mode == GATHER_SHARE;
    const int picks = mode == GATHER_MAX || mode == GATHER_WINNER;
    vec result = vset(picks && !job->relu ? -(real)INFINITY : 0);
    if (mode == GATHER_WINNER)
        *winner = vset(job->relu ? -1 : deep[row.deep.first] + high[row.high.first] + taps.mark);
    for (ptrdiff_t i = 0, z = row.deep.first; i < row.deep.count; i++, z += job->step[0]) {
        for (ptrdiff_t j = 0, y = row.high.first; j < row.high.count; j++, y += job->step[1]) {
            const ptrdiff_t line = (z * job->from[1] + y) * job->from[2];
            vec part = vset(0), value = vset(0);
            if (mode == GATHER_WINNER) value = vset(deep[z] + high[y] + taps.mark);
            if (mode == GATHER_ROUTE) value = vset(deep[row.d] + high[row.h] + taps.mark);
            for (ptrdiff_t k = 0, x = taps.cells.first; k < taps.cells.count; k++, x += taps.step) {
                if (mode == GATHER_SHARE) {
                    const cfund_resampling *layer = job->layer;
                    if (n == 1)
                        taps.weight = (real)window_weight(layer, 2, sliding_window(layer, 2, x));
                    value = vset(deep[z] * high[y] * taps.weight);
                }
                if (mode == GATHER_ROUTE) *winner = load_lanes(row.won + line + x, n);
                gather_take(mode, load_spaced(row.source + line + x, taps.spacing, n), value,
                            sums ? &part : &result, winner);
                value = vadd(value, vset(taps.mark_step));
            }
            if (sums) result = vadd(result, part);
        }
    }
    return mode == GATHER_MEAN ? vmul(result, vset(deep[row.d] * high[row.h] * taps.weight))
                               : result;
}

static pool_taps pool_taps_of_output(const cfund_resampling *layer, ptrdiff_t w) {
    const cell_window window = sliding_window(layer, 2, w);
    const ptrdiff_t step = layer->dilation[2];
    const cell_span cells = cells_inside(window, layer->input[2], step);
    const real mark = (real)(cells.first - window.start);
    const real weight = (real)window_weight(layer, 2, window);
    return (pool_taps){cells, step, layer->stride[2], mark, (real)step, weight};
}

/* The outputs whose window lies around input x. */
static pool_taps pool_taps_of_input(const cfund_resampling *layer, ptrdiff_t x) {
    const ptrdiff_t stride = layer->stride[2];
    const ptrdiff_t first = ceil_div(most(x + 1 - sliding_window(layer, 2, 0).end, 0), stride);
    const ptrdiff_t end = least((x + layer->padding[2]) / stride + 1, layer->output[2]);
    const real mark = (real)(x - sliding_window(layer, 2, first).start);
    const real weight = (real)window_weight(layer, 2, (cell_window){0, layer->kernel[2]});
    return (pool_taps){{first, end - first}, 1, 1, mark, -(real)stride, weight};
}

CFUND_INLINE void pool_store(const gather_job *job, pool_row row, gather_mode mode, int n,
                             pool_taps taps, ptrdiff_t w) {
    vec winner = vset(0);
    store_lanes(row.target + w, pool_reduce(job, row, mode, n, taps, &winner), n);
    if (mode == GATHER_WINNER) store_lanes(row.winners + w, winner, n);
}

/* Vectors of targets from `first` on, `period` apart: `count` of each lane's, which is at least
 * LANES. The last vector overlaps the one before. With period 2, this takes `first + 1` too. */
CFUND_INLINE void pool_vectors(const gather_job *job, pool_row row, gather_mode mode,
                               ptrdiff_t first, ptrdiff_t period, ptrdiff_t count) {
    const int backward = mode == GATHER_ROUTE || mode == GATHER_SHARE;
    const pool_taps origin =
        (backward ? pool_taps_of_input : pool_taps_of_output)(job->layer, first);
    const pool_taps odd_origin = period == 2 ? pool_taps_of_input(job->layer, first + 1) : origin;
    for (ptrdiff_t next = 0; next < count; next += LANES) {
        const ptrdiff_t i = least(next, count - LANES), w = first + i * period;
        pool_taps taps = origin, odd_taps = odd_origin;
        if (backward) taps.step = taps.spacing = odd_taps.step = odd_taps.spacing = 1;
        taps.cells.first += i * taps.spacing;
        odd_taps.cells.first += i;
        if (period == 1) {
            pool_store(job, row, mode, LANES, taps, w);
            continue;
        }
        vec unused = vset(0);
        const vec result = pool_reduce(job, row, mode, LANES, taps, &unused);
        if (period == 2) {
            const vec odd = pool_reduce(job, row, mode, LANES, odd_taps, &unused);
            vstore(row.target + w, vzip_low(result, odd));
            vstore(row.target + w + LANES, vzip_high(result, odd));
        } else {
            real cells[LANES];
            vstore(cells, result);
            for (int lane = 0; lane < LANES; lane++) row.target[w + lane * period] = cells[lane];
        }
    }
}

/* Targets `first` to `end` of a row. */
CFUND_INLINE void pool_cells(const gather_job *job, pool_row row, gather_mode mode, ptrdiff_t first,
                             ptrdiff_t end) {
    const int backward = mode == GATHER_ROUTE || mode == GATHER_SHARE;
    const ptrdiff_t period = backward ? job->layer->stride[2] : 1;
    const ptrdiff_t low = most(first, job->regular.first);
    ptrdiff_t count = (least(end, job->regular.first + job->regular.count) - low) / period;
    if (count < LANES) count = 0;
    for (ptrdiff_t phase = 0; count && phase < (period == 2 ? 1 : period); phase++)
        pool_vectors(job, row, mode, low + phase, period, count);
    for (ptrdiff_t w = first; w < end; w++) {
        if (w == low && (w += count * period) == end) break;
        pool_store(job, row, mode, 1,
                   (backward ? pool_taps_of_input : pool_taps_of_output)(job->layer, w), w);
    }
}

/* A task takes `band` cells of each of `width` rows. */
static void pool_rows_task(void *argument, ptrdiff_t task, int worker) {
    const gather_job own = *(const gather_job *)argument, *job = &own;
    const ptrdiff_t sources = job->from[0] * job->from[1] * job->from[2];
    const ptrdiff_t rows = job->to[0] * job->to[1], first_row = task / job->bands * job->width;
    const ptrdiff_t first = task % job->bands * job->band;
    const ptrdiff_t end = least(first + job->band, job->to[2]);
    real *winners = job->winners;
    (void)worker;
    for (ptrdiff_t i = first_row; i < least(first_row + job->width, job->planes * rows); i++) {
        const ptrdiff_t plane = i / rows, d = i % rows / job->to[1], h = i % rows % job->to[1];
        const pool_row row = {(const real *)job->source + plane * sources,
                              job->mode == GATHER_ROUTE ? winners + plane * sources : NULL,
                              (real *)job->target + i * job->to[2],
                              job->mode == GATHER_WINNER ? winners + i * job->to[2] : NULL,
                              d,
                              h,
                              job->spans[0][d],
                              job->spans[1][h]};
        switch (job->mode) {
        case GATHER_MAX: pool_cells(job, row, GATHER_MAX, first, end); break;
        case GATHER_WINNER: pool_cells(job, row, GATHER_WINNER, first, end); break;
        case GATHER_MEAN: pool_cells(job, row, GATHER_MEAN, first, end); break;
        case GATHER_ROUTE: pool_cells(job, row, GATHER_ROUTE, first, end); break;
        case GATHER_SHARE: pool_cells(job, row, GATHER_SHARE, first, end); break;
        }
    }
}
