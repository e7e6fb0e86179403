/* The kernels of optimizers and losses. Their arguments have been checked. */
#ifndef CFUND_API_TRAINING_H
#define CFUND_API_TRAINING_H

#include "cfund/api/plan.h"

/* A pass over flat arrays, as if they lay end to end, that ends in a sum. `run` takes a block of
 * one of them; array i spans the elements from starts[i] up to starts[i + 1]. */
#define STREAM_BLOCK 1024
typedef double stream_block(const void *job, int array, ptrdiff_t first, ptrdiff_t end);

/* Each list has one array for each parameter. Those of averages may be NULL; m is also SGD's b. */
typedef struct {
    void *const *weights, *const *gradient, *const *updated, *const *m, *const *v,
                                                                            *const *largest_v;
    double weight_decay;
    double m_keep, m_take, v_keep, v_take; /* average = keep * average + take * news */
    double w_keep, rate, root_scale, eps;
    int nesterov;
    int bypasses_cache; /* The new weights would leave it before their next use. */
} update_job;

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
    double scale;
    const void *outputs, *targets, *weights, *positive_weights;
    void *losses, *gradient;
} pairwise_job;

struct training_kernels {
    stream_block *update, *squares, *pairwise_loss; /* The job of `squares` is a list of arrays. */
    cfund_task *cross_entropy;
    /* For api/ctc.c, whose counts fill whole vectors. */
    void (*ctc_advance)(ptrdiff_t pairs, const void *from, const void *may_skip, void *to);
    void (*exponentiate)(ptrdiff_t count, void *values);
};

/* Adds the blocks' results in double, in an order set by the sizes alone. */
double cfund_stream_sum(const cfund_plan *plan, int count, const ptrdiff_t *starts,
                        stream_block *run, const void *job, int is_mirrored);

#endif
