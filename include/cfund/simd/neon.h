/* The vector operations on 64-bit Arm; scalar.h says what each means. */
#include <arm_neon.h>

#include "cfund/simd/real.h"

#define LANES BY_DTYPE(4, 2)
#define VECTOR_REGISTERS 32
#define OP(name) BY_DTYPE(name##_f32, name##_f64)
typedef BY_DTYPE(float32x4_t, float64x2_t) vec;
typedef BY_DTYPE(uint32x4_t, uint64x2_t) vmask;

CFUND_INLINE vec vset(real x) { return OP(vdupq_n)(x); }
CFUND_INLINE vec vload(const real *at) { return OP(vld1q)(at); }
CFUND_INLINE void vstore(real *at, vec x) { OP(vst1q)(at, x); }
CFUND_INLINE void vstream(real *at, vec x) { vstore(at, x); }

CFUND_INLINE vec vload_part(const real *at, ptrdiff_t n) {
    if (n == LANES) return vload(at);
    vec x = vset(0);
    if (n > 0) x = OP(vld1q_lane)(at, x, 0);
#if CFUND_BITS == 32
    if (n > 1) x = vld1q_lane_f32(at + 1, x, 1);
    if (n > 2) x = vld1q_lane_f32(at + 2, x, 2);
#endif
    return x;
}

CFUND_INLINE void vstore_part(real *at, vec x, ptrdiff_t n) {
    if (n == LANES) {
        vstore(at, x);
        return;
    }
    if (n > 0) OP(vst1q_lane)(at, x, 0);
#if CFUND_BITS == 32
    if (n > 1) vst1q_lane_f32(at + 1, x, 1);
    if (n > 2) vst1q_lane_f32(at + 2, x, 2);
#endif
}

CFUND_INLINE vec vadd(vec a, vec b) { return OP(vaddq)(a, b); }
CFUND_INLINE vec vsub(vec a, vec b) { return OP(vsubq)(a, b); }
CFUND_INLINE vec vmul(vec a, vec b) { return OP(vmulq)(a, b); }
CFUND_INLINE vec vdiv(vec a, vec b) { return OP(vdivq)(a, b); }
CFUND_INLINE vec vfma(vec a, vec b, vec c) { return OP(vfmaq)(c, a, b); }
CFUND_INLINE vec vfnma(vec a, vec b, vec c) { return OP(vfmsq)(c, a, b); }
CFUND_INLINE vec vsqrt(vec x) { return OP(vsqrtq)(x); }
CFUND_INLINE vec vabs(vec x) { return OP(vabsq)(x); }
CFUND_INLINE vec vmax(vec bound, vec x) { return OP(vmaxq)(bound, x); }
CFUND_INLINE vec vmin(vec bound, vec x) { return OP(vminq)(bound, x); }
CFUND_INLINE vec vround(vec x) { return OP(vrndnq)(x); }

CFUND_INLINE vec vscale(vec x, vec n) {
#if CFUND_BITS == 32
    return vmul(x, vreinterpretq_f32_s32(vshlq_n_s32(vcvtq_s32_f32(vadd(n, vset(127))), 23)));
#else
    return vmul(x, vreinterpretq_f64_s64(vshlq_n_s64(vcvtq_s64_f64(vadd(n, vset(1023))), 52)));
#endif
}

CFUND_INLINE vec vexponent(vec x) {
#if CFUND_BITS == 32
    return vsub(vcvtq_f32_u32(vshrq_n_u32(vreinterpretq_u32_f32(x), 23)), vset(127));
#else
    return vsub(vcvtq_f64_u64(vshrq_n_u64(vreinterpretq_u64_f64(x), 52)), vset(1023));
#endif
}
CFUND_INLINE vec vmantissa(vec x) {
    return OP(vbslq)(BY_DTYPE(vdupq_n_u32(0x7fffff), vdupq_n_u64(0xfffffffffffff)), x, vset(1));
}

CFUND_INLINE vmask vless(vec a, vec b) { return OP(vcltq)(a, b); }
CFUND_INLINE vmask vequal(vec a, vec b) { return OP(vceqq)(a, b); }
CFUND_INLINE vec vselect(vmask mask, vec yes, vec no) { return OP(vbslq)(mask, yes, no); }
CFUND_INLINE int vany(vmask mask) {
    return vmaxvq_u32(BY_DTYPE(mask, vreinterpretq_u32_u64(mask))) != 0;
}

CFUND_INLINE real vsum(vec x) { return OP(vaddvq)(x); }
CFUND_INLINE vec vswap_pairs(vec x) { return BY_DTYPE(vrev64q_f32(x), vextq_f64(x, x, 1)); }
CFUND_INLINE vec vzip_low(vec a, vec b) { return OP(vzip1q)(a, b); }
CFUND_INLINE vec vzip_high(vec a, vec b) { return OP(vzip2q)(a, b); }

#undef OP
