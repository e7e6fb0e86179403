/* Activation functions and their derivatives, over runs of memory. A NaN comes through. */
#ifndef CFUND_ACTIVATION_H
#define CFUND_ACTIVATION_H

#include "cfund/kernels/exponential.h"

/* Softplus is linear once beta x passes this, as PyTorch's is. */
#define SOFTPLUS_THRESHOLD 20

/* The highest power comes first. Even and odd powers go apart, which halves the latency. */
CFUND_INLINE vec polynomial_at(vec x, const real *terms, int count) {
    const vec square = vmul(x, x);
    vec sums[2] = {vset(terms[0]), vset(terms[1])};
    CFUND_UNROLL
    for (int i = 2; i < count; i++) sums[i % 2] = vfma(sums[i % 2], square, vset(terms[i]));
    return vfma(sums[count % 2], x, sums[1 - count % 2]);
}

/* The normal distribution function, given bell = exp(-x^2 / 2). Its tail is bell t P(2t - 1) for
 * t = 1 / (1 + |x| / 4), with P interpolated at Chebyshev points. */
CFUND_INLINE vec normal_cdf(vec x, vec bell) {
    static const real terms[] = {
#if CFUND_BITS == 32
        0.000112440375f, -0.000409134013f, -0.000917243031f, 0.00189897408f, 0.0151081511f,
        0.0466274512f,   0.0967837636f,    0.1519743f,       0.18882129f,
#else
        4.8659091241569716e-10, -1.1033406162755496e-8, 2.5433427149412921e-8,
        5.8361154698019238e-8,  -2.37396650823929e-7,   -1.5338341015676566e-7,
        1.4668406215797207e-6,  1.7892080018903621e-7,  -8.7803932266476107e-6,
        -4.7751745740481404e-7, 5.77721941528958e-5,    3.333626230669318e-5,
        -4.0770437110799895e-4, -8.699231225908983e-4,  0.0018850472206199068,
        0.015099143725029123,   0.04663046449075386,    0.096784350185491538,
        0.15197416049296307,    0.18882128260393814,
#endif
    };
    const vec t = vdiv(vset(4), vadd(vset(4), vabs(x))), u = vfma(t, vset(2), vset(-1));
    const vec tail = vmul(polynomial_at(u, terms, sizeof terms / sizeof *terms), vmul(t, bell));
    return vselect(vless(x, vset(0)), tail, vsub(vset(1), tail));
}

CFUND_INLINE vec normal_bell(vec x) { return vexp(vmul(vmul(x, x), vset((real)-0.5))); }

#if defined(HAS_LOOKUP)
/* GELU is max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail. Around 0.4 k, that is
 * the polynomial in column k, of 2.5 |x| - k, interpolated at Chebyshev points. */
