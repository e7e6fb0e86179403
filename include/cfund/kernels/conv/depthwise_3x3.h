/* Depthwise 3×3 kernels, with stride 1 or 2. Their nine taps fit in registers, and they do so
 * little with a cell that fetching it for each row of the kernel would bound their speed. So one
 * vector of channels walks along a *band* of rows, and each loaded cell serves all its taps. */
#ifndef CFUND_CONV_DEPTHWISE_3X3_H
#define CFUND_CONV_DEPTHWISE_3X3_H

#include "cfund/kernels/conv/depthwise_slide.h"

#define BAND_ROWS (VECTOR_REGISTERS / 8)

/* With a dilation, a band takes the outputs and the cells that lie that far apart. */
typedef struct {
    const real *source; /* under the first tap of the first output, which may be in the padding */
    real *target;
    ptrdiff_t source_row, source_col, target_row, target_col; /* strides */
    ptrdiff_t rows, cols;                                     /* of outputs */
    unsigned live_rows;   /* a bit for each row of cells that exists */
    ptrdiff_t begin, end; /* the columns of cells that exist */

    /* What the next band takes of the job's cold array, and its bytes for each column of each
     * vector. The CPU does not foresee a walk across pixels far enough to hide the wait for memory.
     */
    uintptr_t ahead, pace;
} depthwise_band;

/* The outputs under way: [r][j] is in row r, and j columns after the next to be finished. */
typedef vec band_window[BAND_ROWS][3];

/* A column of cells, which meets the window's column j at the kernel's column `col` - j * stride.
 * Forward, the window holds the sums. In the gradient it holds dy, and `taps` holds the sums. */
CFUND_INLINE void meet_column(band_window window, vec *taps, const depthwise_band *b,
                              const real *from, ptrdiff_t lanes, int col, int stride,
                              int gradient) {
    unsigned live_rows = b->live_rows;
    CFUND_OPAQUE(live_rows);
    CFUND_UNROLL
    for (int i = 0; i < (BAND_ROWS - 1) * stride + 3; i++, from += b->source_row) {
        CFUND_OPAQUE(from);
        if (!(live_rows >> i & 1)) continue;
        vec x = load_lanes(from, lanes);
        CFUND_OPAQUE_VECTOR(x);
        CFUND_UNROLL
        for (int tap = 0; tap < 9; tap++) {
            const int down = i - tap / 3, across = col - tap % 3;
            const int r = down / stride, j = across / stride;
            if (down < 0 || across < 0 || down % stride || across % stride || r >= BAND_ROWS)
                continue;
            if (gradient)
                taps[tap] = vfma(x, window[r][j], taps[tap]);
            else
                window[r][j] = vfma(x, taps[tap], window[r][j]);
        }
    }
}

/* The vector of channels from c on. */
CFUND_INLINE void walk_vector(const depthwise_job *job, depthwise_band *b, ptrdiff_t c,
                              ptrdiff_t lanes, int stride, int gradient) {
    const int last = 2 / stride; /* column of the window */
    const epilogue end = job->end;
    real *const weights = job->weights + 9 * c;
    const real *from = b->source + c;
    real *target = b->target + c;
    vec taps[9], bias = gradient ? vset(0) : vload(job->bias + c);
    band_window window;
    CFUND_UNROLL
    for (int tap = 0; tap < 9; tap++) taps[tap] = gradient ? vset(0) : vload(weights + tap * LANES);
    EACH_ROW(r, BAND_ROWS, window[r][1] = window[r][2] = bias);

    for (ptrdiff_t x = -last; x < b->cols; x++) {
        EACH_ROW(r, BAND_ROWS, {
            window[r][0] = window[r][1], window[r][1] = window[r][2];
            window[r][last] = gradient ? vset(0) : bias;
        });
        if (gradient && x + last < b->cols) {
            EACH_ROW(r, BAND_ROWS, {
                if (r < b->rows) window[r][last] = load_lanes(target + r * b->target_row, lanes);
                bias = vadd(bias, window[r][last]);
            });
            target += b->target_col;
        }
        CFUND_UNROLL
        for (int col = 3 - stride; col < 3; col++) {
            const ptrdiff_t k = x * stride + col;
            if (k >= b->begin && k < b->end)
                meet_column(window, taps, b, from + k * b->source_col, lanes, col, stride,
                            gradient);
        }
        if (x < 0) continue;
        if (b->pace) {
            const size_t bytes = BAND_ROWS * (gradient ? stride * stride : 1) * sizeof(vec);
            CFUND_UNROLL
            for (size_t i = 0; i < bytes; i += LINE_BYTES)
                cfund_prefetch_far((const void *)(b->ahead + i));
            b->ahead += b->pace;
        }
        if (gradient) continue;
        tile done;
        EACH_ROW(r, BAND_ROWS, done[r][0] = window[r][0]);
        finish_tile(done, BAND_ROWS, 1, &end, c, lanes);
        EACH_ROW(r, BAND_ROWS, {
            if (r < b->rows) store_lanes(target + r * b->target_row, done[r][0], lanes);
        });
        target += b->target_col;
    }

    if (!gradient) return;
    add_to(job->bias + c, bias);
    CFUND_UNROLL
    for (int tap = 0; tap < 9; tap++) add_to(weights + tap * LANES, taps[tap]);
}

