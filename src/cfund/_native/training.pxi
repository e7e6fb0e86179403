# Optimizer steps, gradient norms and losses. Every array is in C order.

cdef extern from "cfund.h" nogil:
    ctypedef enum cfund_pairwise_kind:
        CFUND_SQUARED_ERROR
        CFUND_LOGISTIC

    ctypedef struct cfund_step_spec:
        cfund_dtype dtype
        ptrdiff_t count
        int nesterov

    ctypedef struct cfund_sgd_settings:
        double lr, weight_decay, momentum, dampening

    ctypedef struct cfund_adam_settings:
        double lr, weight_decay, decoupled_decay, beta1, beta2, eps, step

    ctypedef struct cfund_cross_entropy_spec:
        cfund_dtype dtype
        ptrdiff_t rows, classes

    ctypedef struct cfund_pairwise_loss_spec:
        cfund_dtype dtype
        cfund_pairwise_kind kind
        ptrdiff_t count

    cfund_status cfund_plan_sgd(
        const cfund_context *, const cfund_step_spec *, cfund_plan **)
    cfund_status cfund_plan_adam(
        const cfund_context *, const cfund_step_spec *, cfund_plan **)
    cfund_status cfund_plan_sum_of_squares(
        const cfund_context *, const cfund_flat_spec *, cfund_plan **)
    cfund_status cfund_plan_cross_entropy(
        const cfund_context *, const cfund_cross_entropy_spec *, cfund_plan **)
    cfund_status cfund_plan_pairwise_loss(
        const cfund_context *, const cfund_pairwise_loss_spec *, cfund_plan **)


# ---- Optimizers ----

cdef Kernel own_step(cfund_plan *plan):
    cdef Kernel made = own(plan, needs_c_order=True)
    made.is_watched = False  # It changes its averages in place, so it must finish.
    return made


cpdef Kernel plan_sgd(dtype, ptrdiff_t count, bint nesterov, int threads=0):
    """Plan a step. Arrays: settings (4 float64), weights, gradient, b?, updated, overflowed."""
    cdef cfund_step_spec spec = [to_dtype(dtype), count, nesterov]
    cdef cfund_plan *plan
    check(cfund_plan_sgd(context_for(threads), &spec, &plan))
    return own_step(plan)


cpdef Kernel plan_adam(dtype, ptrdiff_t count, int threads=0):
    """Plan a step. Arrays: as for SGD, with 7 settings, and m, v, largest_v? in place of b."""
    cdef cfund_step_spec spec = [to_dtype(dtype), count, False]
    cdef cfund_plan *plan
    check(cfund_plan_adam(context_for(threads), &spec, &plan))
    return own_step(plan)


cdef take_step(Kernel kernel, void *settings, tuple arrays):
    """Return the new value of the first of the arrays, or None if it overflows."""
    cdef void *data[FEW_ARRAYS]
    cdef ptrdiff_t overflowed = 0
    updated = new_like(arrays[0], False)
    kernel.take(data, 1, arrays + (updated,))
    data[0], data[kernel.info.array_count - 1] = settings, &overflowed
    kernel.launch(data)
    return None if overflowed else updated


def sgd_step(
    cnp.ndarray weights not None, cnp.ndarray gradient, cnp.ndarray b, double lr,
    double weight_decay, double momentum, double dampening, bint nesterov,
):
    """Return the new weights, or None if they overflow. Updates `b`, unless that is None."""
    cdef cfund_sgd_settings settings = [lr, weight_decay, momentum, dampening]
    kernel = plan_sgd(weights.descr, cnp.PyArray_SIZE(weights), nesterov)
    return take_step(kernel, &settings, (weights, gradient, b))


def adam_step(
    cnp.ndarray weights not None, cnp.ndarray gradient, cnp.ndarray m, cnp.ndarray v,
    cnp.ndarray largest_v, double lr, double weight_decay, double decoupled_decay, double beta1,
    double beta2, double eps, ptrdiff_t step,
):
    """Return the new weights, or None if they overflow. Updates `m`, `v` and any `largest_v`."""
    cdef cfund_adam_settings settings = [lr, weight_decay, decoupled_decay, beta1, beta2, eps, step]
    kernel = plan_adam(weights.descr, cnp.PyArray_SIZE(weights))
    return take_step(kernel, &settings, (weights, gradient, m, v, largest_v))


cpdef Kernel plan_sum_of_squares(dtype, ptrdiff_t count, int threads=0):
    """Plan a sum of squares, each taken in `dtype`. Arrays: x, sum (one float64)."""
    cdef cfund_flat_spec spec = [to_dtype(dtype), count]
    cdef cfund_plan *plan
    check(cfund_plan_sum_of_squares(context_for(threads), &spec, &plan))
    return own(plan, needs_c_order=True)


def sum_of_squares(cnp.ndarray x not None):
    """Return the sum of the squares of `x`, each taken in its dtype."""
    cdef double total = 0
    cdef void *data[2]
    kernel = plan_sum_of_squares(x.descr, cnp.PyArray_SIZE(x))
    kernel.take(data, 0, (x,))
    data[1] = &total
    kernel.launch(data)
    return total


# ---- Losses ----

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


cpdef Kernel plan_pairwise_loss(dtype, ptrdiff_t count, bint logistic, int threads=0):
    """Plan the squared error or the logistic loss. The first and last arrays are one float64.

    Arrays: scale, outputs, targets, weights?, positive_weights?, losses?, gradient, sum.
    """
    cdef cfund_pairwise_loss_spec spec = [
        to_dtype(dtype), CFUND_LOGISTIC if logistic else CFUND_SQUARED_ERROR, count
    ]
    cdef cfund_plan *plan
    check(cfund_plan_pairwise_loss(context_for(threads), &spec, &plan))
    return own(plan, needs_c_order=True)


def pairwise_loss(
    bint logistic, cnp.ndarray outputs not None, cnp.ndarray targets, cnp.ndarray weights,
    cnp.ndarray positive_weights, double scale, bint each,
):
    """Return the sum of the losses (or `each` of them), and `scale` times their gradient."""
    cdef double total = 0
    cdef void *data[FEW_ARRAYS]
    kernel = plan_pairwise_loss(outputs.descr, cnp.PyArray_SIZE(outputs), logistic)
    losses, gradient = new_like(outputs, False) if each else None, new_like(outputs, False)
    kernel.take(data, 1, (outputs, targets, weights, positive_weights, losses, gradient))
    data[0], data[7] = &scale, &total
    kernel.launch(data)
    return losses if each else total, gradient