CFUND_INLINE vec gelu_by_pieces(vec x) {
    static const real terms[6][16] = {
        {-1.0140291e-4f, -6.454694e-5f, 1.0361877e-5f, 5.8586043e-5f, 5.4706677e-5f, 2.3107525e-5f,
         -2.9216749e-6f, -1.1671452e-5f, -9.427576e-6f, -4.883275e-6f, -1.8771468e-6f,
         -5.644887e-7f, -1.3629243e-7f, -2.6822892e-8f, -4.3448365e-9f, 0},
        {-2.9605946e-14f, -4.4204845e-4f, -5.78964e-4f, -3.8641942e-4f, -8.481314e-5f,
         1.1311543e-4f, 1.571499e-4f, 1.1432665e-4f, 5.919892e-5f, 2.3653452e-5f, 7.5501493e-6f,
         1.9613408e-6f, 4.193547e-7f, 7.43488e-8f, 1.0987422e-8f, 0},
        {4.255316e-3f, 3.299666e-3f, 1.1124415e-3f, -9.11332e-4f, -1.845699e-3f, -1.7277176e-3f,
         -1.1370608e-3f, -5.775206e-4f, -2.3497721e-4f, -7.806081e-5f, -2.1411368e-5f,
         -4.884022e-6f, -9.3103404e-7f, -1.4884621e-7f, -2.0009274e-8f, 0},
        {5.9211893e-15f, 1.1784252e-2f, 1.8539844e-2f, 1.8641736e-2f, 1.4198009e-2f, 8.638748e-3f,
         4.299851e-3f, 1.7730702e-3f, 6.1030017e-4f, 1.762043e-4f, 4.2813757e-5f, 8.775413e-6f,
         1.519926e-6f, 2.2274968e-7f, 2.7649754e-8f, 0},
        {-1.5957691e-1f, -1.4730805e-1f, -1.1587662e-1f, -7.7674426e-2f, -4.4368334e-2f,
         -2.1596387e-2f, -8.957812e-3f, -3.1661806e-3f, -9.5363526e-4f, -2.447608e-4f,
         -5.3532112e-5f, -9.976999e-6f, -1.584523e-6f, -2.1444228e-7f, -2.4730657e-8f, 0},
        {5e-1f, 3.4457827e-1f, 2.1185541e-1f, 1.1506967e-1f, 5.479929e-2f, 2.275013e-2f,
         8.197535e-3f, 2.5551303e-3f, 6.871383e-4f, 1.5910891e-4f, 3.1671407e-5f, 5.412604e-6f,
         7.93345e-7f, 9.9648005e-8f, 1.0718263e-8f, 0}};
    const vec size = vmin(vset(6), vabs(x)), whole = vset(0x1p23f); /* Adding it rounds. */
    const vec piece = vfma(size, vset(2.5f), whole),
              rest = vfma(size, vset(2.5f), vsub(whole, piece));
    vec tail = vlookup(terms[0], piece);
    CFUND_UNROLL
    for (int i = 1; i < 6; i++) tail = vfma(tail, rest, vlookup(terms[i], piece));
    return vfnma(size, tail, vmax(vset(0), x));
}
#elif CFUND_BITS == 32
/* The same for GELU's forward pass is 1 / (1 + 2^t), where t is this: x P(x^2) with a minimax P.
 * That is within 1.2e-7, at half the cost. */
CFUND_INLINE vec normal_exponent(vec x) {
    static const real terms[] = {-4.66909186e-09f, 3.63257712e-07f, -1.11383291e-05f,
                                 0.000157379676f,  0.000101304166f, -0.104844708f,
                                 -2.3022059f};
    const vec square = vmin(vset(30), vmul(x, x));
    return vmul(x, polynomial_at(square, terms, sizeof terms / sizeof *terms));
}
#endif

/* The tanh form of GELU is x sigmoid(x (a + b x^2)). This is a + `times` b x^2. */
CFUND_INLINE vec gelu_gain(vec x, int times) {
    const double a = 1.5957691216057308, b = 0.044715 * a;
    return vfma(vmul(x, x), vset((real)(times * b)), vset((real)a));
}

CFUND_INLINE vec hard_sigmoid(vec x) {
    return vmul(vclamp(vadd(x, vset(3)), 0, 6), vset((real)1 / 6));
}

/* x times a gate that closes faster than x falls, so that the limit at minus infinity is zero. */
CFUND_INLINE vec gated(vec x, vec gate) { return vmul(vmax(vset(-REAL_MAX), x), gate); }

/* Mish's gate, tanh(softplus(x)), is n / (n + 2) for this n and e = exp(x). */
CFUND_INLINE vec mish_numerator(vec e) { return vmul(e, vadd(e, vset(2))); }

/* `kind` must be a constant once inlined. */
CFUND_INLINE vec vactivate(vec x, cfund_activation_kind kind, real parameter) {
    const vec zero = vset(0), p = vset(parameter);
    switch (kind) {
    case CFUND_RELU: return vmax(zero, x);
    case CFUND_RELU6: return vclamp(x, 0, 6);
    case CFUND_LEAKY_RELU: return vselect(vless(zero, x), x, vmul(p, x));
    case CFUND_ELU: return vselect(vless(zero, x), x, vmul(p, vexpm1(x)));
    case CFUND_SIGMOID: return vsigmoid(x);
    case CFUND_TANH: return vtanh(x);
    case CFUND_SILU: return gated(x, vsigmoid(x));
    case CFUND_GELU:
        if (parameter != 0) return gated(x, vsigmoid(vmul(x, gelu_gain(x, 1))));
#if defined(HAS_LOOKUP)
        return gelu_by_pieces(x);
#else
        return gated(
            x, BY_DTYPE(inverse_of_exp2_plus_1(normal_exponent(x)), normal_cdf(x, normal_bell(x))));
#endif
    case CFUND_HARDSWISH: {
        const vec above = vmax(vset(-3), x);
        return vmul(above, vmul(vmin(vset(6), vadd(above, vset(3))), vset((real)1 / 6)));
    }
    case CFUND_HARDSIGMOID: return hard_sigmoid(x);
    case CFUND_SOFTPLUS: {
        const vec z = vmul(p, x), excess = log1p_of_fraction(vexp(vsub(zero, vabs(z))));
        const vec smooth = vmul(vadd(vmax(zero, z), excess), vset(1 / parameter));
        return vselect(vless(vset(SOFTPLUS_THRESHOLD), z), x, smooth);
    }
    case CFUND_MISH: {
        const vec n = mish_numerator(vexp(vmin(vset(SOFTPLUS_THRESHOLD), x)));
        return gated(x, vdiv(n, vadd(n, vset(2))));
    }
    default: return x;
    }
}

