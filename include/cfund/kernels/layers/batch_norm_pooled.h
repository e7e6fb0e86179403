/* The sweeps of a batch normalisation that ends in a max pool. The array between the two never
 * exists, in either direction: each sweep finds the winner of each window again. That is the cell
 * with the greatest z, the output before its activation, since the activation never falls. */

/* One vector of channels, in some windows of one row. */
typedef struct {
    const real *x, *dy;
    real *out; /* y or dx */
    ptrdiff_t count, n, cells;
    ptrdiff_t ahead;          /* the positions from this strip to the next, which it fetches */
    const ptrdiff_t *offsets; /* of each cell of a window, in positions */
    ptrdiff_t x_pitch, y_pitch, channels, width; /* `width` is that of a window */
    norm_clamp clamp;
    real leak; /* the slope below the clamp */
    vec terms[NORM_TERMS];
} pooled_strip;

CFUND_INLINE vec centred_cell(const pooled_strip *s, ptrdiff_t position, ptrdiff_t n) {
    const vec x = load_lanes(s->x + position * s->x_pitch, n);
    return vfma(x, s->terms[NORM_UNIT], vsub(vset(0), s->terms[NORM_PIVOT]));
}

CFUND_INLINE vec leaked(const pooled_strip *s, vec x) {
    return vselect(vequal(vset(s->leak), vset(0)), vset(0), vmul(x, vset(s->leak)));
}

CFUND_INLINE void store_dx(const pooled_strip *s, ptrdiff_t position, vec centred, vec g,
                           ptrdiff_t n) {
    const vec *terms = s->terms, drift = vfma(centred, terms[NORM_SLOPE], terms[NORM_OFFSET]);
    store_lanes(s->out + position * s->channels,
                vmul(vfma(g, terms[NORM_SCALE], drift), terms[NORM_UNIT]), n);
}

CFUND_INLINE void sweep_window(const pooled_strip *s, norm_sweep sweep, ptrdiff_t i, ptrdiff_t n,
                               vec *sums) {
    const vec zero = vset(0), scale = s->terms[NORM_SCALE], shift = s->terms[NORM_SHIFT];
    const ptrdiff_t first = i * s->width, ahead = first + s->ahead;
    vec winner = centred_cell(s, first, n), top = vfma(winner, scale, shift);
    cfund_prefetch(s->x + ahead * s->x_pitch);
    for (ptrdiff_t k = 1; k < s->cells; k++) {
        const vec centred = centred_cell(s, first + s->offsets[k], n);
        const vec z = vfma(centred, scale, shift);
        cfund_prefetch(s->x + (ahead + s->offsets[k]) * s->x_pitch);
        winner = vselect(vless(top, z), centred, winner), top = vmax(z, top);
    }
    const vmask is_low = vless(top, vset(s->clamp.first));
    if (sweep == NORM_OUTPUT) {
        const vec low = leaked(s, top);
        store_lanes(s->out + i * s->y_pitch,
                    vselect(is_low, low, vmin(vset(s->clamp.ceiling), top)), n);
        return;
    }
    const vec dy = load_lanes(s->dy + i * s->y_pitch, n);
    vec g = vselect(is_low, leaked(s, dy), dy);
    g = vselect(vless(vset(s->clamp.last), top), zero, g);
    if (sweep == NORM_GRADIENTS) {
        sums[0] = vadd(sums[0], g), sums[1] = vfma(g, winner, sums[1]);
        return;
    }
    for (ptrdiff_t k = 0; k < s->cells; k++) { /* The first of equal cells takes it all. */
        const vec centred = centred_cell(s, first + s->offsets[k], n);
        const vmask wins = vequal(centred, winner);
        cfund_prefetch(s->out + (ahead + s->offsets[k]) * s->channels);
        store_dx(s, first + s->offsets[k], centred, vselect(wins, g, zero), n);
        g = vselect(wins, zero, g);
    }
}

CFUND_INLINE void sweep_windows(const pooled_strip *s, norm_sweep sweep, vec *sums) {
    for (ptrdiff_t i = 0; i < s->count; i++) sweep_window(s, sweep, i, s->n, sums);
}

/* Writes dx for the cells past the last window of a row: to its right and, in the last row, below.
 */
