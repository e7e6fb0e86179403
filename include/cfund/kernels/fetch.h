/* Prefetching a strided array, a little at a time, from within the loop of some other work. */
#ifndef CFUND_FETCH_H
#define CFUND_FETCH_H

#include "cfund/runtime/caches.h"

/* A walk over rows of memory, a cache line at a time. At the end it stays where it is. */
typedef struct {
    uintptr_t at, row_end, step; /* addresses, and the bytes between two prefetches */
    ptrdiff_t rows_left, length, stride;
} fetch_cursor;

static fetch_cursor fetch_rows(const real *first, ptrdiff_t stride, ptrdiff_t rows,
                               ptrdiff_t cols) {
    const ptrdiff_t item = sizeof(real);
    const uintptr_t at = (uintptr_t)first;
    return (fetch_cursor){at, at + cols * item, LINE_BYTES, rows, cols * item, stride * item};
}

/* `at` stands in for the cursor's own, so that it alone takes a register. */
CFUND_INLINE uintptr_t fetch_line(uintptr_t at, volatile fetch_cursor *f) {
    cfund_prefetch_far((const void *)at);
    if (at + f->step < f->row_end) return at + f->step;
    if (--f->rows_left > 0) return (f->row_end += f->stride) - f->length;
    f->row_end = UINTPTR_MAX, f->step = 0;
    return at;
}

CFUND_NOINLINE void fetch_lines(fetch_cursor *f, ptrdiff_t count) {
    uintptr_t at = f->at;
    for (; count > 0 && f->step; count--) at = fetch_line(at, f);
    f->at = at;
}

#endif
