/* Tasks of one job that work in step, to exchange results every microsecond or so. */
#ifndef CFUND_TEAM_H
#define CFUND_TEAM_H

#include "cfund/runtime/pool.h"

#define CFUND_MAX_TEAM 16

/* A number that one task raises and others wait on. CPUs fetch cache lines in pairs. */
typedef struct {
    cfund_atomic count;
    char own_cache_lines[120];
} cfund_counter;

/* Whoever sees the new count also sees what this thread wrote before. */
static inline void cfund_counter_raise(cfund_counter *counter, int64_t count) {
    cfund_pool_give_way(0);
    cfund_atomic_publish(&counter->count, count);
}

/* Waits for a running task to raise the counter to at least `count`, and returns what it is. */
int64_t cfund_counter_await(const cfund_counter *counter, int64_t count);

typedef struct {
    cfund_counter roll; /* a bit for each seat that is taken, and then one to close it */
    cfund_counter meetings[CFUND_MAX_TEAM];
} cfund_team;

typedef struct {
    cfund_team *team;
    int rank, size;
    int64_t meetings;
} cfund_member;

#define CFUND_ALONE ((cfund_member){NULL, 0, 1, 0})

/* Makes a team ready for one job, which has a task for each seat. */
void cfund_team_open(cfund_team *team, int seats);

/* Returns 0 to a task that comes too late. The team is whoever turns up at once, so that a busy
 * machine makes it smaller rather than slower. Keep its job short for the same reason. Results must
 * not depend on the team's size. */
int cfund_team_join(cfund_team *team, int seat, int seats, cfund_member *member);

/* Waits until every member has made as many calls, and so sees what they wrote before them. */
static inline void cfund_team_meet(cfund_member *member) {
    if (member->size == 1) return;
    cfund_counter *meetings = member->team->meetings;
    cfund_counter_raise(&meetings[member->rank], ++member->meetings);
    for (int other = 0; other < member->size; other++)
        if (other != member->rank) cfund_counter_await(&meetings[other], member->meetings);
}

#endif
