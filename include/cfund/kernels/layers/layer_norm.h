/* Layer normalisation, a block of rows at a time: sums along each row, then the rows' terms side by
 * side in vectors, then the results. With g = dy weight, a row is like a channel of a batch
 * normalisation, and has the terms that api/batch_norm.h names. */

#define ROW_BLOCK 16
/* A row's sums move to double after this many vectors. */
#define ROW_DEPTH 64

enum { SUM_C, SUM_CC, SUM_G, SUM_GC, ROW_SUMS };

typedef struct {
    const real *x, *dy, *weight, *bias;
    real *out;
    ptrdiff_t rows, columns;
    real terms[NORM_TERMS][ROW_BLOCK];
    double sums[ROW_SUMS][ROW_BLOCK];
} row_block;

/* One row, in registers. Its `dy` is NULL in the forward pass. */
typedef struct {
    const real *x, *dy, *weight;
    vec unit, below;
} norm_row;

CFUND_INLINE norm_row norm_row_at(const row_block *b, ptrdiff_t i, int backward) {
    return (norm_row){b->x + i * b->columns, backward ? b->dy + i * b->columns : NULL, b->weight,
                      vset(b->terms[NORM_UNIT][i]), vset(-b->terms[NORM_PIVOT][i])};
}

CFUND_INLINE vec row_centred(norm_row row, ptrdiff_t j, ptrdiff_t n) {
    return vfma(load_lanes(row.x + j, n), row.unit, row.below);
}

CFUND_INLINE vec row_weighted(norm_row row, vec value, ptrdiff_t j, ptrdiff_t n) {
    return row.weight ? vmul(value, load_lanes(row.weight + j, n)) : value;
}

CFUND_INLINE void add_to_row_sums(norm_row row, int backward, ptrdiff_t j, ptrdiff_t n, vec *sums) {
    const vec c = keep_lanes(row_centred(row, j, n), n, 0);
    sums[SUM_C] = vadd(sums[SUM_C], c), sums[SUM_CC] = vfma(c, c, sums[SUM_CC]);
    if (!backward) return;
    const vec g = row_weighted(row, load_lanes(row.dy + j, n), j, n);
    sums[SUM_G] = vadd(sums[SUM_G], g), sums[SUM_GC] = vfma(g, c, sums[SUM_GC]);
}

/* Two sets of sums hide the latency of each. */
CFUND_INLINE void sum_rows(row_block *b, int backward) {
    for (ptrdiff_t i = 0; i < b->rows; i++) {
        const norm_row row = norm_row_at(b, i, backward);
        double totals[ROW_SUMS] = {0};
        for (ptrdiff_t j = 0; j < b->columns;) {
            const ptrdiff_t end = least(j + ROW_DEPTH * LANES, b->columns);
            vec even[ROW_SUMS], odd[ROW_SUMS];
            for (int k = 0; k < ROW_SUMS; k++) even[k] = odd[k] = vset(0);
            for (; j + 2 * LANES <= end; j += 2 * LANES) {
                add_to_row_sums(row, backward, j, LANES, even);
                add_to_row_sums(row, backward, j + LANES, LANES, odd);
            }
            for (; j < end; j += LANES) add_to_row_sums(row, backward, j, end - j, even);
            for (int k = 0; k < 2 + 2 * backward; k++) totals[k] += vsum(vadd(even[k], odd[k]));
        }
        for (int k = 0; k < ROW_SUMS; k++) b->sums[k][i] = totals[k];
    }
}

