/* The jobs that api/layers/, api/copy.c and api/embedding.c plan, and kernels/layers/ runs. */
#ifndef CFUND_LAYERS_H
#define CFUND_LAYERS_H

#include <float.h>
#include <math.h>

#include "cfund/api/plan.h"

/* A task takes about this many elements: it stays in L1, and outweighs the cost of claiming it. */
#define LAYER_CHUNK 4096
/* What an element costs a pass that only waits for memory. */
#define STREAM_CYCLES 0.25
/* A window of more cells than this is summed in double, to keep its rounding small. */
#define GATHER_DEPTH 256

/* A batch of matrices. Rows are the axis along which `to` varies fastest. */
typedef struct {
    const void *from;
    void *to;
    ptrdiff_t shape[5], from_strides[5], to_strides[5]; /* rows, columns, then the batch */
    ptrdiff_t block[2];                                 /* the rows and columns of a task */
} copy_job;

/* A task takes `part` of the tokens. */
typedef struct {
    const void *table;
    const ptrdiff_t *tokens;
    void *out;
    ptrdiff_t rows, columns, count, part;
    cfund_atomic failed;
} look_up_job;

/* Work on each element, or on each set of channels. */
typedef struct {
    cfund_layout layout;
    const void *x, *other; /* `other` is the addend, the key of a mask, or dy */
    void *out;
    int backward;
    cfund_activation activation;
    int logarithm;
    double rate;
} pointwise_job;

/* Pooling and its gradient both gather: each target cell reduces a box of source cells. */
typedef enum { GATHER_MAX, GATHER_WINNER, GATHER_MEAN, GATHER_ROUTE, GATHER_SHARE } gather_mode;

typedef struct {
    ptrdiff_t first, count;
} cell_span;

typedef struct {
    gather_mode mode;
    int relu;
    ptrdiff_t from[3], to[3], step[3];
    const cell_span *spans[3]; /* for each target cell of an axis */
    /* Of a mean, the factors of each output's weight. Of a maximum, the terms of each input's mark:
     * a number that no other cell of a window shares, by which `winners` names it. */
    const void *values[3];
    const void *source;
    void *target, *winners;

    /* A task takes `band` cells along `axis` of one image of `width` channels-last channels. With
     * channels first, it transposes `width` of the planes into such an image, on its stage. */
    ptrdiff_t planes, width, band, bands;
    int axis;
    int is_slow;  /* windows are so large that one task can take seconds */
    char *stages; /* or NULL, for channels-last */
    ptrdiff_t stage_bytes, staged_target;

    /* Pooling along rows has no tables for the last axis, and works from the layer instead. */
    const cfund_resampling *layer;
    cell_span regular; /* the targets in a row that meet whole windows only */
} gather_job;

/* With c = x unit - pivot, z = c scale + shift, and g = dy wherever a ReLU of z lets it through: */
typedef enum {
    NORM_MOMENTS,   /* sums c and c c */
    NORM_GRADIENTS, /* sums g and g c */
    NORM_OUTPUT,    /* writes z */
    NORM_FIXED_DX,  /* writes g scale unit */
    NORM_DX         /* writes (g scale + c slope + offset) unit */
} norm_pass;

/* The unit is a power of two. It is 1 unless squares of the data would overflow or vanish. */
enum { NORM_UNIT, NORM_PIVOT, NORM_SCALE, NORM_SHIFT, NORM_SLOPE, NORM_OFFSET, NORM_TERMS };

/* A task takes a part of the batch's positions, and a group of the channels. */
typedef struct {
    norm_pass pass;
    cfund_layout layout;
    const ptrdiff_t *lengths;
    int relu;
    ptrdiff_t part, parts, group, groups;
    const void *x, *dy;
    void *out;
    void *terms;  /* (NORM_TERMS, channels) */
    double *sums; /* (parts, 2, channels) */
} batch_norm_job;

/* A task takes `part` rows. */
typedef struct {
    ptrdiff_t rows, columns, part;
    double eps;
    const void *x, *dy, *weight, *bias;
    void *out;
    double *sums; /* (parts, 2, columns), or NULL */
} layer_norm_job;

struct layer_kernels {
    cfund_task *copy, *look_up, *activate, *dropout, *softmax, *batch_norm, *layer_norm;
    cfund_task *map, *gather, *pool_rows, *plane_mean;
};

static inline const struct layer_kernels *layer_kernels(const cfund_context *context,
                                                        cfund_dtype dtype) {
    return context->kernels[dtype]->layers;
}

static inline ptrdiff_t layout_size(cfund_layout layout) {
    return capped_product(capped_product(layout.samples, layout.channels), layout.positions);
}

static inline cfund_status check_layout(cfund_dtype dtype, cfund_layout layout) {
    if (!is_dtype(dtype)) return CFUND_BAD_ARGUMENT;
    if (layout.samples < 0 || layout.channels < 0 || layout.positions < 0) return CFUND_BAD_SHAPE;
    const ptrdiff_t longest = most(most(layout.samples, layout.channels), layout.positions);
    return most(longest, layout_size(layout)) < CFUND_SIZE_LIMIT ? CFUND_OK : CFUND_TOO_LARGE;
}

/* The values of x unit have the mean pivot + rest, and this variance. */
typedef struct {
    double unit, pivot, rest, variance;
} norm_moments;

/* Sweeps of NORM_MOMENTS that refine_moments can ask for: plain, in a new unit, and about the mean.
 */
#define NORM_ATTEMPTS 3

/* The unit for values of this mean square. */
static inline double norm_unit(cfund_dtype dtype, double mean_square) {
    const int single = dtype == CFUND_FLOAT32;
    if (!(mean_square < (single ? 0x1p100 : 0x1p900))) return single ? 0x1p-72 : 0x1p-540;
    return mean_square > (single ? 0x1p-60 : 0x1p-900) ? 1 : single ? 0x1p72 : 0x1p540;
}

/* Takes in the means of c and c c. They give the variance as a difference: returns whether that is
 * free of overflow and cancellation, and if not, sets the unit or the pivot for another sweep. */
static inline int refine_moments(norm_moments *m, cfund_dtype dtype, double eps, double mean,
                                 double mean_square) {
    m->rest = mean;
    m->variance = mean_square < mean * mean ? 0 : mean_square - mean * mean;
    if (m->pivot != 0) return 1;
    if (m->unit == 1 && (m->unit = norm_unit(dtype, mean_square + eps)) != 1) return 0;
    if (!(mean * mean > 16 * m->variance)) return 1;
    m->pivot = dtype == CFUND_FLOAT32 ? (float)mean : mean;
    return 0;
}

/* The reciprocal of the deviation of x unit. A small unit must not make eps vanish. */
static inline double inverse_deviation(norm_moments m, double eps) {
    const double square = m.variance + eps * m.unit * m.unit;
    return 1 / sqrt(square == 0 && eps > 0 ? DBL_MIN : square);
}

static inline double get_real(cfund_dtype dtype, const void *array, ptrdiff_t index) {
    return dtype == CFUND_FLOAT32 ? ((const float *)array)[index] : ((const double *)array)[index];
}

static inline void put_real(cfund_dtype dtype, void *array, ptrdiff_t index, double value) {
    if (dtype == CFUND_FLOAT32)
        ((float *)array)[index] = (float)value;
    else
        ((double *)array)[index] = value;
}

#endif
