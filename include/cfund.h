/* cfund: convolutions and recurrent networks on the CPU, in C99.
 *
 * Compile every .c file under cfund/ with this folder on the include path, and link with the
 * maths and thread libraries. The instruction set is chosen at run time, and needs no flags, except
 * /arch for the avx2_* and avx512_* files under MSVC.
 *
 * - The caller supplies outputs and workspace. Unless stated, outputs overlap neither inputs nor
 *   each other.
 * - Sizes and strides count elements, unless their name says bytes.
 * - Results have the same bits at any thread count, if compiled with -ffp-contract=off.
 * - Any number of threads may share a context.
 */
#ifndef CFUND_H
#define CFUND_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    CFUND_OK,
    CFUND_BAD_ARGUMENT,    /* a null pointer, or an option out of range */
    CFUND_BAD_SHAPE,       /* sizes that do not fit each other */
    CFUND_TOO_LARGE,       /* a size that would overflow */
    CFUND_SMALL_WORKSPACE, /* less workspace than was asked for, or not aligned */
    CFUND_UNSUPPORTED_ISA, /* an instruction set that this CPU lacks */
    CFUND_NO_MEMORY,
    CFUND_INTERRUPTED /* from cfund_watch_end alone */
} cfund_status;

typedef enum { CFUND_FLOAT32, CFUND_FLOAT64 } cfund_dtype;

/* Workspace and packed weights start at a multiple of this many bytes. */
#define CFUND_ALIGNMENT 64
#define CFUND_MAX_THREADS 256

const char *cfund_status_message(cfund_status status);

/* ---- Context: the kernels of one instruction set, and a thread pool ---- */

typedef struct cfund_context cfund_context;

/* isa is "avx512", "avx2", "neon", "scalar", or NULL for the best that the CPU has. The thread
 * count starts as the least of the CPU affinity, the cgroup quota and OMP_NUM_THREADS. */
cfund_status cfund_context_create(const char *isa, cfund_context **context);
void cfund_context_destroy(cfund_context *context);

const char *cfund_isa(const cfund_context *context);
int cfund_get_num_threads(const cfund_context *context);
cfund_status cfund_set_num_threads(cfund_context *context, int threads);

/* The index-th best instruction set that this CPU runs, or NULL past the last. */
const char *cfund_supported_isa(int index);

/* ---- Interrupting long calls ---- */

/* The caller supplies the memory, and leaves the fields alone. */
typedef struct cfund_watch {
    int (*should_stop)(void *argument);
    void *argument;
    struct cfund_watch *outer;
    const void *thread;
    uint64_t fp_control;
    double due;
    volatile int64_t stopped;
} cfund_watch;

/* Between these two, any number of calls on this thread can be interrupted. While they compute,
 * should_stop runs on this thread about ten times a second; it may use the library itself. Once it
 * returns nonzero, the calls skip their work, whatever they write is meaningless, and
 * cfund_watch_end returns CFUND_INTERRUPTED. Watches nest, and only the innermost counts. */
void cfund_watch_begin(cfund_watch *watch, int (*should_stop)(void *argument), void *argument);
cfund_status cfund_watch_end(cfund_watch *watch);

/* ---- Tensors and activations ---- */

/* A view of (batch, channels, depth, height, width). Missing spatial axes come first, with size
 * 1. Any strides serve, but channels-first and channels-last memory are the fast ones. */
typedef struct {
    void *data;
    ptrdiff_t shape[5];
    ptrdiff_t strides[5];
} cfund_tensor;

typedef enum {
    CFUND_IDENTITY,
    CFUND_RELU,
    CFUND_RELU6,
    CFUND_LEAKY_RELU, /* parameter: the slope below zero */
    CFUND_ELU,        /* parameter: alpha */
    CFUND_SIGMOID,
    CFUND_TANH,
    CFUND_SILU,
    CFUND_GELU, /* parameter: 0 for the exact function, 1 for its tanh approximation */
    CFUND_HARDSWISH,
    CFUND_HARDSIGMOID,
    CFUND_SOFTPLUS, /* parameter: beta, where 0 stands for 1 */
    CFUND_ACTIVATION_COUNT
} cfund_activation_kind;

typedef struct {
    cfund_activation_kind kind;
    double parameter;
} cfund_activation;

/* ---- Convolution ---- */

