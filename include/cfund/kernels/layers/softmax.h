/* Softmax and its logarithm, over a series of vectors. A long channels-last row is one series,
 * whose lanes are folded together; otherwise each lane is a position of its own. */

#define SOFTMAX_STAGE 4096
#define SOFTMAX_BLOCK 256 /* the most positions on a stage */

typedef struct {
    ptrdiff_t count, stride; /* the vectors */
    ptrdiff_t lanes, last;   /* in use in each, and in the last */
    int folded, is_short;
    ptrdiff_t next; /* how far on the next series starts, if it is worth fetching */
} softmax_series;

/* Runs a statement for each vector, which is at `at` and has `n` lanes. */
#define FOR_SERIES(series, ...)                                                                    \
    do {                                                                                           \
        ptrdiff_t at = 0, n = series.lanes;                                                        \
        for (ptrdiff_t left = series.count; left > 1; left--, at += series.stride) __VA_ARGS__;    \
        n = series.last;                                                                           \
        __VA_ARGS__;                                                                               \
    } while (0)

CFUND_INLINE vec softmax_total(vec x, softmax_series series) {
    return series.folded ? vset(vsum(x)) : x;
}

/* log x for x from 1 to 2^64: halves x down to below 2. */
CFUND_INLINE vec log_of_total(vec x) {
    vec halvings = vset(0);
    CFUND_UNROLL
    for (int bit = 5; bit >= 0; bit--) {
        const real power = (real)((uint64_t)1 << (1 << bit));
        const vmask small = vless(x, vset(power));
        x = vselect(small, x, vmul(x, vset(1 / power)));
        halvings = vselect(small, halvings, vadd(halvings, vset((real)(1 << bit))));
    }
    return vfma(halvings, vset((real)0.6931471805599453), log1p_of_fraction(vsub(x, vset(1))));
}

/* Adds with Kahan's correction unless the series is short: a vocabulary has very many terms. */
CFUND_INLINE void softmax_add(vec *total, vec *lost, vec term, softmax_series series) {
    const vec corrected = series.is_short ? term : vadd(term, *lost), sum = vadd(*total, corrected);
    *lost = vsub(corrected, vsub(sum, *total));
    *total = sum;
}

CFUND_INLINE vec softmax_top(const real *x, softmax_series series) {
    vec top = vset(-REAL_MAX);
    FOR_SERIES(series, top = vmax(top, keep_lanes(load_lanes(x + at, n), n, -REAL_MAX)));
    return series.folded ? greatest_lane(top) : top;
}

/* Sums exp(x - top). Without `logarithm`, the terms are left in y. */
CFUND_INLINE vec softmax_sum(real *y, const real *x, softmax_series series, int logarithm,
                             vec top) {
    vec total = vset(0), lost = vset(0);
    FOR_SERIES(series, {
        const vec term = keep_lanes(vexp(below_top(load_lanes(x + at, n), top)), n, 0);
        if (series.next) cfund_prefetch(x + at + series.next), cfund_prefetch(y + at + series.next);
        softmax_add(&total, &lost, term, series);
        if (!logarithm) store_lanes(y + at, term, n);
    });
    return softmax_total(total, series);
}

/* What to take from each logarithm, or to scale each term by. A total of zero means that every
 * input was -inf, for which the result is NaN. */
CFUND_INLINE vec softmax_norm(vec total, int logarithm) {
    return logarithm ? vmul(log_of_total(total), vdiv(total, total)) : vdiv(vset(1), total);
}

CFUND_INLINE void softmax_finish(real *y, const real *x, softmax_series series, int logarithm,
                                 vec top, vec norm) {
    if (logarithm)
        FOR_SERIES(series,
                   store_lanes(y + at, vsub(below_top(load_lanes(x + at, n), top), norm), n));
    else
        FOR_SERIES(series, store_lanes(y + at, vmul(load_lanes(y + at, n), norm), n));
}

/* dx = y (dy - sum dy y), or dy - exp(y) sum dy for the logarithm. */
CFUND_INLINE void softmax_backward(real *dx, const real *dy, const real *y, softmax_series series,
                                   int logarithm) {
    vec total = vset(0), lost = vset(0);
    FOR_SERIES(series, {
        const vec g = load_lanes(dy + at, n);
        if (series.next) {
            cfund_prefetch(dy + at + series.next), cfund_prefetch(y + at + series.next);
            cfund_prefetch(dx + at + series.next);
        }
        softmax_add(&total, &lost, logarithm ? g : vmul(g, load_lanes(y + at, n)), series);
    });
    total = softmax_total(total, series);
    FOR_SERIES(series, {
        const vec g = load_lanes(dy + at, n);
        const vec out = load_lanes(y + at, n);
        store_lanes(dx + at, logarithm ? vfnma(vexp(out), total, g) : vmul(out, vsub(g, total)), n);
    });
}

