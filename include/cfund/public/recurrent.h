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

/* One direction's weights, or their gradients, dense and in PyTorch's order. */
typedef struct {
    void *input, *hidden;           /* (gates * hidden, inputs) and (gates * hidden, hidden) */
    void *input_bias, *hidden_bias; /* (gates * hidden), or NULL */
} cfund_rnn_weights;

typedef struct {
    ptrdiff_t steps, size;
    const ptrdiff_t *lengths; /* from 0 to steps for each sequence; NULL if all have every step */
} cfund_rnn_batch;

/* A view of (steps, batch, features). Past each length, inputs are not read and outputs are 0.
 * Features lie at stride 1, except that the values of x may have any strides. */
typedef struct {
    void *data;
    ptrdiff_t strides[3];
} cfund_sequences;

/* What goes in and comes out, or the gradients of these. Any but the values of x may be NULL: such
 * an input counts as zeros, and such an output is left out. Only an LSTM has c and cells. */
typedef struct {
    cfund_sequences x;
    cfund_sequences y, cells; /* h and c at each step: directions * hidden features */
    void *first_h, *first_c, *last_h, *last_c; /* dense (directions, batch, hidden) */
} cfund_rnn_arrays;

typedef struct {
    ptrdiff_t packed_bytes, tape_bytes, forward_workspace_bytes, backward_workspace_bytes;
} cfund_rnn_sizes;

/* `batch` may be NULL, for packed_bytes alone. */
cfund_status cfund_rnn_measure(const cfund_context *context, const cfund_rnn *layer,
                               const cfund_rnn_batch *batch, cfund_rnn_sizes *sizes);

/* `weights` has one item for each direction. The result serves batches of any shape. */
cfund_status cfund_rnn_pack(const cfund_context *context, const cfund_rnn *layer,
                            const cfund_rnn_weights *weights, void *packed);

/* The tape is aligned memory for the gates that the backward pass needs; NULL in inference. */
cfund_status cfund_rnn_forward(const cfund_context *context, const cfund_rnn *layer,
                               const cfund_rnn_batch *batch, const void *packed,
                               const cfund_rnn_arrays *values, void *tape, void *workspace,
                               ptrdiff_t workspace_bytes);

typedef struct {
    cfund_rnn_arrays arrays; /* those of y, cells and the last state are read; the rest written */
    cfund_rnn_weights *weights; /* one for each direction, or NULL */
    cfund_sequences flow;       /* like y, or NULL: gets the gradient that reaches h at each step */
    ptrdiff_t truncate;         /* k > 0 lets no gradient pass between times m * k - 1 and m * k */
} cfund_rnn_gradients;

/* Backpropagation through time. Of the forward pass's `values` it reads x, y and first_h. */
cfund_status cfund_rnn_backward(const cfund_context *context, const cfund_rnn *layer,
                                const cfund_rnn_batch *batch, const cfund_rnn_weights *weights,
                                const cfund_rnn_arrays *values, const void *tape,
                                const cfund_rnn_gradients *gradients, void *workspace,
                                ptrdiff_t workspace_bytes);

#endif
