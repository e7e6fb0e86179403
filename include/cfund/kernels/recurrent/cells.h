/* The cells' equations, forward and backward side by side, for one block of units in one row.
 *
 * `unit` is the block's first unit and `n` its width. Rows of states are padded, so they take whole
 * vectors. A block of sums or of tape holds its parts side by side, n elements each. */
#ifndef CFUND_RECURRENT_CELLS_H
#define CFUND_RECURRENT_CELLS_H

#include "cfund/api/recurrent.h"
#include "cfund/kernels/exponential.h"

/* Everything starts at unit 0. In the backward pass the first four hold gradients. */
typedef struct {
    real *sums;        /* of the input and the state together, except in CFUND_GRU */
    real *hidden_sums; /* CFUND_GRU: of the state alone; with two stages: the second's sums */
    real *h, *c;       /* c is an LSTM's cell, or r * h for the second stage of a GRU */
    const real *previous_h;
    real *tape;     /* NULL in inference */
    real *y;        /* forward: gets h, unless NULL; backward: holds it */
    const real *dy; /* backward */
    real *reset_h;  /* backward with two stages: gets r * h again */
} cell_row;

CFUND_INLINE vec get_part(const real *block, int part, ptrdiff_t n) {
    return n == LANES ? vload(block + part * n) : vload_part(block + part * n, n);
}

CFUND_INLINE void put_part(real *block, int part, ptrdiff_t n, vec value) {
    if (n == LANES)
        vstore(block + part * n, value);
    else
        vstore_part(block + part * n, value, n);
}

CFUND_INLINE void put_state(const cell_row *row, ptrdiff_t unit, ptrdiff_t n, vec h) {
    vstore(row->h + unit, h);
    if (row->y) put_part(row->y + unit, 0, n, h);
}

/* The gradient that reaches h: from the later steps, and from this step's output. */
CFUND_INLINE vec state_gradient(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    return vadd(vload(row->h + unit), get_part(row->dy + unit, 0, n));
}

/* Slopes from the outputs. */
CFUND_INLINE vec sigmoid_slope(vec y) { return vfnma(y, y, y); }
CFUND_INLINE vec tanh_slope(vec y) { return vfnma(y, y, vset(1)); }

/* ---- Elman: h' = f(W x + U h + b). It needs no tape beside y. ---- */

CFUND_INLINE void elman_forward(rnn_update update, const cell_row *row, ptrdiff_t unit,
                                ptrdiff_t n) {
    const vec sum = vload(row->sums + unit);
    put_state(row, unit, n,
              update == UPDATE_TANH   ? vtanh(sum)
              : update == UPDATE_RELU ? vmax(vset(0), sum)
                                      : vsigmoid(sum));
}

CFUND_INLINE void elman_backward(rnn_update update, const cell_row *row, ptrdiff_t unit,
                                 ptrdiff_t n) {
    const vec h = get_part(row->y + unit, 0, n), dh = state_gradient(row, unit, n);
    vstore(row->sums + unit, update == UPDATE_RELU   ? vselect(vequal(h, vset(0)), vset(0), dh)
                             : update == UPDATE_TANH ? vmul(dh, tanh_slope(h))
                                                     : vmul(dh, sigmoid_slope(h)));
}

/* ---- LSTM: c' = f c + i g, h' = o tanh(c'). The tape holds i, f, g, o and c. ---- */

/* The forward step comes in two halves, since a CPU overlaps short chains better than long ones.
 * The first leaves o in h. */
CFUND_INLINE void lstm_forward_cell(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    const real *sums = row->sums + 4 * unit;
    const vec i = vsigmoid(get_part(sums, 0, n)), f = vsigmoid(get_part(sums, 1, n));
    const vec g = vtanh(get_part(sums, 2, n)), o = vsigmoid(get_part(sums, 3, n));
    const vec c = vload(row->c + unit);
    vstore(row->c + unit, vfma(f, c, vmul(i, g)));
    vstore(row->sums + 4 * unit, o);
    if (!row->tape) return;
    real *tape = row->tape + 5 * unit;
    put_part(tape, 0, n, i), put_part(tape, 1, n, f), put_part(tape, 2, n, g);
    put_part(tape, 3, n, o), put_part(tape, 4, n, c);
}

CFUND_INLINE void lstm_forward_output(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    put_state(row, unit, n, vmul(vload(row->sums + 4 * unit), vtanh(vload(row->c + unit))));
}

CFUND_INLINE void lstm_backward(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    const real *tape = row->tape + 5 * unit;
    const vec i = get_part(tape, 0, n), f = get_part(tape, 1, n), g = get_part(tape, 2, n);
    const vec o = get_part(tape, 3, n), c = get_part(tape, 4, n);
    const vec squashed = vtanh(vfma(f, c, vmul(i, g))), dh = state_gradient(row, unit, n);
    const vec dc = vfma(vmul(dh, o), tanh_slope(squashed), vload(row->c + unit));
    real *sums = row->sums + 4 * unit;
    put_part(sums, 0, n, vmul(dc, vmul(g, sigmoid_slope(i))));
    put_part(sums, 1, n, vmul(dc, vmul(c, sigmoid_slope(f))));
    put_part(sums, 2, n, vmul(dc, vmul(i, tanh_slope(g))));
    put_part(sums, 3, n, vmul(dh, vmul(squashed, sigmoid_slope(o))));
    vstore(row->c + unit, vmul(dc, f));
}

/* ---- GRU: h' = z h + (1 - z) g, for a candidate g. ---- */

CFUND_INLINE void gru_mix_forward(const cell_row *row, ptrdiff_t unit, ptrdiff_t n, vec z, vec g) {
    put_state(row, unit, n, vfma(z, vload(row->previous_h + unit), vfnma(z, g, g)));
}

