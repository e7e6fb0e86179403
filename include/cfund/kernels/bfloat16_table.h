/* The table of bfloat16.h: the products compiled once more, with a dot in the tile, and the
 * rounding of their operands. The including file names it in CFUND_TABLE. */
#if defined(__GNUC__)
#pragma GCC diagnostic ignored "-Wunused-function" /* It takes only some of what it includes. */
#endif

#define TILE_MULTIPLY_ADD vdot
#include "cfund/kernels/bfloat16.h"
#include "cfund/kernels/recurrent/panel.h"

CFUND_INLINE const real *row_at(const source_rows *from, ptrdiff_t i) {
    return from->data + (from->list ? from->list[i] : i * from->stride);
}

CFUND_INLINE void pair_along(real *to, ptrdiff_t pitch, ptrdiff_t at, const source_rows *given) {
    const source_rows from = *given;
    const ptrdiff_t left = from.cols % (2 * LANES), whole = from.cols - left;
    char *row = (char *)to + at * (ptrdiff_t)sizeof(real) / 2;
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
            pairs = vnarrow(vload_part(x, left), vset(0));
            memcpy(place, &pairs, sizeof pairs / 2);
        }
    }
}

CFUND_INLINE void pair_two_rows(real *to, const real *first, const real *second, ptrdiff_t lanes) {
    const vec a = load_lanes(first, lanes), b = second ? load_lanes(second, lanes) : vset(0);
    vstore(to, vnarrow(vzip_low(a, b), vzip_high(a, b)));
}

static void pair_across(real *to, ptrdiff_t pitch, const source_rows *given) {
    const source_rows from = *given;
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

/* With the kind a constant, the other kinds' loops are left out. */
static void multiply_listed(const product *p) { multiply_as(p, A_LISTED); }

static void pair_and_multiply(product *p, const panel_range *range, real *c, const lookahead *fetch,
                              real *pairs, ptrdiff_t pitch) {
    pair_along(pairs, pitch, 0, &(source_rows){p->a, NULL, p->a_row, p->rows, p->depth});
    p->a = pairs, p->a_row = pitch, p->depth = (p->depth + 1) / 2;
    multiply_by_panels(p, range, c, *fetch);
}

const struct bfloat16_kernels CFUND_TABLE = {pair_along,      pair_across,       multiply_listed,
                                             multiply_padded, multiply_lone_row, pair_and_multiply};

#if defined(CFUND_TARGET_PUSHED)
#pragma clang attribute pop
#endif
