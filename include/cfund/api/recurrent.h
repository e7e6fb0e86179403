/* The plan of a recurrent layer's work, which api/recurrent_plan.c makes and the kernels follow.
 *
 * A step multiplies each sequence's state by the hidden weights, adds the projection of its input,
 * and updates the state from these sums. A row is one sequence at one step. Its sums come in
 * blocks of one vector of units, the block's gates side by side. The last block is only as wide as
 * its units, so a product wastes less than one vector whatever the hidden size.
 *
 * Sequences run in groups, and a group goes chunk by chunk. A chunk's work has two parts: its
 * steps, and its side products, which do not depend on the state and so cover all its rows at once.
 * Each task takes some groups of one direction through all their steps, and keeps its own sums of
 * the weight gradients. With a worker a task, nobody waits. Otherwise a task's steps and side
 * products may run in lanes of their own; see kernels/recurrent/schedule.h. */
#ifndef CFUND_RECURRENT_H
#define CFUND_RECURRENT_H

#include "cfund/api/plan.h"
#include "cfund/runtime/pipeline.h"

/* Places among the arrays of each cfund_rnn_pass. The gradients count from after the matrices. */
enum { RNN_X, RNN_LENGTHS, RNN_FIRST_H };
enum { RNN_FIRST_C = 3, RNN_PACKED, RNN_Y, RNN_LAST_H, RNN_LAST_C, RNN_CELLS, RNN_TAPE };
enum {
    RNN_SAVED_Y = 3,
    RNN_SAVED_TAPE,
    RNN_DY,
    RNN_DLAST_H,
    RNN_DLAST_C,
    RNN_DCELLS,
    RNN_MATRICES
};
enum { RNN_DX, RNN_DFIRST_H, RNN_DFIRST_C, RNN_FLOW, RNN_DWEIGHTS };
enum { RNN_WEIGHTS = 4 }; /* arrays in one direction of one layer */

#define RNN_MAX_GROUP 32
#define RNN_MAX_TASKS 64
#define RNN_MAX_STAGES 2
#define RNN_CURSOR_BYTES 128 /* for a lane's next chunk, in cache lines of its own */

typedef enum { INPUT_MATRIX, HIDDEN_MATRIX } rnn_matrix;

/* What follows a product with the hidden weights. */
typedef enum {
    UPDATE_TANH,
    UPDATE_RELU,
    UPDATE_SIGMOID,
    UPDATE_LSTM,
    UPDATE_GRU,
    UPDATE_GRU_GATES,
    UPDATE_GRU_CANDIDATE
} rnn_update;

static inline int is_elman(rnn_update update) {
    return update == UPDATE_TANH || update == UPDATE_RELU || update == UPDATE_SIGMOID;
}

/* One product and its update. A GRU that resets before the product needs two for each step. */
typedef struct {
    rnn_update update;
    int first_gate, gates;
    ptrdiff_t column, columns; /* where its sums start in a row, and gates * hidden */
    ptrdiff_t panel;           /* columns in a panel of its packed weights */
} rnn_stage;

/* How a pass uses the workers. None of this changes the order of a sum. */
typedef struct {
    int splits;     /* forward: tasks that deal out the sequences of each group */
    int slices;     /* backward: the same for the steps alone, within one task's workspace */
    int team;       /* workers that deal out the units of each step, and meet after it */
    int side_tasks; /* that make one chunk's side products during the steps of another; or 0 */
} rnn_sharing;

/* The lanes of one task's steps. */
static inline int seats_of(rnn_sharing sharing) { return sharing.slices * sharing.team; }

static inline int is_in_lanes(rnn_sharing sharing) {
    return sharing.team > 1 || sharing.side_tasks > 0;
}

typedef struct {
    rnn_sharing sharing;
    int workers, tasks;
    ptrdiff_t group_size, chunk_rows; /* the most in a task's group, and in its chunk */
    ptrdiff_t job_chunks;             /* that lanes do in one job of the pool */
    int streams_weights;              /* they do not stay in a core's cache from step to step */

    /* The workspace, as offsets in bytes. Each task has `task_bytes`, from offset 0. They start
     * with a chunk's parts, which side tasks need PIPELINE_DEPTH times over. */
    ptrdiff_t input_sums, hidden_sums; /* the forward pass keeps hidden sums for one step only */
    ptrdiff_t reset_h;                 /* backward: what a second stage multiplied */
    ptrdiff_t chunk_bytes;
    ptrdiff_t h, c;        /* the group's state, or its gradient */
    ptrdiff_t transposed;  /* backward: the weights, for products with the sums' gradients */
    ptrdiff_t weight_sums; /* backward: laid out as packed weights */
    ptrdiff_t task_bytes;

    /* Then each worker has `scratch_bytes`, for the operands of side products. */
    ptrdiff_t scratch, x, previous_h, dx, pairs, scratch_bytes;

    ptrdiff_t teams, progress, cursors; /* the last two for each lane */
    ptrdiff_t zeros, reverse_dx;        /* backward */
    ptrdiff_t bytes;
} rnn_pass;

typedef struct {
    const cfund_context *context;
    cfund_rnn layer;
    ptrdiff_t steps, batch;

    int stage_count;
    rnn_stage stages[RNN_MAX_STAGES];
    ptrdiff_t columns;    /* of all stages, each in whole vectors */
    ptrdiff_t unit_grain; /* so many units fill whole panels of sums in every stage */
    ptrdiff_t input_panel, hidden_panel; /* panel widths of the backward products */
    ptrdiff_t packed_size;               /* of one direction: input weights, then hidden ones */

    ptrdiff_t shares;     /* tasks for each direction; all this follows from the shapes alone */
    ptrdiff_t groups;     /* for each task */
    ptrdiff_t group_size; /* the most sequences in a group */
    ptrdiff_t total_rows; /* steps * batch */
    ptrdiff_t record;     /* elements of tape for each row */
    ptrdiff_t x_row, h_row, sum_row, pair_row; /* row strides in the workspace */
    int rounds[2]; /* by rnn_matrix: whether its products are in bfloat16 */

    double cycles; /* on one core, roughly */
    rnn_pass pass;
} rnn_plan;

/* To pack the weights of one direction, or to collect their gradients. */
static inline double moving_cycles(const rnn_plan *plan) {
    return (double)plan->packed_size * (double)dtype_bytes(plan->layer.dtype) / 3;
}

/* One layer's part of a run. */
typedef struct {
    const rnn_plan *plan;
    char *workspace;
    const ptrdiff_t *lengths; /* or NULL */
    void *tape;
    cfund_rnn_arrays values;

    /* Forward. In a wavefront, where the layers of a stack run side by side, the counters have the
     * steps done by this layer and by the one below. Otherwise they are NULL. */
    const void *packed;
    cfund_counter *progress, *progress_below;

    /* Backward. */
    cfund_rnn_weights weights[2];
    cfund_rnn_gradients gradients;
} rnn_job;

struct recurrent_kernels {
    void (*pack)(const rnn_plan *plan, const cfund_rnn_weights *weights, void *packed);
    void (*forward)(rnn_job *job);
    void (*backward)(rnn_job *job);
};

/* Plans the layer of a stack that has so many inputs, and returns roughly its cycles from start to
 * end. In a wavefront, it has one worker and short chunks. */
double cfund_rnn_plan_layer(const cfund_context *context, const cfund_rnn_stack *stack,
                            ptrdiff_t inputs, int in_wavefront, rnn_plan *plan);

#endif
