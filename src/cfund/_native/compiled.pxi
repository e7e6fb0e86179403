# The parts of a compiled call that would take longer in Python than a small model does.

from cpython.object cimport PyObject, PyObject_GetItem


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, const cnp.npy_intp *, const cnp.npy_intp *, void *, int, void *)


cdef extern from "cfund/runtime/caches.h":
    ptrdiff_t cfund_detect_l2_bytes()


L2_BYTES = cfund_detect_l2_bytes()


cdef Block as_numbers(list numbers):
    cdef Block block = allocate(len(numbers) * sizeof(cnp.npy_intp))
    for i, number in enumerate(numbers):
        (<cnp.npy_intp *>block.data)[i] = number
    return block


@cython.final
@cython.auto_pickle(False)
cdef class Views:
    """Makes arrays that lie within another. Each is given as (offset, shape, dtype, strides)."""

    cdef list dtypes
    cdef Block numbers  # For each: its offset, its number of axes, its shape and its strides.
    cdef ptrdiff_t first, end

    def __cinit__(self, parts):
        cdef list numbers = []
        self.dtypes = []
        for offset, shape, dtype, strides in parts:
            number_type(dtype := np.dtype(dtype))
            first, end = span_of(shape, dtype.itemsize, strides)
            if end > first:
                self.first, self.end = min(self.first, offset + first), max(self.end, offset + end)
            numbers += [offset if end > first else 0, len(shape), *shape, *strides]
            self.dtypes.append(dtype)
        self.numbers = as_numbers(numbers)

    def __call__(self, cnp.ndarray whole not None):
        """Return the list of the views of `whole`. They are writable if it is."""
        number_type(whole.descr)
        cdef ptrdiff_t reach, first = 0, end = cnp.PyArray_NBYTES(whole) and whole.itemsize
        for axis in range(whole.ndim if end else 0):
            reach = (whole.shape[axis] - 1) * whole.strides[axis]
            first, end = first + min(reach, 0), end + max(reach, 0)
        if self.first < first or self.end > end:
            raise ValueError("the views reach outside the array")
        cdef const cnp.npy_intp *at = <cnp.npy_intp *>self.numbers.data
        cdef int flags = cnp.NPY_ARRAY_WRITEABLE if cnp.PyArray_ISWRITEABLE(whole) else 0
        cdef list made = []
        for dtype in self.dtypes:
            Py_INCREF(dtype)  # The call takes this reference, as the next does that to `whole`.
            array = PyArray_NewFromDescr(
                cnp.ndarray, <cnp.dtype>dtype, at[1], at + 2, at + 2 + at[1],
                cnp.PyArray_BYTES(whole) + at[0], flags, NULL,
            )
            Py_INCREF(whole)
            cnp.PyArray_SetBaseObject(array, whole)
            made.append(array)
            at += 2 + 2 * at[1]
        return made


@cython.final
@cython.auto_pickle(False)
cdef class Runner:
    """Runs stages on a table of arrays, whose entries from `first_made` on have these `forms`.

    A form is a shape and a dtype, or None. A stage is a function of the table, or a kernel and the
    entries that are its arrays.
    """

    cdef tuple stages, forms
    cdef Py_ssize_t first_made

    def __cinit__(self, stages, forms, Py_ssize_t first_made):
        self.stages, self.forms, self.first_made = tuple(stages), tuple(forms), first_made

    cpdef list run(self, list table):
        """Make the arrays that `table` lacks at its end, run, and return it."""
        for i in range(len(table) - self.first_made, len(self.forms)):
            form = self.forms[i]
            table.append(None if form is None else empty(form[0], form[1], False))
        for stage in self.stages:
            if type(stage) is tuple:
                kernel, entries = <tuple>stage
                (<Kernel?>kernel).run_on(tuple([table[<Py_ssize_t>i] for i in <list?>entries]))
            else:
                stage(table)
        return table


