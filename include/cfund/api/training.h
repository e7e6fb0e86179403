/* The kernels of optimizers and losses. Their arguments have been checked. */
#ifndef CFUND_API_TRAINING_H
#define CFUND_API_TRAINING_H

#include "cfund/runtime/context.h"

struct training_kernels {
    void (*sgd)(const cfund_context *context, const cfund_sgd *options, cfund_update *update,
                void *b);
    void (*adam)(const cfund_context *context, const cfund_adam *options, cfund_update *update,
                 void *m, void *v, void *largest_v);
    double (*sum_of_squares)(const cfund_context *context, ptrdiff_t count, const void *x);
    void (*cross_entropy)(const cfund_context *context, const cfund_labelled_logits *batch);
    double (*pairwise_loss)(const cfund_context *context, const cfund_pairs *pairs);
};

#endif
