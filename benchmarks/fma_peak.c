/* Independent chains of fused multiply-adds: the most that one core can do. The compiler's command
 * line names the vector header in VECTORS. */
#include VECTORS

enum { CHAINS = VECTOR_REGISTERS * 3 / 4 };

/* Returns the number of floating-point operations. */
double run_chains(long steps, real *sink) {
    vec sums[CHAINS];
    const vec half = vset(*sink / 2);
    for (int i = 0; i < CHAINS; i++) sums[i] = vset((real)i);
    for (long step = 0; step < steps; step++) {
        CFUND_UNROLL
        for (int i = 0; i < CHAINS; i++) sums[i] = vfma(sums[i], half, half);
    }
    for (int i = 0; i < CHAINS; i++) *sink += vsum(sums[i]);
    return 2.0 * LANES * CHAINS * (double)steps;
}

#if defined(CFUND_TARGET_PUSHED)
#pragma clang attribute pop
#endif