@cython.final
@cython.auto_pickle(False)
cdef class Guard:
    """Watches `items`, each (container, key, item), and `sizes`, each (container, length).

    It also asks its `tests`, which are functions.
    """

    cdef list objects, sized, tests
    cdef Block pointers, lengths  # To the objects; of the containers that are `sized`.

    def __cinit__(self, items, sizes=(), tests=()):
        self.objects = [x for container, key, item in items for x in (container, key, item)]
        self.pointers = as_numbers([id(x) for x in self.objects])
        pairs = list(sizes)
        self.sized, self.tests = [container for container, _ in pairs], list(tests)
        self.lengths = as_numbers([length for _, length in pairs])

    cpdef bint holds(self) except -1:
        """Tell whether all is as it was."""
        cdef PyObject **at = <PyObject **>self.pointers.data
        cdef Py_ssize_t i
        try:
            for i in range(0, len(self.objects), 3):
                if PyObject_GetItem(<object>at[i], <object>at[i + 1]) is not <object>at[i + 2]:
                    return False
        except LookupError:
            return False
        for i in range(len(self.sized)):
            if len(self.sized[i]) != (<cnp.npy_intp *>self.lengths.data)[i]:
                return False
        for test in self.tests:
            if not test():
                return False
        return True


@cython.final
@cython.auto_pickle(False)
cdef class Shortcut:
    """Repeats a run of one kernel on arrays like its `examples`, for as long as `guard` holds.

    The table starts with the arguments and then `bound`, which are checked only now. `finish`
    makes the result of the list of new arrays; without that, the result is the first of them.
    `chosen` has the place and the bytes of each argument whose values must be the same too.
    """

    cdef Kernel kernel
    cdef Guard guard
    cdef list dtypes, bound
    cdef tuple forms, chosen
    cdef Block layouts  # For each argument: its number of axes, its shape and its strides.
    cdef Block entries  # For each array of the kernel, its place in the table.
    cdef Block addresses  # And its memory, if it is bound.
    cdef object finish
    cdef int threads

    def __cinit__(
        self, Runner runner not None, examples, bound, Guard guard not None, finish, chosen=()
    ):
        ((kernel, entries),) = runner.stages
        self.chosen = tuple(chosen)
        arrays = [<cnp.ndarray?>x for x in examples]
        self.kernel, self.bound, self.forms = <Kernel?>kernel, list(bound), runner.forms
        self.guard, self.finish, self.threads = guard, finish, cfund_get_num_threads(the_context)
        self.dtypes = [x.dtype for x in arrays]
        self.layouts = as_numbers([n for x in arrays for n in (x.ndim, *x.shape, *x.strides)])
        self.entries, self.addresses = as_numbers(entries), as_numbers([0] * len(entries))
        if len(entries) != self.kernel.described().array_count:
            raise ValueError("the stage must have an entry for each array of its kernel")
        for i, entry in enumerate(entries):
            if 0 <= entry - len(arrays) < len(self.bound):
                array = self.bound[entry - len(arrays)]
                (<void **>self.addresses.data)[i] = checked_data(array, &self.kernel.info.arrays[i])

    cdef bint takes(self, tuple arguments) except -1:
        if len(arguments) != len(self.dtypes) or cfund_get_num_threads(the_context) != self.threads:
            return False
        cdef const cnp.npy_intp *at = <cnp.npy_intp *>self.layouts.data
        cdef cnp.ndarray x
        cdef Py_ssize_t i, axis
        for i in range(len(arguments)):
            given = arguments[i]
            if not cnp.PyArray_CheckExact(given):
                return False
            x = <cnp.ndarray>given
            if x.ndim != at[0] or x.descr is not self.dtypes[i] or not cnp.PyArray_ISBEHAVED_RO(x):
                return False
            for axis in range(x.ndim):
                if x.shape[axis] != at[1 + axis] or x.strides[axis] != at[1 + x.ndim + axis]:
                    return False
            at += 1 + 2 * x.ndim
        for place, values in self.chosen:
            if arguments[place].tobytes() != values:
                return False
        return self.guard.holds()

    def run(self, tuple arguments not None):
        """Return the result, or NotImplemented if this is no such call or a kernel refuses it."""
        if not self.takes(arguments):
            return NotImplemented
        cdef list made = [empty(shape, dtype, False) for shape, dtype in self.forms]
        cdef Py_ssize_t i, entry, given = len(arguments), first_made = given + len(self.bound)
        cdef void **data = <void **>PyMem_Malloc(self.addresses.size + 1)
        if data == NULL:
            raise MemoryError
        memcpy(data, self.addresses.data, self.addresses.size)
        try:
            for i in range(self.kernel.info.array_count):
                entry = (<cnp.npy_intp *>self.entries.data)[i]
                if not given <= entry < first_made:
                    array = arguments[entry] if entry < given else made[entry - first_made]
                    data[i] = checked_data(array, &self.kernel.info.arrays[i])
            self.kernel.launch(data)
        except ValueError:
            return NotImplemented
        finally:
            PyMem_Free(data)
        return made[0] if self.finish is None else self.finish(made)
