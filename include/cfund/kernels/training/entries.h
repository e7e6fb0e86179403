/* The table of optimizers and losses. */
#include "cfund/api/training.h"
#include "cfund/kernels/training/cross_entropy.h"
#include "cfund/kernels/training/optimizers.h"
#include "cfund/kernels/training/pairwise.h"

static const struct training_kernels training_entries = {
    .sgd = sgd_step,
    .adam = adam_step,
    .sum_of_squares = squares_total,
    .cross_entropy = cross_entropy_task,
    .pairwise_loss = pairwise_loss,
};
