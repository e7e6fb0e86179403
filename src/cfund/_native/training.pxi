# Optimizer steps, gradient norms and losses. Every array is C-ordered.


cdef void *flat(cnp.ndarray array, cfund_dtype dtype, Py_ssize_t count) except NULL:
    """Return the memory of an array of `count` elements."""
    if dtype_of(array) != dtype:
        raise TypeError(f"the arrays must have one dtype, but one is {array.dtype}")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) or cnp.PyArray_SIZE(array) != count:
        raise ValueError(f"expected a C-ordered array of {count} elements")
    return cnp.PyArray_DATA(array)


cdef void *optional(cnp.ndarray array, cfund_dtype dtype, Py_ssize_t count) except? NULL:
    return NULL if array is None else flat(array, dtype, count)


cdef cnp.ndarray new_in_c_order(cnp.ndarray array):
    return new_array(array.ndim, array.shape, cnp.PyArray_TYPE(array), False)


cdef void *average(cnp.ndarray array, cfund_dtype dtype, Py_ssize_t count) except? NULL:
    """Return the memory of a running average, which a step changes; NULL for None."""
    if array is not None and not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError("a running average must be writable")
    return optional(array, dtype, count)


cdef cnp.ndarray prepare_update(cfund_update *update, cnp.ndarray weights, cnp.ndarray gradient):
    """Fill in `update`, and return the array for the new weights."""
    cdef cfund_dtype dtype = dtype_of(weights)
    update.count = cnp.PyArray_SIZE(weights)
    update.weights = flat(weights, dtype, update.count)
    update.gradient = flat(gradient, dtype, update.count)
    cdef cnp.ndarray updated = new_in_c_order(weights)
    update.updated = cnp.PyArray_DATA(updated)
    return updated


def sgd_step(
    cnp.ndarray weights, cnp.ndarray gradient, cnp.ndarray b, double lr, double weight_decay,
    double momentum, double dampening, bint nesterov,
):
    """Return the new weights, or None if they overflow. Updates `b`, unless that is None."""
    cdef cfund_sgd options = cfund_sgd(lr, weight_decay, momentum, dampening, nesterov)
    cdef cfund_update update
    updated = prepare_update(&update, weights, gradient)
    cdef cfund_dtype dtype = dtype_of(weights)
    cdef void *b_data = average(b, dtype, update.count)
    with nogil:
        status = cfund_sgd_step(context(), dtype, &options, &update, b_data)
    check(status)
    return None if update.overflowed else updated


def adam_step(
    cnp.ndarray weights, cnp.ndarray gradient, cnp.ndarray m, cnp.ndarray v, cnp.ndarray largest_v,
    double lr, double weight_decay, double decoupled_decay, double beta1, double beta2, double eps,
    ptrdiff_t step,
):
    """Return the new weights, or None if they overflow. Updates `m`, `v` and any `largest_v`."""
    cdef cfund_adam options = cfund_adam(lr, weight_decay, decoupled_decay, beta1, beta2, eps, step)
    cdef cfund_update update
    updated = prepare_update(&update, weights, gradient)
    cdef cfund_dtype dtype = dtype_of(weights)
    cdef void *m_data = average(m, dtype, update.count)
    cdef void *v_data = average(v, dtype, update.count)
    cdef void *largest = average(largest_v, dtype, update.count)
    with nogil:
        status = cfund_adam_step(context(), dtype, &options, &update, m_data, v_data, largest)
    check(status)
    return None if update.overflowed else updated


def sum_of_squares(cnp.ndarray x):
    """Return the sum of the squares of `x`, each taken in its dtype."""
    cdef cfund_dtype dtype = dtype_of(x)
    cdef ptrdiff_t count = cnp.PyArray_SIZE(x)
    cdef const void *data = flat(x, dtype, count)
    cdef double total = 0
    with nogil:
        status = cfund_sum_of_squares(context(), dtype, count, data, &total)
    check(status)
    return total


def cross_entropy(
    cnp.ndarray logits, cnp.ndarray labels not None, cnp.ndarray weights, double scale
):
    """Return each row's loss, and `scale` times their gradient; zeros where a label is no class."""
    cdef cfund_dtype dtype = dtype_of(logits)
    if not (
        cnp.PyArray_ISCARRAY_RO(labels)
        and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(labels), cnp.NPY_INTP)
    ):
        raise TypeError("labels must be a C-ordered, aligned array of intp")
    if logits.ndim != 2 or logits.shape[0] != cnp.PyArray_SIZE(labels):
        raise ValueError("expected logits of shape (rows, classes), and a label for each row")
    cdef cnp.ndarray losses = new_array(1, logits.shape, cnp.PyArray_TYPE(logits), False)
    cdef cnp.ndarray gradient = new_in_c_order(logits)
    cdef cfund_labelled_logits batch
    batch.rows, batch.classes, batch.scale = logits.shape[0], logits.shape[1], scale
    batch.logits = flat(logits, dtype, cnp.PyArray_SIZE(logits))
    batch.labels = <const ptrdiff_t *>cnp.PyArray_DATA(labels)
    batch.weights = optional(weights, dtype, batch.classes)
    batch.losses, batch.gradient = cnp.PyArray_DATA(losses), cnp.PyArray_DATA(gradient)
    with nogil:
        status = cfund_cross_entropy(context(), dtype, &batch)
    check(status)
    return losses, gradient


def pairwise_loss(
    bint logistic, cnp.ndarray outputs, cnp.ndarray targets, cnp.ndarray weights,
    cnp.ndarray positive_weights, double scale, bint each,
):
    """Return the sum of the losses (or `each` of them), and `scale` times their gradient."""
    cdef cfund_dtype dtype = dtype_of(outputs)
    cdef cfund_pairs pairs
    pairs.kind = CFUND_LOGISTIC if logistic else CFUND_SQUARED_ERROR
    pairs.count, pairs.scale = cnp.PyArray_SIZE(outputs), scale
    pairs.outputs = flat(outputs, dtype, pairs.count)
    pairs.targets = flat(targets, dtype, pairs.count)
    pairs.weights = optional(weights, dtype, pairs.count)
    pairs.positive_weights = optional(positive_weights, dtype, pairs.count)
    losses, gradient = new_in_c_order(outputs) if each else None, new_in_c_order(outputs)
    pairs.losses = optional(losses, dtype, pairs.count)
    pairs.gradient = cnp.PyArray_DATA(gradient)
    cdef double total = 0
    with nogil:
        status = cfund_pairwise_loss(context(), dtype, &pairs, &total)
    check(status)
    return losses if each else total, gradient
