# Pooling, normalisation and elementwise kernels. Each result is laid out as the first input is.

# In the order of cfund_windows.
WINDOWS = ("sliding", "adaptive", "nearest", "nearest-exact")


# ---- Arrays without gaps ----

@cython.internal
@cython.freelist(8)
@cython.auto_pickle(False)
cdef class Dense:
    """An array in C order or channels-last, with no gaps, and what C needs to know of it."""

    cdef cnp.ndarray array
    cdef cfund_dtype dtype
    cdef bint last
    cdef void *data


cdef bint fills_channels_last(cnp.ndarray array) noexcept:
    cdef cnp.npy_intp size = cnp.PyArray_ITEMSIZE(array)
    cdef int i, axis
    for i in range(array.ndim - 1, -1, -1):
        axis = 0 if i == 0 else 1 if i == array.ndim - 1 else i + 1
        if array.shape[axis] > 1 and array.strides[axis] != size:
            return False
        size *= array.shape[axis]
    return True


cdef Dense dense(cnp.ndarray array, bint last):
    cdef Dense result = Dense.__new__(Dense)
    result.dtype = dtype_of(array)
    if not (fills_channels_last(array) if last else cnp.PyArray_IS_C_CONTIGUOUS(array)):
        array = copy(array, last)
    result.array, result.last, result.data = array, last, cnp.PyArray_DATA(array)
    return result


cdef Dense first_input(cnp.ndarray array):
    return dense(array, is_channels_last(array))


cdef Dense matching(cnp.ndarray array, Dense model):
    cdef Dense result = dense(array, model.last)
    if result.dtype != model.dtype or not cnp.PyArray_SAMESHAPE(result.array, model.array):
        raise ValueError(f"expected {describe(model.array)}, got {describe(array)}")
    return result


cdef str describe(array):
    return f"{array.dtype} of shape {array.shape}"


cdef cnp.ndarray new_like(Dense model):
    cdef cnp.ndarray array = model.array
    return new_array(array.ndim, array.shape, cnp.PyArray_TYPE(array), model.last)


cdef inline void *data_of(array) noexcept:
    return NULL if array is None else cnp.PyArray_DATA(<cnp.ndarray>array)


cdef void *vector_data(cnp.ndarray array, ptrdiff_t count, int typenum) except? NULL:
    if array is not None and not (
        cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), typenum)
        and cnp.PyArray_ISCARRAY_RO(array)
        and cnp.PyArray_SIZE(array) == count
    ):
        wanted = cnp.PyArray_DescrFromType(typenum)
        raise ValueError(f"expected {count} values of {wanted} in C order, got {describe(array)}")
    return data_of(array)


cdef cfund_layout layout_around(Dense x, int axis) except *:
    """View the memory as (before, axis, after), with channels last if `axis` varies fastest."""
    cdef cnp.ndarray array = x.array
    if not 0 <= axis < array.ndim:
        raise ValueError(f"expected an array with an axis {axis}, got {describe(array)}")
    cdef cfund_layout layout = cfund_layout(1, array.shape[axis], 1, x.last and axis == 1)
    cdef int other
    for other in range(array.ndim):
        if other > axis or (x.last and other == 1 and axis > 1):
            layout.positions *= array.shape[other]
        elif other < axis:
            layout.samples *= array.shape[other]
    return layout


# ---- Elementwise ----

def activate(cnp.ndarray x not None, activation, cnp.ndarray addend=None):
    """Return ``activation(x + addend)``, for None or a pair of a name and a parameter."""
    cdef Dense source = first_input(x)
    cdef Dense other = None if addend is None else matching(addend, source)
    cdef const void *other_data = NULL if other is None else other.data
    cdef cfund_activation function = to_activation(activation)
    y = new_like(source)
    cdef void *out = data_of(y)
    cdef ptrdiff_t count = cnp.PyArray_SIZE(y)
    with nogil:
        status = cfund_activate(
            context(), source.dtype, count, function, source.data, other_data, out)
    check(status)
    return y


def add(a, b, activation=None):
    """Return ``activation(a + b)``, for arrays of one shape and dtype."""
    return activate(a, activation, b)


