# One class for every plan of the C library, and the checks that keep its calls safe.

# Less work is over too soon to need Ctrl-C, and looking at the clock would slow it.
cdef double WATCHED_FLOPS = 1e8
# Less work is over before the GIL could change hands.
cdef double BRIEF_CYCLES = 1e4

cdef enum:
    FEW_ARRAYS = 16


cdef int elements_type(cfund_elements elements) noexcept:
    if elements == CFUND_FLOATS:
        return cnp.NPY_FLOAT32
    if elements == CFUND_DOUBLES:
        return cnp.NPY_FLOAT64
    if elements == CFUND_KEYS:
        return cnp.NPY_UINT64
    return cnp.NPY_INTP if elements == CFUND_INTEGERS else cnp.NPY_UINT8


cdef inline bint holds(cnp.ndarray array, int typenum) noexcept:
    cdef int given = cnp.PyArray_TYPE(array)
    return cnp.PyArray_ISBEHAVED_RO(array) and (
        given == typenum
        or cnp.PyTypeNum_ISINTEGER(given) and cnp.PyArray_EquivTypenums(given, typenum)
    )


cdef void *checked_data(given, const cfund_array_info *wanted) except? NULL:
    """Return the memory of an array that has the elements and the span that a plan wants."""
    if given is None and wanted.is_optional:
        return NULL
    cdef int axis, typenum = elements_type(wanted.elements)
    if not (cnp.PyArray_Check(given) and holds(<cnp.ndarray>given, typenum)):
        raise TypeError(
            f"{wanted.name.decode()} must be an aligned array of "
            f"{cnp.PyArray_DescrFromType(typenum)}, got {getattr(given, 'dtype', type(given))}"
        )
    cdef cnp.ndarray array = <cnp.ndarray>given
    cdef ptrdiff_t reach, first = 0, end = cnp.PyArray_ITEMSIZE(array)
    for axis in range(array.ndim):
        if array.shape[axis] == 0:
            first = end = 0
            break
        reach = (array.shape[axis] - 1) * array.strides[axis]
        first, end = first + min(reach, 0), end + max(reach, 0)
    if first != wanted.first_byte or end - first != wanted.bytes:
        raise ValueError(
            f"{wanted.name.decode()} must span {wanted.bytes} bytes from byte {wanted.first_byte}, "
            f"got shape {given.shape} and strides {given.strides}"
        )
    if wanted.is_written and not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError(f"{wanted.name.decode()} must be writable")
    if <uintptr_t>cnp.PyArray_DATA(array) & (wanted.alignment - 1):
        raise ValueError(f"{wanted.name.decode()} must be aligned to {wanted.alignment} bytes")
    return cnp.PyArray_DATA(array)


