/* The vector operations on AVX2 with FMA; scalar.h says what each means. */
#include <immintrin.h>

#include "cfund/simd/real.h"

#if defined(__clang__)
#define CFUND_TARGET_PUSHED
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,fma")
#endif

#define LANES BY_DTYPE(8, 4)
#define VECTOR_REGISTERS 16
#define OP(name) BY_DTYPE(_mm256_##name##_ps, _mm256_##name##_pd)
typedef BY_DTYPE(__m256, __m256d) vec;
typedef vec vmask;

CFUND_INLINE __m256i first_lanes(ptrdiff_t n) {
    const __m256i words = _mm256_set1_epi32((int)n * BY_DTYPE(1, 2));
    return _mm256_cmpgt_epi32(words, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

CFUND_INLINE vec vset(real x) { return OP(set1)(x); }
CFUND_INLINE vec vload(const real *at) { return OP(loadu)(at); }
CFUND_INLINE void vstore(real *at, vec x) { OP(storeu)(at, x); }
CFUND_INLINE void vstream(real *at, vec x) { OP(stream)(at, x); }
CFUND_INLINE vec vload_part(const real *at, ptrdiff_t n) {
    return OP(maskload)(at, first_lanes(n));
}
CFUND_INLINE void vstore_part(real *at, vec x, ptrdiff_t n) {
    OP(maskstore)(at, first_lanes(n), x);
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
CFUND_INLINE vec vround(vec x) { return OP(round)(x, _MM_FROUND_NO_EXC); }

/* Adding 2^(mantissa bits) + the exponent's bias leaves n's exponent field in the lowest bits. */
CFUND_INLINE vec vscale(vec x, vec n) {
#if CFUND_BITS == 32
    const __m256i field = _mm256_castps_si256(vadd(n, vset(0x1p23f + 127)));
    return vmul(x, _mm256_castsi256_ps(_mm256_slli_epi32(field, 23)));
#else
    const __m256i field = _mm256_castpd_si256(vadd(n, vset(0x1p52 + 1023)));
    return vmul(x, _mm256_castsi256_pd(_mm256_slli_epi64(field, 52)));
#endif
}

CFUND_INLINE vec vexponent(vec x) {
#if CFUND_BITS == 32
    return vsub(_mm256_cvtepi32_ps(_mm256_srli_epi32(_mm256_castps_si256(x), 23)), vset(127));
#else
    const vec field = _mm256_castsi256_pd(_mm256_srli_epi64(_mm256_castpd_si256(x), 52));
    return vsub(_mm256_or_pd(field, vset(0x1p52)), vset(0x1p52 + 1023));
#endif
}
CFUND_INLINE vec vmantissa(vec x) { return OP(or)(OP(andnot)(vset(-INFINITY), x), vset(1)); }

CFUND_INLINE vmask vless(vec a, vec b) { return OP(cmp)(a, b, _CMP_LT_OQ); }
CFUND_INLINE vmask vequal(vec a, vec b) { return OP(cmp)(a, b, _CMP_EQ_OQ); }
CFUND_INLINE vec vselect(vmask mask, vec yes, vec no) { return OP(blendv)(no, yes, mask); }
CFUND_INLINE int vany(vmask mask) { return OP(movemask)(mask) != 0; }

CFUND_INLINE real vsum(vec x) {
    x = vadd(x, OP(permute2f128)(x, x, 1));
#if CFUND_BITS == 32
    x = vadd(x, _mm256_permute_ps(x, 0x4e));
    return _mm256_cvtss_f32(vadd(x, _mm256_movehdup_ps(x)));
#else
    return _mm256_cvtsd_f64(vadd(x, _mm256_permute_pd(x, 1)));
#endif
}

CFUND_INLINE vec vswap_pairs(vec x) { return OP(permute)(x, BY_DTYPE(0xb1, 0x5)); }

CFUND_INLINE vec vzip_low(vec a, vec b) {
    return OP(permute2f128)(OP(unpacklo)(a, b), OP(unpackhi)(a, b), 0x20);
}
CFUND_INLINE vec vzip_high(vec a, vec b) {
    return OP(permute2f128)(OP(unpacklo)(a, b), OP(unpackhi)(a, b), 0x31);
}

#undef OP
