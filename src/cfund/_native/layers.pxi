# Elementwise kernels and softmax. Each result is laid out as the first input is.

cdef extern from "cfund.h" nogil:
    ctypedef struct cfund_dropout_spec:
        cfund_dtype dtype
        cfund_layout layout
        double rate

    ctypedef struct cfund_softmax_spec:
        cfund_dtype dtype
        cfund_layout layout
        int logarithm, backward

    cfund_status cfund_plan_dropout(
        const cfund_context *, const cfund_dropout_spec *, cfund_plan **)
    cfund_status cfund_plan_softmax(
        const cfund_context *, const cfund_softmax_spec *, cfund_plan **)


cdef cfund_layout layout_around(tuple shape, bint channels_last, int axis) except *:
    """View the memory as (before, axis, after), with channels last if `axis` varies fastest."""
    if shape is None or not 0 <= axis < len(shape):
        raise ValueError(f"expected a shape with an axis {axis}, got {shape}")
    cdef cnp.npy_intp sizes[cnp.NPY_MAXDIMS]
    cdef cnp.npy_intp strides[cnp.NPY_MAXDIMS]
    cdef int other, ndim = to_sizes(sizes, shape)
    lay_out(strides, ndim, sizes, 1, False)  # It refuses sizes whose product would overflow.
    cdef cfund_layout layout = cfund_layout(1, sizes[axis], 1, channels_last and axis == 1)
    for other in range(ndim):
        if other > axis or (channels_last and other == 1 and axis > 1):
            layout.positions *= sizes[other]
        elif other < axis:
            layout.samples *= sizes[other]
    return layout


cdef Kernel plan_activation(dtype, ptrdiff_t count, activation, bint adds, bint backward):
    """Plan a map over flat arrays: x, the addend or dy if there is one, and the result."""
    name, parameter = activation or ("identity", 0.0)
    if backward:
        program = [(name + "_backward", (1, 0), parameter)]
    elif adds:
        program = [("add", (0, 1), 0.0), (name, (2,), parameter)][:1 if name == "identity" else 2]
    else:
        program = [(name, (0,), parameter)]
    inputs = [(1,)] * (1 + (adds or backward))
    return plan_map(dtype, (count,), inputs, program, [(len(inputs) + len(program) - 1, (1,))])


cdef cnp.ndarray run_activation(cnp.ndarray x, cnp.ndarray other, activation, bint backward):
    cdef bint last = is_channels_last(x), has_other = other is not None
    cdef cfund_activation f = to_activation(activation)
    entry = recent(ACTIVATE, x, False, [<int>f.kind, f.parameter, has_other, backward, 0, 0])
    if entry.kernel is None:
        count = cnp.PyArray_SIZE(x)
        entry.kernel = plan_activation(x.descr, count, activation, has_other, backward)
    x, y = dense(x, last), new_like(x, last)
    entry.kernel.run_on((x, matching(other, x, last), y) if has_other else (x, y))
    return y


def activate(cnp.ndarray x not None, activation, cnp.ndarray addend=None):
    """Return ``activation(x + addend)``, for None or a pair of a name and a parameter."""
    return run_activation(x, addend, activation, False)


def add(cnp.ndarray a not None, cnp.ndarray b not None, activation=None):
    """Return ``activation(a + b)``, for arrays of one shape and dtype."""
    return run_activation(a, b, activation, False)


def activate_backward(cnp.ndarray dy not None, cnp.ndarray saved not None, activation):
    """Return the input's gradient. public/map.h says whether `saved` is input or output."""
    return run_activation(saved, dy, activation, True)


cpdef Kernel plan_dropout(dtype, tuple shape, bint channels_last, double rate, int threads=0):
    """Plan a dropout. Arrays: x, key (one uint64), y."""
    cdef cfund_dropout_spec spec = [
        to_dtype(dtype), layout_around(shape or (1,), channels_last, channels_last), rate
    ]
    if not channels_last:
        spec.layout = cfund_layout(1, 1, spec.layout.channels * spec.layout.positions, False)
    cdef cfund_plan *plan
    check(cfund_plan_dropout(context_for(threads), &spec, &plan))
    cdef Kernel made = own(plan)
    made.outputs = ((shape, dtype, channels_last),)
    return made


def dropout(cnp.ndarray x not None, double rate, uint64_t key):
    """Zero the share `rate` of x that `key` picks, and scale up the rest."""
    cdef bint last = is_channels_last(x)
    kernel = plan_dropout(x.descr, shape_of(x), last, rate)
    x, y = dense(x, last), new_like(x, last)
    kernel.launch([checked_data(x, kernel.info.arrays), &key, cnp.PyArray_DATA(y)])
    return y


cpdef Kernel plan_softmax(
    dtype, tuple shape, bint channels_last, int axis, bint logarithm, bint backward=False,
    int threads=0,
):
    """Plan the softmax along an axis, or its logarithm. Arrays: x, y. Backward: y, dy, dx."""
    cdef cfund_softmax_spec spec = [
        to_dtype(dtype), layout_around(shape, channels_last, axis), logarithm, backward
    ]
    cdef cfund_plan *plan
    check(cfund_plan_softmax(context_for(threads), &spec, &plan))
    cdef Kernel made = own(plan)
    made.outputs = ((shape, dtype, channels_last),)
    return made


cdef Kernel softmax_for(cnp.ndarray x, bint last, int axis, bint logarithm, bint backward):
    entry = recent(SOFTMAX, x, last, [axis, logarithm, backward, 0, 0, 0])
    if entry.kernel is None:
        entry.kernel = plan_softmax(x.descr, shape_of(x), last, axis, logarithm, backward)
    return entry.kernel


def softmax(cnp.ndarray x not None, int axis, bint logarithm):
    """Return the softmax along an axis, or its logarithm."""
    cdef bint last = is_channels_last(x)
    kernel, y = softmax_for(x, last, axis, logarithm, False), new_like(x, last)
    kernel.run_on((dense(x, last), y))
    return y


def softmax_backward(cnp.ndarray dy not None, cnp.ndarray y not None, int axis, bint logarithm):
    """Return the gradient of the input that gave y."""
    cdef bint last = is_channels_last(y)
    kernel = softmax_for(y, last, axis, logarithm, True)
    return kernel.call((dense(y, last), matching(dy, y, last)))
