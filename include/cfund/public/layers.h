/* Pooling, normalisation and elementwise layers. */
#ifndef CFUND_PUBLIC_LAYERS_H
#define CFUND_PUBLIC_LAYERS_H

/* Unless stated, these kernels take arrays without gaps, and those of one call share a layout. */

/* (samples, channels, positions) in C order or, with channels_last, with the last two swapped. */
typedef struct {
    ptrdiff_t samples, channels, positions;
    int channels_last;
} cfund_layout;

/* Zeroes a share `rate` of x and scales the rest by 1 / (1 - rate). The mask follows from the key
 * and from each element's index, in either layout; so this is also its own backward pass.
 * Arrays: x, key (one uint64_t), y. */
typedef struct {
    cfund_dtype dtype;
    cfund_layout layout;
    double rate;
} cfund_dropout_spec;

cfund_status cfund_plan_dropout(const cfund_context *context, const cfund_dropout_spec *spec,
                                cfund_plan **plan);

/* Copies row tokens[i] of the table to row i of y. A token outside the table is a bad argument.
 * Arrays: table, tokens, y. Backward: dy, tokens, dtable. */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t rows, columns, count;
    int backward;
} cfund_look_up_spec;

cfund_status cfund_plan_look_up(const cfund_context *context, const cfund_look_up_spec *spec,
                                cfund_plan **plan);

typedef enum { CFUND_REFLECT, CFUND_REPLICATE, CFUND_WRAP, CFUND_ZEROS } cfund_border_mode;

/* Pads an array of (images, depth, height, width, channels) with its own cells, or with zeros. A
 * reflected border must be narrower than its axis, and a wrapped one no wider.
 * Arrays: x, y. Backward: dy, dx. */
typedef struct {
    cfund_dtype dtype;
    cfund_border_mode mode;
    ptrdiff_t images, size[3], channels, before[3], after[3];
    int backward;
} cfund_borders_spec;

cfund_status cfund_plan_borders(const cfund_context *context, const cfund_borders_spec *spec,
                                cfund_plan **plan);

/* Softmax over the channels, or its logarithm. Arrays: x, y. Backward: y, dy, dx. */
typedef struct {
    cfund_dtype dtype;
    cfund_layout layout;
    int logarithm, backward;
} cfund_softmax_spec;

cfund_status cfund_plan_softmax(const cfund_context *context, const cfund_softmax_spec *spec,
                                cfund_plan **plan);

/* Which cells of an axis of n inputs make output i of m. */
typedef enum {
    CFUND_SLIDING,       /* `kernel` cells, `dilation` apart, from i stride - padding */
    CFUND_ADAPTIVE,      /* from floor(i n / m) up to ceil((i + 1) n / m) */
    CFUND_NEAREST,       /* floor(i scale) */
    CFUND_NEAREST_EXACT, /* floor((i + 1/2) scale) */
    CFUND_LINEAR,        /* the two around (i + 1/2) scale - 1/2, weighted by their nearness */
    CFUND_LINEAR_CORNERS /* the same around i (n - 1) / (m - 1) */
} cfund_windows;

/* Pooling and upsampling: each output is the mean or the maximum of a window of the input. Axes
 * are (depth, height, width); missing ones come first, with one cell. */
typedef struct {
    ptrdiff_t samples, channels, input[3], output[3];
    int channels_last;
    cfund_windows windows;
    ptrdiff_t kernel[3], stride[3], padding[3], dilation[3]; /* of sliding windows */
    double scale[3];   /* of nearest and linear windows; 0 stands for n / m */
    int maximum;       /* The first of equals wins, and a NaN beats all. Dilation needs this. */
    int relu;          /* of a maximum: apply a ReLU too, at no cost */
    int count_padding; /* of a mean: padding counts as zeros */
    double divisor;    /* of a mean: replaces the number of cells, unless 0 */
} cfund_resampling;

/* Arrays: x, winners?, y. Backward: dy, winners (of a maximum), dx.
 *
 * A maximum notes where it came from in `winners`, an opaque array like y that only the backward
 * pass needs. It can tell apart 2^24 cells of a window in float32. */
typedef struct {
    cfund_dtype dtype;
    cfund_resampling layer;
    int backward;
    /* Channels-last: from one position to the next, or 0 for no gaps. dx and dy have the same. */
    ptrdiff_t x_pitch, y_pitch;
} cfund_resample_spec;

cfund_status cfund_plan_resample(const cfund_context *context, const cfund_resample_spec *spec,
                                 cfund_plan **plan);

#define CFUND_NORM_MAX_WINDOW 64 /* cells */

/* y = activation((x - mean) / sqrt(variance + eps) weight + bias + addend), with a mean, a
 * variance, a weight and a bias for every channel. The mean and the variance are doubles.
 *
 * Arrays: x, lengths?, weight?, bias?, mean, variance, addend?; and then
 * forward:  y, running_mean?, running_var?, batches?, new_mean?, new_var?, new_batches?, fault?
 * backward: dy, dx?, dweight?, dbias?, daddend?
 *
 * Positions past a sample's length are never read, and come out zero. The six running statistics go
 * together, and need `measure`. `fault` is 0, or 1 plus a channel of finite data whose statistics
 * have overflowed; without it, such a run returns CFUND_BAD_ARGUMENT. It and the counts of batches
 * are one ptrdiff_t each. dx or daddend may be dy. */
typedef struct {
    cfund_dtype dtype;
    cfund_layout layout;
    double eps;
    int measure; /* The forward pass writes the batch's mean and biased variance, and uses those. */
    int backward;
    cfund_activation activation;
    double momentum; /* a batch's share of the running statistics; if negative, all count alike */
    /* Channels-last: from one position to the next, or 0 for no gaps. dy has y's. */
    ptrdiff_t x_pitch, y_pitch, addend_pitch;
    /* If not 0, each sample measures this many groups of its own channels, as in group and instance
     * normalisation. The mean and the variance are then (samples, channels), and there are no
     * lengths or running statistics. */
    ptrdiff_t sample_groups;
    /* Backward: y takes the addend's place. Its activation's slope must follow from y alone. */
    int has_output;
    /* If the window is not 0, y has the greatest output in each whole window of each image; both
     * are a height and a width. That needs `measure`, channels last, and no lengths, addend or
     * groups. The activation may be a ReLU, a ReLU6 or a leaky ReLU that does not fall. dx cannot
     * be dy. */
    ptrdiff_t image[2], window[2];
} cfund_batch_norm_spec;

cfund_status cfund_plan_batch_norm(const cfund_context *context, const cfund_batch_norm_spec *spec,
                                   cfund_plan **plan);

/* y = (x - mean) / sqrt(variance + eps) weight + bias, with each row's own mean and variance, and a
 * weight and bias for each column.
 * Arrays: x, weight?, bias?, y. Backward: x, weight?, dy, dx, dweight?, dbias? */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t rows, columns;
    double eps;
    int backward;
    int keeps_mean; /* RMS normalisation: the mean counts as zero */
} cfund_layer_norm_spec;

cfund_status cfund_plan_layer_norm(const cfund_context *context, const cfund_layer_norm_spec *spec,
                                   cfund_plan **plan);

#endif
