/* The sizes of the caches, from which every planner's budgets follow. */
#ifndef CFUND_CACHES_H
#define CFUND_CACHES_H

#include "cfund/runtime/sizes.h"

/* A typical core. What changes the order of a sum uses these alone, so that results have the same
 * bits on all CPUs with one instruction set, but for the algorithm of triples. */
enum { LINE_BYTES = 64, L1_BYTES = 32 << 10, L2_BYTES = 1 << 20, L3_BYTES = 12 << 20 };

/* This CPU's second-level cache, or L2_BYTES if the system does not say. The context keeps it. */
ptrdiff_t cfund_detect_l2_bytes(void);

/* The most that stays in a cache, while other data passes through. */
static inline ptrdiff_t resident_bytes(ptrdiff_t cache_bytes) { return cache_bytes / 4 * 3; }

/* A product's steps between visits to its result. This keeps a panel of its weights in cache, and
 * the rounding error low. */
enum { DEPTH_BLOCK = 256 };

static inline ptrdiff_t depth_block(ptrdiff_t depth) {
    return depth <= DEPTH_BLOCK ? depth : ceil_div(depth, ceil_div(depth, DEPTH_BLOCK));
}

/* A stride for rows of `count` items: whole cache lines, but no multiple of four. Rows at such a
 * multiple would crowd into a few sets of the cache. */
static inline ptrdiff_t spread(ptrdiff_t count, cfund_dtype dtype) {
    const ptrdiff_t line = LINE_BYTES / dtype_bytes(dtype), lines = ceil_div(count, line);
    return (lines % 4 ? lines : lines + 1) * line;
}

#endif
