# Direct filtering, and the parts of FFT filtering that NumPy lacks.

# In the order of cfund_boundary.
BOUNDARIES = ("zeros", "reflect", "symmetric", "edge", "wrap")
# With fewer outputs than this along the last axis, another should take the vector lanes.
NARROW = 12
# The FFT method adds axes of its own to NumPy's 64.
MAX_RANK = 32

cdef enum:
    # A job this small is over before the GIL could change hands, and its workspace fits the stack.
    SMALL_PRODUCTS = 100_000
    SMALL_WORKSPACE = 16384
    # No FFT beats these cycles a call and a sample, so that shorter filters need no cost model.
    FFT_LEAST_CYCLES = 480_000
    FFT_LEAST_CYCLES_A_SAMPLE = 10
    # The shortcut converts lists and arrays up to these lengths: it may yet hand the call on.
    SHORT_LIST = 256
    SHORT_ARRAY = 8192


# ---- The direct method ----

cdef inline ptrdiff_t stride_of(cnp.ndarray array, int axis, cfund_dtype dtype) noexcept:
    if array.shape[axis] == 1:  # NumPy allows any stride on an axis of length 1.
        return 0
    return array.strides[axis] >> (2 if dtype == CFUND_FLOAT32 else 3)


cdef int describe_filter(
    cfund_filter *filter, cnp.ndarray x, cnp.ndarray kernel, tuple first, tuple shape, int batch
) except -1:
    filter.dtype, filter.rank, filter.boundary = dtype_of(x), x.ndim, CFUND_BOUNDARY_ZEROS
    if dtype_of(kernel) != filter.dtype:
        raise TypeError(f"x is {x.dtype}, but the kernel is {kernel.dtype}")
    if not kernel.ndim == len(first) == len(shape) == x.ndim <= CFUND_FILTER_MAX_RANK:
        raise ValueError("x, kernel, first and shape must have one rank")
    cdef int i
    for i in range(x.ndim):
        filter.axes[i] = cfund_filter_axis(
            x.shape[i], kernel.shape[i], shape[i], first[i], stride_of(x, i, filter.dtype),
            stride_of(kernel, i, filter.dtype), 0,
        )
        if i < batch and kernel.shape[i] != 1:
            if kernel.shape[i] != filter.axes[i].outputs:
                raise ValueError(f"axis {i} must have one kernel, or one for each output")
            filter.axes[i].taps, filter.axes[i].kernel_step = 1, filter.axes[i].kernel_stride
    return 0


cdef cnp.ndarray new_output(const cfund_filter *filter, int number, bint small):
    cdef cnp.npy_intp shape[CFUND_FILTER_MAX_RANK]
    cdef int i
    for i in range(filter.rank):
        shape[i] = filter.axes[i].outputs
    if small:
        return cnp.PyArray_EMPTY(filter.rank, shape, number, 0)
    return new_array(filter.rank, shape, number, False)


cdef bint fits(const cfund_filter *filter, cnp.ndarray y) except -1:
    if dtype_of(y) != filter.dtype or y.ndim != filter.rank or not cnp.PyArray_ISCARRAY(y):
        return False
    return all([y.shape[i] == filter.axes[i].outputs for i in range(y.ndim)])


cdef int apply_filter(
    const cfund_filter *filter, const char *x, const char *kernel, char *y, bint small
) except -1:
    cdef char stack[SMALL_WORKSPACE + CFUND_ALIGNMENT]
    cdef char *aligned = stack
    aligned += -<uintptr_t>aligned % CFUND_ALIGNMENT
    if small and CFUND_OK == cfund_filter_apply(
        context(), filter, x, kernel, y, aligned, SMALL_WORKSPACE
    ):
        return 0

    cdef ptrdiff_t size
    cdef double cycles
    cdef cfund_status status
    check(cfund_filter_needs(context(), filter, &size, &cycles))
    cdef Block workspace = allocate(size)
    cdef cfund_watch watch
    with nogil:
        begin_watch(&watch)
        status = cfund_filter_apply(context(), filter, x, kernel, y, workspace.data, size)
        status = end_watch(&watch, status)
    return check(status)


