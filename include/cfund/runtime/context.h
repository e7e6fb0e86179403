/* The context, and the table of kernels that each instruction set fills once for each dtype. */
#ifndef CFUND_CONTEXT_H
#define CFUND_CONTEXT_H

#include "cfund.h"
#include "cfund/runtime/caches.h"
#include "cfund/runtime/pool.h"
#include "cfund/runtime/sizes.h"

/* Each family of kernels declares its own entry points, in api/. */
typedef struct cfund_kernels {
    int lanes;      /* elements in a vector */
    int tile_sums;  /* vectors that the register tile accumulates */
    int panel_vecs; /* vectors across a panel of packed weights */

    const struct conv_kernels *conv;

    const struct recurrent_kernels *recurrent;

    const struct layer_kernels *layers;

    const struct training_kernels *training;

    const struct signal_kernels *signal;
} cfund_kernels;

struct cfund_context {
    const char *isa;
    const cfund_kernels *kernels[2]; /* by cfund_dtype */
    cfund_pool *pool;
    cfund_atomic threads; /* may change at any time, except in a plan's copy of the context */
    int borrows_pool;
    ptrdiff_t l2_bytes;
    int has_spare_adders, dot_time;          /* see cpu.h */
    const struct bfloat16_kernels *bfloat16; /* or NULL */
};

static inline int is_dtype(cfund_dtype dtype) {
    return dtype == CFUND_FLOAT32 || dtype == CFUND_FLOAT64;
}

/* How many workers pay for a job that would take one core about this many cycles. Sharing
 * a job costs 0.5 µs between cores with a common cache, and 2 µs between chiplets, where moving
 * its arrays to the other core and back takes as long again. Most of that is paid once, however
 * many workers there are. */
static inline int workers_for(const cfund_context *context, double cycles) {
    const double cycles_to_share = 11000, cycles_per_worker = 5500;
    const double threads = (double)cfund_atomic_load(&context->threads);
    const double useful = (cycles - cycles_to_share) / cycles_per_worker;
    return (int)(useful < 1 ? 1 : useful < threads ? useful : threads);
}

#endif
