/* The register tiles of the direct filter.
 *
 * Most loads here straddle two cache lines, so one load for each FMA would halve the speed. A
 * tile's rows lie a fixed pitch apart, and taps that lie the same pitch apart form a run: input row
 * i then serves output row i - q for each tap q of the run, from one load. In an image a run is
 * part of a column of the kernel. In a single row the pitch is one vector, and a run is every
 * LANES-th tap. */
#ifndef CFUND_SIGNAL_TILES_H
#define CFUND_SIGNAL_TILES_H

#include "cfund/api/signal.h"
#include "cfund/kernels/copy.h"

#define FILTER_SUMS (VECTOR_REGISTERS / 2)
#define FILTER_PLANE_VECS 2
#define FILTER_PLANE_ROWS (FILTER_SUMS / FILTER_PLANE_VECS)
#define FILTER_RUN (VECTOR_REGISTERS == 32 ? FILTER_MAX_RUN : 5)

/* A piece of the kernel as runs, the shortest first. */
typedef struct {
    ptrdiff_t counts[FILTER_MAX_RUN + 1]; /* by length; counts[0] is for filter_dots */
    ptrdiff_t *offsets;                   /* where each run starts in the staged input */
    const real *taps;
} filter_runs;

/* Where a tile's sums go. Row r has `cols - r * shrink` outputs left, if r is below `rows`. */
typedef struct {
    real *y;
    ptrdiff_t pitch, rows, cols, shrink;
    int add;
} filter_target;

CFUND_INLINE void filter_add_run(vec *sums, int rows, int vecs, int length, const real *x,
                                 ptrdiff_t pitch, const real *taps) {
    vec factors[FILTER_RUN];
    CFUND_UNROLL
    for (int q = 0; q < length; q++) factors[q] = vset(taps[q]);
    CFUND_UNROLL
    for (int i = 0; i < rows + length - 1; i++, x += pitch) {
        CFUND_UNROLL
        for (int v = 0; v < vecs; v++) {
            vec input = vload(x + v * LANES);
            if (length > 1) CFUND_OPAQUE_VECTOR(input);
            CFUND_UNROLL
            for (int q = 0; q < length; q++)
                if (0 <= i - q && i - q < rows)
                    sums[(i - q) * vecs + v] = vfma(input, factors[q], sums[(i - q) * vecs + v]);
        }
    }
}

CFUND_NOINLINE void filter_store_edge(const filter_target *to, const real *sums, int rows,
                                      int vecs) {
    for (ptrdiff_t r = 0; r < least(rows, to->rows); r++) {
        const ptrdiff_t cols = least(vecs * LANES, to->cols - r * to->shrink);
        for (ptrdiff_t j = 0; j < cols; j += LANES) {
            real *y = to->y + r * to->pitch + j;
            const vec sum = vload(sums + r * vecs * LANES + j);
            if (j + LANES <= cols)
                vstore(y, to->add ? vadd(sum, vload(y)) : sum);
            else
                vstore_part(y, to->add ? vadd(sum, vload_part(y, cols - j)) : sum, cols - j);
        }
    }
}

CFUND_INLINE void filter_sum_tile(int rows, int vecs, const filter_runs *runs, const real *x,
                                  ptrdiff_t pitch, const filter_target *to) {
    vec sums[FILTER_SUMS];
    CFUND_UNROLL
    for (int i = 0; i < FILTER_SUMS; i++) sums[i] = vset(0);
    const ptrdiff_t *offset = runs->offsets;
    const real *taps = runs->taps;
    CFUND_UNROLL
    for (int length = 1; length <= FILTER_RUN; length++)
        for (ptrdiff_t left = runs->counts[length]; left > 0; left--, taps += length)
            filter_add_run(sums, rows, vecs, length, x + *offset++, pitch, taps);

    if (!to->add && to->rows >= rows && to->cols - (rows - 1) * to->shrink >= vecs * LANES) {
        real *y = to->y;
        const ptrdiff_t y_pitch = to->pitch;
        CFUND_UNROLL
        for (int i = 0; i < FILTER_SUMS; i++)
            vstore(y + i / vecs * y_pitch + i % vecs * LANES, sums[i]);
    } else {
        CFUND_ALIGNED real spilled[FILTER_SUMS * LANES];
        CFUND_UNROLL
        for (int i = 0; i < FILTER_SUMS; i++) vstore(spilled + i * LANES, sums[i]);
        filter_store_edge(to, spilled, rows, vecs);
    }
}

