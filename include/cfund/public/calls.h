/* Conveniences over the plans, which take their arrays as arguments. */
#ifndef CFUND_PUBLIC_CALLS_H
#define CFUND_PUBLIC_CALLS_H

/* ---- One recurrent layer ---- */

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

/* `batch` may be NULL, for packed_bytes alone. A call runs on one thread if the workspace was
 * measured for fewer than the context now has. */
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

/* ---- Convolution ---- */

/* A cfund_conv whose strides and activation are left to each call. */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t batch, in_channels, out_channels, groups;
    ptrdiff_t input[3], output[3], kernel[3], stride[3], dilation[3], pad[3];
    int direct;
    /* The layouts that the source and the target will have. They affect only the speed. */
    int source_channels_last, target_channels_last;
    int prepacked;
} cfund_conv_shape;

/* The algorithm and block sizes for one pass over one shape. Threads may share a plan. It must not
 * outlive its context, and it uses at most the threads that the context had when it was made. */
typedef struct cfund_conv_plan cfund_conv_plan;

cfund_status cfund_conv_plan_create(cfund_context *context, const cfund_conv_shape *shape,
                                    cfund_conv_pass pass, cfund_conv_plan **plan);
void cfund_conv_plan_destroy(cfund_conv_plan *plan);

/* "direct", "planar", "depthwise", "shift-add", "tapwise" or "winograd". */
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

/* ---- Pooling, normalisation and elementwise layers: each call plans, and runs once ---- */

cfund_status cfund_copy(const cfund_context *context, cfund_dtype dtype, const cfund_tensor *from,
                        const cfund_tensor *to);
cfund_status cfund_activate(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                            cfund_activation activation, const void *x, const void *addend,
                            void *y);
cfund_status cfund_activate_backward(const cfund_context *context, cfund_dtype dtype,
                                     ptrdiff_t count, cfund_activation activation, const void *dy,
                                     const void *saved, void *dx);
cfund_status cfund_dropout(const cfund_context *context, cfund_dtype dtype, cfund_layout layout,
                           double rate, uint64_t key, const void *x, void *y);
cfund_status cfund_look_up(const cfund_context *context, cfund_dtype dtype, ptrdiff_t rows,
                           ptrdiff_t columns, const void *table, ptrdiff_t count,
                           const ptrdiff_t *tokens, void *y);
cfund_status cfund_softmax(const cfund_context *context, cfund_dtype dtype, cfund_layout layout,
                           int logarithm, const void *x, void *y);
cfund_status cfund_softmax_backward(const cfund_context *context, cfund_dtype dtype,
                                    cfund_layout layout, int logarithm, const void *dy,
                                    const void *y, void *dx);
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

typedef struct {
    cfund_layout layout;
    const ptrdiff_t *lengths;  /* or NULL. Later positions are never read, and come out zero. */
    const void *weight, *bias; /* or NULL */
    double *mean, *variance;
    double eps;
    int measure; /* The forward pass writes the batch's mean and biased variance, and uses those. */
    int relu;    /* apply a ReLU too */
} cfund_batch_norm;

cfund_status cfund_batch_norm_workspace(cfund_dtype dtype, cfund_layout layout, ptrdiff_t *bytes);
cfund_status cfund_batch_norm_forward(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_batch_norm *layer, const void *x, void *y,
                                      void *workspace, ptrdiff_t bytes);
cfund_status cfund_batch_norm_backward(const cfund_context *context, cfund_dtype dtype,
                                       const cfund_batch_norm *layer, const void *dy, const void *x,
                                       void *dx, void *dweight, void *dbias, void *workspace,
                                       ptrdiff_t bytes);

typedef struct {
    ptrdiff_t rows, columns;
    const void *weight, *bias; /* or NULL */
    double eps;
} cfund_layer_norm;

cfund_status cfund_layer_norm_workspace(const cfund_layer_norm *layer, ptrdiff_t *bytes);
cfund_status cfund_layer_norm_forward(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_layer_norm *layer, const void *x, void *y);
cfund_status cfund_layer_norm_backward(const cfund_context *context, cfund_dtype dtype,
                                       const cfund_layer_norm *layer, const void *dy, const void *x,
                                       void *dx, void *dweight, void *dbias, void *workspace,
                                       ptrdiff_t bytes);

/* ---- Optimizers and losses: each call plans, and runs once ---- */

typedef struct {
    ptrdiff_t count;
    const void *weights, *gradient;
    void *updated;
    int overflowed; /* set by the step: whether a finite weight has become NaN or infinite */
} cfund_update;

typedef struct {
    double lr, weight_decay, momentum, dampening;
    int nesterov;
} cfund_sgd;

typedef struct {
    double lr, weight_decay, decoupled_decay, beta1, beta2, eps;
    ptrdiff_t step;
} cfund_adam;

cfund_status cfund_sgd_step(const cfund_context *context, cfund_dtype dtype,
                            const cfund_sgd *options, cfund_update *update, void *b);

cfund_status cfund_adam_step(const cfund_context *context, cfund_dtype dtype,
                             const cfund_adam *options, cfund_update *update, void *m, void *v,
                             void *largest_v);

cfund_status cfund_sum_of_squares(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                                  const void *x, double *sum);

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

/* ---- Signal filtering: each call plans, and runs once ---- */

cfund_status cfund_filter_needs(const cfund_context *context, const cfund_filter *filter,
                                ptrdiff_t *workspace_bytes, double *cycles);
cfund_status cfund_filter_apply(const cfund_context *context, const cfund_filter *filter,
                                const void *x, const void *kernel, void *y, void *workspace,
                                ptrdiff_t workspace_bytes);
cfund_status cfund_filter_spectra(const cfund_context *context, const cfund_spectra *spectra,
                                  void *x, const void *kernel);
cfund_status cfund_filter_range(const cfund_context *context, cfund_dtype dtype, const void *x,
                                ptrdiff_t count, double range[2]);
cfund_status cfund_filter_census(const cfund_context *context, cfund_dtype dtype, const void *x,
                                 ptrdiff_t count, const double limits[CFUND_CENSUS_LIMITS],
                                 ptrdiff_t below[CFUND_CENSUS_LIMITS]);

#endif
