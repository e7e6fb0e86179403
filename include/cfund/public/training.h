/* Optimizers and losses. */
#ifndef CFUND_PUBLIC_TRAINING_H
#define CFUND_PUBLIC_TRAINING_H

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

#endif
