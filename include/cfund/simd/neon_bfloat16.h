/* Arm's BF16 extension, on top of neon.h; avx512_bfloat16.h says what each operation means. They
 * are in assembly, since some compilers hide the intrinsics unless a flag asks for them. */
#include "cfund/simd/neon.h"

#if defined(__clang__)
#define CFUND_TARGET_PUSHED
#pragma clang attribute push(__attribute__((target("bf16"))), apply_to = function)
#elif !defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#pragma GCC target("+bf16")
#endif

CFUND_INLINE vec vdot(vec a, vec b, vec c) {
    __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(c) : "w"(a), "w"(b));
    return c;
}

CFUND_INLINE vec vnarrow(vec a, vec b) {
    vec both;
    __asm__("bfcvtn %0.4h, %1.4s\n\tbfcvtn2 %0.8h, %2.4s" : "=&w"(both) : "w"(a), "w"(b));
    return both;
}
