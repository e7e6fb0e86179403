/* Products in bfloat16, as the float32 kernels see them.
 *
 * A *pair* is two rounded values in the place of one `real`. If A and B both hold pairs along the
 * depth, the product is the usual one at half that depth, with float32 sums. A last value that has
 * no partner is paired with zero. The instructions are confined to files of their own, so kernels
 * reach them through this table, which the context has if the CPU does. */
#ifndef CFUND_BFLOAT16_H
#define CFUND_BFLOAT16_H

#include "cfund/kernels/product.h"

/* Whether this instruction set and dtype can have such a table. Elsewhere no code is left. */
#define HAS_BFLOAT16 (CFUND_BITS == 32 && VECTOR_REGISTERS == 32)

/* Rows of adjacent values to round. Row i starts at list[i], or with no list at i * stride. */
typedef struct {
    const real *data;
    const ptrdiff_t *list;
    ptrdiff_t stride, rows, cols;
} float_rows;

struct paired_product;
struct panel_range;

struct bfloat16_kernels {
    /* Pairs neighbours in each row, and puts them from value `at` on, in rows of `pitch` pairs.
     * It fills the rest of a vector with zeros. */
    void (*pair_along)(real *to, ptrdiff_t pitch, ptrdiff_t at, const float_rows *from);
    /* Pairs each even row with the next, in whole vectors. It can work in place. */
    void (*pair_across)(real *to, ptrdiff_t pitch, const float_rows *from);

    /* As in product.h. The first takes the kind A_LISTED alone. */
    void (*multiply)(const product *p);
    void (*multiply_padded)(const product *p, lookahead *fetch);
    void (*multiply_lone_row)(const product *p);

    /* As in conv/tapwise_product.h. */
    void (*multiply_paired)(struct paired_product *p);

    /* As in recurrent/panel.h. It first pairs A, into rows of `pitch` pairs. */
    void (*multiply_by_panels)(product *p, const struct panel_range *range, real *c,
                               const lookahead *fetch, real *pairs, ptrdiff_t pitch);
};

#endif
