/* Roughly the cycles that a recurrent layer takes, to choose among the ways of sharing its work. */
#ifndef CFUND_RECURRENT_COST_H
#define CFUND_RECURRENT_COST_H

#include <math.h>

#include "cfund/api/recurrent.h"

#define STEP_CYCLES 200     /* from a step's last product to the next step's first */
#define UPDATE_CYCLES 8     /* for each vector of sums */
#define MEETING_CYCLES 2500 /* of a team, with the new state's way to each member */
#define JOB_CYCLES 3500
#define POSTING_CYCLES 450 /* for each worker of a job */
#define LANE_CYCLES 1000   /* from one chunk of a lane to the next */
#define HANDOVER_CYCLES 2  /* for each vector of sums that goes to another core, on both */
#define GATHER_CYCLES 10   /* for each row of a side task, besides one for each vector */

static inline double larger(double a, double b) { return a > b ? a : b; }

static inline double in_vectors(const rnn_plan *plan, ptrdiff_t count) {
    return (double)ceil_div(count, plan->context->kernels[plan->layer.dtype]->lanes);
}

/* Of one packed hidden weight. */
static inline ptrdiff_t weight_bytes(const rnn_plan *plan) {
    return plan->rounds[HIDDEN_MATRIX] ? 2 : dtype_bytes(plan->layer.dtype);
}

/* Of rows times so many vectors of weights. With few rows, it is the time to read those. */
static inline double product_cycles(const rnn_plan *plan, double rows, double vectors) {
    const int lanes = plan->context->kernels[plan->layer.dtype]->lanes;
    if (plan->rounds[HIDDEN_MATRIX]) vectors /= 2;
    const double bytes = vectors * lanes * (double)dtype_bytes(plan->layer.dtype);
    const double bytes_a_cycle = bytes <= L1_BYTES                                          ? 128
                                 : bytes <= (double)resident_bytes(plan->context->l2_bytes) ? 56
                                                                                            : 14;
    if (plan->group_size > 1) rows = larger(rows, 2); /* A tile of one row is no quicker. */
    return larger((rows + 0.4) * vectors / 2, bytes / bytes_a_cycle);
}

/* The largest part of the units that a member of the team has. */
static inline double member_part(const rnn_plan *plan, int is_backward) {
    const ptrdiff_t grain = is_backward ? plan->hidden_panel : plan->unit_grain;
    const ptrdiff_t grains = ceil_div(ceil_div(plan->layer.hidden, grain), plan->pass.sharing.team);
    return (double)least(grains * grain, plan->layer.hidden) / (double)plan->layer.hidden;
}

/* Of one member in one slice. */
static inline double step_cycles(const rnn_plan *plan, int is_backward) {
    const rnn_sharing sharing = plan->pass.sharing;
    const double rows = (double)ceil_div(plan->pass.group_size, sharing.slices);
    const double sums = in_vectors(plan, plan->columns) * member_part(plan, is_backward);
    return product_cycles(plan, rows, sums * (double)plan->layer.hidden) +
           rows * sums * (UPDATE_CYCLES + (sharing.side_tasks ? HANDOVER_CYCLES : 0)) +
           plan->stage_count * (STEP_CYCLES + (sharing.team > 1 ? MEETING_CYCLES : 0));
}

/* Of a part of one chunk's side products. */
static inline double side_cycles(const rnn_plan *plan, int is_backward, double part) {
    const ptrdiff_t operands = plan->layer.inputs + (is_backward ? plan->layer.hidden : 0);
    const double depth = (double)(operands + (is_backward ? plan->layer.inputs : 0));
    const double rows = (double)plan->pass.chunk_rows,
                 sums = in_vectors(plan, plan->columns) * part;
    return product_cycles(plan, rows, sums * depth) +
           rows * (GATHER_CYCLES + in_vectors(plan, operands)) +
           rows * sums * (plan->pass.sharing.side_tasks ? HANDOVER_CYCLES : 0);
}