/* One row of `cols` outputs. With channels, a tile takes every channels-th vector. */
CFUND_NOINLINE void filter_line(const filter_runs *runs, const real *x, ptrdiff_t channels, real *y,
                                ptrdiff_t cols, int add) {
    const ptrdiff_t pitch = channels * LANES;
    for (ptrdiff_t start = 0; start < cols; start += FILTER_SUMS * pitch) {
        for (ptrdiff_t j = start; j < least(start + pitch, cols); j += LANES) {
            const filter_target to = {y + j, pitch, FILTER_SUMS, cols - j, pitch, add};
            filter_sum_tile(FILTER_SUMS, 1, runs, x + j, pitch, &to);
        }
    }
}

/* Up to FILTER_PLANE_ROWS rows of `cols` outputs. */
CFUND_NOINLINE void filter_strip(const filter_runs *runs, const real *x, ptrdiff_t x_pitch, real *y,
                                 ptrdiff_t y_pitch, ptrdiff_t rows, ptrdiff_t cols, int add) {
    for (ptrdiff_t j = 0; j < cols; j += FILTER_PLANE_VECS * LANES) {
        const filter_target to = {y + j, y_pitch, rows, cols - j, 0, add};
        filter_sum_tile(FILTER_PLANE_ROWS, FILTER_PLANE_VECS, runs, x + j, x_pitch, &to);
    }
}

/* `count` successive outputs. Here each run is a whole row of `length` taps. */
CFUND_INLINE void filter_dot_tile(int count, const filter_runs *runs, ptrdiff_t length,
                                  const real *x, real *y, int add) {
    const int chains = count == 1 ? 4 : 2;
    vec sums[2 * FILTER_DOTS];
    CFUND_UNROLL
    for (int i = 0; i < count * chains; i++) sums[i] = vset(0);
    for (ptrdiff_t run = 0; run < runs->counts[0]; run++) {
        const real *input = x + runs->offsets[run], *taps = runs->taps + run * length;
        ptrdiff_t t = 0;
        while (t + chains * LANES <= length) {
            CFUND_UNROLL
            for (int c = 0; c < chains; c++, t += LANES) {
                vec factor = vload(taps + t);
                CFUND_OPAQUE_VECTOR(factor);
                CFUND_UNROLL
                for (int j = 0; j < count; j++)
                    sums[c * count + j] = vfma(vload(input + t + j), factor, sums[c * count + j]);
            }
        }
        for (; t < length; t += LANES) {
            const ptrdiff_t n = least(LANES, length - t);
            CFUND_UNROLL
            for (int j = 0; j < count; j++)
                sums[j] = vfma(vload_part(input + t + j, n), vload_part(taps + t, n), sums[j]);
        }
    }
    CFUND_UNROLL
    for (int i = count; i < count * chains; i++) sums[i % count] = vadd(sums[i % count], sums[i]);
    CFUND_UNROLL
    for (int j = 0; j < count; j++) y[j] = add ? y[j] + vsum(sums[j]) : vsum(sums[j]);
}

/* One row of outputs, too few to fill the other tiles. */
CFUND_NOINLINE void filter_dots(const filter_runs *runs, ptrdiff_t length, const real *x, real *y,
                                ptrdiff_t cols, int add) {
    ptrdiff_t j = 0;
    for (; j + FILTER_DOTS <= cols; j += FILTER_DOTS)
        filter_dot_tile(FILTER_DOTS, runs, length, x + j, y + j, add);
    for (; j < cols; j++) filter_dot_tile(1, runs, length, x + j, y + j, add);
}

#endif
