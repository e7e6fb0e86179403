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


cdef Kernel plan_for_lists(arrays_planner planner, tuple arrays, int averages):
    """Plan a kernel for lists of arrays that are like these."""
    cdef Block memory = as_numbers([cnp.PyArray_SIZE(as_ndarray(array)) for array in arrays])
    cdef cfund_arrays_spec spec = [
        dtype_of(as_ndarray(arrays[0])), len(arrays), <ptrdiff_t *>memory.data, averages
    ]
    cdef cfund_plan *plan
    check(planner(the_context, &spec, &plan))
    cdef Kernel kernel = own(plan, needs_c_order=True)
    kernel.is_watched = False  # A step changes its averages in place, so it must finish.
    return kernel


cdef double sum_squares(Kernel kernel, tuple arrays) except? -1:
    if kernel.info.array_count != 1 + len(arrays):
        raise ValueError(f"expected {kernel.info.array_count - 1} arrays, got {len(arrays)}")
    cdef Block memory = allocate(kernel.info.array_count * sizeof(void *))
    cdef void **data = <void **>memory.data
    cdef double squares = 0
    data[0] = &squares
    kernel.take(data, 1, arrays)
    kernel.launch(data)
    return squares


cdef inline cnp.ndarray as_ndarray(array):
    if not cnp.PyArray_Check(array):
        raise TypeError(f"expected an array, got {type(array).__name__}")
    return <cnp.ndarray>array


@cython.final
@cython.auto_pickle(False)
cdef class Stepper:
    """Takes steps for arrays like `weights`, which have one dtype, and changes `averages` in place.

    That has the first average of each weight, then the second, and so on.
    """

    cdef Kernel step_kernel, squares_kernel
    cdef tuple averages
    cdef Block addresses  # For each array of a step. Only those of the averages are set.
    cdef Py_ssize_t count

    def __cinit__(self, bint is_adam, weights, averages):
        cdef tuple models = tuple(weights)
        self.averages, self.count = tuple(averages), len(models)
        if not models or len(self.averages) % self.count:
            raise ValueError("a step needs weights, and equally many averages for each")
        self.squares_kernel = plan_for_lists(cfund_plan_sum_of_squares, models, 0)
        self.step_kernel = plan_for_lists(
            cfund_plan_adam if is_adam else cfund_plan_sgd, models, len(self.averages) // self.count
        )
        self.addresses = allocate(self.step_kernel.info.array_count * sizeof(void *))
        self.step_kernel.take(<void **>self.addresses.data, 2 + 3 * self.count, self.averages)

    def sum_of_squares(self, arrays):
        """Return that of arrays like the weights."""
        return sum_squares(self.squares_kernel, tuple(arrays))

    def step(self, tuple settings not None, weights, gradients):
        """Return the new weights, sealed, and the sum of their squares.

        public/training.h lists the settings.
        """
        cdef Kernel kernel = self.step_kernel
        cdef tuple old = tuple(weights), given = tuple(gradients)
        if not len(old) == len(given) == self.count or (
            kernel.info.arrays[1].bytes != len(settings) * sizeof(double)
        ):
            raise ValueError(f"the settings or the arrays are not those of {kernel.name}")
        cdef Block memory = allocate(len(settings) * sizeof(double) + self.addresses.size), block
        cdef double *numbers = <double *>memory.data
        cdef void **data = <void **>(numbers + len(settings))
        cdef double squares = 0
        cdef Py_ssize_t i
        for i in range(len(settings)):
            numbers[i] = settings[i]
        memcpy(data, self.addresses.data, self.addresses.size)
        data[0], data[1] = &squares, numbers
        kernel.take(data, 2, old)
        kernel.take(data, 2 + self.count, given)
        cdef list updated = []
        cdef cnp.ndarray array
        for i in range(self.count):
            array, block = <cnp.ndarray>old[i], allocate(kernel.info.arrays[2 + i].bytes)
            data[2 + 2 * self.count + i], block.sealed = block.data, True
            updated.append(view(block, array.ndim, array.shape, NULL, cnp.PyArray_TYPE(array)))
        kernel.launch(data)
        return updated, squares


def sum_of_squares(arrays):
    """Return the sum of the squares in all the arrays, each taken in its dtype."""
    cdef list singles = [], others = []
    for array in arrays:
        is_single = cnp.PyArray_TYPE(as_ndarray(array)) == cnp.NPY_FLOAT32
        (singles if is_single else others).append(array)
    cdef double total = 0
    for alike in (tuple(singles), tuple(others)):
        if alike:
            total += sum_squares(plan_for_lists(cfund_plan_sum_of_squares, alike, 0), alike)
    return total


def picked_like(dict mapping not None, list keys not None, list models not None):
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
