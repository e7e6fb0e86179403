/* Finds out by trial whether some brief work, which is run again and again, is quicker alone.
 *
 * No planner can know: the time that a cache line takes to another core varies tenfold between
 * machines, and in a virtual one from minute to minute. Runs are timed in laps. The time alone
 * holds wherever the threads are, so after one short lap that is tried again only if sharing takes
 * longer. Threads may share a trial; that only blurs its times. */
#ifndef CFUND_TRIAL_H
#define CFUND_TRIAL_H

#include "cfund/runtime/platform.h"
#include "cfund/runtime/sizes.h"

enum { LAP_RUNS = 8, MOST_LAPS_ALONE = 64 };

/* It starts as zeros. */
typedef struct {
    cfund_atomic is_alone;
    cfund_atomic runs, quickest; /* of this lap */
    cfund_atomic times[2];       /* the quickest of the last lap, shared and alone */
    cfund_atomic laps_alone, patience;
} cfund_trial;

/* Whether the next lap should be alone, after one whose quickest run took this long. */
static inline int ends_lap_alone(cfund_trial *trial, int was_alone, int64_t time) {
    cfund_atomic_publish(&trial->times[was_alone], time);
    const int64_t shared = cfund_atomic_load(&trial->times[0]);
    if (shared <= cfund_atomic_load(&trial->times[1]) / 20 * 21) {
        cfund_atomic_publish(&trial->patience, 0);
        return 0;
    }
    /* Whatever slowed the workers may pass. They are tried again, at ever longer intervals. */
    const int64_t patience = cfund_atomic_load(&trial->patience);
    if (was_alone) return cfund_atomic_add(&trial->laps_alone, 1) + 1 < patience;
    cfund_atomic_publish(&trial->laps_alone, 0);
    cfund_atomic_publish(&trial->patience, least(2 * patience + 1, MOST_LAPS_ALONE));
    return 1;
}

static inline void note_run(cfund_trial *trial, int was_alone, int64_t nanoseconds) {
    const int64_t runs = cfund_atomic_load(&trial->runs) + 1;
    const int64_t before = cfund_atomic_load(&trial->quickest);
    const int64_t quickest = runs > 1 && before < nanoseconds ? before : nanoseconds;
    /* The first run alone must fetch the other cores' data. The second shows a clear loss. */
    const int has_lost =
        was_alone && runs > 1 && quickest > cfund_atomic_load(&trial->times[0]) / 4 * 5;
    const int ends_lap = runs >= LAP_RUNS || has_lost;
    cfund_atomic_publish(&trial->quickest, quickest);
    cfund_atomic_publish(&trial->runs, ends_lap ? 0 : runs);
    if (ends_lap)
        cfund_atomic_publish(&trial->is_alone, ends_lap_alone(trial, was_alone, quickest));
}

#endif
