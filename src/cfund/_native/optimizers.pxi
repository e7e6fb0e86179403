# Optimizer steps and gradient norms, each over a list of arrays in C order.

cdef extern from "cfund.h" nogil:
    ctypedef struct cfund_arrays_spec:
        cfund_dtype dtype
        int count
        const ptrdiff_t *sizes
        int averages

    cfund_status cfund_plan_sgd(const cfund_context *, const cfund_arrays_spec *, cfund_plan **)
    cfund_status cfund_plan_adam(const cfund_context *, const cfund_arrays_spec *, cfund_plan **)
    cfund_status cfund_plan_sum_of_squares(
        const cfund_context *, const cfund_arrays_spec *, cfund_plan **)

ctypedef cfund_status (*arrays_planner)(
    const cfund_context *, const cfund_arrays_spec *, cfund_plan **) noexcept nogil


cdef double run_on_lists(
    arrays_planner planner, Py_ssize_t count, int averages, tuple settings, tuple arrays
) except? -1:
    """Run a kernel on lists of `count` arrays, given end to end, and return its sum of squares."""
    cdef Block memory = allocate((count + len(settings) + len(arrays) + 2) * sizeof(double))
    cdef double *numbers = <double *>memory.data
    cdef ptrdiff_t *sizes = <ptrdiff_t *>(numbers + len(settings))
    cdef void **data = <void **>(sizes + count)
    cdef Py_ssize_t i, first = 2 if settings else 1
    for i in range(len(settings)):
        numbers[i] = settings[i]
    for i in range(count):
        sizes[i] = cnp.PyArray_SIZE(as_ndarray(arrays[i]))
    cdef cfund_arrays_spec spec = [dtype_of(as_ndarray(arrays[0])), count, sizes, averages]
    cdef cfund_plan *plan
    check(planner(the_context, &spec, &plan))
    cdef Kernel kernel = own(plan, needs_c_order=True)
    kernel.is_watched = False  # A step changes its averages in place, so it must finish.
    if kernel.info.array_count != first + len(arrays) or (
        settings and kernel.info.arrays[1].bytes != len(settings) * sizeof(double)
    ):
        raise ValueError(f"the settings or the arrays are not those of {kernel.name}")
    cdef double squares = 0
    data[0], data[1] = &squares, numbers
    kernel.take(data, first, arrays)
    kernel.launch(data)
    return squares


cdef inline cnp.ndarray as_ndarray(array):
    if not cnp.PyArray_Check(array):
        raise TypeError(f"expected an array, got {type(array).__name__}")
    return <cnp.ndarray>array


def take_step(bint is_adam, tuple settings not None, weights, gradients, averages):
    """Return the new weights, sealed, and the sum of their squares. The averages change in place.

    The arrays have one dtype. `averages` has the first of each weight, then the second, and so on.
    public/training.h lists the settings.
    """
    cdef tuple old = tuple(weights)
    if not (old and settings):
        raise ValueError("a step needs weights and settings")
    cdef tuple updated = tuple([new_like(as_ndarray(array), False) for array in old])
    squares = run_on_lists(
        cfund_plan_adam if is_adam else cfund_plan_sgd, len(old), len(averages) // len(old),
        settings, old + tuple(gradients) + updated + tuple(averages),
    )
    for array in updated:
        seal(array)
    return updated, squares


def sum_of_squares(arrays):
    """Return the sum of the squares in all the arrays, each taken in its dtype."""
    cdef list singles = [], others = []
    for array in arrays:
        is_single = cnp.PyArray_TYPE(as_ndarray(array)) == cnp.NPY_FLOAT32
        (singles if is_single else others).append(array)
    cdef double total = 0
    for alike in (singles, others):
        if alike:
            total += run_on_lists(cfund_plan_sum_of_squares, len(alike), 0, (), tuple(alike))
    return total


def picked_like(dict mapping not None, list keys not None, tuple models not None):
    """Return the arrays under the keys, if each is in C order and like its model; or else None."""
    cdef list found = [mapping.get(key) for key in keys]
    cdef cnp.ndarray model
    for i in range(len(found)):
        array, model = found[i], as_ndarray(models[i])
        if not (
            cnp.PyArray_CheckExact(array)
            and cnp.PyArray_ISCARRAY_RO(array)
            and cnp.PyArray_TYPE(array) == cnp.PyArray_TYPE(model)
            and cnp.PyArray_SAMESHAPE(array, model)
        ):
            return None
    return found
