/* Threads that work in step, for jobs that exchange results every microsecond or so. */
#ifndef CFUND_TEAM_H
#define CFUND_TEAM_H

#include "cfund/runtime/pool.h"

#define CFUND_MAX_TEAM 16

typedef struct {
    struct cfund_team *team;
    int rank, size;
} cfund_member;

#define CFUND_ALONE ((cfund_member){NULL, 0, 1})

typedef void cfund_team_task(void *job, cfund_member member);

/* Runs the task once on each member of a team of at most `workers`. The team is whoever turns up
 * at once, so that a busy machine makes it smaller rather than slower. Keep tasks short for the
 * same reason. Results must not depend on the team's size. */
void cfund_team_run(cfund_pool *pool, int workers, cfund_team_task *run, void *job);

/* Waits until every member has made as many calls, and so sees what they wrote before them. */
void cfund_team_meet(cfund_member member);

#endif
