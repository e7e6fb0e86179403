/* The table of bfloat16.h: the products compiled once more, with a dot in the tile, and the
 * rounding of their operands. The including file names it in CFUND_TABLE. */
#if defined(__GNUC__)
#pragma GCC diagnostic ignored "-Wunused-function" /* It takes only some of what it includes. */
#endif

#define TILE_MULTIPLY_ADD vdot
#include "cfund/kernels/bfloat16.h"
#include "cfund/kernels/conv/tapwise_product.h"
#include "cfund/kernels/recurrent/panel.h"

CFUND_INLINE const real *row_at(const float_rows *from, ptrdiff_t i) {
    return from->data + (from->list ? from->list[i] : i * from->stride);
}

/* Each row has `whole` values that fill vectors of pairs, and then `left`. */
CFUND_INLINE void pair_rows_along(char *row, ptrdiff_t pitch, float_rows from, ptrdiff_t whole,
                                  ptrdiff_t left) {
    for (ptrdiff_t i = 0; i < from.rows; i++, row += pitch * (ptrdiff_t)sizeof(real)) {
        const real *x = row_at(&from, i), *const end = x + whole;
        char *place = row;
        vec pairs;
        for (; x < end; x += 2 * LANES, place += sizeof pairs) {
            pairs = vnarrow(vload(x), vload(x + LANES));
            memcpy(place, &pairs, sizeof pairs);
        }
        if (left > LANES) {
            pairs = vnarrow(vload(x), vload_part(x + LANES, left - LANES));
            memcpy(place, &pairs, sizeof pairs);
        } else if (left > 0) {
            pairs = vnarrow(load_lanes(x, left), vset(0));
            memcpy(place, &pairs, sizeof pairs / 2);
        }
    }
}

/* The shortest rows would be mostly branches, unless their length is a constant. */
static void pair_along(real *to, ptrdiff_t pitch, ptrdiff_t at, const float_rows *from) {
    const ptrdiff_t left = (size_t)from->cols % (2 * LANES);
    char *row = (char *)to + at * (ptrdiff_t)(sizeof(real) / 2);
    if (from->list && from->cols == LANES)
        pair_rows_along(row, pitch, *from, 0, LANES);
    else if (from->list && from->cols == 2 * LANES)
        pair_rows_along(row, pitch, *from, 2 * LANES, 0);
    else if (left == 0)
        pair_rows_along(row, pitch, *from, from->cols, 0);
    else
        pair_rows_along(row, pitch, *from, from->cols - left, left);
}

CFUND_INLINE void pair_two_rows(real *to, const real *first, const real *second, ptrdiff_t lanes) {
    const vec a = load_lanes(first, lanes), b = second ? load_lanes(second, lanes) : vset(0);
    vstore(to, vnarrow(vzip_low(a, b), vzip_high(a, b)));
}

CFUND_INLINE void pair_rows_across(real *to, ptrdiff_t pitch, float_rows from, ptrdiff_t cols) {
    from.cols = cols;
    ptrdiff_t i = 0, j;
    for (; i + 1 < from.rows; i += 2, to += pitch) {
        const real *first = row_at(&from, i), *second = row_at(&from, i + 1);
        for (j = 0; j + LANES <= from.cols; j += LANES)
            pair_two_rows(to + j, first + j, second + j, LANES);
        if (j < from.cols) pair_two_rows(to + j, first + j, second + j, from.cols - j);
    }
    for (j = 0; i < from.rows && j < from.cols; j += LANES)
        pair_two_rows(to + j, row_at(&from, i) + j, NULL, from.cols - j);
}

static void pair_across(real *to, ptrdiff_t pitch, const float_rows *from) {
    if (from->cols == LANES)
        pair_rows_across(to, pitch, *from, LANES);
    else if (from->cols == 2 * LANES)
        pair_rows_across(to, pitch, *from, 2 * LANES);
    else
        pair_rows_across(to, pitch, *from, from->cols);
}

/* With the kind a constant, the other kinds' loops are left out. */
static void multiply_listed(const product *p) { multiply_as(p, A_LISTED); }

static void pair_and_multiply(product *p, const panel_range *range, real *c, const lookahead *fetch,
                              real *pairs, ptrdiff_t pitch) {
    pair_along(pairs, pitch, 0, &(float_rows){p->a, NULL, p->a_row, p->rows, p->depth});
    p->a = pairs, p->a_row = pitch, p->depth = (p->depth + 1) / 2;
    multiply_by_panels(p, range, c, *fetch);
}

const struct bfloat16_kernels CFUND_TABLE = {pair_along,       pair_across,       multiply_listed,
                                             multiply_padded,  multiply_lone_row, multiply_paired,
                                             pair_and_multiply};

#if defined(CFUND_TARGET_PUSHED)
#pragma clang attribute pop
#endif