cdef double cycles_for(const cfund_filter *filter) except -1:
    cdef ptrdiff_t size
    cdef double cycles
    check(cfund_filter_needs(context(), filter, &size, &cycles))
    return cycles


def direct(
    cnp.ndarray x not None, cnp.ndarray kernel not None, tuple first not None,
    tuple shape not None, boundary, int batch, cnp.ndarray out=None,
):
    """Return y of `shape`, where y[i] is the sum over t of x[first + i + t] * kernel[t].

    The first `batch` axes have no taps: along them there is one kernel, or one for each output.
    """
    cdef cfund_filter filter
    describe_filter(&filter, x, kernel, first, shape, batch)
    filter.boundary = <cfund_boundary><int>BOUNDARIES.index(boundary)
    if out is None:
        out = new_output(&filter, cnp.PyArray_TYPE(x), False)
    elif not fits(&filter, out):
        raise ValueError(f"out must be a dense, writable array of {x.dtype} with shape {shape}")
    apply_filter(&filter, x.data, kernel.data, out.data, False)
    return out


def direct_cycles(
    cnp.ndarray x not None, cnp.ndarray kernel not None, tuple first not None,
    tuple shape not None, int batch,
):
    """Estimate the cycles that `direct` would take on one core."""
    cdef cfund_filter filter
    describe_filter(&filter, x, kernel, first, shape, batch)
    return cycles_for(&filter)


# ---- The shortcut ----

cdef cnp.ndarray as_real_array(value):
    """Return an array of reals, or a short list of them as one; else None."""
    if type(value) is not cnp.ndarray:
        if not ((type(value) is list or type(value) is tuple) and len(value) <= SHORT_LIST):
            return None
        try:
            value = cnp.PyArray_FROM_O(value)
        except ValueError:
            return None
    cdef cnp.ndarray array = <cnp.ndarray>value
    # Booleans, integers and floats. A dtype from another package can have the number -1.
    return array if 0 <= cnp.PyArray_TYPE(array) <= <int>cnp.NPY_FLOAT64 else None


cdef cnp.ndarray as_plain(cnp.ndarray array, int number):
    """Return native floats of that type, one row or dense; None if a copy would be long."""
    if cnp.PyArray_TYPE(array) == number and cnp.PyArray_ISBEHAVED_RO(array):
        if array.ndim == 1 or cnp.PyArray_IS_C_CONTIGUOUS(array):
            return array
    return cnp.PyArray_Cast(array, number) if cnp.PyArray_SIZE(array) <= SHORT_ARRAY else None


cdef bint is_finite(cnp.ndarray plain, cfund_dtype dtype) noexcept:
    cdef const char *at = plain.data
    cdef Py_ssize_t step = plain.strides[0] if plain.ndim == 1 else cnp.PyArray_ITEMSIZE(plain)
    for _ in range(cnp.PyArray_SIZE(plain)):
        if not isfinite((<float *>at)[0] if dtype == CFUND_FLOAT32 else (<double *>at)[0]):
            return False
        at += step
    return True


cdef double peak_of(cnp.ndarray dense) except -1:
    """Return the largest magnitude among finite float64 values."""
    cdef double bounds[2]
    check(cfund_filter_range(context(), CFUND_FLOAT64, dense.data, cnp.PyArray_SIZE(dense), bounds))
    return max(fabs(bounds[0]), fabs(bounds[1]))


cdef void to_integers(cnp.ndarray y) noexcept:
    """Give a dense int64 array the whole numbers that were written to its memory as float64."""
    cdef char *at = y.data
    cdef double value
    cdef int64_t whole
    for _ in range(cnp.PyArray_SIZE(y)):
        memcpy(&value, at, 8)
        whole = <int64_t>value
        memcpy(at, &whole, 8)
        at += 8


