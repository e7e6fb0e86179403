/* The vector operations on AVX-512; scalar.h says what each means. */
#include <immintrin.h>
#include <string.h>

#include "cfund/simd/real.h"

#if defined(__clang__)
#define CFUND_TARGET_PUSHED
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512vl,avx2,fma"))),        \
                             apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512dq,avx512vl,avx2,fma")
#endif

#define LANES BY_DTYPE(16, 8)
#define VECTOR_REGISTERS 32
#define OP(name) BY_DTYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#define COMPARE BY_DTYPE(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)
typedef BY_DTYPE(__m512, __m512d) vec;
typedef BY_DTYPE(__mmask16, __mmask8) vmask;

CFUND_INLINE vmask first_lanes(ptrdiff_t n) { return (vmask)((1u << n) - 1); }

CFUND_INLINE vec vset(real x) { return OP(set1)(x); }
CFUND_INLINE vec vload(const real *at) { return OP(loadu)(at); }
CFUND_INLINE void vstore(real *at, vec x) { OP(storeu)(at, x); }
CFUND_INLINE void vstream(real *at, vec x) { OP(stream)(at, x); }
CFUND_INLINE vec vload_part(const real *at, ptrdiff_t n) {
    return OP(maskz_loadu)(first_lanes(n), at);
}
CFUND_INLINE void vstore_part(real *at, vec x, ptrdiff_t n) {
    OP(mask_storeu)(at, first_lanes(n), x);
}

CFUND_INLINE vec vadd(vec a, vec b) { return OP(add)(a, b); }
CFUND_INLINE vec vsub(vec a, vec b) { return OP(sub)(a, b); }
CFUND_INLINE vec vmul(vec a, vec b) { return OP(mul)(a, b); }
CFUND_INLINE vec vdiv(vec a, vec b) { return OP(div)(a, b); }
CFUND_INLINE vec vfma(vec a, vec b, vec c) { return OP(fmadd)(a, b, c); }
CFUND_INLINE vec vfnma(vec a, vec b, vec c) { return OP(fnmadd)(a, b, c); }
CFUND_INLINE vec vsqrt(vec x) { return OP(sqrt)(x); }
CFUND_INLINE vec vabs(vec x) { return OP(andnot)(vset((real)-0.0), x); }
CFUND_INLINE vec vmax(vec bound, vec x) { return OP(max)(bound, x); }
CFUND_INLINE vec vmin(vec bound, vec x) { return OP(min)(bound, x); }
CFUND_INLINE vec vround(vec x) { return OP(roundscale)(x, _MM_FROUND_NO_EXC); }
CFUND_INLINE vec vscale(vec x, vec n) { return OP(scalef)(x, n); }

/* Here vscale takes any n, even an infinite one; and vrest is x - vround(x), but 0 at infinity. */
#define SCALES_WITHOUT_LIMIT
CFUND_INLINE vec vrest(vec x) { return OP(reduce)(x, _MM_FROUND_NO_EXC); }

CFUND_INLINE vec vexponent(vec x) { return OP(getexp)(x); }
CFUND_INLINE vec vmantissa(vec x) { return OP(getmant)(x, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_zero); }

CFUND_INLINE vmask vless(vec a, vec b) { return COMPARE(a, b, _CMP_LT_OQ); }
CFUND_INLINE vmask vequal(vec a, vec b) { return COMPARE(a, b, _CMP_EQ_OQ); }
CFUND_INLINE vec vselect(vmask mask, vec yes, vec no) { return OP(mask_blend)(mask, no, yes); }
CFUND_INLINE int vany(vmask mask) { return mask != 0; }

CFUND_INLINE real vsum(vec x) { return OP(reduce_add)(x); }

CFUND_INLINE vec vswap_pairs(vec x) { return OP(permute)(x, BY_DTYPE(0xb1, 0x55)); }

/* Interleaves a and b from lane i on. */
CFUND_INLINE vec zip_from(int i, vec a, vec b) {
#if CFUND_BITS == 32
    const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return _mm512_permutex2var_ps(a, _mm512_add_epi32(low, _mm512_set1_epi32(i)), b);
#else
    const __m512i low = _mm512_set_epi64(11, 3, 10, 2, 9, 1, 8, 0);
    return _mm512_permutex2var_pd(a, _mm512_add_epi64(low, _mm512_set1_epi64(i)), b);
#endif
}
CFUND_INLINE vec vzip_low(vec a, vec b) { return zip_from(0, a, b); }
CFUND_INLINE vec vzip_high(vec a, vec b) { return zip_from(LANES / 2, a, b); }

#if CFUND_BITS == 32
/* Looks each lane up in a table of 16, by the last four bits of its significand. */
#define HAS_LOOKUP
CFUND_INLINE vec vlookup(const real *table, vec index) {
    return _mm512_permutexvar_ps(_mm512_castps_si512(index), vload(table));
}

#define HAS_LANE_PAIRS
/* Two adjacent numbers in each pair of lanes. */
CFUND_INLINE vec vset_pair(const real *at) {
    double both;
    memcpy(&both, at, sizeof both);
    return _mm512_castpd_ps(_mm512_set1_pd(both));
}
/* The even lanes, followed by the odd ones. */
CFUND_INLINE vec vpart_pairs(vec x) {
    return _mm512_permutexvar_ps(
        _mm512_set_epi32(15, 13, 11, 9, 7, 5, 3, 1, 14, 12, 10, 8, 6, 4, 2, 0), x);
}
/* The sums of a's pairs, followed by those of b's. */
CFUND_INLINE vec vadd_pairs(vec a, vec b) {
    static const int places[] = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return vadd(_mm512_permutex2var_ps(a, _mm512_loadu_si512(places), b),
                _mm512_permutex2var_ps(a, _mm512_loadu_si512(places + 16), b));
}
#endif

#undef OP
#undef COMPARE