def activate_backward(cnp.ndarray dy not None, cnp.ndarray saved not None, activation):
    """Return the input's gradient. cfund.h says whether `saved` is the input or the output."""
    cdef Dense source = first_input(saved)
    cdef Dense gradient = matching(dy, source)
    cdef cfund_activation function = to_activation(activation)
    dx = new_like(source)
    cdef void *out = data_of(dx)
    cdef ptrdiff_t count = cnp.PyArray_SIZE(dx)
    with nogil:
        status = cfund_activate_backward(
            context(), source.dtype, count, function, gradient.data, source.data, out)
    check(status)
    return dx


def dropout(cnp.ndarray x not None, double rate, uint64_t key):
    """Zero the share `rate` of x that `key` picks, and scale up the rest."""
    cdef Dense source = first_input(x)
    y = new_like(source)
    cdef void *out = data_of(y)
    cdef cfund_layout layout = cfund_layout(1, 1, cnp.PyArray_SIZE(y), False)
    if source.last:
        layout = layout_around(source, 1)
    with nogil:
        status = cfund_dropout(context(), source.dtype, layout, rate, key, source.data, out)
    check(status)
    return y


def softmax(cnp.ndarray x not None, int axis, bint logarithm):
    """Return the softmax along an axis, or its logarithm."""
    cdef Dense source = first_input(x)
    cdef cfund_layout layout = layout_around(source, axis)
    y = new_like(source)
    cdef void *out = data_of(y)
    with nogil:
        status = cfund_softmax(context(), source.dtype, layout, logarithm, source.data, out)
    check(status)
    return y


def softmax_backward(cnp.ndarray dy not None, cnp.ndarray y not None, int axis, bint logarithm):
    """Return the gradient of the input that gave y."""
    cdef Dense source = first_input(y)
    cdef Dense gradient = matching(dy, source)
    cdef cfund_layout layout = layout_around(source, axis)
    dx = new_like(source)
    cdef void *out = data_of(dx)
    with nogil:
        status = cfund_softmax_backward(
            context(), source.dtype, layout, logarithm, gradient.data, source.data, out)
    check(status)
    return dx


# ---- Pooling and upsampling ----