#undef FOR_SERIES

CFUND_INLINE void softmax_at(const pointwise_job *job, ptrdiff_t at, softmax_series series) {
    const real *x = (const real *)job->x + at;
    real *out = (real *)job->out + at;
    if (job->backward) {
        softmax_backward(out, (const real *)job->other + at, x, series, job->logarithm);
        return;
    }
    const vec top = softmax_top(x, series);
    const vec total = softmax_sum(out, x, series, job->logarithm, top);
    softmax_finish(out, x, series, job->logarithm, top, softmax_norm(total, job->logarithm));
}

/* In place, on whole vectors of positions. Each step is one long chain for a short series, so it
 * is taken for all of them before the next, which lets the CPU overlap the chains. */
CFUND_INLINE void softmax_block(real *x, softmax_series series, int logarithm) {
    vec tops[SOFTMAX_BLOCK / LANES], norms[SOFTMAX_BLOCK / LANES];
    const ptrdiff_t count = series.stride / LANES;
    for (ptrdiff_t i = 0; i < count; i++) tops[i] = softmax_top(x + i * LANES, series);
    for (ptrdiff_t i = 0; i < count; i++)
        norms[i] = softmax_sum(x + i * LANES, x + i * LANES, series, logarithm, tops[i]);
    for (ptrdiff_t i = 0; i < count; i++) norms[i] = softmax_norm(norms[i], logarithm);
    for (ptrdiff_t i = 0; i < count; i++)
        softmax_finish(x + i * LANES, x + i * LANES, series, logarithm, tops[i], norms[i]);
}

/* A few channels at `count` positions, copied so that each channel is a short row in L1. */
static void softmax_staged(const pointwise_job *job, ptrdiff_t at, ptrdiff_t count,
                           ptrdiff_t position_stride, ptrdiff_t channel_stride) {
    CFUND_ALIGNED real x[SOFTMAX_STAGE], dy[SOFTMAX_STAGE];
    const ptrdiff_t channels = job->layout.channels, pitch = round_up(count, LANES);
    const softmax_series series = {channels, pitch, LANES, LANES, 0, 1, 0};
    for (ptrdiff_t end = pitch; count < pitch && end <= channels * pitch; end += pitch) {
        vstore(x + end - LANES, vset(0));
        vstore(dy + end - LANES, vset(0));
    }
    copy_matrix(x, 1, pitch, (const real *)job->x + at, position_stride, channel_stride, count,
                channels);
    if (job->backward) {
        copy_matrix(dy, 1, pitch, (const real *)job->other + at, position_stride, channel_stride,
                    count, channels);
        for (ptrdiff_t i = 0; i < count; i += LANES)
            softmax_backward(x + i, dy + i, x + i, series, job->logarithm);
    } else {
        softmax_block(x, series, job->logarithm);
    }
    copy_matrix((real *)job->out + at, position_stride, channel_stride, x, 1, pitch, count,
                channels);
}

static void softmax_task(void *argument, ptrdiff_t task, int worker) {
    const pointwise_job own = *(const pointwise_job *)argument, *job = &own;
    const ptrdiff_t channels = job->layout.channels;
    const ptrdiff_t first = ceil_div(task * LAYER_CHUNK, channels);
    const ptrdiff_t end = ceil_div(chunk_end(job, task), channels);
    const int in_rows = job->layout.channels_last || job->layout.positions == 1;
    const int staged = channels <= 4 * LANES;
    (void)worker;
    if (in_rows && !staged) {
        const ptrdiff_t count = ceil_div(channels, LANES);
        const softmax_series row = {count, LANES, LANES, channels - (count - 1) * LANES, 1, 0, 0};
        for (ptrdiff_t i = first; i < end; i++) softmax_at(job, i * channels, row);
        return;
    }

    /* A task takes the blocks that start among its positions. Rows of all samples run on as one. */
    const ptrdiff_t positions = job->layout.positions * (in_rows ? job->layout.samples : 1);
    const ptrdiff_t block =
        staged ? least(SOFTMAX_STAGE / channels / LANES * LANES, SOFTMAX_BLOCK) : LANES;
    for (ptrdiff_t start = first - first % positions; start < end; start += positions) {
        const ptrdiff_t stop = least(end - start, positions);
        for (ptrdiff_t i = round_up(most(first - start, 0), block); i < stop; i += block) {
            const ptrdiff_t count = least(block, positions - i), at = start * channels + i;
            if (in_rows)
                softmax_staged(job, i * channels, count, channels, 1);
            else if (staged)
                softmax_staged(job, at, count, 1, positions);
            else
                softmax_at(job, at,
                           (softmax_series){channels, positions, count, count, 0, 0,
                                            LINE_BYTES / sizeof(real)});
        }
    }
}
