#include "cfund/runtime/team.h"

/* A few microseconds, in which any worker that is awake arrives. */
#define SPINS_TO_GATHER 128
/* Most waits end sooner than this, and a pause would add to each. */
#define EAGER_SPINS 512
#define CLOSED ((int64_t)1 << 62)

int64_t cfund_counter_await(const cfund_counter *counter, int64_t count) {
    int64_t found;
    for (unsigned spins = 0; (found = cfund_atomic_load(&counter->count)) < count; spins++)
        if (spins > EAGER_SPINS)
            cfund_pool_spin(spins);
        else
            cfund_pool_give_way(1);
    return found;
}

void cfund_team_open(cfund_team *team, int seats) {
    team->roll.count = 0;
    for (int i = 0; i < seats; i++) team->meetings[i].count = 0;
}

int cfund_team_join(cfund_team *team, int seat, int seats, cfund_member *member) {
    const int64_t self = (int64_t)1 << seat, everyone = ((int64_t)1 << seats) - 1;
    cfund_atomic *roll = &team->roll.count;
    int64_t present = 0;
    while (!cfund_atomic_replace(roll, present, present | self))
        if ((present = cfund_atomic_load(roll)) & CLOSED) return 0;

    for (int spins = 0; (present = cfund_atomic_load(roll)) < everyone; spins++) {
        if (spins >= SPINS_TO_GATHER) cfund_atomic_replace(roll, present, present | CLOSED);
        cfund_pool_give_way(1);
        cfund_pause();
    }

    /* Ranks follow the seats, so that each member finds its data in its cache the next time. */
    *member = (cfund_member){team, 0, 0, 0};
    for (int i = 0; i < seats; i++) {
        if (i == seat) member->rank = member->size;
        member->size += (int)(present >> i & 1);
    }
    return 1;
}