cdef class Resampling:
    """Pooling or upsampling between two spatial shapes. cfund.h describes the options."""

    cdef cfund_resampling layer
    cdef int rank

    def __cinit__(
        self, str windows not None, tuple input not None, tuple output not None, *,
        tuple kernel not None=(), tuple stride not None=(), tuple padding not None=(),
        tuple dilation not None=(), tuple scale not None=(), bint maximum=False,
        bint count_padding=False, double divisor=0,
    ):
        self.rank = len(input)
        if len(output) != self.rank or len(scale) > self.rank:
            raise ValueError(f"shapes {input} and {output} and scale {scale} differ in rank")
        to_three_axes(self.layer.input, input, 1)
        to_three_axes(self.layer.output, output, 1)
        to_three_axes(self.layer.kernel, kernel, 1)
        to_three_axes(self.layer.stride, stride, 1)
        to_three_axes(self.layer.padding, padding, 0)
        to_three_axes(self.layer.dilation, dilation, 1)
        for axis in range(len(scale)):
            self.layer.scale[3 - len(scale) + axis] = scale[axis]
        self.layer.windows = <cfund_windows><int>WINDOWS.index(windows)
        self.layer.maximum, self.layer.count_padding = maximum, count_padding
        self.layer.divisor = divisor

    cdef cnp.ndarray prepare(self, Dense source, bint backward, cfund_resampling *layer):
        """Complete the description for this array, and return the array that it maps to."""
        cdef cnp.ndarray array = source.array
        cdef const ptrdiff_t *given = self.layer.input
        cdef const ptrdiff_t *wanted = self.layer.output
        if backward:
            given, wanted = wanted, given
        cdef cnp.npy_intp shape[5]
        cdef int axis, skipped = 3 - self.rank
        if array.ndim != self.rank + 2:
            raise ValueError(f"expected {self.rank + 2} axes, got {describe(array)}")
        for axis in range(self.rank):
            if array.shape[2 + axis] != given[skipped + axis]:
                raise ValueError(f"{describe(array)} does not have the planned spatial shape")
            shape[2 + axis] = wanted[skipped + axis]
        layer[0] = self.layer
        layer.samples = shape[0] = array.shape[0]
        layer.channels = shape[1] = array.shape[1]
        layer.channels_last = source.last
        return new_array(array.ndim, shape, cnp.PyArray_TYPE(array), source.last)

    def forward(self, cnp.ndarray x not None, bint record=False, bint relu=False):
        """Return y and, with `record`, the winners of a maximum: a flat array for `backward`."""
        cdef Dense source = first_input(x)
        cdef cfund_resampling layer
        y = self.prepare(source, False, &layer)
        layer.relu = relu
        cdef cnp.npy_intp count = cnp.PyArray_SIZE(y)
        cdef cnp.ndarray winners = None
        if record and layer.maximum:
            winners = new_array(1, &count, cnp.PyArray_TYPE(y), False)
        cdef void *out = data_of(y)
        cdef void *marks = data_of(winners)
        cdef ptrdiff_t size = 0
        check(cfund_resample_workspace(context(), source.dtype, &layer, False, &size))
        cdef Block workspace = allocate(size)
        cdef cfund_watch watch
        with nogil:
            begin_watch(&watch)
            status = cfund_resample(
                context(), source.dtype, &layer, source.data, out, marks, workspace.data, size)
            status = end_watch(&watch, status)
        if status == CFUND_BAD_SHAPE:  # The size query has checked all else.
            raise ValueError("a maximum in float32 has gradients for windows of up to 2**24 cells")
        check(status)
        return y, winners

    def backward(self, cnp.ndarray dy not None, cnp.ndarray winners, bint channels_last):
        """Return dx. `channels_last` is the layout that x had."""
        cdef Dense source = dense(dy, channels_last)
        cdef cfund_resampling layer
        dx = self.prepare(source, True, &layer)
        cdef void *out = data_of(dx)
        cdef void *marks = vector_data(
            winners, cnp.PyArray_SIZE(source.array), cnp.PyArray_TYPE(dx))
        cdef ptrdiff_t size = 0
        check(cfund_resample_workspace(context(), source.dtype, &layer, True, &size))
        cdef Block workspace = allocate(size)
        cdef cfund_watch watch
        with nogil:
            begin_watch(&watch)
            status = cfund_resample_backward(
                context(), source.dtype, &layer, source.data, marks, out, workspace.data, size)
            status = end_watch(&watch, status)
        check(status)
        return dx


# ---- Normalisation ----

