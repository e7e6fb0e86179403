/* Optimizers and losses. */
#ifndef CFUND_PUBLIC_TRAINING_H
#define CFUND_PUBLIC_TRAINING_H

/* These kernels take `count` arrays at once, of any sizes. In their lists, name* stands for one
 * array of each size. Squares are taken in dtype, so they can overflow; their sum is one double. */
typedef struct {
    cfund_dtype dtype;
    int count;
    const ptrdiff_t *sizes;
    int averages; /* of a step: how many running averages each weight has */
} cfund_arrays_spec;

/* Arrays: squares, x*. */
cfund_status cfund_plan_sum_of_squares(const cfund_context *context, const cfund_arrays_spec *spec,
                                       cfund_plan **plan);

/* A step writes `updated`, leaves `weights` as they are, and changes the running averages, which
 * start as zeros, in place. If the squares of `updated` have a finite sum, all has gone well.
 * Arrays: squares, settings, weights*, gradient*, updated*, and each average* in turn. */

/* g = gradient + weight_decay w;  b = momentum b + (1 - dampening) g;
 * w -= lr (nesterov ? g + momentum b : b)
 * The one average is b. Without momentum there need be none. */
typedef struct {
    double lr, weight_decay, momentum, dampening, nesterov;
} cfund_sgd_settings;

cfund_status cfund_plan_sgd(const cfund_context *context, const cfund_arrays_spec *spec,
                            cfund_plan **plan);

/* g = gradient + weight_decay w;  m = beta1 m + (1 - beta1) g;  v = beta2 v + (1 - beta2) g^2;
 * w -= lr (decoupled_decay w + m' / (sqrt(v') + eps)), with m' = m / (1 - beta1^step) and v' alike.
 * The first step is 1. The averages are m, v and, for AMSGrad, the running maximum of v, which
 * then replaces it in v'. */
typedef struct {
    double lr, weight_decay, decoupled_decay, beta1, beta2, eps, step;
} cfund_adam_settings;

cfund_status cfund_plan_adam(const cfund_context *context, const cfund_arrays_spec *spec,
                             cfund_plan **plan);

/* With p = softmax(row of logits) and w = weights[label]: the row's loss is -w log p[label], and
 * its gradient is scale w (p - onehot(label)). Both are zero if the label is not a class.
 * Arrays: scale (one double), logits, labels, weights?, losses, gradient. */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t rows, classes;
} cfund_cross_entropy_spec;

cfund_status cfund_plan_cross_entropy(const cfund_context *context,
                                      const cfund_cross_entropy_spec *spec, cfund_plan **plan);

/* For an output z, its target y, its weight w and its positive weight p: */
typedef enum {
    CFUND_SQUARED_ERROR, /* w (z - y)^2 */
    CFUND_LOGISTIC       /* -w (p y log sigmoid(z) + (1 - y) log sigmoid(-z)) */
} cfund_pairwise_kind;

/* Arrays: scale, outputs, targets, weights?, positive_weights?, losses?, gradient, sum.
 * The scale multiplies the gradient. It and the sum of the losses are one double each. */
typedef struct {
    cfund_dtype dtype;
    cfund_pairwise_kind kind;
    ptrdiff_t count;
} cfund_pairwise_loss_spec;

cfund_status cfund_plan_pairwise_loss(const cfund_context *context,
                                      const cfund_pairwise_loss_spec *spec, cfund_plan **plan);

/* A record's loss is -log of the chance of its labels, summed over their alignments to its steps.
 * With no alignment it is infinite, and its gradient is zero.
 * Arrays: log_probs (steps, batch, classes), labels (batch, longest), each record's steps and its
 * count of labels, losses; and, with_gradient, that of their sum. */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t steps, batch, classes, longest, blank;
    int with_gradient;
} cfund_ctc_spec;

cfund_status cfund_plan_ctc(const cfund_context *context, const cfund_ctc_spec *spec,
                            cfund_plan **plan);

#endif