/* y[n, o, j] = bias[o] + sum over c and t of w[o, c, t] * x[n, c, j * stride + t * dilation - pad],
 * along each spatial axis, where c runs over the channels of o's group and x is zero outside its
 * bounds. The output's size therefore sets the padding after the input. Missing spatial axes come
 * first, with every entry 1 but pad. Weights are contiguous: (out, in / groups, *kernel). */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t batch, in_channels, out_channels, groups;
    ptrdiff_t input[3], output[3], kernel[3], stride[3], dilation[3], pad[3];
    /* Never use Winograd's method, under which the last bits of an output depend on inputs just
     * outside its window. A causal layer should set this. */
    int direct;
    /* The layouts that the source and the target will have. They affect only the speed. */
    int source_channels_last, target_channels_last;
    /* The weights will serve many calls, and cfund_conv_pack will prepare them once. */
    int prepacked;
} cfund_conv_shape;

typedef enum {
    CFUND_CONV_FORWARD,        /* x to y */
    CFUND_CONV_TRANSPOSED,     /* dy to dx: the input's gradient, or a transposed convolution */
    CFUND_CONV_WEIGHT_GRADIENT /* x and dy to dw and dbias */
} cfund_conv_pass;

/* The algorithm and block sizes for one pass over one shape. Threads may share a plan. It must not
 * outlive its context, and it uses at most the threads that the context had when it was made. */
typedef struct cfund_conv_plan cfund_conv_plan;

cfund_status cfund_conv_plan_create(cfund_context *context, const cfund_conv_shape *shape,
                                    cfund_conv_pass pass, cfund_conv_plan **plan);
void cfund_conv_plan_destroy(cfund_conv_plan *plan);

/* "direct", "planar", "depthwise", "shift-add" or "winograd". */
const char *cfund_conv_algorithm(const cfund_conv_plan *plan);

/* The least that serves. Reusing one workspace of twice the largest such size is faster. */
ptrdiff_t cfund_conv_workspace_bytes(const cfund_conv_plan *plan);
ptrdiff_t cfund_conv_packed_bytes(const cfund_conv_plan *plan);

/* Plans for the same pass, weights and options can share packed weights if this is equal. */
int cfund_conv_packing(const cfund_conv_plan *plan);

/* Prepares weights for a `prepacked` plan. bias is NULL, or has one value a target channel. */
cfund_status cfund_conv_pack(const cfund_conv_plan *plan, const void *w, const void *bias,
                             void *packed, void *workspace, ptrdiff_t workspace_bytes);

/* Runs a forward or a transposed pass, and applies the activation. A `prepacked` plan needs
 * `packed`, made from the same w and bias; others ignore it. */
cfund_status cfund_conv_run(const cfund_conv_plan *plan, const cfund_tensor *source, const void *w,
                            const void *bias, const void *packed, cfund_activation activation,
                            const cfund_tensor *target, void *workspace, ptrdiff_t workspace_bytes);

/* Overwrites dw, and dbias unless it is NULL. */
cfund_status cfund_conv_weight_gradient(const cfund_conv_plan *plan, const cfund_tensor *x,
                                        const cfund_tensor *dy, void *dw, void *dbias,
                                        void *workspace, ptrdiff_t workspace_bytes);

/* ---- Recurrent layers ---- */

typedef enum {
    CFUND_ELMAN_TANH,
    CFUND_ELMAN_RELU,
    CFUND_ELMAN_SIGMOID,
    CFUND_LSTM,             /* 4 gates: input, forget, candidate, output */
    CFUND_GRU,              /* 3 gates: reset, update, candidate */
    CFUND_GRU_RESET_BEFORE, /* the reset gate scales the state before its product, not after */
    CFUND_CELL_COUNT
} cfund_cell;

/* One layer. The second of two directions runs from the end of each sequence to its start. */
typedef struct {
    cfund_dtype dtype;
    cfund_cell cell;
    ptrdiff_t inputs, hidden;
    int directions;
} cfund_rnn;

/* One direction's weights, or their gradients, dense and in PyTorch's order. */
typedef struct {
    void *input, *hidden;           /* (gates * hidden, inputs) and (gates * hidden, hidden) */
    void *input_bias, *hidden_bias; /* (gates * hidden), or NULL */
} cfund_rnn_weights;

typedef struct {
    ptrdiff_t steps, size;
    const ptrdiff_t *lengths; /* from 0 to steps for each sequence; NULL if all have every step */
} cfund_rnn_batch;

/* A view of (steps, batch, features). Past each length, inputs are not read and outputs are 0.
 * Features lie at stride 1, except that the values of x may have any strides. */
typedef struct {
    void *data;
    ptrdiff_t strides[3];
} cfund_sequences;

