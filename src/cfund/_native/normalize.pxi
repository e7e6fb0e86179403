# Batch and layer normalisation.

cdef extern from "cfund.h" nogil:
    ctypedef struct cfund_batch_norm_spec:
        cfund_dtype dtype
        cfund_layout layout
        double eps
        int measure, backward
        cfund_activation activation
        double momentum
        ptrdiff_t x_pitch, y_pitch, addend_pitch, sample_groups
        int has_output
        ptrdiff_t[2] image, window

    ctypedef struct cfund_layer_norm_spec:
        cfund_dtype dtype
        ptrdiff_t rows, columns
        double eps
        int backward, keeps_mean

    enum:
        CFUND_NORM_MAX_WINDOW

    cfund_status cfund_plan_batch_norm(
        const cfund_context *, const cfund_batch_norm_spec *, cfund_plan **)
    cfund_status cfund_plan_layer_norm(
        const cfund_context *, const cfund_layer_norm_spec *, cfund_plan **)


NORM_MAX_WINDOW = CFUND_NORM_MAX_WINDOW


cpdef Kernel plan_batch_norm(
    dtype, tuple shape, bint channels_last, double eps, bint measure, activation=None,
    bint backward=False, momentum=None, tuple pitches=(0, 0, 0), int threads=0,
    ptrdiff_t sample_groups=0, bint has_output=False, tuple window=(),
):
    """Plan a batch normalisation. `pitches` are those of x, y and the addend; 0 is for no gaps.

    Arrays: x, lengths?, weight?, bias?, mean, variance (both float64), addend?. Then y,
    running_mean?, running_var?, batches?, the three new ones?, fault?; or backward dy, dx?,
    dweight?, dbias?, daddend?. With a `window` of one or two axes, y is max-pooled.
    """
    cdef cfund_batch_norm_spec spec
    memset(&spec, 0, sizeof(spec))
    spec.dtype, spec.layout = to_dtype(dtype), layout_around(shape, channels_last, 1)
    spec.eps, spec.measure, spec.backward = eps, measure, backward
    spec.activation, spec.momentum = to_activation(activation), -1 if momentum is None else momentum
    spec.x_pitch, spec.y_pitch, spec.addend_pitch = pitches
    spec.sample_groups, spec.has_output = sample_groups, has_output
    if window:
        spec.image[0], spec.image[1] = ((1,) + shape[2:])[-2:]
        spec.window[0], spec.window[1] = ((1,) + window)[-2:]
    cdef cfund_plan *plan
    check(cfund_plan_batch_norm(context_for(threads), &spec, &plan))
    return own(plan)


cdef tuple new_gradients(cnp.ndarray x, bint last, cnp.npy_intp count, bint of_x, bint of_weights):
    """Return arrays for dx, dweight and dbias, or None for those that are not wanted."""
    dx = new_like(x, last) if of_x else None
    if not of_weights:
        return dx, None, None
    cdef int typenum = cnp.PyArray_TYPE(x)
    return dx, new_array(1, &count, typenum, False), new_array(1, &count, typenum, False)


