# Direct filtering, and the parts of FFT filtering that NumPy lacks.

cdef extern from "cfund.h" nogil:
    enum:
        CFUND_CENSUS_LIMITS
        CFUND_FILTER_MAX_RANK

    ctypedef enum cfund_boundary:
        CFUND_BOUNDARY_ZEROS
        CFUND_BOUNDARY_REFLECT
        CFUND_BOUNDARY_SYMMETRIC
        CFUND_BOUNDARY_EDGE
        CFUND_BOUNDARY_WRAP

    ctypedef struct cfund_filter_axis:
        ptrdiff_t size, taps, outputs, first, x_stride, kernel_stride, kernel_step

    ctypedef struct cfund_filter:
        cfund_dtype dtype
        cfund_boundary boundary
        int rank
        cfund_filter_axis axes[CFUND_FILTER_MAX_RANK]

    ctypedef struct cfund_spectra:
        cfund_dtype dtype
        ptrdiff_t batch, kernels, rows, taps, bins

    cfund_status cfund_plan_filter(const cfund_context *, const cfund_filter *, cfund_plan **)
    cfund_status cfund_plan_spectra(const cfund_context *, const cfund_spectra *, cfund_plan **)
    cfund_status cfund_plan_range(const cfund_context *, const cfund_flat_spec *, cfund_plan **)
    cfund_status cfund_plan_census(const cfund_context *, const cfund_flat_spec *, cfund_plan **)
    cfund_status cfund_filter_tasks(
        const cfund_context *context, int workers, ptrdiff_t count,
        void (*run)(void *, ptrdiff_t, int) noexcept nogil, void *job,
    )


BOUNDARIES = {
    "zeros": CFUND_BOUNDARY_ZEROS,
    "reflect": CFUND_BOUNDARY_REFLECT,
    "symmetric": CFUND_BOUNDARY_SYMMETRIC,
    "edge": CFUND_BOUNDARY_EDGE,
    "wrap": CFUND_BOUNDARY_WRAP,
}
# With fewer outputs than this along the last axis, another should take the vector lanes.
NARROW = 12
# The FFT method adds axes of its own to NumPy's 64.
MAX_RANK = 32

cdef enum:
    # A job this small is not worth weighing against another method.
    SMALL_PRODUCTS = 100_000
    SMALL_OUTPUTS = 4096
    # No FFT beats these cycles a call and a sample, so that shorter filters need no cost model.
    FFT_LEAST_CYCLES = 480_000
    FFT_LEAST_CYCLES_A_SAMPLE = 10
    # The shortcut converts lists and arrays up to these lengths: it may yet hand the call on.
    SHORT_LIST = 256
    SHORT_ARRAY = 8192


# ---- The direct method ----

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


cdef cfund_filter latest_filter
cdef Kernel latest_filter_kernel = None
cdef int latest_filter_threads = 0


cdef Kernel plan_filter(const cfund_filter *filter):
    """Return a kernel; the one before, in a loop over records of one shape."""
    global latest_filter, latest_filter_kernel, latest_filter_threads
    cdef size_t size = filter.rank * sizeof(cfund_filter_axis)
    cdef int threads = cfund_get_num_threads(the_context)
    cdef cfund_plan *plan
    if not (
        threads == latest_filter_threads
        and filter.dtype == latest_filter.dtype
        and filter.boundary == latest_filter.boundary
        and filter.rank == latest_filter.rank
        and memcmp(filter.axes, latest_filter.axes, size) == 0
    ):
        check(cfund_plan_filter(the_context, filter, &plan))
        latest_filter_kernel = own(plan)
        latest_filter, latest_filter_threads = filter[0], threads
    return latest_filter_kernel