/* What goes in and comes out, or the gradients of these. Any but the values of x may be NULL: such
 * an input counts as zeros, and such an output is left out. Only an LSTM has c and cells. */
typedef struct {
    cfund_sequences x;
    cfund_sequences y, cells; /* h and c at each step: directions * hidden features */
    void *first_h, *first_c, *last_h, *last_c; /* dense (directions, batch, hidden) */
} cfund_rnn_arrays;

typedef struct {
    ptrdiff_t packed_bytes, tape_bytes, forward_workspace_bytes, backward_workspace_bytes;
} cfund_rnn_sizes;

/* `batch` may be NULL, for packed_bytes alone. */
cfund_status cfund_rnn_measure(const cfund_context *context, const cfund_rnn *layer,
                               const cfund_rnn_batch *batch, cfund_rnn_sizes *sizes);

/* `weights` has one item for each direction. The result serves batches of any shape. */
cfund_status cfund_rnn_pack(const cfund_context *context, const cfund_rnn *layer,
                            const cfund_rnn_weights *weights, void *packed);

/* The tape is aligned memory for the gates that the backward pass needs; NULL in inference. */
cfund_status cfund_rnn_forward(const cfund_context *context, const cfund_rnn *layer,
                               const cfund_rnn_batch *batch, const void *packed,
                               const cfund_rnn_arrays *values, void *tape, void *workspace,
                               ptrdiff_t workspace_bytes);

typedef struct {
    cfund_rnn_arrays arrays; /* those of y, cells and the last state are read; the rest written */
    cfund_rnn_weights *weights; /* one for each direction, or NULL */
    cfund_sequences flow;       /* like y, or NULL: gets the gradient that reaches h at each step */
    ptrdiff_t truncate;         /* k > 0 lets no gradient pass between times m * k - 1 and m * k */
} cfund_rnn_gradients;

/* Backpropagation through time. Of the forward pass's `values` it reads x, y and first_h. */
cfund_status cfund_rnn_backward(const cfund_context *context, const cfund_rnn *layer,
                                const cfund_rnn_batch *batch, const cfund_rnn_weights *weights,
                                const cfund_rnn_arrays *values, const void *tape,
                                const cfund_rnn_gradients *gradients, void *workspace,
                                ptrdiff_t workspace_bytes);

/* ---- Pooling, normalisation and elementwise layers ---- */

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

/* ---- Optimizers and losses ---- */

/* One parameter of `count` elements. A step writes `updated`, leaves `weights` as they are, and
 * changes the optimizer's running averages, which start as zeros, in place. */
typedef struct {
    ptrdiff_t count;
    const void *weights, *gradient;
    void *updated;
    int overflowed; /* set by the step: whether a finite weight has become NaN or infinite */
} cfund_update;

/* g = gradient + weight_decay w;  b = momentum b + (1 - dampening) g;
 * w -= lr (nesterov ? g + momentum b : b) */
typedef struct {
    double lr, weight_decay, momentum, dampening;
    int nesterov;
} cfund_sgd;

/* g = gradient + weight_decay w;  m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g^2;
 * w -= lr (decoupled_decay w + m' / (sqrt(v') + eps)), with m' = m / (1 - beta1^step) and v' alike.
 * The first step is 1. */
typedef struct {
    double lr, weight_decay, decoupled_decay, beta1, beta2, eps;
    ptrdiff_t step;
} cfund_adam;

/* b is NULL for no momentum. */
cfund_status cfund_sgd_step(const cfund_context *context, cfund_dtype dtype,
                            const cfund_sgd *options, cfund_update *update, void *b);

/* largest_v is NULL, or for AMSGrad the running maximum of v, which then takes its place in v'. */
cfund_status cfund_adam_step(const cfund_context *context, cfund_dtype dtype,
                             const cfund_adam *options, cfund_update *update, void *m, void *v,
                             void *largest_v);

/* The squares are taken in dtype, so they can overflow. */
cfund_status cfund_sum_of_squares(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                                  const void *x, double *sum);

/* With p = softmax(row of logits) and w = weights[label]: the row's loss is -w log p[label], and
 * its gradient is scale w (p - onehot(label)). Both are zero if the label is not a class. */
typedef struct {
    ptrdiff_t rows, classes;
    const void *logits;      /* (rows, classes) */
    const ptrdiff_t *labels; /* (rows) */
    const void *weights;     /* (classes), or NULL for ones */
    double scale;
    void *losses;   /* (rows) */
    void *gradient; /* (rows, classes) */
} cfund_labelled_logits;

