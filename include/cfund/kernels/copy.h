/* Moving matrices between layouts: strided copies and transposes. */
#ifndef CFUND_COPY_H
#define CFUND_COPY_H

#include "cfund/kernels/lanes.h"
#include "cfund/kernels/tile.h"

static inline void fill(real *to, real value, ptrdiff_t count) {
    ptrdiff_t i = 0;
    for (; i + LANES <= count; i += LANES) vstore(to + i, vset(value));
    if (i < count) vstore_part(to + i, vset(value), count - i);
}

CFUND_INLINE void copy_run(real *to, const real *from, ptrdiff_t count) {
    ptrdiff_t i = 0;
    for (; i + LANES <= count; i += LANES) vstore(to + i, vload(from + i));
    if (i < count) vstore_part(to + i, vload_part(from + i, count - i), count - i);
}

static inline void add_run(real *to, const real *from, ptrdiff_t count) {
    ptrdiff_t i = 0;
    for (; i + LANES <= count; i += LANES) vstore(to + i, vadd(vload(to + i), vload(from + i)));
    if (i == count) return;
    const ptrdiff_t n = count - i;
    vstore_part(to + i, vadd(vload_part(to + i, n), vload_part(from + i, n)), n);
}

/* The longest rows that have a transpose of their own: the taps of a 3×3 kernel. */
#define SHORT_ROW 9

/* One perfect shuffle of `count` vectors. log2(count) of them interleave the vectors fully. */
CFUND_INLINE void shuffle(vec *x, int count) {
    vec zipped[2 * SHORT_ROW];
    CFUND_UNROLL
    for (int i = 0; i < count / 2; i++) {
        zipped[2 * i] = vzip_low(x[i], x[i + count / 2]);
        zipped[2 * i + 1] = vzip_high(x[i], x[i + count / 2]);
    }
    CFUND_UNROLL
    for (int i = 0; i < count / 2 * 2; i++) x[i] = zipped[i];
}

/* Parts the even lanes of two vectors from the odd. One more shuffle would restore their order. */
CFUND_INLINE void unzip(vec *pair) {
    CFUND_UNROLL
    for (int stage = 0; stage < 4; stage++)
        if (LANES >> stage > 1) shuffle(pair, 2);
}

/* to[j][i] = from[i][j], for at most LANES rows and columns. */
CFUND_INLINE void transpose_square(real *to, ptrdiff_t to_row, const real *from, ptrdiff_t from_row,
                                   ptrdiff_t rows, ptrdiff_t cols) {
    vec x[LANES];
    CFUND_UNROLL
    for (int i = 0; i < LANES; i++) {
        CFUND_OPAQUE(from);
        x[i] = i < rows ? load_lanes(from, cols) : vset(0);
        if (i + 1 < rows) from += from_row;
    }
    CFUND_UNROLL
    for (int stage = 0; stage < 4; stage++)
        if (LANES >> stage > 1) shuffle(x, LANES);
    CFUND_UNROLL
    for (int j = 0; j < LANES; j++) {
        CFUND_OPAQUE(to);
        if (j < cols) store_lanes(to, x[j], rows);
        if (j + 1 < cols) to += to_row;
    }
}

static inline int is_pairs(ptrdiff_t stride, ptrdiff_t width, ptrdiff_t count) {
    return width == 2 && stride == 2 && count >= LANES;
}

/* A transpose between at least LANES pairs with no gaps and two rows, in either direction. */
static void transpose_pairs(real *to, const real *from, ptrdiff_t row, ptrdiff_t pairs, int joins) {
    for (ptrdiff_t next = 0; next < pairs; next += LANES) {
        const ptrdiff_t i = least(next, pairs - LANES);
        const real *source = from + (joins ? i : 2 * i);
        real *target = to + (joins ? 2 * i : i);
        vec pair[2] = {vload(source), vload(source + (joins ? row : LANES))};
        if (joins)
            shuffle(pair, 2);
        else
            unzip(pair);
        vstore(target, pair[0]);
        vstore(target + (joins ? LANES : row), pair[1]);
    }
}

/* At least 2 * LANES short rows with no gaps. A perfect shuffle doubles each element's place,
 * modulo the last place, so a few of them take place i * cols + j to j * 2 * LANES + i. */
