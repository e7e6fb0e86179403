/* Vectors of one element. This header also defines what each operation means in the others. */
#include "cfund/simd/real.h"

#define LANES 1
#define VECTOR_REGISTERS 16
typedef real vec;
typedef int vmask;

CFUND_INLINE vec vset(real x) { return x; }

/* Any alignment. The _part forms touch the first n elements alone, for n from 0 to LANES, and
 * load zeros after them. */
CFUND_INLINE vec vload(const real *at) { return *at; }
CFUND_INLINE void vstore(real *at, vec x) { *at = x; }
CFUND_INLINE vec vload_part(const real *at, ptrdiff_t n) { return n ? *at : 0; }
CFUND_INLINE void vstore_part(real *at, vec x, ptrdiff_t n) {
    if (n) *at = x;
}

/* An aligned store that may bypass the caches, and so need not read the memory first. Other threads
 * see it after this one's next atomic operation, such as those of the pool. */
CFUND_INLINE void vstream(real *at, vec x) { *at = x; }

CFUND_INLINE vec vadd(vec a, vec b) { return a + b; }
CFUND_INLINE vec vsub(vec a, vec b) { return a - b; }
CFUND_INLINE vec vmul(vec a, vec b) { return a * b; }
CFUND_INLINE vec vdiv(vec a, vec b) { return a / b; }
CFUND_INLINE vec vfma(vec a, vec b, vec c) { return a * b + c; }
CFUND_INLINE vec vfnma(vec a, vec b, vec c) { return c - a * b; }
CFUND_INLINE vec vsqrt(vec x) { return BY_DTYPE(sqrtf, sqrt)(x); }
CFUND_INLINE vec vabs(vec x) { return BY_DTYPE(fabsf, fabs)(x); }

/* A NaN in x comes through. With a NaN bound the result is unspecified. */
CFUND_INLINE vec vmax(vec bound, vec x) { return bound > x ? bound : x; }
CFUND_INLINE vec vmin(vec bound, vec x) { return bound < x ? bound : x; }

/* The nearest integer; and x * 2^n, for an integer n whose power is a normal number. */
CFUND_INLINE vec vround(vec x) { return BY_DTYPE(rintf, rint)(x); }
CFUND_INLINE vec vscale(vec x, vec n) { return n == n ? BY_DTYPE(ldexpf, ldexp)(x, (int)n) : n; }

/* A positive normal number is its mantissa, from 1 up to 2, times 2 to its exponent. */
CFUND_INLINE vec vexponent(vec x) { return BY_DTYPE(logbf, logb)(x); }
CFUND_INLINE vec vmantissa(vec x) {
    int exponent;
    return 2 * BY_DTYPE(frexpf, frexp)(x, &exponent);
}

/* False where either side is NaN. */
CFUND_INLINE vmask vless(vec a, vec b) { return a < b; }
CFUND_INLINE vmask vequal(vec a, vec b) { return a == b; }
CFUND_INLINE vec vselect(vmask mask, vec yes, vec no) { return mask ? yes : no; }
CFUND_INLINE int vany(vmask mask) { return mask; }

CFUND_INLINE real vsum(vec x) { return x; }

/* x1 x0 x3 x2 ..., where there are two lanes or more. */
CFUND_INLINE vec vswap_pairs(vec x) { return x; }

/* The first and the second half of a0 b0 a1 b1 ... */
CFUND_INLINE vec vzip_low(vec a, vec b) { return (void)b, a; }
CFUND_INLINE vec vzip_high(vec a, vec b) { return (void)a, b; }