cfund_status cfund_cross_entropy(const cfund_context *context, cfund_dtype dtype,
                                 const cfund_labelled_logits *batch);

/* For an output z, its target y, its weight w and its positive weight p: */
typedef enum {
    CFUND_SQUARED_ERROR, /* w (z - y)^2 */
    CFUND_LOGISTIC       /* -w (p y log sigmoid(z) + (1 - y) log sigmoid(-z)) */
} cfund_pairwise_kind;

typedef struct {
    cfund_pairwise_kind kind;
    ptrdiff_t count; /* of each array */
    const void *outputs, *targets;
    const void *weights, *positive_weights; /* NULL for ones */
    double scale;                           /* multiplies the gradient */
    void *losses;                           /* NULL if their sum is enough */
    void *gradient;
} cfund_pairs;

cfund_status cfund_pairwise_loss(const cfund_context *context, cfund_dtype dtype,
                                 const cfund_pairs *pairs, double *sum);

/* ---- Signal filtering ---- */

#define CFUND_FILTER_MAX_RANK 64

/* What lies beyond the ends of a b c, by the names of NumPy's pad. */
typedef enum {
    CFUND_BOUNDARY_ZEROS,     /* 0 0 | a b c | 0 0, multiplied like any other value */
    CFUND_BOUNDARY_REFLECT,   /* c b | a b c | b a */
    CFUND_BOUNDARY_SYMMETRIC, /* b a | a b c | c b */
    CFUND_BOUNDARY_EDGE,      /* a a | a b c | c c */
    CFUND_BOUNDARY_WRAP       /* b c | a b c | a b */
} cfund_boundary;

/* Along each axis, for i below `outputs` and t below `taps`,
 *     y[i] = sum over t of x[first + i + t] * kernel[t].
 * To convolve, point at the kernel's last tap and negate its strides. */
typedef struct {
    ptrdiff_t size, taps, outputs, first; /* size is x's; it and taps are at least 1 */
    ptrdiff_t x_stride, kernel_stride;
    ptrdiff_t kernel_step; /* if not 0, output i has a kernel of its own, i steps on */
} cfund_filter_axis;

typedef struct {
    cfund_dtype dtype;
    cfund_boundary boundary;
    int rank;
    cfund_filter_axis axes[CFUND_FILTER_MAX_RANK];
} cfund_filter;

/* The workspace that a filter can use, and about how many cycles one core would take over it. */
cfund_status cfund_filter_needs(const cfund_context *context, const cfund_filter *filter,
                                ptrdiff_t *workspace_bytes, double *cycles);

/* Sums the products directly, keeping denormals. y is dense, with the last axis fastest. */
cfund_status cfund_filter_apply(const cfund_context *context, const cfund_filter *filter,
                                const void *x, const void *kernel, void *y, void *workspace,
                                ptrdiff_t workspace_bytes);

/* The step between the transforms of a partitioned FFT correlation. x is (batch, rows + taps - 1,
 * bins) and kernel is (kernels, taps, bins): dense, of complex numbers. In place, for i below rows,
 *     x[b][i][f] = sum over t of x[b][i + t][f] * conj(kernel[b][t][f]). */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t batch, kernels; /* kernels is 1 or batch */
    ptrdiff_t rows, taps, bins;
} cfund_spectra;

cfund_status cfund_filter_spectra(const cfund_context *context, const cfund_spectra *spectra,
                                  void *x, const void *kernel);

/* The least and the greatest of one or more values, or two NaNs if any value is not finite. They
 * tell whether a transform is safe, and bound its error. */
cfund_status cfund_filter_range(const cfund_context *context, cfund_dtype dtype, const void *x,
                                ptrdiff_t count, double range[2]);

/* How many of the values have a magnitude below each limit. */
#define CFUND_CENSUS_LIMITS 4
cfund_status cfund_filter_census(const cfund_context *context, cfund_dtype dtype, const void *x,
                                 ptrdiff_t count, const double limits[CFUND_CENSUS_LIMITS],
                                 ptrdiff_t below[CFUND_CENSUS_LIMITS]);

/* Lends the pool for the caller's transforms: calls run(job, task, worker) for each task below
 * count. `worker` is below `workers`, and can index scratch memory. */
cfund_status cfund_filter_tasks(const cfund_context *context, int workers, ptrdiff_t count,
                                void (*run)(void *job, ptrdiff_t task, int worker), void *job);

#ifdef __cplusplus
}
#endif

#endif