def direct(
    cnp.ndarray x not None, cnp.ndarray kernel not None, tuple first not None,
    tuple shape not None, boundary, int batch, cnp.ndarray out=None,
):
    """Return y of `shape`, where y[i] is the sum over t of x[first + i + t] * kernel[t].

    The first `batch` axes have no taps: along them there is one kernel, or one for each output.
    """
    cdef cfund_filter filter
    describe_filter(&filter, x, kernel, first, shape, batch)
    filter.boundary = <cfund_boundary>choice(BOUNDARIES, boundary)
    if out is None:
        out = new_output(&filter, cnp.PyArray_TYPE(x), False)
    elif not fits(&filter, out):
        raise ValueError(f"out must be a dense, writable array of {x.dtype} with shape {shape}")
    plan_filter(&filter).launch([x.data, kernel.data, out.data])
    return out


def direct_cycles(
    cnp.ndarray x not None, cnp.ndarray kernel not None, tuple first not None,
    tuple shape not None, int batch,
):
    """Estimate the cycles that `direct` would take on one core."""
    cdef cfund_filter filter
    describe_filter(&filter, x, kernel, first, shape, batch)
    return plan_filter(&filter).info.cycles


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


cdef double peak_of(cnp.ndarray array) except -1:
    """Return the largest magnitude among finite values."""
    low, high = value_range(array)
    return max(fabs(low), fabs(high))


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
    filter.boundary = CFUND_BOUNDARY_ZEROS
    if not zeros:
        filter.boundary = <cfund_boundary>choice(BOUNDARIES, boundary)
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

    cdef bint small = outputs * count <= SMALL_PRODUCTS and outputs <= SMALL_OUTPUTS
    cdef Kernel planned = plan_filter(&filter)
    if not small:
        # The general path would exchange the arrays, or the axes.
        if overhangs or (x.ndim > 1 and 1 < k < 4 * NARROW and side.outputs < NARROW):
            return None
        if automatic and planned.info.cycles > (
            FFT_LEAST_CYCLES + FFT_LEAST_CYCLES_A_SAMPLE * max(outputs, count)
        ):
            return None
    cdef cnp.ndarray y = new_output(&filter, cnp.NPY_INT64 if exact else number, small)
    if exact:
        if peak_of(x) * peak_of(taps) * count >= 2.0**53:  # A partial sum might be rounded.
            return None
    elif zeros and (same or full) and not is_finite(taps, filter.dtype):
        return None  # Such a tap must not be multiplied by the zeros beyond the ends.
    planned.launch([x.data, <void *>first_tap, y.data])
    if exact:
        to_integers(y)
    return y


# ---- For the FFT method ----

cpdef tuple value_range(cnp.ndarray array):
    """Return the least and the greatest value, or two NaNs if any is not finite."""
    cdef cfund_dtype dtype = dtype_of(array)
    cdef cfund_flat_spec spec = [dtype, cnp.PyArray_SIZE(array)]
    cdef cfund_plan *plan
    cdef double bounds[2]
    values = cnp.PyArray_Ravel(array, cnp.NPY_KEEPORDER)
    check(cfund_plan_range(the_context, &spec, &plan))
    own(plan).launch([data_of(values), &bounds[0]])
    return bounds[0], bounds[1]


def census(cnp.ndarray array not None, tuple limits not None):
    """Count the values whose magnitude is below each of four limits."""
    cdef cfund_dtype dtype = dtype_of(array)
    cdef cfund_flat_spec spec = [dtype, cnp.PyArray_SIZE(array)]
    cdef cfund_plan *plan
    cdef double bounds[CFUND_CENSUS_LIMITS]
    cdef ptrdiff_t below[CFUND_CENSUS_LIMITS]
    bounds[0], bounds[1], bounds[2], bounds[3] = limits
    values = cnp.PyArray_Ravel(array, cnp.NPY_KEEPORDER)
    check(cfund_plan_census(the_context, &spec, &plan))
    own(plan).launch([data_of(values), &bounds[0], &below[0]])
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
    cdef cfund_plan *plan
    check(cfund_plan_spectra(the_context, &spectra, &plan))
    own(plan).launch([kernel.data, x.data])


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
        status = cfund_filter_tasks(the_context, workers, count, run_task, <void *>job)
    check(status)
    if errors:
        raise errors.pop()