CFUND_INLINE void finish_margins(const pooled_strip *s, const cfund_batch_norm_spec *spec,
                                 ptrdiff_t start) {
    const ptrdiff_t row = start / spec->image[1] % spec->image[0], col = start % spec->image[1];
    const ptrdiff_t height = spec->image[0] - row, width = spec->image[1], high = spec->window[0];
    for (ptrdiff_t y = 0; y < (height < 2 * high ? height : high); y++)
        for (ptrdiff_t x = y < high ? col + s->count * s->width : 0; x < width; x++) {
            const ptrdiff_t position = y * width + x - col;
            store_dx(s, position, centred_cell(s, position, s->n), vset(0), s->n);
        }
}

/* The position of the first cell of a window, among those of all the images. */
static inline ptrdiff_t window_start(const cfund_batch_norm_spec *spec, ptrdiff_t window) {
    const ptrdiff_t rows = spec->image[0] / spec->window[0],
                    cols = spec->image[1] / spec->window[1];
    const ptrdiff_t row =
        window / cols / rows * spec->image[0] + window / cols % rows * spec->window[0];
    return row * spec->image[1] + window % cols * spec->window[1];
}

/* A part takes its share of the windows. */
CFUND_NOINLINE void sweep_pooled(const batch_norm_job *job, norm_sweep sweep, ptrdiff_t part,
                                 cell_span group, double *totals) {
    const cfund_batch_norm_spec *spec = &job->spec;
    const ptrdiff_t *image = spec->image, *window = spec->window, channels = spec->layout.channels;
    const ptrdiff_t cols = image[1] / window[1];
    const ptrdiff_t windows = pooled_positions(spec), share = ceil_div(windows, job->parts);
    const int leaks = spec->activation.kind == CFUND_LEAKY_RELU;
    ptrdiff_t offsets[CFUND_NORM_MAX_WINDOW];
    pooled_strip s = {.cells = window[0] * window[1],
                      .offsets = offsets,
                      .x_pitch = spec->x_pitch,
                      .y_pitch = spec->y_pitch,
                      .channels = channels,
                      .width = window[1],
                      .clamp = leaks ? RELU_CLAMP : clamp_of(job),
                      .leak = leaks ? (real)spec->activation.parameter : 0};
    for (ptrdiff_t k = 0; k < s.cells; k++) offsets[k] = k / window[1] * image[1] + k % window[1];

    /* A row is cut into even strips that stay in L1, while each vector of channels takes its turn.
     */
    const ptrdiff_t longest =
        least(most(2 * FETCH_AHEAD / (s.cells * channels), 8), 2 * NORM_DEPTH);
    const ptrdiff_t strip = ceil_div(cols, ceil_div(cols, longest));
    const ptrdiff_t end = least((part + 1) * share, windows);
    ptrdiff_t position = window_start(spec, part * share);
    for (ptrdiff_t at = part * share; at < end; at += s.count, position += s.ahead) {
        const ptrdiff_t left = cols - at % cols;
        s.count = least(least(left, end - at), strip);
        s.ahead = s.count < left ? s.count * s.width : window_start(spec, at + left) - position;
        for (ptrdiff_t c = group.first; c < group.first + group.count; c += LANES) {
            vec sums[2] = {vset(0), vset(0)};
            s.n = least(group.first + group.count - c, LANES);
            s.x = (const real *)job->x + position * s.x_pitch + c;
            for (int i = 0; i < NORM_TERMS; i++)
                s.terms[i] = load_lanes((const real *)job->terms + i * channels + c, s.n);
            if (sweep == NORM_OUTPUT) {
                s.out = (real *)job->out + at * s.y_pitch + c;
                sweep_windows(&s, NORM_OUTPUT, sums);
                continue;
            }
            s.dy = (const real *)job->dy + at * s.y_pitch + c;
            if (sweep == NORM_GRADIENTS) {
                sweep_windows(&s, NORM_GRADIENTS, sums);
                for (int i = 0; i < 2; i++) add_lanes(totals + i * channels + c, sums[i], s.n);
                continue;
            }
            s.out = (real *)job->out + position * channels + c;
            sweep_windows(&s, NORM_DX, sums);
            if (s.count == left) finish_margins(&s, spec, position);
        }
    }
}
