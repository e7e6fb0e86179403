/* Elman, LSTM and GRU layers. */
#ifndef CFUND_PUBLIC_RECURRENT_H
#define CFUND_PUBLIC_RECURRENT_H

typedef enum {
    CFUND_ELMAN_TANH,
    CFUND_ELMAN_RELU,
    CFUND_ELMAN_SIGMOID,
    CFUND_LSTM,             /* 4 gates: input, forget, candidate, output */
    CFUND_GRU,              /* 3 gates: reset, update, candidate */
    CFUND_GRU_RESET_BEFORE, /* the reset gate scales the state before its product, not after */
    CFUND_CELL_COUNT
} cfund_cell;

/* One layer. The second of two directions runs from the end of each sequence to its start. */
typedef struct {
    cfund_dtype dtype;
    cfund_cell cell;
    ptrdiff_t inputs, hidden;
    int directions;
} cfund_rnn;

/* Each pass takes these arrays (? marks an optional one). A missing input counts as zeros, and
 * missing lengths as every step. Only an LSTM uses c and cells. */
typedef enum {
    /* x, lengths?, first_h?, first_c?, packed, y?, last_h?, last_c?, cells?
     * Its packing takes W_ih, W_hh, b_ih? and b_hh? for each layer and direction, dense and in
     * PyTorch's order. The result is that of each layer in turn, and serves batches of any shape.
     */
    CFUND_RNN_INFER,
    /* The same, and then the tape that the backward pass needs. */
    CFUND_RNN_RECORD,
    /* x, lengths?, first_h?, y, tape, dy?, dlast_h?, dlast_c?, dcells?, then W_ih and W_hh for each
     * layer and direction; dx?, dfirst_h?, dfirst_c?, flow?, then dW_ih?, dW_hh?, db_ih? and db_hh?
     * for each layer and direction. */
    CFUND_RNN_BACKWARD
} cfund_rnn_pass;

/* Layers that feed each other, over a batch of sequences.
 *
 * Strides are those of (steps, batch, features). Features lie at stride 1, except in x. The top
 * layer's h and c at each step are y and cells, with directions * hidden features. Past each
 * length, inputs are not read and outputs are 0. States are dense, as
 * (layers * directions, batch, hidden). `flow` gets the gradient that reaches h at each step: for
 * each layer an array like y, at a distance of y's number of elements. */
typedef struct {
    cfund_rnn bottom;
    cfund_rnn_pass pass;
    int layers;
    ptrdiff_t steps, batch;
    ptrdiff_t x_strides[3], y_strides[3], cells_strides[3];
    ptrdiff_t dx_strides[3], dy_strides[3], dcells_strides[3], flow_strides[3];
    ptrdiff_t truncate; /* k > 0 lets no gradient pass between times m * k - 1 and m * k */
    int bfloat16; /* as in a cfund_conv; the state stays float32, and the packing is its own */
} cfund_rnn_stack;

cfund_status cfund_plan_rnn(const cfund_context *context, const cfund_rnn_stack *stack,
                            cfund_plan **plan);

#endif
