/* Pooling, normalisation and elementwise layers. */
#ifndef CFUND_PUBLIC_LAYERS_H
#define CFUND_PUBLIC_LAYERS_H

/* Copies between tensors of one shape, at any strides. Arrays: from, to. The other kernels here
 * take arrays without gaps, and the arrays of one call share a layout. */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t shape[5], from_strides[5], to_strides[5];
} cfund_copy_spec;

cfund_status cfund_plan_copy(const cfund_context *context, const cfund_copy_spec *spec,
                             cfund_plan **plan);

/* y = activation(x + addend), where y may be either input.
 * Arrays: x, addend?, y. Backward: saved, dy, dx.
 *
 * `saved` is the output for sigmoid and tanh, and the input for the rest. For ReLU, ReLU6, and
 * leaky ReLU with a slope that is not negative, either serves. A sigmoid whose output has rounded
 * to 0 or 1 has the slope CFUND_SATURATED_SLOPE, so that a loss can divide by it as by any other.
 * A smaller one would make that quotient blow up in layers that do not cancel it, such as softmax.
 */
#define CFUND_SATURATED_SLOPE 1e-12
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t count;
    cfund_activation activation;
    int backward;
} cfund_activate_spec;

cfund_status cfund_plan_activate(const cfund_context *context, const cfund_activate_spec *spec,
                                 cfund_plan **plan);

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
 * Arrays: table, tokens, y. */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t rows, columns, count;
} cfund_look_up_spec;

cfund_status cfund_plan_look_up(const cfund_context *context, const cfund_look_up_spec *spec,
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
    CFUND_SLIDING,      /* `kernel` cells, `dilation` apart, from i stride - padding */
    CFUND_ADAPTIVE,     /* from floor(i n / m) up to ceil((i + 1) n / m) */
    CFUND_NEAREST,      /* floor(i scale) */
    CFUND_NEAREST_EXACT /* floor((i + 1/2) scale) */
} cfund_windows;

/* Pooling and upsampling: each output is the mean or the maximum of a window of the input. Axes
 * are (depth, height, width); missing ones come first, with one cell. */
typedef struct {
    ptrdiff_t samples, channels, input[3], output[3];
    int channels_last;
    cfund_windows windows;
    ptrdiff_t kernel[3], stride[3], padding[3], dilation[3]; /* of sliding windows */
    double scale[3];   /* of nearest windows; 0 stands for n / m */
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
} cfund_resample_spec;

cfund_status cfund_plan_resample(const cfund_context *context, const cfund_resample_spec *spec,
                                 cfund_plan **plan);

/* y = (x - mean) / sqrt(variance + eps) weight + bias, with one of each for every channel.
 * Arrays: x, lengths?, weight?, bias?, mean, variance, y.
 * Backward: the same up to variance, then dy, dx?, dweight?, dbias?; the last two go together.
 *
 * The mean and the variance are doubles. Positions past a sample's length are never read, and come
 * out zero. */
typedef struct {
    cfund_dtype dtype;
    cfund_layout layout;
    double eps;
    int measure; /* The forward pass writes the batch's mean and biased variance, and uses those. */
    int relu;    /* apply a ReLU too */
    int backward;
} cfund_batch_norm_spec;

cfund_status cfund_plan_batch_norm(const cfund_context *context, const cfund_batch_norm_spec *spec,
                                   cfund_plan **plan);

/* The same formula with each row's own mean and variance, and a weight and bias for each column.
 * Arrays: x, weight?, bias?, y. Backward: x, weight?, dy, dx, dweight?, dbias? */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t rows, columns;
    double eps;
    int backward;
} cfund_layer_norm_spec;

cfund_status cfund_plan_layer_norm(const cfund_context *context, const cfund_layer_norm_spec *spec,
                                   cfund_plan **plan);

#endif