cdef bint match_axes(int *sources, axes, int rank, cnp.ndarray kernel) except -1:
    """Give each axis of the data its axis of the kernel, or -1; false unless that is plain."""
    cdef int i, axis
    for i in range(rank):
        sources[i] = i if axes is None else -1
    if axes is None:
        return kernel.ndim == rank
    if type(axes) is not tuple and type(axes) is not list:
        axes = (axes,)
    if not kernel.ndim == len(axes) < rank:
        return False
    for i in range(kernel.ndim):
        if type(axes[i]) is not int or not -rank <= axes[i] < rank:
            return False
        axis = (axes[i] + rank) % rank
        if sources[axis] >= 0:
            return False
        sources[axis] = i
    return True


def shortcut(a, kernel, mode, method, axes, boundary, max_lag, bint flip):
    """Convolve (with `flip`) or correlate, if little needs converting or weighing; else None.

    The general path costs tens of microseconds of Python, many times a short filter's own work.
    """
    if not (type(mode) is str and type(method) is str and type(boundary) is str):
        return None
    cdef bint same = <str>mode == "same", full = not same and <str>mode == "full"
    cdef bint automatic = <str>method == "auto", zeros = <str>boundary == "zeros"
    if not ((same or full or <str>mode == "valid") and (automatic or <str>method == "direct")):
        return None
    if not (zeros or boundary in BOUNDARIES):
        return None
    if not (max_lag is None or full and type(max_lag) is int and 0 <= max_lag <= SHORT_ARRAY):
        return None

    cdef cnp.ndarray x = as_real_array(a), taps = as_real_array(kernel)
    cdef int sources[CFUND_FILTER_MAX_RANK]
    if x is None or taps is None or taps.ndim == 0 or x.ndim > MAX_RANK:
        return None
    if not match_axes(sources, axes, x.ndim, taps):
        return None
    cdef bint exact = max(cnp.PyArray_TYPE(x), cnp.PyArray_TYPE(taps)) < cnp.NPY_FLOAT32
    cdef bint single = cnp.PyArray_TYPE(x) == cnp.PyArray_TYPE(taps) == cnp.NPY_FLOAT32
    cdef int number = cnp.NPY_FLOAT32 if single else cnp.NPY_FLOAT64
    x, taps = as_plain(x, number), as_plain(taps, number)
    if x is None or taps is None:
        return None
    if zeros and flip and not same and axes is None and taps.shape[0] > x.shape[0]:
        x, taps = taps, x

    cdef cfund_filter filter
    cdef cfund_filter_axis *side = NULL
    filter.dtype, filter.rank = CFUND_FLOAT32 if single else CFUND_FLOAT64, x.ndim
    filter.boundary = <cfund_boundary>(0 if zeros else <int>BOUNDARIES.index(boundary))
    cdef const char *first_tap = taps.data
    cdef double outputs = 1, count = cnp.PyArray_SIZE(taps)
    cdef ptrdiff_t n, k = 0, lag = -1 if max_lag is None else max_lag
    cdef bint overhangs = False
    cdef int i
    for i in range(x.ndim):
        n, k = x.shape[i], 1 if sources[i] < 0 else taps.shape[sources[i]]
        if n == 0 or k == 0 or (k > n and not (same or full)):
            return None
        overhangs |= k > n
        side = &filter.axes[i]
        side[0] = cfund_filter_axis(
            n, k, n if same else n + k - 1 if full else n - k + 1,
            -(k >> 1) if same else 1 - k if full else 0, stride_of(x, i, filter.dtype), 0, 0,
        )
        if sources[i] >= 0:
            side.kernel_stride = (-1 if flip else 1) * stride_of(taps, sources[i], filter.dtype)
            first_tap += flip * (k - 1) * taps.strides[sources[i]]
            if lag >= 0:
                side.outputs, side.first = 2 * lag + 1, -lag
        outputs *= side.outputs

    cdef bint small = outputs * count <= SMALL_PRODUCTS and outputs <= SMALL_WORKSPACE // 4
    if not small:
        # The general path would exchange the arrays, or the axes.
        if overhangs or (x.ndim > 1 and 1 < k < 4 * NARROW and side.outputs < NARROW):
            return None
        if automatic and cycles_for(&filter) > (
            FFT_LEAST_CYCLES + FFT_LEAST_CYCLES_A_SAMPLE * max(outputs, count)
        ):
            return None
    cdef cnp.ndarray y = new_output(&filter, cnp.NPY_INT64 if exact else number, small)
    if exact:
        if peak_of(x) * peak_of(taps) * count >= 2.0**53:  # A partial sum might be rounded.
            return None
    elif zeros and (same or full) and not is_finite(taps, filter.dtype):
        return None  # Such a tap must not be multiplied by the zeros beyond the ends.
    apply_filter(&filter, x.data, first_tap, y.data, small)
    if exact:
        to_integers(y)
    return y


