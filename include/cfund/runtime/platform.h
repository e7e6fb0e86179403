/* What C99 leaves to the compiler and the CPU: inlining, atomics and floating-point control. */
#ifndef CFUND_PLATFORM_H
#define CFUND_PLATFORM_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) || defined(_M_X64)
#define CFUND_X86 1
#include <xmmintrin.h>
#elif defined(__aarch64__) || defined(_M_ARM64)
#define CFUND_ARM 1
#endif

/* Whether the compiler knows the bfloat16 instructions. Only Linux is asked about Arm's. */
#if defined(CFUND_X86) || (defined(CFUND_ARM) && defined(__linux__))
#if defined(_MSC_VER)
#if _MSC_VER >= 1930 && !defined(__clang__)
#define CFUND_BFLOAT16 1
#endif
#elif (defined(__clang__) && __clang_major__ >= 13) || __GNUC__ >= 11
#define CFUND_BFLOAT16 1
#endif
#endif

#if defined(_MSC_VER)
#include <intrin.h>
#define CFUND_INLINE static __forceinline
#define CFUND_NOINLINE static __declspec(noinline)
#define CFUND_ALIGNED __declspec(align(64))
#define CFUND_THREAD_LOCAL __declspec(thread)
#define CFUND_VISIBLE
#define CFUND_UNROLL
#define CFUND_OPAQUE(x) (void)0
#define CFUND_OPAQUE_VECTOR(x) (void)0
#define CFUND_IN_ORDER(x) (void)0
#define CFUND_IS_LIKELY(x) (x)
#else
#define CFUND_IS_LIKELY(x) __builtin_expect(!!(x), 1)
#define CFUND_INLINE static inline __attribute__((always_inline))
#define CFUND_NOINLINE static __attribute__((noinline))
#define CFUND_ALIGNED __attribute__((aligned(64)))
#define CFUND_THREAD_LOCAL __thread
#define CFUND_VISIBLE __attribute__((visibility("default")))
/* Hides how an integer or a pointer came about. Otherwise the compiler may turn each address that
 * is derived from it into a loop variable of its own, and run out of registers. */
#define CFUND_OPAQUE(x) __asm__("" : "+r"(x))
/* Keeps a loaded vector in a register. On x86 the compiler may otherwise load it for every use. */
#if defined(CFUND_X86)
#define CFUND_OPAQUE_VECTOR(x) __asm__("" : "+v"(x))
/* Likewise, and vectors so marked are computed in the order of the source. */
#define CFUND_IN_ORDER(x) __asm__ __volatile__("" : "+v"(x))
#else
#define CFUND_OPAQUE_VECTOR(x) (void)0
#define CFUND_IN_ORDER(x) (void)0
#endif
/* Goes before a loop whose count is a constant once inlined, so that its arrays are registers. */
#if defined(__clang__)
#define CFUND_UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed" /* Clang may decline, which costs only speed. */
#else
#define CFUND_UNROLL _Pragma("GCC unroll 36")
#endif
#endif

/* Goes before a loop whose turns share no memory. GCC then uses vectors, with no check for overlap,
 * where it would otherwise unroll the loop first and lose sight of them. */
#if defined(__GNUC__) && !defined(__clang__)
#define CFUND_AS_VECTORS _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#else
#define CFUND_AS_VECTORS
#endif

/* The same arithmetic, far slower to run, but small and far quicker to compile. */
#if defined(CFUND_QUICK_BUILD)
#undef CFUND_INLINE
#undef CFUND_UNROLL
#define CFUND_INLINE static inline
#define CFUND_UNROLL
#endif

/* All are sequentially consistent but atomic_publish, a store that only follows what came before
 * it and so need not stall the thread. atomic_add returns the old value. */