CFUND_INLINE void transpose_short_rows(real *to, ptrdiff_t to_row, const real *from, ptrdiff_t rows,
                                       int cols) {
    for (ptrdiff_t next = 0; next < rows; next += 2 * LANES) {
        const ptrdiff_t i = least(next, rows - 2 * LANES);
        vec x[2 * SHORT_ROW];
        CFUND_UNROLL
        for (int k = 0; k < 2 * cols; k++) x[k] = vload(from + i * cols + k * LANES);
        CFUND_UNROLL
        for (int stage = 0; stage < 5; stage++)
            if (LANES >> stage > 0) shuffle(x, 2 * cols);
        CFUND_UNROLL
        for (int k = 0; k < 2 * cols; k++) vstore(to + k / 2 * to_row + i + k % 2 * LANES, x[k]);
    }
}

/* A last square that would be partial overlaps the one before it instead, if there is one. */
CFUND_NOINLINE void transpose(real *to, ptrdiff_t to_row, const real *from, ptrdiff_t from_row,
                              ptrdiff_t rows, ptrdiff_t cols) {
    if (is_pairs(from_row, cols, rows)) {
        transpose_pairs(to, from, to_row, rows, 0);
        return;
    }
    if (is_pairs(to_row, rows, cols)) {
        transpose_pairs(to, from, from_row, cols, 1);
        return;
    }
    if (from_row == cols && rows >= 2 * LANES && (cols == 3 || cols == 4 || cols == SHORT_ROW)) {
        cols == 3   ? transpose_short_rows(to, to_row, from, rows, 3)
        : cols == 4 ? transpose_short_rows(to, to_row, from, rows, 4)
                    : transpose_short_rows(to, to_row, from, rows, SHORT_ROW);
        return;
    }
    /* The inner loop follows the rows of the side on which they lie farther apart. */
    const int down = to_row > from_row;
    const ptrdiff_t height = least(rows, LANES), width = least(cols, LANES);
    for (ptrdiff_t outer = 0; outer < (down ? cols : rows); outer += LANES) {
        for (ptrdiff_t inner = 0; inner < (down ? rows : cols); inner += LANES) {
            const ptrdiff_t i = least(down ? inner : outer, rows - height);
            const ptrdiff_t j = least(down ? outer : inner, cols - width);
            real *target = to + j * to_row + i;
            const real *source = from + i * from_row + j;
            if (height == LANES && width == LANES)
                transpose_square(target, to_row, source, from_row, LANES, LANES);
            else
                transpose_square(target, to_row, source, from_row, height, width);
        }
    }
}

/* to[i * to_row + j * to_col] = from[i * from_row + j * from_col], at any strides. */
static inline void copy_matrix(real *to, ptrdiff_t to_row, ptrdiff_t to_col, const real *from,
                               ptrdiff_t from_row, ptrdiff_t from_col, ptrdiff_t rows,
                               ptrdiff_t cols) {
    /* Below this many rows or columns a transpose is slower than moving single elements. */
    const int wide = LANES > 1 && ((rows > LANES / 8 && cols > LANES / 8) ||
                                   is_pairs(most(to_row, from_row), cols, rows) ||
                                   is_pairs(most(to_col, from_col), rows, cols));
    if (to_col == 1 && from_col == 1 && cols > 1) {
        if (to_row == cols && from_row == cols) cols *= rows, rows = 1;
        for (ptrdiff_t i = 0; i < rows; i++) copy_run(to + i * to_row, from + i * from_row, cols);
    } else if (to_row == 1 && from_row == 1 && rows > 1) {
        for (ptrdiff_t j = 0; j < cols; j++) copy_run(to + j * to_col, from + j * from_col, rows);
    } else if (wide && to_row == 1 && from_col == 1) {
        transpose(to, to_col, from, from_row, rows, cols);
    } else if (wide && to_col == 1 && from_row == 1) {
        transpose(to, to_row, from, from_col, cols, rows);
    } else {
        for (ptrdiff_t j = 0; j < cols; j++)
            for (ptrdiff_t i = 0; i < rows; i++)
                to[i * to_row + j * to_col] = from[i * from_row + j * from_col];
    }
}

/* A packed matrix of `depth` rows is a series of panels, each PANEL columns wide and stored row by
 * row, so that column j's panel starts at j * depth. The last is as wide as it needs, in whole
 * vectors, with zeros after the last column. */
static inline ptrdiff_t panel_width(ptrdiff_t cols, ptrdiff_t first) {
    return least(PANEL, round_up(cols - first, LANES));
}

#endif
