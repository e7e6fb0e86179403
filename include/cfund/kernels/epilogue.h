/* What follows a sum before it is left behind: target = activation(sum + addend).
 *
 * A *clamp* (ReLU or ReLU6) is so short that a kernel applies it in registers, once the addend is
 * in. Any other activation follows while the stored sums are in cache. */
#ifndef CFUND_EPILOGUE_H
#define CFUND_EPILOGUE_H

#include "cfund/kernels/activation.h"
#include "cfund/kernels/lanes.h"

typedef struct {
    real ceiling;          /* of the clamp, or 0 if there is none */
    cfund_activation rest; /* what is left for finish_rows */
} epilogue;

/* A kernel that leaves an addend to finish_rows may not clamp. */
static inline epilogue split_activation(cfund_activation activation, int may_clamp) {
    if (may_clamp && activation.kind == CFUND_RELU) return (epilogue){.ceiling = (real)INFINITY};
    if (may_clamp && activation.kind == CFUND_RELU6) return (epilogue){.ceiling = 6};
    return (epilogue){.rest = activation};
}

CFUND_INLINE vec clamp_sum(vec sum, real ceiling) { return vclamp(sum, 0, ceiling); }

/* Finishes rows of stored sums. The addend may be NULL. */
static inline void finish_rows(real *at, ptrdiff_t stride, const real *addend,
                               ptrdiff_t addend_stride, ptrdiff_t rows, ptrdiff_t cols,
                               cfund_activation activation) {
    if (!addend && activation.kind == CFUND_IDENTITY) return;
    if (stride == cols && (!addend || addend_stride == cols)) cols *= rows, rows = 1;
    for (ptrdiff_t i = 0; addend && i < rows; i++) {
        for (ptrdiff_t j = 0; j < cols; j += LANES) {
            const vec other = load_lanes(addend + i * addend_stride + j, cols - j);
            real *sum = at + i * stride + j;
            store_lanes(sum, vadd(load_lanes(sum, cols - j), other), cols - j);
        }
    }
    activate_rows(&(operand_rows){at, {at}, stride, {stride}, rows, cols}, activation);
}

#endif
