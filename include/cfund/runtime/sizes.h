/* Arithmetic on sizes, and carving a workspace into parts. */
#ifndef CFUND_SIZES_H
#define CFUND_SIZES_H

#include "cfund.h"
#include "cfund/runtime/platform.h"

/* No machine holds this many bytes, and sums of a few such sizes cannot overflow. */
#define CFUND_SIZE_LIMIT (PTRDIFF_MAX >> 10)

static inline ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t most(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }
static inline ptrdiff_t ceil_div(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
static inline ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t b) { return ceil_div(a, b) * b; }

/* a * b for sizes, stopping at CFUND_SIZE_LIMIT so that one check at the end finds an overflow. */
static inline ptrdiff_t capped_product(ptrdiff_t a, ptrdiff_t b) {
    return (double)a * (double)b >= (double)CFUND_SIZE_LIMIT ? CFUND_SIZE_LIMIT : a * b;
}

static inline ptrdiff_t dtype_bytes(cfund_dtype dtype) { return dtype == CFUND_FLOAT32 ? 4 : 8; }

static inline int is_aligned(const void *at) { return (uintptr_t)at % CFUND_ALIGNMENT == 0; }

/* Adds an aligned part of count items to a workspace of *bytes, and returns the part's offset. */
static inline ptrdiff_t reserve(ptrdiff_t *bytes, ptrdiff_t count, ptrdiff_t item_bytes) {
    const ptrdiff_t offset = *bytes;
    *bytes = least(offset + round_up(capped_product(count, item_bytes), CFUND_ALIGNMENT),
                   CFUND_SIZE_LIMIT);
    return offset;
}

#endif
