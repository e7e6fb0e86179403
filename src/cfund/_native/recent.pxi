# The kernels of recent eager calls. Planning a small kernel takes longer than running it.

cdef enum:
    RECENT_KERNELS = 509  # a prime
    RECENT_AXES = 5
    RECENT_OPTIONS = 2 * RECENT_AXES
    REQUEST_WORDS = 5 + RECENT_AXES + RECENT_OPTIONS

cdef enum Caller:
    ACTIVATE = 1
    SOFTMAX
    RESAMPLE
    BATCH_NORM
    LAYER_NORM
    COPY

# All that a plan follows from. It is compared as bytes.
cdef struct Request:
    int64_t caller, typenum, channels_last, threads, ndim
    int64_t shape[RECENT_AXES]
    double options[RECENT_OPTIONS]


@cython.final
@cython.internal
@cython.auto_pickle(False)
cdef class Recent:
    cdef Request request
    cdef Kernel kernel


cdef list recent_kernels = [None] * RECENT_KERNELS


cdef Recent recent(
    Caller caller, cnp.ndarray x, bint channels_last, const double *options, int option_count=6
):
    """Return the entry for a call on an array like `x`. If it has no kernel, give it one."""
    cdef Request request
    cdef uint64_t words[REQUEST_WORDS]
    cdef uint64_t digest = 0
    cdef int axis, i
    if x.ndim > RECENT_AXES:
        return Recent.__new__(Recent)
    request.caller, request.typenum, request.ndim = caller, cnp.PyArray_TYPE(x), x.ndim
    request.channels_last, request.threads = channels_last, cfund_get_num_threads(the_context)
    for axis in range(RECENT_AXES):
        request.shape[axis] = x.shape[axis] if axis < x.ndim else 0
    for i in range(RECENT_OPTIONS):
        request.options[i] = options[i] if i < option_count else 0
    memcpy(words, &request, sizeof(request))
    for i in range(REQUEST_WORDS):
        digest += words[i] * (<uint64_t>1000003 * i + 1)

    cdef Py_ssize_t place = digest % RECENT_KERNELS
    cdef Recent entry = <Recent>recent_kernels[place]
    if entry is None or memcmp(&entry.request, &request, sizeof(request)):
        entry = recent_kernels[place] = Recent.__new__(Recent)
        entry.request = request
    return entry