CFUND_INLINE vec where_between(vec x, real low, real high, vec inside, vec below, vec above) {
    return vselect(vless(vset(low), x), vselect(vless(x, vset(high)), inside, above), below);
}

/* dy times the derivative. x is the input, except that it is the output for sigmoid and tanh. */
CFUND_INLINE vec vactivate_backward(vec dy, vec x, cfund_activation_kind kind, real parameter) {
    const vec zero = vset(0), one = vset(1), p = vset(parameter);
    /* Their slopes are 0 and 1 well within these bounds, and far outside the terms overflow. */
    if (kind == CFUND_SILU || kind == CFUND_GELU) x = vclamp(x, -1000, 1000);
    switch (kind) {
    case CFUND_RELU: return vselect(vequal(vmax(zero, x), zero), zero, dy);
    case CFUND_RELU6: return where_between(x, 0, 6, dy, zero, zero);
    case CFUND_LEAKY_RELU: return vselect(vless(zero, x), dy, vmul(p, dy));
    case CFUND_ELU: return vselect(vless(zero, x), dy, vmul(dy, vmul(p, vexp(x))));
    case CFUND_SIGMOID: {
        const vec slope = vmul(x, vsub(one, x));
        return vmul(dy, vselect(vequal(slope, zero), vset((real)CFUND_SATURATED_SLOPE), slope));
    }
    case CFUND_TANH: return vmul(dy, vfnma(x, x, one));
    case CFUND_SILU: {
        const vec s = vsigmoid(x);
        return vmul(vmul(dy, s), vfma(x, vsub(one, s), one));
    }
    case CFUND_GELU: {
        if (parameter != 0) {
            const vec s = vsigmoid(vmul(x, gelu_gain(x, 1)));
            return vmul(vmul(dy, s), vfma(vmul(x, vsub(one, s)), gelu_gain(x, 3), one));
        }
        const vec bell = normal_bell(x), density = vmul(bell, vset((real)0.3989422804014327));
        return vmul(dy, vfma(x, density, normal_cdf(x, bell)));
    }
    case CFUND_HARDSWISH:
        return where_between(x, -3, 3, vmul(dy, vfma(x, vset((real)1 / 3), vset((real)0.5))), zero,
                             dy);
    case CFUND_HARDSIGMOID: return where_between(x, -3, 3, vmul(dy, vset((real)1 / 6)), zero, zero);
    case CFUND_SOFTPLUS: {
        const vec z = vmul(p, x);
        return vselect(vless(vset(SOFTPLUS_THRESHOLD), z), dy, vmul(dy, vsigmoid(z)));
    }
    case CFUND_MISH: { /* The gate's slope is 4 e (e + 1) / (n + 2)^2. */
        /* Beyond these bounds the slope is 0 or 1, and within them nothing is infinite. */
        const vec z = vclamp(x, -1000, SOFTPLUS_THRESHOLD), e = vexp(z), n = mish_numerator(e);
        const vec inverse = vdiv(one, vadd(n, vset(2))), rise = vmul(vfma(e, e, e), inverse);
        return vmul(dy, vmul(vfma(vmul(z, vset(4)), rise, n), inverse));
    }
    default: return dy;
    }
}

/* `count` rows of `cols` elements in each of a result and up to three operands. */
typedef struct {
    real *to;
    const real *from[3];
    ptrdiff_t to_pitch, from_pitch[3], count, cols;
} operand_rows;