/* Gives the gradients of the sums under z and g, and leaves that of h by the direct path. */
CFUND_INLINE void gru_mix_backward(const cell_row *row, ptrdiff_t unit, ptrdiff_t n, vec z, vec g,
                                   vec *dz, vec *dg) {
    const vec dh = state_gradient(row, unit, n);
    *dz = vmul(dh, vmul(vsub(get_part(row->previous_h + unit, 0, n), g), sigmoid_slope(z)));
    *dg = vmul(vfnma(dh, z, dh), tanh_slope(g));
    vstore(row->h + unit, vmul(dh, z));
}

/* Reset after the product: g = tanh(W x + b + r q), q = U h + b'. The tape holds r, z, g and q. */

CFUND_INLINE void gru_forward_gates(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    real *sums = row->sums + 3 * unit;
    const real *hidden = row->hidden_sums + 3 * unit;
    const vec r = vsigmoid(vadd(get_part(sums, 0, n), get_part(hidden, 0, n)));
    const vec z = vsigmoid(vadd(get_part(sums, 1, n), get_part(hidden, 1, n)));
    const vec q = get_part(hidden, 2, n);
    vstore(row->c + unit, vfma(r, q, get_part(sums, 2, n)));
    vstore(sums, z);
    if (!row->tape) return;
    real *tape = row->tape + 4 * unit;
    put_part(tape, 0, n, r), put_part(tape, 1, n, z), put_part(tape, 3, n, q);
}

CFUND_INLINE void gru_forward_output(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    const vec g = vtanh(vload(row->c + unit));
    gru_mix_forward(row, unit, n, vload(row->sums + 3 * unit), g);
    if (row->tape) put_part(row->tape + 4 * unit, 2, n, g);
}

CFUND_INLINE void gru_backward(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    const real *tape = row->tape + 4 * unit;
    const vec r = get_part(tape, 0, n), q = get_part(tape, 3, n);
    vec dz, dg;
    gru_mix_backward(row, unit, n, get_part(tape, 1, n), get_part(tape, 2, n), &dz, &dg);
    const vec dr = vmul(dg, vmul(q, sigmoid_slope(r)));
    real *sums = row->sums + 3 * unit, *hidden = row->hidden_sums + 3 * unit;
    put_part(sums, 0, n, dr), put_part(sums, 1, n, dz), put_part(sums, 2, n, dg);
    put_part(hidden, 0, n, dr), put_part(hidden, 1, n, dz), put_part(hidden, 2, n, vmul(dg, r));
}

/* Reset before the product: g = tanh(W x + U (r h) + b). The tape holds r, z and g. */

CFUND_INLINE void gru_gates_forward(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    real *sums = row->sums + 2 * unit;
    const vec r = vsigmoid(get_part(sums, 0, n)), z = vsigmoid(get_part(sums, 1, n));
    vstore(row->c + unit, vmul(r, vload(row->previous_h + unit)));
    vstore(sums, z);
    if (row->tape) put_part(row->tape + 3 * unit, 0, n, r), put_part(row->tape + 3 * unit, 1, n, z);
}

CFUND_INLINE void gru_candidate_forward(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    const vec g = vtanh(vload(row->hidden_sums + unit));
    gru_mix_forward(row, unit, n, vload(row->sums + 2 * unit), g);
    if (row->tape) put_part(row->tape + 3 * unit, 2, n, g);
}

CFUND_INLINE void gru_candidate_backward(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    const real *tape = row->tape + 3 * unit;
    vec dz, dg;
    gru_mix_backward(row, unit, n, get_part(tape, 1, n), get_part(tape, 2, n), &dz, &dg);
    put_part(row->sums + 2 * unit, 1, n, dz);
    vstore(row->hidden_sums + unit, dg);
}

CFUND_INLINE void gru_gates_backward(const cell_row *row, ptrdiff_t unit, ptrdiff_t n) {
    const vec r = get_part(row->tape + 3 * unit, 0, n), h = get_part(row->previous_h + unit, 0, n);
    const vec dproduct = vload(row->c + unit);
    put_part(row->sums + 2 * unit, 0, n, vmul(dproduct, vmul(h, sigmoid_slope(r))));
    vstore(row->h + unit, vfma(dproduct, r, vload(row->h + unit)));
    put_part(row->reset_h + unit, 0, n, vmul(r, h));
}

/* ---- Choosing among them. `update` and `half` are constants once inlined. ---- */

CFUND_INLINE void cell_forward(rnn_update update, int half, const cell_row *row, ptrdiff_t unit,
                               ptrdiff_t n) {
    switch (update) {
    case UPDATE_LSTM:
        half ? lstm_forward_output(row, unit, n) : lstm_forward_cell(row, unit, n);
        break;
    case UPDATE_GRU:
        half ? gru_forward_output(row, unit, n) : gru_forward_gates(row, unit, n);
        break;
    case UPDATE_GRU_GATES: gru_gates_forward(row, unit, n); break;
    case UPDATE_GRU_CANDIDATE: gru_candidate_forward(row, unit, n); break;
    default: elman_forward(update, row, unit, n);
    }
}

CFUND_INLINE void cell_backward(rnn_update update, const cell_row *row, ptrdiff_t unit,
                                ptrdiff_t n) {
    switch (update) {
    case UPDATE_LSTM: lstm_backward(row, unit, n); break;
    case UPDATE_GRU: gru_backward(row, unit, n); break;
    case UPDATE_GRU_GATES: gru_gates_backward(row, unit, n); break;
    case UPDATE_GRU_CANDIDATE: gru_candidate_backward(row, unit, n); break;
    default: elman_backward(update, row, unit, n);
    }
}

#endif
