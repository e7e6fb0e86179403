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

    cfund_status cfund_activate(
        const cfund_context *, cfund_dtype, ptrdiff_t, cfund_activation, const void *, const void *,
        void *)
    cfund_status cfund_activate_backward(
        const cfund_context *, cfund_dtype, ptrdiff_t, cfund_activation, const void *, const void *,
        void *)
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


cdef cnp.ndarray run_activation(cnp.ndarray x, cnp.ndarray other, activation, bint backward):
    cdef bint last = is_channels_last(x)
    cdef cfund_dtype dtype = dtype_of(x)
    cdef cfund_activation function = to_activation(activation)
    cdef const void *second = NULL
    if other is not None:
        if dtype_of(other) != dtype:
            raise TypeError(f"expected {describe(x)}, got {describe(other)}")
        other = matching(other, x, last)
        second = cnp.PyArray_DATA(other)
    x, y = dense(x, last), new_like(x, last)
    cdef const void *first = cnp.PyArray_DATA(x)
    cdef void *out = cnp.PyArray_DATA(y)
    cdef ptrdiff_t count = cnp.PyArray_SIZE(y)
    with nogil:
        if backward:
            status = cfund_activate_backward(the_context, dtype, count, function, second, first, out)
        else:
            status = cfund_activate(the_context, dtype, count, function, first, second, out)
    check(status)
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


def softmax(cnp.ndarray x not None, int axis, bint logarithm):
    """Return the softmax along an axis, or its logarithm."""
    cdef bint last = is_channels_last(x)
    return plan_softmax(x.descr, shape_of(x), last, axis, logarithm).call((dense(x, last),))


def softmax_backward(cnp.ndarray dy not None, cnp.ndarray y not None, int axis, bint logarithm):
    """Return the gradient of the input that gave y."""
    cdef bint last = is_channels_last(y)
    kernel = plan_softmax(y.descr, shape_of(y), last, axis, logarithm, True)
    return kernel.call((dense(y, last), matching(dy, y, last)))