cdef class BatchNormalization:
    """One batch normalisation of x, which must not change before `backward`.

    `mean` and `variance` are float64. Left out, they are those of the batch, which `forward` finds.
    """

    cdef cfund_batch_norm layer
    cdef Dense x
    cdef tuple kept
    cdef ptrdiff_t size
    cdef readonly cnp.ndarray mean, variance

    def __cinit__(
        self, cnp.ndarray x not None, cnp.ndarray weight, cnp.ndarray bias, double eps,
        cnp.ndarray mean=None, cnp.ndarray variance=None, cnp.ndarray lengths=None, bint relu=False,
    ):
        self.x = first_input(x)
        cdef cfund_layout layout = layout_around(self.x, 1)
        cdef cnp.npy_intp channels = layout.channels
        cdef int typenum = cnp.PyArray_TYPE(self.x.array)
        self.layer.measure = mean is None
        if mean is None:
            mean = cnp.PyArray_ZEROS(1, &channels, cnp.NPY_FLOAT64, 0)
            variance = cnp.PyArray_ZEROS(1, &channels, cnp.NPY_FLOAT64, 0)
        self.mean, self.variance, self.kept = mean, variance, (weight, bias, lengths)
        self.layer.layout, self.layer.eps, self.layer.relu = layout, eps, relu
        self.layer.lengths = <ptrdiff_t *>vector_data(lengths, layout.samples, cnp.NPY_INTP)
        self.layer.weight = vector_data(weight, channels, typenum)
        self.layer.bias = vector_data(bias, channels, typenum)
        self.layer.mean = <double *>vector_data(mean, channels, cnp.NPY_FLOAT64)
        self.layer.variance = <double *>vector_data(variance, channels, cnp.NPY_FLOAT64)
        check(cfund_batch_norm_workspace(self.x.dtype, layout, &self.size))

    def forward(self):
        """Return y."""
        y = new_like(self.x)
        cdef void *out = data_of(y)
        cdef Block workspace = allocate(self.size)
        with nogil:
            status = cfund_batch_norm_forward(
                context(), self.x.dtype, &self.layer, self.x.data, out, workspace.data, self.size)
        check(status)
        return y

    def backward(self, cnp.ndarray dy not None, bint of_input, bint of_parameters):
        """Return dx, dweight and dbias, with None for those that are not asked for."""
        cdef Dense gradient = matching(dy, self.x)
        cdef cnp.npy_intp channels = self.layer.layout.channels
        cdef cnp.ndarray dx = new_like(self.x) if of_input else None, dweight = None, dbias = None
        if of_parameters:
            dweight = new_array(1, &channels, cnp.PyArray_TYPE(self.x.array), False)
            dbias = new_array(1, &channels, cnp.PyArray_TYPE(self.x.array), False)
        cdef void *outs[3]
        outs[:] = [data_of(dx), data_of(dweight), data_of(dbias)]
        cdef Block workspace = allocate(self.size)
        with nogil:
            status = cfund_batch_norm_backward(
                context(), self.x.dtype, &self.layer, gradient.data, self.x.data, outs[0], outs[1],
                outs[2], workspace.data, self.size)
        check(status)
        return dx, dweight, dbias


cdef cfund_layer_norm describe_rows(
    Dense x, ptrdiff_t columns, cnp.ndarray weight, cnp.ndarray bias, double eps
) except *:
    if columns < 1 or cnp.PyArray_SIZE(x.array) % columns:
        raise ValueError(f"{describe(x.array)} does not divide into rows of {columns}")
    cdef int typenum = cnp.PyArray_TYPE(x.array)
    return cfund_layer_norm(
        cnp.PyArray_SIZE(x.array) // columns, columns, vector_data(weight, columns, typenum),
        vector_data(bias, columns, typenum), eps)


def layer_norm(
    cnp.ndarray x not None, ptrdiff_t columns, cnp.ndarray weight, cnp.ndarray bias, double eps
):
    """Normalise each run of `columns` values, in C order. The result is in C order."""
    cdef Dense source = dense(x, False)
    cdef cfund_layer_norm layer = describe_rows(source, columns, weight, bias, eps)
    y = new_like(source)
    cdef void *out = data_of(y)
    with nogil:
        status = cfund_layer_norm_forward(context(), source.dtype, &layer, source.data, out)
    check(status)
    return y


def layer_norm_backward(
    cnp.ndarray dy not None, cnp.ndarray x not None, ptrdiff_t columns, cnp.ndarray weight,
    double eps, bint of_parameters,
):
    """Return dx, and flat dweight and dbias or else None twice."""
    cdef Dense source = dense(x, False)
    cdef Dense gradient = matching(dy, source)
    cdef cfund_layer_norm layer = describe_rows(source, columns, weight, None, eps)
    cdef cnp.npy_intp count = columns
    cdef cnp.ndarray dx = new_like(source), dweight = None, dbias = None
    if of_parameters:
        dweight = new_array(1, &count, cnp.PyArray_TYPE(dx), False)
        dbias = new_array(1, &count, cnp.PyArray_TYPE(dx), False)
    cdef void *outs[3]
    outs[:] = [data_of(dx), data_of(dweight), data_of(dbias)]
    cdef ptrdiff_t size = 0
    check(cfund_layer_norm_workspace(&layer, &size))
    cdef Block workspace = allocate(size)
    with nogil:
        status = cfund_layer_norm_backward(
            context(), source.dtype, &layer, gradient.data, source.data, outs[0], outs[1], outs[2],
            workspace.data, size)
    check(status)
    return dx, dweight, dbias