typedef volatile int64_t cfund_atomic;
#if defined(_MSC_VER) && !defined(__clang__)
CFUND_INLINE int64_t cfund_atomic_load(const cfund_atomic *at) {
#if defined(CFUND_X86)
    return *at; /* MSVC makes volatile loads acquire on x86. */
#else
    return (int64_t)__ldar64((volatile unsigned __int64 *)at);
#endif
}
CFUND_INLINE void cfund_atomic_publish(cfund_atomic *at, int64_t value) {
#if defined(CFUND_X86)
    *at = value; /* And volatile stores release. */
#else
    __stlr64((volatile unsigned __int64 *)at, (unsigned __int64)value);
#endif
}
CFUND_INLINE void cfund_atomic_store(cfund_atomic *at, int64_t value) {
    _InterlockedExchange64(at, value);
}
CFUND_INLINE int64_t cfund_atomic_add(cfund_atomic *at, int64_t value) {
    return _InterlockedExchangeAdd64(at, value);
}
CFUND_INLINE int cfund_atomic_replace(cfund_atomic *at, int64_t expected, int64_t value) {
    return _InterlockedCompareExchange64(at, value, expected) == expected;
}
#else
CFUND_INLINE int64_t cfund_atomic_load(const cfund_atomic *at) {
    return __atomic_load_n(at, __ATOMIC_SEQ_CST);
}
CFUND_INLINE void cfund_atomic_publish(cfund_atomic *at, int64_t value) {
    __atomic_store_n(at, value, __ATOMIC_RELEASE);
}
CFUND_INLINE void cfund_atomic_store(cfund_atomic *at, int64_t value) {
    __atomic_store_n(at, value, __ATOMIC_SEQ_CST);
}
CFUND_INLINE int64_t cfund_atomic_add(cfund_atomic *at, int64_t value) {
    return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST);
}
CFUND_INLINE int cfund_atomic_replace(cfund_atomic *at, int64_t expected, int64_t value) {
    return __atomic_compare_exchange_n(at, &expected, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}
#endif

/* The thread's floating-point control word, and the bits in it that flush denormals, which can slow
 * a kernel a hundredfold. Then a hint for spin loops, and hints to bring an address (which need not
 * be valid) to L1 or, if far, to L2. */
#if defined(CFUND_X86)
#define CFUND_FP_FLUSH 0x8040u
CFUND_INLINE uint64_t cfund_fp_get(void) { return _mm_getcsr(); }
CFUND_INLINE void cfund_fp_set(uint64_t control) { _mm_setcsr((unsigned)control); }
CFUND_INLINE void cfund_pause(void) { _mm_pause(); }
CFUND_INLINE void cfund_prefetch(const void *at) { _mm_prefetch((const char *)at, _MM_HINT_T0); }
CFUND_INLINE void cfund_prefetch_far(const void *at) {
    _mm_prefetch((const char *)at, _MM_HINT_T1);
}
#elif defined(CFUND_ARM) && defined(_MSC_VER) && !defined(__clang__)
#define CFUND_FP_FLUSH (1u << 24)
#define CFUND_FPCR 0x5a20 /* ARM64_FPCR, without windows.h */
CFUND_INLINE uint64_t cfund_fp_get(void) { return (uint64_t)_ReadStatusReg(CFUND_FPCR); }
CFUND_INLINE void cfund_fp_set(uint64_t control) { _WriteStatusReg(CFUND_FPCR, (__int64)control); }
CFUND_INLINE void cfund_pause(void) { __isb(_ARM64_BARRIER_SY); }
CFUND_INLINE void cfund_prefetch(const void *at) { __prefetch(at); }
CFUND_INLINE void cfund_prefetch_far(const void *at) { __prefetch(at); }
#elif defined(CFUND_ARM)
#define CFUND_FP_FLUSH (1u << 24)
CFUND_INLINE uint64_t cfund_fp_get(void) {
    uint64_t control;
    __asm__ __volatile__("mrs %0, fpcr" : "=r"(control));
    return control;
}
CFUND_INLINE void cfund_fp_set(uint64_t control) {
    __asm__ __volatile__("msr fpcr, %0" : : "r"(control) : "memory");
}
/* On most chips `yield` takes no time at all, while `isb` takes about as long as x86's pause. */
CFUND_INLINE void cfund_pause(void) { __asm__ __volatile__("isb"); }
CFUND_INLINE void cfund_prefetch(const void *at) { __builtin_prefetch(at); }
CFUND_INLINE void cfund_prefetch_far(const void *at) { __builtin_prefetch(at, 0, 2); }
#else
#define CFUND_FP_FLUSH 0u
CFUND_INLINE uint64_t cfund_fp_get(void) { return 0; }
CFUND_INLINE void cfund_fp_set(uint64_t control) { (void)control; }
CFUND_INLINE void cfund_pause(void) {}
CFUND_INLINE void cfund_prefetch(const void *at) { (void)at; }
CFUND_INLINE void cfund_prefetch_far(const void *at) { (void)at; }
#endif

/* A hint that an address will soon be written, so that other cores give up their copies now. */
CFUND_INLINE void cfund_prefetch_to_write(const void *at) {
#if defined(CFUND_X86) && defined(_MSC_VER)
    _m_prefetchw(at);
#elif defined(CFUND_X86)
    __asm__("prefetchw (%0)" : : "r"(at));
#elif defined(__GNUC__) || defined(__clang__)
    __builtin_prefetch(at, 1);
#else
    cfund_prefetch(at);
#endif
}

#endif