static void measure_rows(row_block *b, const layer_norm_job *job) {
    const double share = 1 / (double)b->columns, eps = job->eps;
    const double mean_share = job->keeps_mean ? 0 : share;
    real *unit = b->terms[NORM_UNIT], *pivot = b->terms[NORM_PIVOT];
    fill(unit, 1, ROW_BLOCK);
    fill(pivot, 0, ROW_BLOCK);
    do {
        if (b->dy)
            sum_rows(b, 1);
        else
            sum_rows(b, 0);
    } while (refine_terms(unit, pivot, b->sums[SUM_C], b->sums[SUM_CC], b->rows, mean_share, share,
                          eps));
    CFUND_AS_VECTORS
    for (ptrdiff_t i = 0; i < b->rows; i++) {
        const double sum = b->sums[SUM_G][i];
        const norm_moments m = measured_moments(unit[i], pivot[i], b->sums[SUM_C][i] * mean_share,
                                                b->sums[SUM_CC][i] * share);
        const double inverse = inverse_deviation(m, eps);
        const double slope =
            -share * inverse * (b->sums[SUM_GC][i] - m.rest * sum) * inverse * inverse;
        b->terms[NORM_SCALE][i] = (real)inverse,
        b->terms[NORM_SHIFT][i] = (real)(-m.rest * inverse);
        b->terms[NORM_SLOPE][i] = (real)slope;
        b->terms[NORM_OFFSET][i] = (real)(-mean_share * inverse * sum - m.rest * slope);
    }
}

/* Adds the block's dbias to the totals, and its dweight after them. */
static void sum_columns(const row_block *b, double *totals) {
    for (ptrdiff_t j = 0; j < b->columns; j += LANES) {
        const ptrdiff_t n = least(b->columns - j, LANES);
        vec dbias = vset(0), dweight = vset(0);
        for (ptrdiff_t i = 0; i < b->rows; i++) {
            const norm_row row = norm_row_at(b, i, 1);
            const vec dy = load_lanes(row.dy + j, n);
            const vec normal = vfma(row_centred(row, j, n), vset(b->terms[NORM_SCALE][i]),
                                    vset(b->terms[NORM_SHIFT][i]));
            dbias = vadd(dbias, dy), dweight = vfma(dy, normal, dweight);
        }
        add_lanes(totals + j, dbias, n);
        add_lanes(totals + b->columns + j, dweight, n);
    }
}

CFUND_INLINE void write_rows(const row_block *b, int backward) {
    const ptrdiff_t columns = b->columns, ahead = b->rows * columns;
    const real *bias = b->bias;
    for (ptrdiff_t i = 0; i < b->rows; i++) {
        const norm_row row = norm_row_at(b, i, backward);
        const vec scale = vset(b->terms[NORM_SCALE][i]), shift = vset(b->terms[NORM_SHIFT][i]);
        const vec slope = vset(b->terms[NORM_SLOPE][i]), offset = vset(b->terms[NORM_OFFSET][i]);
        real *out = b->out + i * columns;
        for (ptrdiff_t j = 0; j < columns; j += LANES) {
            const ptrdiff_t n = columns - j;
            const vec c = row_centred(row, j, n);
            const vec value = row_weighted(
                row, backward ? load_lanes(row.dy + j, n) : vfma(c, scale, shift), j, n);
            cfund_prefetch_far(row.x + j + ahead);
            if (backward) {
                cfund_prefetch_far(row.dy + j + ahead);
                store_lanes(out + j, vmul(vfma(value, scale, vfma(c, slope, offset)), row.unit), n);
            } else {
                store_lanes(out + j, bias ? vadd(value, load_lanes(bias + j, n)) : value, n);
            }
        }
    }
}

static void layer_norm_task(void *argument, ptrdiff_t task, int worker) {
    const layer_norm_job *job = argument;
    const ptrdiff_t columns = job->columns, end = least((task + 1) * job->part, job->rows);
    double *totals = job->sums ? job->sums + task * 2 * columns : NULL;
    const ptrdiff_t height =
        least(ceil_div((totals ? 2 : 1) * LAYER_CHUNK / 2, columns), ROW_BLOCK);
    row_block b = {.weight = job->weight, .bias = job->bias, .columns = columns};
    (void)worker;
    if (totals) memset(totals, 0, (size_t)columns * 2 * sizeof *totals);
    for (ptrdiff_t first = task * job->part; first < end; first += height) {
        b.x = (const real *)job->x + first * columns, b.out = (real *)job->out + first * columns;
        b.dy = job->dy ? (const real *)job->dy + first * columns : NULL;
        b.rows = least(height, end - first);
        measure_rows(&b, job);
        if (totals) sum_columns(&b, totals);
        if (b.dy)
            write_rows(&b, 1);
        else
            write_rows(&b, 0);
    }
}