CFUND_INLINE void walk_vectors(const depthwise_job *job, const depthwise_band *band, int stride,
                               int gradient) {
    depthwise_band b = *band; /* Stores could alias the original. */
    const ptrdiff_t rest = (size_t)job->channels % LANES, whole = job->channels - rest;
    for (ptrdiff_t c = 0; c < whole; c += LANES) walk_vector(job, &b, c, LANES, stride, gradient);
    if (rest) walk_vector(job, &b, whole, rest, stride, gradient);
}

CFUND_NOINLINE void walk_band(const depthwise_job *job, const depthwise_band *b, ptrdiff_t stride) {
    if (job->is_gradient)
        stride == 1 ? walk_vectors(job, b, 1, 1) : walk_vectors(job, b, 2, 1);
    else
        stride == 1 ? walk_vectors(job, b, 1, 0) : walk_vectors(job, b, 2, 0);
}

static void look_ahead(const depthwise_job *job, depthwise_band *b, ptrdiff_t stride) {
    b->pace = (uintptr_t)(b->rows * (job->is_gradient ? stride * stride : 1)) * sizeof(vec);
    b->ahead =
        (uintptr_t)(job->is_gradient ? b->source + ((b->rows - 1) * stride + 3) * b->source_row
                                     : b->target + b->rows * b->target_row);
}

/* One image, or one plane of a volume, whose source has no rows if it is in the padding. */
static void walk_plane(const depthwise_job *job, const real *source, ptrdiff_t source_rows,
                       real *target) {
    const conv_axis *down = &job->axes[2], *across = &job->axes[3];
    const unpadded_source *s = job->source;
    const ptrdiff_t *from = s->view.stride, *to = job->phase->target.stride;
    const ptrdiff_t height = job->phase->points[2], width = job->phase->points[3];
    const ptrdiff_t stride = across->step;
    depthwise_band b = {.source_row = down->tap_step * from[2],
                        .source_col = across->tap_step * from[3],
                        .target_row = down->tap_step * to[2],
                        .target_col = across->tap_step * to[3]};
    for (ptrdiff_t x = 0; x < least(across->tap_step, width); x++) {
        const ptrdiff_t left = s->start[3] + x;
        b.cols = ceil_div(width - x, across->tap_step);
        b.begin = ceil_div(most(-left, 0), across->tap_step);
        b.end = ceil_div(most(s->cells[3] - left, 0), across->tap_step);
        for (ptrdiff_t first = 0; first < least(down->tap_step, height); first++) {
            for (ptrdiff_t y = first; y < height; y += BAND_ROWS * down->tap_step) {
                const ptrdiff_t top = s->start[2] + y * stride;
                b.rows = least(ceil_div(height - y, down->tap_step), BAND_ROWS);
                b.live_rows = 0;
                for (ptrdiff_t i = 0, row = top; i < (b.rows - 1) * stride + 3;
                     i++, row += down->tap_step)
                    b.live_rows |= (unsigned)(row >= 0 && row < source_rows) << i;
                b.source = source + top * from[2] + left * from[3];
                b.target = target + y * to[2] + x * to[3];
                if (job->has_cold_array && down->tap_step == 1) look_ahead(job, &b, stride);
                walk_band(job, &b, stride);
            }
        }
    }
}

static void walk_block(const depthwise_job *job) {
    const conv_view source = job->source->view, target = job->phase->target;
    for (ptrdiff_t n = 0; n < job->phase->points[0]; n++) {
        for (ptrdiff_t z = 0, tap, depth; z < job->phase->points[1]; z++) {
            const ptrdiff_t exists = taps_inside(job, 1, z, &tap, &depth);
            walk_plane(job, source.data + n * source.stride[0] + depth * source.stride[1],
                       exists ? job->source->cells[2] : 0,
                       target.data + n * target.stride[0] + z * target.stride[1]);
        }
    }
}

#endif
