/* The signal family's entry in the table of kernels. */
#include "cfund/kernels/signal/filter.h"
#include "cfund/kernels/signal/range.h"
#include "cfund/kernels/signal/spectra.h"

static const struct signal_kernels signal_table = {
    .sums = FILTER_SUMS,
    .plane_vecs = FILTER_PLANE_VECS,
    .longest_run = FILTER_RUN,
    .filter = filter_run,
    .spectra = spectra_run,
    .range = range_run,
    .census = census_run,
};
