# Batch and layer normalisation.

cdef extern from "cfund.h" nogil:
    ctypedef struct cfund_batch_norm_spec:
        cfund_dtype dtype
        cfund_layout layout
        double eps
        int measure, relu, backward

    ctypedef struct cfund_layer_norm_spec:
        cfund_dtype dtype
        ptrdiff_t rows, columns
        double eps
        int backward

    cfund_status cfund_plan_batch_norm(
        const cfund_context *, const cfund_batch_norm_spec *, cfund_plan **)
    cfund_status cfund_plan_layer_norm(
        const cfund_context *, const cfund_layer_norm_spec *, cfund_plan **)


cpdef Kernel plan_batch_norm(
    dtype, tuple shape, bint channels_last, double eps, bint measure, bint relu=False,
    bint backward=False, int threads=0,
):
    """Plan a batch normalisation, whose mean and variance are float64.

    Arrays: x, lengths?, weight?, bias?, mean, variance; then y, or dy, dx?, dweight?, dbias?.
    """
    cdef cfund_batch_norm_spec spec = [
        to_dtype(dtype), layout_around(shape, channels_last, 1), eps, measure, relu, backward
    ]
    cdef cfund_plan *plan
    check(cfund_plan_batch_norm(context_for(threads), &spec, &plan))
    cdef Kernel made = own(plan)
    made.outputs = ((shape, dtype, channels_last),)
    if backward:
        made.outputs += ((shape[1:2], dtype, False),) * 2
    return made


cdef tuple gradients(Kernel kernel, tuple inputs, bint of_input, bint of_parameters):
    """Run a normalisation backward. Return dx, dweight and dbias, or None for those not wanted."""
    dx = empty(*kernel.outputs[0]) if of_input else None
    dweight = empty(*kernel.outputs[1]) if of_parameters else None
    dbias = empty(*kernel.outputs[2]) if of_parameters else None
    kernel.run_on(inputs + (dx, dweight, dbias))
    return dx, dweight, dbias


@cython.final
cdef class BatchNormalization:
    """One batch normalisation of x, which must not change before `backward`.

    `mean` and `variance` are float64. Left out, they are those of the batch, which `forward` finds.
    """

    cdef cnp.ndarray x
    cdef tuple inputs
    cdef double eps
    cdef bint last, measure, relu
    cdef readonly cnp.ndarray mean, variance

    def __cinit__(
        self, cnp.ndarray x not None, cnp.ndarray weight, cnp.ndarray bias, double eps,
        cnp.ndarray mean=None, cnp.ndarray variance=None, cnp.ndarray lengths=None, bint relu=False,
    ):
        if x.ndim < 2:
            raise ValueError(f"expected an array with channels, got {describe(x)}")
        self.last, self.measure, self.relu, self.eps = is_channels_last(x), mean is None, relu, eps
        if mean is None:
            mean = cnp.PyArray_ZEROS(1, x.shape + 1, cnp.NPY_FLOAT64, 0)
            variance = cnp.PyArray_ZEROS(1, x.shape + 1, cnp.NPY_FLOAT64, 0)
        self.x, self.mean, self.variance = dense(x, self.last), mean, variance
        self.inputs = (self.x, lengths, weight, bias, mean, variance)

    cdef Kernel plan(self, bint backward):
        return plan_batch_norm(
            self.x.descr, shape_of(self.x), self.last, self.eps, self.measure, self.relu, backward
        )

    def forward(self):
        """Return y."""
        return self.plan(False).call(self.inputs)

    def backward(self, cnp.ndarray dy not None, bint of_input, bint of_parameters):
        """Return dx, dweight and dbias, with None for those that are not asked for."""
        inputs = self.inputs + (matching(dy, self.x, self.last),)
        return gradients(self.plan(True), inputs, of_input, of_parameters)


cpdef Kernel plan_layer_norm(
    dtype, tuple shape, ptrdiff_t columns, double eps, bint backward=False, int threads=0
):
    """Plan to normalise each run of `columns` values, in C order.

    Arrays: x, weight?, bias?, y. Backward: x, weight?, dy, dx, dweight?, dbias?.
    """
    cdef cfund_layout whole = layout_around(shape or (1,), False, 0)
    cdef ptrdiff_t size = whole.channels * whole.positions
    if columns < 1 or size % columns:
        raise ValueError(f"the shape {shape} does not divide into rows of {columns}")
    cdef cfund_layer_norm_spec spec = [to_dtype(dtype), size // columns, columns, eps, backward]
    cdef cfund_plan *plan
    check(cfund_plan_layer_norm(context_for(threads), &spec, &plan))
    cdef Kernel made = own(plan, needs_c_order=True)
    made.outputs = ((shape, dtype, False),)
    if backward:
        made.outputs += (((columns,), dtype, False),) * 2
    return made


def layer_norm(
    cnp.ndarray x not None, ptrdiff_t columns, cnp.ndarray weight, cnp.ndarray bias, double eps
):
    """Normalise each run of `columns` values, in C order. The result is in C order."""
    return plan_layer_norm(x.descr, shape_of(x), columns, eps).call((dense(x, False), weight, bias))


def layer_norm_backward(
    cnp.ndarray dy not None, cnp.ndarray x not None, ptrdiff_t columns, cnp.ndarray weight,
    double eps, bint of_parameters,
):
    """Return dx, and flat dweight and dbias or else None twice."""
    kernel = plan_layer_norm(x.descr, shape_of(x), columns, eps, True)
    return gradients(kernel, (dense(x, False), weight, matching(dy, x, False)), True, of_parameters)
