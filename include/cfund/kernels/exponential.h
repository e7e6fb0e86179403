/* The exponential and its relatives, on vectors. A NaN comes through, and large arguments saturate.
 *
 * All rest on 2^(n + r) = 2^n (E + r) / (E - r), where n is whole, |r| <= 1/2, and
 * E = r coth(r ln(2) / 2) is a short polynomial in r^2. Sigmoid and tanh are fractions themselves,
 * so each still takes one division. */
#ifndef CFUND_EXPONENTIAL_H
#define CFUND_EXPONENTIAL_H

#define LOG2_E ((real)1.4426950408889634)
/* log(2) in two parts. The first is so short that its whole multiples are exact, even with no FMA.
 */
#define LOG_2_HIGH ((real)BY_DTYPE(0.693359375, 0.693147180369123816490))
#define LOG_2_LOW ((real)BY_DTYPE(-2.12194440e-4, 1.90821492927058770002e-10))
#define MAX_EXPONENT BY_DTYPE(127, 1023)
/* tanh(x) rounds to 1 once exp(2x) passes 2 to this power. */
#define SATURATING_EXPONENT BY_DTYPE(30, 60)

CFUND_INLINE vec vclamp(vec x, real low, real high) { return vmin(vset(high), vmax(vset(low), x)); }

/* E, interpolated at Chebyshev points to within rounding. */
CFUND_INLINE vec exp2_even_part(vec r) {
    const vec s = vmul(r, r);
#if CFUND_BITS == 32
    return vfma(vfma(vset(-0.000921111945f), s, vset(0.115524159f)), s, vset(2.88539009f));
#else
    vec e = vfma(vset(1.5281432128469761e-9), s, vset(-1.2710218573971208e-7));
    e = vfma(e, s, vset(1.058218849598565e-5));
    e = vfma(e, s, vset(-0.00092506847771719686));
    e = vfma(e, s, vset(0.11552453009332358));
    return vfma(e, s, vset(2.8853900817779268));
#endif
}

/* Results within a factor of three of the smallest normal number, or below, are zero. */
CFUND_INLINE vec vexp(vec x) {
    const real lowest = (2 - MAX_EXPONENT) / LOG2_E, highest = (MAX_EXPONENT + (real)1.25) / LOG2_E;
    const vec inside = vclamp(x, lowest, highest), n = vround(vmul(inside, vset(LOG2_E)));
    const vec r = vmul(vfnma(n, vset(LOG_2_LOW), vfnma(n, vset(LOG_2_HIGH), inside)), vset(LOG2_E));
    const vec e = exp2_even_part(r), half = vdiv(vadd(e, r), vsub(e, r));
    return vselect(vless(x, vset(lowest)), vset(0), vscale(vadd(half, half), vsub(n, vset(1))));
}

/* x - top, where top is the largest logit of a softmax. An infinite one takes all the weight. */
CFUND_INLINE vec below_top(vec x, vec top) {
    return vselect(vequal(x, top), vset(0), vsub(x, top));
}

/* exp(x) - 1 for x up to 80, accurate near zero. */
CFUND_INLINE vec vexpm1(vec x) {
    const vec t = vclamp(vmul(x, vset(LOG2_E)), -SATURATING_EXPONENT, 120);
    const vec n = vround(t), r = vsub(t, n), e = exp2_even_part(r);
    return vdiv(vfma(vsub(vscale(vset(1), n), vset(1)), vadd(e, r), vadd(r, r)), vsub(e, r));
}

/* 1 / (1 + 2^t). At the top of the range the denominator overflows, which gives exactly zero. */
CFUND_INLINE vec inverse_of_exp2_plus_1(vec t) {
#if defined(SCALES_WITHOUT_LIMIT)
    const vec n = vround(t), r = vrest(t);
#else
    const vec inside = vclamp(t, -SATURATING_EXPONENT, MAX_EXPONENT);
    const vec n = vround(inside), r = vsub(inside, n);
#endif
    const vec e = exp2_even_part(r), below = vsub(e, r);
    return vdiv(below, vadd(below, vscale(vadd(e, r), n)));
}

CFUND_INLINE vec vsigmoid(vec x) { return inverse_of_exp2_plus_1(vmul(x, vset(-LOG2_E))); }

/* With q = (2^n - 1) / 2, this is (q (E + r) + r) / (q (E + r) + E): r / E near zero, where
 * exp(2x) - 1 would cancel. */
CFUND_INLINE vec vtanh(vec x) {
    const vec t = vclamp(vmul(x, vset(2 * LOG2_E)), -SATURATING_EXPONENT, SATURATING_EXPONENT);
    const vec n = vround(t), r = vsub(t, n), e = exp2_even_part(r), above = vadd(e, r);
    const vec q = vsub(vscale(vset((real)0.5), n), vset((real)0.5));
    return vdiv(vfma(q, above, r), vfma(q, above, e));
}

/* log(1 + x) for x from -1/2 to 1, by the series of 2 atanh(x / (2 + x)). */
CFUND_INLINE vec log1p_of_fraction(vec x) {
    const vec s = vdiv(x, vadd(vset(2), x)), square = vmul(s, s);
    vec sum = vset(0);
    CFUND_UNROLL
    for (int k = BY_DTYPE(6, 15); k >= 0; k--) sum = vfma(sum, square, vset((real)2 / (2 * k + 1)));
    return vmul(sum, s);
}

/* With x = 2^n m and m near 1, this is n log(2) + log(m). */
CFUND_INLINE vec vlog(vec x) {
    const vec mantissa = vmantissa(x), one = vset(1), zero = vset(0);
    const vmask is_high = vless(vset((real)1.4142135623730951), mantissa);
    const vec n = vadd(vexponent(x), vselect(is_high, one, zero));
    const vec fraction = vfma(mantissa, vselect(is_high, vset((real)0.5), one), vset(-1));
    const vec value = vfma(n, vset((real)0.6931471805599453), log1p_of_fraction(fraction));
    return vselect(vless(zero, x), vselect(vless(x, vset(INFINITY)), value, x),
                   vselect(vequal(x, zero), vset(-INFINITY), vset(NAN)));
}

/* log(1 + x), with what rounding took from the sum put back through the slope. */
CFUND_INLINE vec vlog1p(vec x) {
    const vec sum = vadd(vset(1), x), lost = vdiv(vsub(x, vsub(sum, vset(1))), sum);
    return vadd(vlog(sum), vselect(vequal(lost, lost), lost, vset(0)));
}

#endif
