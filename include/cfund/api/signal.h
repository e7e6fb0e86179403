/* The plan of a direct filter, which api/signal.c makes and kernels/signal/ carries out.
 *
 * The output is cut into blocks, one a task, and a large kernel into pieces. For each piece a task
 * stages the input that its block sees, boundary included, and covers the block with tiles. Where
 * outputs are few and pieces many, tasks take shares of the pieces, whose sums are added last. */
#ifndef CFUND_API_SIGNAL_H
#define CFUND_API_SIGNAL_H

#include "cfund/api/plan.h"

typedef enum {
    FILTER_LINE,  /* successive vectors of one row */
    FILTER_PLANE, /* a few rows by a few vectors */
    FILTER_DOT    /* a few outputs, with the lanes along the taps */
} filter_tile;

/* The most taps that share a loaded vector. */
#define FILTER_MAX_RUN 7
/* The most dot products that share a loaded vector of taps. */
#define FILTER_DOTS 4

typedef struct {
    cfund_filter_axis given;
    ptrdiff_t y_stride;
    ptrdiff_t tile, block, piece; /* outputs in a tile and in a block; taps in a piece */
    ptrdiff_t pitch;              /* the stride of the staged input */
} filter_axis;

typedef struct {
    cfund_plan header;
    cfund_dtype dtype;
    cfund_boundary boundary;
    filter_tile tile;
    int in_place;      /* whether tiles inside the input read it there */
    int taps_in_place; /* whether a piece is one dense row for dot products, and needs no packing */
    /* A short last axis without taps, such as colour, is folded into the axis before it. */
    ptrdiff_t channels, channel_stride;
    ptrdiff_t outputs, blocks, pieces, shares;
    double cycles;
    /* The workspace holds each share's sums, if there are several, and then a part for each worker,
     * which starts with the staged input. In bytes: */
    ptrdiff_t share_bytes, taps_offset, runs_offset, worker_bytes;
    int rank; /* at least 2 */
    filter_axis axes[];
} filter_plan;

struct signal_kernels {
    int sums, plane_vecs, longest_run; /* vectors in a tile, and across a plane tile */
    void (*filter)(const filter_plan *plan, const void *x, const void *kernel, void *y,
                   void *workspace);
    void (*spectra)(const cfund_plan *plan, const cfund_spectra *spectra, void *x,
                    const void *kernel);
    void (*range)(const cfund_plan *plan, const void *x, ptrdiff_t count, double range[2]);
    void (*census)(const cfund_plan *plan, const void *x, ptrdiff_t count,
                   const double limits[CFUND_CENSUS_LIMITS], ptrdiff_t below[CFUND_CENSUS_LIMITS]);
};

static inline int is_within(ptrdiff_t value, ptrdiff_t low) {
    return low <= value && value < CFUND_SIZE_LIMIT;
}

/* How much input so many outputs see along an axis, in whole tiles. */
static inline ptrdiff_t filter_reach(const filter_axis *axis, ptrdiff_t outputs, ptrdiff_t taps) {
    return (axis->tile == 1 ? outputs : (outputs + axis->tile - 1) & -axis->tile) + taps - 1;
}

#endif
