/* The table of optimizers and losses. */
#include "cfund/api/training.h"
#include "cfund/kernels/training/cross_entropy.h"
#include "cfund/kernels/training/ctc.h"
#include "cfund/kernels/training/optimizers.h"
#include "cfund/kernels/training/pairwise.h"

static const struct training_kernels training_entries = {
    .update = update_block,
    .squares = squares_block,
    .cross_entropy = cross_entropy_task,
    .pairwise_loss = pairwise_block,
    .ctc_advance = ctc_advance,
    .exponentiate = exponentiate,
};
