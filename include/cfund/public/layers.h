/* Pooling, normalisation and elementwise layers. */
#ifndef CFUND_PUBLIC_LAYERS_H
#define CFUND_PUBLIC_LAYERS_H

/* Copies between tensors of one shape, at any strides. The rest of this section takes arrays
 * without gaps, and the arrays of one call share a layout. */
cfund_status cfund_copy(const cfund_context *context, cfund_dtype dtype, const cfund_tensor *from,
                        const cfund_tensor *to);

/* y = activation(x + addend), where addend may be NULL and y may be either input. */
cfund_status cfund_activate(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                            cfund_activation activation, const void *x, const void *addend,
                            void *y);

/* `saved` is the output for sigmoid and tanh, and the input for the rest. For ReLU, ReLU6, and
 * leaky ReLU with a slope that is not negative, either serves. A sigmoid whose output has rounded
 * to 0 or 1 has the slope CFUND_SATURATED_SLOPE, so that a loss can divide by it as by any other.
 * A smaller one would make that quotient blow up in layers that do not cancel it, such as softmax.
 */
#define CFUND_SATURATED_SLOPE 1e-12
cfund_status cfund_activate_backward(const cfund_context *context, cfund_dtype dtype,
                                     ptrdiff_t count, cfund_activation activation, const void *dy,
                                     const void *saved, void *dx);

/* (samples, channels, positions) in C order or, with channels_last, with the last two swapped. */
typedef struct {
    ptrdiff_t samples, channels, positions;
    int channels_last;
} cfund_layout;

/* Zeroes a share `rate` of x and scales the rest by 1 / (1 - rate). The mask follows from the key
 * and from each element's index, in either layout; so this is also its own backward pass. */
cfund_status cfund_dropout(const cfund_context *context, cfund_dtype dtype, cfund_layout layout,
                           double rate, uint64_t key, const void *x, void *y);

/* Copies row tokens[i] of the table to row i of y. A token outside the table is a bad argument. */
cfund_status cfund_look_up(const cfund_context *context, cfund_dtype dtype, ptrdiff_t rows,
                           ptrdiff_t columns, const void *table, ptrdiff_t count,
                           const ptrdiff_t *tokens, void *y);

/* Softmax over the channels or, with `logarithm`, its logarithm. */
cfund_status cfund_softmax(const cfund_context *context, cfund_dtype dtype, cfund_layout layout,
                           int logarithm, const void *x, void *y);
cfund_status cfund_softmax_backward(const cfund_context *context, cfund_dtype dtype,
                                    cfund_layout layout, int logarithm, const void *dy,
                                    const void *y, void *dx);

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

/* A maximum notes where it came from in `winners`, an opaque array like y that may be NULL if no
 * backward pass follows. It can tell apart 2^24 cells of a window in float32. */
cfund_status cfund_resample_workspace(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_resampling *layer, int backward,
                                      ptrdiff_t *bytes);
cfund_status cfund_resample(const cfund_context *context, cfund_dtype dtype,
                            const cfund_resampling *layer, const void *x, void *y, void *winners,
                            void *workspace, ptrdiff_t bytes);
cfund_status cfund_resample_backward(const cfund_context *context, cfund_dtype dtype,
                                     const cfund_resampling *layer, const void *dy,
                                     const void *winners, void *dx, void *workspace,
                                     ptrdiff_t bytes);

/* y = (x - mean) / sqrt(variance + eps) weight + bias, with one of each for every channel. */
typedef struct {
    cfund_layout layout;
    const ptrdiff_t *lengths;  /* or NULL. Later positions are never read, and come out zero. */
    const void *weight, *bias; /* or NULL */
    double *mean, *variance;
    double eps;
    int measure; /* The forward pass writes the batch's mean and biased variance, and uses those. */
    int relu;    /* apply a ReLU too */
} cfund_batch_norm;

/* dx may be NULL, and so may dweight and dbias together. */
cfund_status cfund_batch_norm_workspace(cfund_dtype dtype, cfund_layout layout, ptrdiff_t *bytes);
cfund_status cfund_batch_norm_forward(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_batch_norm *layer, const void *x, void *y,
                                      void *workspace, ptrdiff_t bytes);
cfund_status cfund_batch_norm_backward(const cfund_context *context, cfund_dtype dtype,
                                       const cfund_batch_norm *layer, const void *dy, const void *x,
                                       void *dx, void *dweight, void *dbias, void *workspace,
                                       ptrdiff_t bytes);

/* The same formula with each row's own mean and variance, and a weight and bias for each column. */
typedef struct {
    ptrdiff_t rows, columns;
    const void *weight, *bias; /* or NULL */
    double eps;
} cfund_layer_norm;

/* Only the backward pass takes workspace. dweight and dbias may be NULL together. */
cfund_status cfund_layer_norm_workspace(const cfund_layer_norm *layer, ptrdiff_t *bytes);
cfund_status cfund_layer_norm_forward(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_layer_norm *layer, const void *x, void *y);
cfund_status cfund_layer_norm_backward(const cfund_context *context, cfund_dtype dtype,
                                       const cfund_layer_norm *layer, const void *dy, const void *x,
                                       void *dx, void *dweight, void *dbias, void *workspace,
                                       ptrdiff_t bytes);

#endif