/* The function of x or, with `backward`, dy times its derivative. */
CFUND_INLINE void activation_loop(const operand_rows *rows, cfund_activation_kind kind,
                                  real parameter, int backward) {
    const ptrdiff_t cols = rows->cols, whole = cols / LANES * LANES;
    const ptrdiff_t to_pitch = rows->to_pitch, dy_pitch = rows->from_pitch[0],
                    x_pitch = rows->from_pitch[backward];
    for (ptrdiff_t row = 0, count = rows->count; row < count; row++) {
        real *to = rows->to + row * to_pitch;
        const real *dy = rows->from[0] + row * dy_pitch, *x = rows->from[backward] + row * x_pitch;
        ptrdiff_t i = 0;
#if CFUND_BITS == 32 && !defined(HAS_LOOKUP)
        /* GELU's chain is too long for the CPU to overlap, so its first half runs two vectors
         * ahead. */
        if (kind == CFUND_GELU && parameter == 0 && !backward && cols >= 4 * LANES) {
            vec now = normal_exponent(vload(x)), next = normal_exponent(vload(x + LANES));
            for (; i + 3 * LANES <= cols; i += LANES) {
                const vec later = normal_exponent(vload(x + i + 2 * LANES));
                vstore(to + i, gated(vload(x + i), inverse_of_exp2_plus_1(now)));
                now = next, next = later;
            }
        }
#endif
        for (; i < whole; i += LANES)
            vstore(to + i, backward
                               ? vactivate_backward(vload(dy + i), vload(x + i), kind, parameter)
                               : vactivate(vload(x + i), kind, parameter));
        if (whole == cols) continue;
        const vec last = vload_part(x + i, cols - i);
        vstore_part(to + i,
                    backward
                        ? vactivate_backward(vload_part(dy + i, cols - i), last, kind, parameter)
                        : vactivate(last, kind, parameter),
                    cols - i);
    }
}

/* What a parameter of 0 stands for, which vactivate does not know. */
CFUND_INLINE cfund_activation spelt_out(cfund_activation activation) {
    if ((real)activation.parameter != 0) return activation;
    if (activation.kind == CFUND_SOFTPLUS) activation.parameter = 1;
    if (activation.kind == CFUND_LEAKY_RELU) activation.kind = CFUND_RELU;
    return activation;
}

CFUND_INLINE void activation_switch(operand_rows rows, cfund_activation activation, int backward) {
    activation = spelt_out(activation);
    const real parameter = (real)activation.parameter;
#define CASE(kind)                                                                                 \
    case kind: activation_loop(&rows, kind, parameter, backward); break
    switch (activation.kind) {
        CASE(CFUND_RELU);
        CASE(CFUND_RELU6);
        CASE(CFUND_LEAKY_RELU);
        CASE(CFUND_ELU);
        CASE(CFUND_SIGMOID);
        CASE(CFUND_TANH);
        CASE(CFUND_SILU);
        CASE(CFUND_GELU);
        CASE(CFUND_HARDSWISH);
        CASE(CFUND_HARDSIGMOID);
        CASE(CFUND_SOFTPLUS);
        CASE(CFUND_MISH);
    default:
        if (rows.to != rows.from[0]) activation_loop(&rows, CFUND_IDENTITY, parameter, backward);
    }
#undef CASE
}

/* The result may be the operand. */
CFUND_NOINLINE void activate_rows(const operand_rows *rows, cfund_activation activation) {
    activation_switch(*rows, activation, 0);
}

/* The operands are dy and `saved`, which public/map.h explains. The result may be either. */
CFUND_NOINLINE void activate_rows_backward(const operand_rows *rows, cfund_activation activation) {
    activation_switch(*rows, activation, 1);
}

static inline void activate(real *to, const real *from, ptrdiff_t count,
                            cfund_activation activation) {
    activate_rows(&(operand_rows){to, {from}, .count = 1, .cols = count}, activation);
}

static inline void activate_backward(real *dx, const real *dy, const real *saved, ptrdiff_t count,
                                     cfund_activation activation) {
    activate_rows_backward(&(operand_rows){dx, {dy, saved}, .count = 1, .cols = count}, activation);
}

#endif
