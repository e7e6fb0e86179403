#include "cfund/runtime/team.h"

#include "cfund/runtime/platform.h"

/* A few microseconds, in which any worker that is awake arrives. */
#define SPINS_TO_GATHER 128
/* Most meetings end sooner than this, and a pause would add to each. */
#define EAGER_SPINS 512
#define CLOSED ((int64_t)1 << 62)

/* Neighbours lie two cache lines apart, since CPUs fetch lines in pairs. */
typedef struct {
    cfund_atomic count;
    char own_cache_lines[120];
} counter;

struct cfund_team {
    counter meetings[CFUND_MAX_TEAM];
    cfund_atomic roll; /* a bit for each worker that has joined, and then CLOSED */
    int64_t everyone;
    cfund_team_task *run;
    void *job;
};

static void join(void *job, ptrdiff_t task, int worker) {
    struct cfund_team *team = job;
    const int64_t self = (int64_t)1 << worker;
    int64_t roll;
    (void)task;
    do {
        if ((roll = cfund_atomic_load(&team->roll)) & CLOSED) return;
    } while (!cfund_atomic_replace(&team->roll, roll, roll | self));

    for (int spins = 0; (roll = cfund_atomic_load(&team->roll)) < team->everyone; spins++) {
        if (spins >= SPINS_TO_GATHER) cfund_atomic_replace(&team->roll, roll, roll | CLOSED);
        cfund_pool_give_way(1);
        cfund_pause();
    }
    if (roll == team->everyone) cfund_atomic_store(&team->roll, roll | CLOSED);

    /* Ranks follow the workers' order, so that each finds its data in its cache the next time. */
    cfund_member member = {team, 0, 0};
    for (int i = 0; i < CFUND_MAX_TEAM; i++) {
        if (i == worker) member.rank = member.size;
        member.size += (int)(roll >> i & 1);
    }
    team->run(team->job, member);
}

void cfund_team_run(cfund_pool *pool, int workers, cfund_team_task *run, void *job) {
    if (workers < 2) {
        run(job, CFUND_ALONE);
        return;
    }
    if (workers > CFUND_MAX_TEAM) workers = CFUND_MAX_TEAM;
    struct cfund_team team;
    for (int i = 0; i < workers; i++) team.meetings[i].count = 0;
    team.roll = 0;
    team.everyone = ((int64_t)1 << workers) - 1;
    team.run = run;
    team.job = job;
    cfund_pool_run(pool, workers, workers, join, &team);
}

void cfund_team_meet(cfund_member member) {
    if (member.size == 1) return;
    counter *meetings = member.team->meetings;
    cfund_pool_give_way(0);
    const int64_t meeting = cfund_atomic_add(&meetings[member.rank].count, 1) + 1;
    for (int other = 0; other < member.size; other++)
        for (unsigned spins = 0; cfund_atomic_load(&meetings[other].count) < meeting; spins++)
            if (spins > EAGER_SPINS)
                cfund_pool_spin(spins);
            else
                cfund_pool_give_way(1);
}
