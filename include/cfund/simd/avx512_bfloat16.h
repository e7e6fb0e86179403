/* AVX512-BF16, on top of avx512.h. A lane holds a pair of bfloat16 values, the first in its low
 * half.
 *
 *   vdot(a, b, c)    c plus the two products of a's pair and b's, in float32
 *   vnarrow(a, b)    the lanes of a and then of b, rounded to nearest even, as pairs */
#include "cfund/simd/avx512.h"

#if defined(__clang__)
#pragma clang attribute pop
#pragma clang attribute push(                                                                      \
    __attribute__((target("avx512f,avx512dq,avx512vl,avx512bf16,avx2,fma"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512bf16")
#endif

typedef union {
    vec lanes;
    __m512bh halves;
} vpairs;

CFUND_INLINE vec vdot(vec a, vec b, vec c) {
    const vpairs left = {a}, right = {b};
    return _mm512_dpbf16_ps(c, left.halves, right.halves);
}

CFUND_INLINE vec vnarrow(vec a, vec b) {
    const vpairs both = {.halves = _mm512_cvtne2ps_pbh(b, a)};
    return both.lanes;
}
