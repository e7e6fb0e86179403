/* The jobs that api/layers/ and api/embedding.c plan, and kernels/layers/ runs. */
#ifndef CFUND_LAYERS_H
#define CFUND_LAYERS_H

#include <float.h>
#include <math.h>

#include "cfund/api/plan.h"

/* A task takes about this many elements: it stays in L1, and outweighs the cost of claiming it. */
#define LAYER_CHUNK 4096
/* What an element costs a pass that only waits for memory; and what an operation adds to that. */
#define STREAM_CYCLES 0.25
#define CHEAP_CYCLES 0.05
#define COSTLY_CYCLES 0.45
/* A window of more cells than this is summed in double, to keep its rounding small. */
#define GATHER_DEPTH 256

/* A task takes `part` of the tokens or, going backward, of the table's rows. */
typedef struct {
    const void *source;
    const ptrdiff_t *tokens;
    void *out;
    ptrdiff_t rows, columns, count, part;
    cfund_atomic failed;
} look_up_job;

/* A task takes `part` of the result's cells. */
typedef struct {
    const cfund_borders_spec *spec;
    const void *source;
    void *out;
    ptrdiff_t cells, part;
} borders_job;

static inline ptrdiff_t padded_size(const cfund_borders_spec *s, int axis) {
    return s->before[axis] + s->size[axis] + s->after[axis];
}

/* Work on each element, or on each set of channels. */
typedef struct {
    cfund_layout layout;
    const void *x, *other; /* `other` is the key of a mask, or dy */
    void *out;
    int backward;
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
    ptrdiff_t own_weights[3]; /* If not 0, each target has so many weights, for its own span. */
    const void *source;
    void *target, *winners;

    /* A task takes `band` cells along `axis` of one image of `width` channels-last channels. With
     * channels first, it transposes `width` of the planes into such an image, on its stage. */
    ptrdiff_t planes, width, band, bands;
    ptrdiff_t source_pitch, target_pitch; /* of channels-last arrays */
    int axis;
    int is_slow;  /* windows are so large that one task can take seconds */
    char *stages; /* or NULL, for channels-last */
    ptrdiff_t stage_bytes, staged_target;

    /* Pooling along rows has no tables for the last axis, and works from the layer instead. */
    const cfund_resampling *layer;
    cell_span regular; /* the targets in a row that meet whole windows only */
} gather_job;

/* A task takes `part` rows. */
typedef struct {
    ptrdiff_t rows, columns, part;
    double eps;
    int keeps_mean;
    const void *x, *dy, *weight, *bias;
    void *out;
    double *sums; /* (parts, 2, columns), or NULL */
} layer_norm_job;

struct batch_norm_job;

struct layer_kernels {
    cfund_task *map, *look_up, *sum_by_token, *dropout, *softmax, *layer_norm, *gather, *pool_rows,
        *enlarge, *plane_mean, *borders;
    void (*batch_norm)(struct batch_norm_job *job);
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

/* Only several channels, last, may have gaps between their positions. A pitch of 0 is for none. */
static inline int is_pitch(ptrdiff_t pitch, ptrdiff_t channels, int channels_last) {
    return pitch == 0 || pitch == channels || (pitch > channels && channels > 1 && channels_last);
}

static inline void add_pitched(cfund_plan *plan, const char *name, cfund_dtype dtype,
                               cfund_layout layout, ptrdiff_t pitch, int use) {
    const ptrdiff_t shape[] = {capped_product(layout.samples, layout.positions), layout.channels};
    const ptrdiff_t strides[] = {most(pitch, layout.channels), 1};
    cfund_add_strided_array(plan, name, reals(dtype), 2, shape, strides, use);
}

/* Leaves the total of `parts` sets of sums in the first. */
static inline void add_parts(double *sums, ptrdiff_t parts, ptrdiff_t count) {
    for (ptrdiff_t part = 1; part < parts; part++)
        for (ptrdiff_t i = 0; i < count; i++) sums[i] += sums[part * count + i];
}

static inline double activation_cycles(cfund_activation_kind kind) {
    const int is_piecewise = kind == CFUND_IDENTITY || kind == CFUND_RELU || kind == CFUND_RELU6 ||
                             kind == CFUND_LEAKY_RELU || kind == CFUND_HARDSWISH ||
                             kind == CFUND_HARDSIGMOID;
    return is_piecewise ? CHEAP_CYCLES : COSTLY_CYCLES;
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
