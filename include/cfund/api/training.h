/* The kernels of optimizers and losses. Their arguments have been checked. */
#ifndef CFUND_API_TRAINING_H
#define CFUND_API_TRAINING_H

#include "cfund/api/plan.h"

typedef struct {
    ptrdiff_t count;
    const void *weights, *gradient;
    void *updated, *m, *v, *largest_v; /* m is also SGD's b */
} update_arrays;

/* A task takes `task_rows` rows. */
typedef struct {
    ptrdiff_t rows, classes, task_rows;
    double scale;
    const void *logits;
    const ptrdiff_t *labels;
    const void *weights;
    void *losses, *gradient;
} cross_entropy_job;

typedef struct {
    cfund_pairwise_kind kind;
    ptrdiff_t count;
    double scale;
    const void *outputs, *targets, *weights, *positive_weights;
    void *losses, *gradient;
} pairwise_job;

/* A step returns whether a weight has overflowed. */
struct training_kernels {
    int (*sgd)(const cfund_plan *plan, const cfund_sgd_settings *settings, int nesterov,
               const update_arrays *arrays);
    int (*adam)(const cfund_plan *plan, const cfund_adam_settings *settings,
                const update_arrays *arrays);
    double (*sum_of_squares)(const cfund_plan *plan, ptrdiff_t count, const void *x);
    double (*pairwise_loss)(const cfund_plan *plan, const pairwise_job *job);
    cfund_task *cross_entropy;
};

#endif