/* When `count` tasks of so many `cycles` end, if `busy` of the workers are free only at `start`. */
static inline double finish(int workers, int busy, double start, int count, double cycles) {
    double early = busy < workers ? cycles : HUGE_VAL, late = start + cycles, end = start;
    while (count > 0) {
        const int is_early = early < late;
        end = larger(end, is_early ? early : late);
        count -= is_early ? workers - busy : busy;
        *(is_early ? &early : &late) += cycles;
    }
    return end;
}

/* Of one task's steps for one chunk, in one lane. */
static inline double chunk_steps_cycles(const rnn_plan *plan, int is_backward) {
    return (double)(plan->pass.chunk_rows / plan->pass.group_size) * step_cycles(plan, is_backward);
}

static inline double posting_cycles(const rnn_pass *pass) {
    return JOB_CYCLES + POSTING_CYCLES * (double)pass->workers;
}

/* Of one chunk in every lane. */
typedef struct {
    double in_turn; /* first all the steps, and then all the side tasks */
    double in_step; /* side by side, up to a barrier */
    double flowing; /* with no barrier */
} chunk_times;

static inline chunk_times lane_times(const rnn_plan *plan, int is_backward) {
    const rnn_pass *pass = &plan->pass;
    const int workers = pass->workers, seats = pass->tasks * seats_of(pass->sharing);
    const int sides = pass->tasks * pass->sharing.side_tasks;
    const double steps = chunk_steps_cycles(plan, is_backward) + LANE_CYCLES;
    const double side =
        side_cycles(plan, is_backward, 1.0 / pass->sharing.side_tasks) + LANE_CYCLES;
    const double earlier = (double)((seats - 1) / workers) * steps;
    const double in_step = earlier + finish(workers, (seats - 1) % workers + 1, steps, sides, side);
    /* Workers that would have waited at the barrier go ahead, and win most of that time back. */
    const double even = (seats * steps + sides * side) / workers;
    /* Where the longest lane sets the pace, any error here leaves the others waiting. */
    const double longest = (pass->tasks > 1 ? 1.05 : 1) * larger(steps, side);
    return (chunk_times){earlier + steps + (double)ceil_div(sides, workers) * side,
                         larger(longest, in_step), larger(longest, even + (in_step - even) / 3)};
}

/* The chunks that lanes do in one job. A team must turn up together, as it does at a job's start.
 * Other jobs are no longer than pays for their posting, since only between two can a worker on a
 * busy machine offer its core without holding up the rest. */
static inline ptrdiff_t job_chunks(const rnn_plan *plan, int is_backward) {
    const rnn_pass *pass = &plan->pass;
    if (pass->sharing.team > 1 || !pass->sharing.side_tasks) return 1;
    return most((ptrdiff_t)(100 * posting_cycles(pass) / lane_times(plan, is_backward).flowing), 1);
}

static inline double pass_cycles(const rnn_plan *plan, int is_backward) {
    const rnn_pass *pass = &plan->pass;
    if (plan->total_rows == 0) return 0;
    const double chunks = (double)plan->steps / (double)(pass->chunk_rows / pass->group_size);
    const double posting = posting_cycles(pass);
    if (!pass->sharing.side_tasks) {
        const double chunk = chunk_steps_cycles(plan, is_backward) +
                             side_cycles(plan, is_backward, member_part(plan, is_backward)) +
                             (pass->sharing.team > 1 ? posting : 0);
        return (double)(ceil_div(pass->tasks, pass->workers) * plan->groups) * chunks * chunk;
    }
    const chunk_times times = lane_times(plan, is_backward);
    const double pause = times.in_step + posting - times.flowing;
    const double chunk = times.flowing + pause / (double)pass->job_chunks;
    return (double)plan->groups * (times.in_turn + posting + (chunks - 1) * chunk);
}

#endif