@cython.final
cdef class BatchNormalization:
    """One batch normalisation of x, which must not change before `backward`.

    `mean` and `variance` are float64. Left out, they are those of the batch, which `forward` finds.
    """

    cdef cnp.ndarray x
    cdef tuple inputs
    cdef double eps
    cdef bint last, measure
    cdef ptrdiff_t sample_groups
    cdef object activation
    cdef readonly cnp.ndarray mean, variance

    def __cinit__(
        self, cnp.ndarray x not None, cnp.ndarray weight, cnp.ndarray bias, double eps,
        cnp.ndarray mean=None, cnp.ndarray variance=None, cnp.ndarray lengths=None, activation=None,
        ptrdiff_t sample_groups=0,
    ):
        if x.ndim < 2:
            raise ValueError(f"expected an array with channels, got {describe(x)}")
        self.last, self.measure, self.eps = is_channels_last(x), mean is None, eps
        self.sample_groups = sample_groups
        cdef cnp.npy_intp count = x.shape[1] * (x.shape[0] if sample_groups else 1)
        if mean is None:
            mean = cnp.PyArray_ZEROS(1, &count, cnp.NPY_FLOAT64, 0)
            variance = cnp.PyArray_ZEROS(1, &count, cnp.NPY_FLOAT64, 0)
        self.x, self.mean, self.variance = dense(x, self.last), mean, variance
        self.inputs = (self.x, lengths, weight, bias, mean, variance, None)
        self.activation = activation

    cdef Kernel plan(self, bint backward, momentum):
        cdef cfund_activation f = to_activation(self.activation)
        cdef double share = NAN if momentum is None else momentum
        entry = recent(
            BATCH_NORM, self.x, self.last,
            [self.eps, 2 * self.measure + backward, <int>f.kind, f.parameter, self.sample_groups,
             share],
        )
        if entry.kernel is None:
            entry.kernel = plan_batch_norm(
                self.x.descr, shape_of(self.x), self.last, self.eps, self.measure, self.activation,
                backward, momentum, (0, 0, 0), 0, self.sample_groups,
            )
        return entry.kernel

    def forward(self):
        """Return y."""
        y = new_like(self.x, self.last)
        self.plan(False, None).run_on(self.inputs + (y, None, None, None, None, None, None, None))
        return y

    def track(self, tuple running, momentum):
        """Return y, the next `running` statistics if any, and a channel that overflows or None."""
        cdef cnp.ndarray fault = cnp.PyArray_ZEROS(0, NULL, cnp.NPY_INTP, 0)
        y = new_like(self.x, self.last)
        updated = tuple([empty(old.shape, old.dtype) for old in running or ()])
        statistics = running + updated if running else (None,) * 6
        self.plan(False, momentum).run_on(self.inputs + (y,) + statistics + (fault,))
        cdef ptrdiff_t channel = (<ptrdiff_t *>cnp.PyArray_DATA(fault))[0] - 1
        return y, updated, None if channel < 0 else channel

    def backward(self, cnp.ndarray dy not None, bint of_input, bint of_parameters):
        """Return dx, dweight and dbias, with None for those that are not asked for."""
        made = new_gradients(self.x, self.last, self.x.shape[1], of_input, of_parameters)
        dy = matching(dy, self.x, self.last)
        self.plan(True, None).run_on(self.inputs + (dy,) + made + (None,))
        return made


cpdef Kernel plan_layer_norm(
    dtype, tuple shape, ptrdiff_t columns, double eps, bint backward=False, bint keeps_mean=False,
    int threads=0,
):
    """Plan to normalise each run of `columns` values, in C order; with `keeps_mean`, as RMSNorm.

    Arrays: x, weight?, bias?, y. Backward: x, weight?, dy, dx, dweight?, dbias?.
    """
    cdef cfund_layout whole = layout_around(shape or (1,), False, 0)
    cdef ptrdiff_t size = whole.channels * whole.positions
    if columns < 1 or size % columns:
        raise ValueError(f"the shape {shape} does not divide into rows of {columns}")
    cdef cfund_layer_norm_spec spec = [
        to_dtype(dtype), size // columns, columns, eps, backward, keeps_mean
    ]
    cdef cfund_plan *plan
    check(cfund_plan_layer_norm(context_for(threads), &spec, &plan))
    cdef Kernel made = own(plan, needs_c_order=True)
    made.outputs = ((shape, dtype, False),)
    if backward:
        made.outputs += (((columns,), dtype, False),) * 2
    return made


cdef Kernel layer_norm_for(
    cnp.ndarray x, ptrdiff_t columns, double eps, bint backward, bint keeps_mean
):
    entry = recent(LAYER_NORM, x, False, [columns, eps, backward, keeps_mean, 0, 0])
    if entry.kernel is None:
        entry.kernel = plan_layer_norm(x.descr, shape_of(x), columns, eps, backward, keeps_mean)
    return entry.kernel


def layer_norm(
    cnp.ndarray x not None, ptrdiff_t columns, cnp.ndarray weight, cnp.ndarray bias, double eps,
    bint keeps_mean=False,
):
    """Normalise each run of `columns` values, in C order. The result is in C order."""
    kernel = layer_norm_for(x, columns, eps, False, keeps_mean)
    y = new_like(x, False)
    kernel.run_on((dense(x, False), weight, bias, y))
    return y


def layer_norm_backward(
    cnp.ndarray dy not None, cnp.ndarray x not None, ptrdiff_t columns, cnp.ndarray weight,
    double eps, bint of_parameters, bint keeps_mean=False,
):
    """Return dx, and flat dweight and dbias or else None twice."""
    kernel = layer_norm_for(x, columns, eps, True, keeps_mean)
    made = new_gradients(x, False, columns, True, of_parameters)
    kernel.run_on((dense(x, False), weight, matching(dy, x, False)) + made)
    return made