@cython.final
@cython.no_gc
@cython.freelist(8)
@cython.auto_pickle(False)
cdef class Kernel:
    """A planned kernel, which holds no data. The `plan_` functions make one; threads may share it.

    `outputs` has, for each of the last arrays that a call can make, the arguments of `empty`.
    """

    cdef cfund_plan *plan
    cdef const cfund_plan_info *info
    cdef bint is_watched, needs_c_order
    cdef readonly tuple outputs
    cdef tuple parts  # The kernels that a sequence runs.

    def __dealloc__(self):
        cfund_plan_destroy(self.plan)

    cdef const cfund_plan_info *described(self) except NULL:
        if self.plan == NULL:
            raise TypeError("a Kernel must come from one of the plan_ functions")
        return self.info

    @property
    def name(self):
        """The kernel, and in brackets its algorithm if it has several."""
        kernel = self.described().kernel.decode()
        return f"{kernel} ({self.algorithm})" if self.algorithm else kernel

    @property
    def algorithm(self):
        """The algorithm that the planner chose, or an empty string."""
        return self.described().algorithm.decode()

    @property
    def flops(self):
        """The floating-point operations of the plain formula."""
        return self.described().flops

    @property
    def cycles(self):
        """About how many cycles one core would take; 0 if there is no estimate."""
        return self.described().cycles

    @property
    def workers(self):
        """The most threads that a run uses."""
        return self.described().workers

    @property
    def workspace_bytes(self):
        """The least workspace that a run needs."""
        return self.described().workspace_bytes

    @property
    def packing(self):
        """Equal for kernels that can share the same weights, packed; 0 if it reads none."""
        return self.described().packing

    @property
    def arrays(self):
        """For each array: its name, its span in bytes, and whether it is written, and optional."""
        cdef const cfund_array_info *a = self.described().arrays
        return [
            (a[i].name.decode(), a[i].bytes, a[i].is_written != 0, a[i].is_optional != 0)
            for i in range(self.info.array_count)
        ]

    @property
    def writes(self):
        """Whether each array is written."""
        cdef const cfund_array_info *a = self.described().arrays
        return [a[i].is_written != 0 for i in range(self.info.array_count)]

    def packer(self):
        """Return the kernel that packs this one's weights. Calling it returns them, as bytes."""
        cdef cfund_plan *plan
        check(cfund_plan_packing(self.plan, &plan))
        cdef Kernel kernel = own(plan)
        size = kernel.info.arrays[kernel.info.array_count - 1].bytes
        kernel.outputs = (((size,), np.dtype(np.uint8), False),)
        return kernel

    def run(self, *arrays):
        """Run on all the arrays, outputs included, with None for those left out."""
        self.run_on(arrays)

    def __call__(self, *inputs):
        """Run with new arrays for the `outputs`, and return that one, or a tuple of several."""
        return self.call(inputs)

    cdef call(self, tuple inputs):
        self.described()
        if len(self.outputs) == 1:
            shape, dtype, last = <tuple>self.outputs[0]
            made = empty(shape, dtype, last)
            self.run_on(inputs + (made,))
        else:
            made = tuple([empty(shape, dtype, last) for shape, dtype, last in self.outputs])
            self.run_on(inputs + made)
        return made

    cdef int run_on(self, tuple arrays) except -1:
        cdef int count = self.described().array_count
        if len(arrays) != count:
            raise TypeError(f"{self.name} takes {count} arrays, got {len(arrays)}")
        cdef void *few[FEW_ARRAYS]
        cdef void **data = few
        if count > FEW_ARRAYS:
            data = <void **>PyMem_Malloc(count * sizeof(void *))
            if data == NULL:
                raise MemoryError
        try:
            self.take(data, 0, arrays)
            return self.launch(data)
        finally:
            if data != few:
                PyMem_Free(data)

    cdef int take(self, void **data, int first, tuple arrays) except -1:
        """Check the arrays from number `first` on, and put their addresses in `data`."""
        cdef int i
        cdef PyObject *array  # Borrowed, since counting references takes calls in the stable ABI.
        for i in range(first, first + len(arrays)):
            array = PyTuple_GetItem(arrays, i - first)
            data[i] = checked_data(<object>array, &self.info.arrays[i])
            if self.needs_c_order and data[i] and not has_no_gaps(<cnp.ndarray>array, False):
                raise ValueError(f"{self.info.arrays[i].name.decode()} must be in C order")
        return 0

    cdef int launch(self, void **data) except -1:
        """Run on memory that is known to suit the plan."""
        cdef Block workspace = None
        cdef char *space = NULL
        cdef ptrdiff_t size = 0
        cdef cfund_status status
        cdef cfund_watch watch
        if self.info.workspace_bytes:
            workspace = borrow_workspace(self.info.workspace_bytes)
            space, size = workspace.data, workspace.size
        if 0 < self.info.cycles < BRIEF_CYCLES and not self.is_watched:
            status = cfund_run(self.plan, data, space, size)
        else:
            with nogil:
                if self.is_watched:
                    begin_watch(&watch)
                status = cfund_run(self.plan, data, space, size)
                if self.is_watched:
                    status = end_watch(&watch, status)
        if workspace is not None:
            give_back(workspace)
        return check(status)


cdef Kernel own(cfund_plan *plan, bint needs_c_order=False):
    """Return a kernel that owns `plan`."""
    cdef Kernel kernel = Kernel.__new__(Kernel)
    kernel.plan, kernel.info, kernel.outputs = plan, cfund_plan_describe(plan), ()
    kernel.needs_c_order = needs_c_order
    kernel.is_watched = kernel.info.flops >= WATCHED_FLOPS
    return kernel
