/* The arithmetic of the CTC loss, on logarithms of chances. api/ctc.c describes the walk. */
#ifndef CFUND_CTC_H
#define CFUND_CTC_H

#include "cfund/api/training.h"
#include "cfund/kernels/exponential.h"

/* log(exp(a) + exp(b)) */
CFUND_INLINE vec log_add(vec a, vec b) {
    const vmask is_b = vless(a, b);
    const vec top = vselect(is_b, b, a), low = vselect(is_b, a, b);
    return vadd(top, log1p_of_fraction(vexp(below_top(low, top))));
}

static void ctc_advance(ptrdiff_t pairs, const void *from, const void *may_skip, void *to) {
    const real *blanks = from, *labels = blanks + pairs + 1, *skips = may_skip;
    real *to_blanks = to, *to_labels = to_blanks + pairs + 1;
    for (ptrdiff_t i = 0; i < pairs; i += LANES) {
        const vec blank = vload(blanks + i), before = log_add(blank, vload(labels + i - 1));
        const vec entering = vselect(vless(vset(0), vload(skips + i)), before, blank);
        vstore(to_blanks + i, before);
        vstore(to_labels + i, log_add(vload(labels + i), entering));
    }
}

static void exponentiate(ptrdiff_t count, void *values) {
    for (real *at = values; at < (real *)values + count; at += LANES) vstore(at, vexp(vload(at)));
}

#endif
