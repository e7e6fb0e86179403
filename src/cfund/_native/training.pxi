# Losses.

cdef extern from "cfund.h" nogil:
    ctypedef enum cfund_pairwise_kind:
        CFUND_SQUARED_ERROR
        CFUND_LOGISTIC

    ctypedef struct cfund_cross_entropy_spec:
        cfund_dtype dtype
        ptrdiff_t rows, classes

    ctypedef struct cfund_pairwise_loss_spec:
        cfund_dtype dtype
        cfund_pairwise_kind kind
        ptrdiff_t count

    ctypedef struct cfund_ctc_spec:
        cfund_dtype dtype
        ptrdiff_t steps, batch, classes, longest, blank
        int with_gradient

    cfund_status cfund_plan_ctc(const cfund_context *, const cfund_ctc_spec *, cfund_plan **)
    cfund_status cfund_plan_cross_entropy(
        const cfund_context *, const cfund_cross_entropy_spec *, cfund_plan **)
    cfund_status cfund_plan_pairwise_loss(
        const cfund_context *, const cfund_pairwise_loss_spec *, cfund_plan **)


cpdef Kernel plan_cross_entropy(dtype, ptrdiff_t rows, ptrdiff_t classes, int threads=0):
    """Plan the loss. Arrays: scale (one float64), logits, labels, weights?, losses, gradient."""
    cdef cfund_cross_entropy_spec spec = [to_dtype(dtype), rows, classes]
    cdef cfund_plan *plan
    check(cfund_plan_cross_entropy(context_for(threads), &spec, &plan))
    return own(plan, needs_c_order=True)


def cross_entropy(
    cnp.ndarray logits not None, cnp.ndarray labels, cnp.ndarray weights, double scale
):
    """Return each row's loss, and `scale` times their gradient; zeros where a label is no class."""
    if logits.ndim != 2:
        raise ValueError(f"expected logits of shape (rows, classes), got {describe(logits)}")
    cdef void *data[FEW_ARRAYS]
    kernel = plan_cross_entropy(logits.descr, logits.shape[0], logits.shape[1])
    losses = new_array(1, logits.shape, cnp.PyArray_TYPE(logits), False)
    gradient = new_like(logits, False)
    kernel.take(data, 1, (logits, labels, weights, losses, gradient))
    data[0] = &scale
    kernel.launch(data)
    return losses, gradient


cdef bint is_plain(array, int typenum) noexcept:
    return cnp.PyArray_CheckExact(array) and cnp.PyArray_ISBEHAVED_RO(array) and (
        cnp.PyArray_TYPE(array) == typenum
    )


def mean_cross_entropy(logits, labels):
    """Return the loss and its gradient for float rows and their valid labels; for all else None."""
    cdef bint is_single = is_plain(logits, cnp.NPY_FLOAT32)
    if not ((is_single or is_plain(logits, cnp.NPY_FLOAT64)) and is_plain(labels, cnp.NPY_INTP)):
        return None
    cdef cnp.ndarray z = <cnp.ndarray>logits, y = <cnp.ndarray>labels
    if not (z.ndim == 2 and y.ndim == 1 and 0 < z.shape[0] == y.shape[0] and z.shape[1] > 1):
        return None
    cdef Py_ssize_t i, rows = z.shape[0]
    y = dense(y, False)
    for i in range(rows):
        if not 0 <= (<cnp.npy_intp *>cnp.PyArray_DATA(y))[i] < z.shape[1]:
            return None
    losses, gradient = cross_entropy(dense(z, False), y, None, 1.0 / rows)
    cdef void *each = cnp.PyArray_DATA(losses)
    cdef double total = 0
    for i in range(rows):
        total += (<float *>each)[i] if is_single else (<double *>each)[i]
    return total * (1.0 / rows), gradient


cpdef Kernel plan_pairwise_loss(dtype, ptrdiff_t count, bint logistic, int threads=0):
    """Plan the squared error or the logistic loss. The first and last arrays are one float64.

    Arrays: scale, outputs, targets, weights?, positive_weights?, losses?, gradient, sum.
    """
    cdef cfund_pairwise_loss_spec spec = [
        to_dtype(dtype), CFUND_LOGISTIC if logistic else CFUND_SQUARED_ERROR, count
    ]
    cdef cfund_plan *plan
    check(cfund_plan_pairwise_loss(context_for(threads), &spec, &plan))
    return own(plan)


def pairwise_loss(
    bint logistic, cnp.ndarray outputs not None, cnp.ndarray targets, cnp.ndarray weights,
    cnp.ndarray positive_weights, double scale, bint each,
):
    """Return the sum of the losses (or `each` of them), and `scale` times their gradient.

    The results are laid out as the outputs are.
    """
    cdef double total = 0
    cdef void *data[FEW_ARRAYS]
    cdef bint last = is_channels_last(outputs)
    kernel = plan_pairwise_loss(outputs.descr, cnp.PyArray_SIZE(outputs), logistic)
    losses, gradient = new_like(outputs, last) if each else None, new_like(outputs, last)
    arrays = tuple([
        None if array is None else matching(array, outputs, last)
        for array in (outputs, targets, weights, positive_weights)
    ])
    kernel.take(data, 1, arrays + (losses, gradient))
    data[0], data[7] = &scale, &total
    kernel.launch(data)
    return losses if each else total, gradient


def mean_squared_error(outputs, targets):
    """Return the loss and its gradient for float arrays that are alike; for all else None."""
    cdef int typenum = cnp.NPY_FLOAT32 if is_plain(outputs, cnp.NPY_FLOAT32) else cnp.NPY_FLOAT64
    if not (
        is_plain(outputs, typenum)
        and is_plain(targets, typenum)
        and cnp.PyArray_SAMESHAPE(outputs, targets)
        and cnp.PyArray_SIZE(outputs)
    ):
        return None
    cdef double scale = 1.0 / cnp.PyArray_SIZE(outputs)
    total, gradient = pairwise_loss(False, outputs, targets, None, None, scale, False)
    return total * scale, gradient


def plan_ctc(
    dtype, tuple shape not None, ptrdiff_t longest, ptrdiff_t blank, bint with_gradient,
    int threads=0,
):
    """Plan the CTC loss. Arrays: log_probs, labels, steps, counts, losses, and any gradient."""
    steps, batch, classes = shape
    cdef cfund_ctc_spec spec = [
        to_dtype(dtype), steps, batch, classes, longest, blank, with_gradient
    ]
    cdef cfund_plan *plan
    check(cfund_plan_ctc(context_for(threads), &spec, &plan))
    cdef Kernel made = own(plan, needs_c_order=True)
    made.outputs = (((batch,), dtype, False), (shape, dtype, False))[:1 + with_gradient]
    return made
