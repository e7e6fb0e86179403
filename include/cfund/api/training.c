/* Entry points of optimizers and losses. */
#include "cfund/api/training.h"

static cfund_status check_array(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                                int has_pointers) {
    if (!context || !is_dtype(dtype) || !has_pointers) return CFUND_BAD_ARGUMENT;
    return count < 0 ? CFUND_BAD_SHAPE : count >= CFUND_SIZE_LIMIT ? CFUND_TOO_LARGE : CFUND_OK;
}

static cfund_status check_update(const cfund_context *context, cfund_dtype dtype,
                                 const cfund_update *update) {
    if (!update) return CFUND_BAD_ARGUMENT;
    return check_array(context, dtype, update->count,
                       update->weights && update->gradient && update->updated);
}

static int is_decay_rate(double beta) { return beta >= 0 && beta < 1; }

cfund_status cfund_sgd_step(const cfund_context *context, cfund_dtype dtype,
                            const cfund_sgd *options, cfund_update *update, void *b) {
    if (!options || (options->momentum != 0 && !b)) return CFUND_BAD_ARGUMENT;
    const cfund_status status = check_update(context, dtype, update);
    if (status == CFUND_OK) context->kernels[dtype]->training->sgd(context, options, update, b);
    return status;
}

cfund_status cfund_adam_step(const cfund_context *context, cfund_dtype dtype,
                             const cfund_adam *options, cfund_update *update, void *m, void *v,
                             void *largest_v) {
    if (!options || !m || !v || options->step < 1 || !is_decay_rate(options->beta1) ||
        !is_decay_rate(options->beta2))
        return CFUND_BAD_ARGUMENT;
    const cfund_status status = check_update(context, dtype, update);
    if (status == CFUND_OK)
        context->kernels[dtype]->training->adam(context, options, update, m, v, largest_v);
    return status;
}

cfund_status cfund_sum_of_squares(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                                  const void *x, double *sum) {
    const cfund_status status = check_array(context, dtype, count, x && sum);
    if (status == CFUND_OK)
        *sum = context->kernels[dtype]->training->sum_of_squares(context, count, x);
    return status;
}

cfund_status cfund_cross_entropy(const cfund_context *context, cfund_dtype dtype,
                                 const cfund_labelled_logits *batch) {
    if (!batch) return CFUND_BAD_ARGUMENT;
    if (batch->rows < 0 || batch->classes < 1) return CFUND_BAD_SHAPE;
    const cfund_status status =
        check_array(context, dtype, capped_product(batch->rows, batch->classes),
                    batch->logits && batch->labels && batch->losses && batch->gradient);
    if (status == CFUND_OK) context->kernels[dtype]->training->cross_entropy(context, batch);
    return status;
}

cfund_status cfund_pairwise_loss(const cfund_context *context, cfund_dtype dtype,
                                 const cfund_pairs *pairs, double *sum) {
    if (!pairs || (pairs->kind != CFUND_SQUARED_ERROR && pairs->kind != CFUND_LOGISTIC))
        return CFUND_BAD_ARGUMENT;
    const cfund_status status = check_array(
        context, dtype, pairs->count, pairs->outputs && pairs->targets && pairs->gradient && sum);
    if (status == CFUND_OK) *sum = context->kernels[dtype]->training->pairwise_loss(context, pairs);
    return status;
}
