# Stacks of recurrent layers.

cdef extern from "cfund.h" nogil:
    ctypedef enum cfund_cell:
        CFUND_ELMAN_TANH
        CFUND_ELMAN_RELU
        CFUND_ELMAN_SIGMOID
        CFUND_LSTM
        CFUND_GRU
        CFUND_GRU_RESET_BEFORE

    ctypedef enum cfund_rnn_pass:
        CFUND_RNN_INFER
        CFUND_RNN_RECORD
        CFUND_RNN_BACKWARD

    ctypedef struct cfund_rnn:
        cfund_dtype dtype
        cfund_cell cell
        ptrdiff_t inputs, hidden
        int directions

    ctypedef struct cfund_rnn_stack:
        cfund_rnn bottom
        cfund_rnn_pass which "pass"
        int layers, bfloat16
        ptrdiff_t steps, batch, truncate
        ptrdiff_t[3] x_strides, y_strides, cells_strides
        ptrdiff_t[3] dx_strides, dy_strides, dcells_strides, flow_strides

    cfund_status cfund_plan_rnn(const cfund_context *, const cfund_rnn_stack *, cfund_plan **)


cdef dict CELLS = {
    "tanh": CFUND_ELMAN_TANH,
    "relu": CFUND_ELMAN_RELU,
    "sigmoid": CFUND_ELMAN_SIGMOID,
    "lstm": CFUND_LSTM,
    "gru": CFUND_GRU,
    "gru_reset_before": CFUND_GRU_RESET_BEFORE,
}
cdef dict RNN_PASSES = {
    "infer": CFUND_RNN_INFER, "record": CFUND_RNN_RECORD, "backward": CFUND_RNN_BACKWARD
}


cdef int in_elements(ptrdiff_t *strides, in_bytes, cfund_dtype dtype) except -1:
    cdef int axis
    for axis in range(3):
        strides[axis] = <ptrdiff_t>in_bytes[axis] >> (2 if dtype == CFUND_FLOAT32 else 3)
    return 0


def plan_rnn(
    which, cell, dtype, tuple shape not None, ptrdiff_t hidden, int layers, int directions,
    strides, ptrdiff_t truncate=0, int threads=0, bint bfloat16=False,
):
    """Plan the pass "infer", "record" or "backward" over an x of (steps, batch, inputs).

    `strides` has, in bytes, those of x, y, cells, dx, dy, dcells and flow along such axes.
    """
    cdef cfund_rnn_stack s
    s.which, s.layers, s.truncate = <cfund_rnn_pass>choice(RNN_PASSES, which), layers, truncate
    s.bottom = cfund_rnn(to_dtype(dtype), <cfund_cell>choice(CELLS, cell), 0, hidden, directions)
    s.steps, s.batch, s.bottom.inputs = shape
    s.bfloat16 = bfloat16
    x, y, cells, dx, dy, dcells, flow = strides
    in_elements(s.x_strides, x, s.bottom.dtype)
    in_elements(s.y_strides, y, s.bottom.dtype)
    in_elements(s.cells_strides, cells, s.bottom.dtype)
    in_elements(s.dx_strides, dx, s.bottom.dtype)
    in_elements(s.dy_strides, dy, s.bottom.dtype)
    in_elements(s.dcells_strides, dcells, s.bottom.dtype)
    in_elements(s.flow_strides, flow, s.bottom.dtype)
    cdef cfund_plan *plan
    check(cfund_plan_rnn(context_for(threads), &s, &plan))
    return own(plan)


# ---- The shortcut for plain inference: a streamed step takes less time than a Python call ----

cdef struct Form:
    int ndim
    cnp.npy_intp[3] shape, strides


cdef Form form_of(tuple shape, tuple strides) except *:
    cdef Form form
    form.ndim = len(shape)
    if form.ndim > 3:
        raise ValueError(f"expected at most 3 axes, got {shape}")
    for axis in range(form.ndim):
        form.shape[axis], form.strides[axis] = shape[axis], strides[axis]
    return form


cdef inline bint has_shape(value, int typenum, Form *form) noexcept:
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == typenum
        and cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>value)
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == form.ndim
        and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(<cnp.ndarray>value), form.shape, form.ndim)
    )


@cython.final
@cython.internal
cdef class Inference:
    """A kernel, and the forms of the arrays that it was planned for."""

    cdef Kernel kernel
    cdef Form x, y, state
    cdef int typenum, threads

    cdef inline bint takes(self, x) noexcept:
        return (
            has_shape(x, self.typenum, &self.x)
            and cnp.PyArray_CompareLists(
                cnp.PyArray_STRIDES(<cnp.ndarray>x), self.x.strides, self.x.ndim
            )
            and self.threads == cfund_get_num_threads(the_context)
        )

    cdef inline bint is_state(self, part) noexcept:
        return part is None or (
            has_shape(part, self.typenum, &self.state)
            and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>part)
        )

    cdef inline new(self, Form *form):
        if self.kernel.info.flops < 1e6:  # Too small to gain from warm, aligned memory.
            return cnp.PyArray_EMPTY(form.ndim, form.shape, self.typenum, 0)
        return new_array(form.ndim, form.shape, self.typenum, False)


@cython.final
@cython.auto_pickle(False)
cdef class Stack:
    """Packed weights, and the plan of the last call of `try_infer`.

    ``plan(x)`` gives a kernel and the shapes of y and of h, or None if x needs checks or changes.
    """

    cdef readonly object packed
    cdef object plan
    cdef bint has_cells
    cdef Inference latest

    def __cinit__(self, packed, plan, bint has_cells):
        self.packed, self.plan, self.has_cells = packed, plan, has_cells

    cdef Inference planned_for(self, x):
        cdef Inference made = Inference.__new__(Inference)
        made.threads = cfund_get_num_threads(the_context)
        found = self.plan(x) if cnp.PyArray_CheckExact(x) else None
        if found is None:
            return None
        kernel, y_shape, state_shape = found
        made.kernel = <Kernel?>kernel
        made.kernel.described()
        made.typenum, made.x = cnp.PyArray_TYPE(<cnp.ndarray>x), form_of(x.shape, x.strides)
        made.y, made.state = form_of(y_shape, y_shape), form_of(state_shape, state_shape)
        if not made.takes(x):
            return None
        self.latest = made
        return made

    def try_infer(self, x, state):
        """Return (y, state) for a user's own arguments, or None if they need checks or changes."""
        h, c = state, None
        if self.has_cells and state is not None:
            if type(state) is not tuple or len(<tuple>state) != 2:
                return None
            h, c = <tuple>state
        cdef Inference call = self.latest
        if call is None or not call.takes(x):
            call = self.planned_for(x)
        if call is None or not (call.is_state(h) and call.is_state(c)):
            return None
        y, last_h = call.new(&call.y), call.new(&call.state)
        last_c = call.new(&call.state) if self.has_cells else None
        call.kernel.run_on((x, None, h, c, self.packed, y, last_h, last_c, None))
        return y, ((last_h, last_c) if self.has_cells else last_h)