# ---- For the FFT method ----

def value_range(cnp.ndarray array not None):
    """Return the least and the greatest value, or two NaNs if any is not finite."""
    cdef cnp.ndarray dense = cnp.PyArray_Ravel(array, cnp.NPY_KEEPORDER)
    cdef cfund_dtype dtype = dtype_of(dense)
    cdef const char *data = dense.data
    cdef ptrdiff_t count = dense.shape[0]
    cdef double bounds[2]
    cdef cfund_status status
    with nogil:
        status = cfund_filter_range(context(), dtype, data, count, bounds)
    check(status)
    return bounds[0], bounds[1]


def census(cnp.ndarray array not None, tuple limits not None):
    """Count the values whose magnitude is below each of four limits."""
    cdef cnp.ndarray dense = cnp.PyArray_Ravel(array, cnp.NPY_KEEPORDER)
    cdef cfund_dtype dtype = dtype_of(dense)
    cdef const char *data = dense.data
    cdef ptrdiff_t count = dense.shape[0]
    cdef double bounds[CFUND_CENSUS_LIMITS]
    cdef ptrdiff_t below[CFUND_CENSUS_LIMITS]
    cdef cfund_status status
    bounds[0], bounds[1], bounds[2], bounds[3] = limits
    with nogil:
        status = cfund_filter_census(context(), dtype, data, count, bounds, below)
    check(status)
    return below[0], below[1], below[2], below[3]


def filter_spectra(cnp.ndarray x not None, cnp.ndarray kernel not None):
    """In place, x[b, i, f] = the sum over t of x[b, i + t, f] * conj(kernel[b, t, f])."""
    cdef int number = cnp.PyArray_TYPE(x)
    if number not in (cnp.NPY_COMPLEX64, cnp.NPY_COMPLEX128) or cnp.PyArray_TYPE(kernel) != number:
        raise TypeError(f"expected spectra of one complex dtype, got {x.dtype} and {kernel.dtype}")
    if not (cnp.PyArray_ISCARRAY(x) and cnp.PyArray_ISCARRAY_RO(kernel)):
        raise ValueError("spectra must be contiguous and aligned, and x writable")
    if x.ndim != 3 or kernel.ndim != 3 or x.shape[2] != kernel.shape[2]:
        raise ValueError("spectra must have three axes, the last of one length")
    cdef cfund_spectra spectra = cfund_spectra(
        CFUND_FLOAT32 if number == cnp.NPY_COMPLEX64 else CFUND_FLOAT64,
        x.shape[0], kernel.shape[0], x.shape[1] - kernel.shape[1] + 1, kernel.shape[1], x.shape[2],
    )
    cdef void *data = cnp.PyArray_DATA(x)
    cdef const void *taps = cnp.PyArray_DATA(kernel)
    cdef cfund_status status
    with nogil:
        status = cfund_filter_spectra(context(), &spectra, data, taps)
    check(status)


cdef void run_task(void *job, ptrdiff_t index, int worker) noexcept with gil:
    function, tasks, errors = <tuple>job
    try:
        if not errors:
            function(tasks[index], worker)
    except BaseException as error:
        errors.append(error)


def run_tasks(function, tasks, int workers):
    """Call ``function(task, worker)`` on the pool. It should mostly run without the GIL."""
    cdef list errors = []
    cdef tuple job = (function, tuple(tasks), errors)
    cdef ptrdiff_t count = len(job[1])
    cdef cfund_status status
    with nogil:
        status = cfund_filter_tasks(context(), workers, count, run_task, <void *>job)
    check(status)
    if errors:
        raise errors.pop()
