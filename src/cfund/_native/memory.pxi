# The memory that kernels write to.
#
# The first touch of a fresh page costs more than most kernels spend on it, and malloc hands large
# blocks back to the system. So large blocks wait in `spare` for the next call. The GIL guards it.
#
# Much memory waits only during a *burst* of large calls. That ends when the calls pause, or when
# the garbage collector makes a full pass, so that other code can have the memory.

cdef Py_ssize_t SMALLEST_SPARE = 1 << 16
cdef Py_ssize_t IDLE_SPARE_BYTES = 1 << 24, BURST_SPARE_BYTES = 1 << 29
cdef Py_ssize_t MOST_SPARE_BLOCKS = 256, MOST_WORKSPACE_BYTES = 1 << 26
cdef double PAUSE_SECONDS = 1

cdef list spare = []  # arrays of bytes, the longest unused first
cdef Py_ssize_t spare_bytes = 0, live_bytes = 0, peak_bytes = 0
cdef bint in_burst = False, was_used = False
cdef Block kept_workspace = None  # Calls take turns with it, so it stays in cache.


cdef inline Py_ssize_t length(memory) noexcept:
    return cnp.PyArray_DIM(<cnp.ndarray>memory, 0)


cdef drop_spares(Py_ssize_t keep_bytes):
    global spare_bytes
    while spare and (spare_bytes > keep_bytes or len(spare) > MOST_SPARE_BLOCKS):
        spare_bytes -= length(spare.pop(0))


cdef release_memory():
    global kept_workspace
    if kept_workspace is not None and kept_workspace.size > IDLE_SPARE_BYTES:
        kept_workspace = None
    drop_spares(IDLE_SPARE_BYTES)


def _release_after_collection(phase, info):
    if phase == "stop" and info["generation"] == 2:
        release_memory()


cdef begin_burst():
    global in_burst
    in_burst = True
    gc.callbacks.append(_release_after_collection)
    try:
        _thread.start_new_thread(_end_burst_at_pause, ())
    except RuntimeError:  # There is no room for a thread, or Python is exiting.
        end_burst()


def _end_burst_at_pause():
    global was_used
    while was_used:
        was_used = False
        time.sleep(PAUSE_SECONDS)
    end_burst()


cdef end_burst():
    global in_burst
    in_burst = False
    if _release_after_collection in gc.callbacks:
        gc.callbacks.remove(_release_after_collection)
    release_memory()


def _after_fork():
    global main_thread
    main_thread = PyThread_get_thread_ident()
    end_burst()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cython.final
@cython.no_gc
@cython.auto_pickle(False)
cdef class Block:
    """Aligned memory. It exports no buffer, so NumPy will not make a sealed array writable."""

    cdef char *data
    cdef Py_ssize_t size
    cdef object memory  # an array; or None, for a small block from the heap
    cdef char *heap
    cdef bint sealed

    def __dealloc__(self):
        global spare_bytes, live_bytes
        cdef Py_ssize_t room = BURST_SPARE_BYTES if in_burst else IDLE_SPARE_BYTES
        PyMem_Free(self.heap)
        if self.size >= SMALLEST_SPARE and spare is not None:
            live_bytes -= length(self.memory)
            if length(self.memory) <= room:
                spare_bytes += length(self.memory)
                spare.append(self.memory)
                drop_spares(room)


cdef take_spare(cnp.npy_intp size, Py_ssize_t most_waste):
    """Return the latest spare that fits, or else fresh memory."""
    global spare_bytes, live_bytes, peak_bytes, was_used
    cdef Py_ssize_t i
    was_used = True
    if not in_burst and live_bytes + spare_bytes + size > IDLE_SPARE_BYTES:
        begin_burst()
    for i in range(len(spare) - 1, -1, -1):
        if 0 <= length(spare[i]) - size <= most_waste:
            memory = spare.pop(i)
            spare_bytes -= length(memory)
            break
    else:
        # Spares may take the process only so far past what it has needed at one time.
        drop_spares(max(peak_bytes + peak_bytes // 4 - live_bytes - size, IDLE_SPARE_BYTES))
        try:
            memory = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
        except MemoryError:
            drop_spares(0)
            memory = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
    live_bytes += length(memory)
    peak_bytes = max(peak_bytes, live_bytes)
    return memory


cdef Block allocate(Py_ssize_t size, bint is_brief=False):
    """Return a block that wastes at most an eighth, unless it serves just one call."""
    if not 0 <= size <= PY_SSIZE_T_MAX // 2:
        check(CFUND_TOO_LARGE)
    cdef cnp.npy_intp padded = size + CFUND_ALIGNMENT
    cdef Block block = Block.__new__(Block)
    if size >= SMALLEST_SPARE:
        block.memory = take_spare(padded, BURST_SPARE_BYTES if is_brief else padded // 8)
        block.data = cnp.PyArray_BYTES(<cnp.ndarray>block.memory)
    else:
        block.data = block.heap = <char *>PyMem_Malloc(padded)
        if block.heap == NULL:
            raise MemoryError
    block.size = size
    block.data += -<uintptr_t>block.data % CFUND_ALIGNMENT
    return block


cdef Block borrow_workspace(Py_ssize_t size):
    """Return at least `size` bytes, to `give_back` after one call."""
    global kept_workspace
    cdef Block workspace = kept_workspace
    if size > MOST_WORKSPACE_BYTES:
        return allocate(size, True)
    kept_workspace = None
    if workspace is not None and workspace.size >= size:
        return workspace
    return allocate(min(2 * size, MOST_WORKSPACE_BYTES))


cdef void give_back(Block workspace) noexcept:
    global kept_workspace
    if workspace.size <= (MOST_WORKSPACE_BYTES if in_burst else IDLE_SPARE_BYTES):
        kept_workspace = workspace


cdef cnp.ndarray view(
    Block block, int ndim, const cnp.npy_intp *shape, const cnp.npy_intp *strides, int typenum
):
    cdef cnp.ndarray array = cnp.PyArray_New(
        cnp.ndarray, ndim, <cnp.npy_intp *>shape, typenum, <cnp.npy_intp *>strides, block.data, 0,
        0 if block.sealed else cnp.NPY_ARRAY_WRITEABLE, None,
    )
    Py_INCREF(block)
    cnp.PyArray_SetBaseObject(array, block)
    return array


cdef Py_ssize_t lay_out(
    cnp.npy_intp *strides, int ndim, const cnp.npy_intp *shape, Py_ssize_t size, bint channels_last
) except -1:
    """Find the strides of an array without gaps, from its items' `size`, and return its bytes."""
    cdef int i, axis
    cdef bint is_empty = False
    for i in range(ndim - 1, -1, -1):
        axis = i if not channels_last or i == 0 else 1 if i == ndim - 1 else i + 1
        strides[axis] = size
        if shape[axis] < 0:
            raise ValueError(f"an axis cannot have length {shape[axis]}")
        if shape[axis] == 0:
            is_empty = True
        elif <double>size * shape[axis] > PY_SSIZE_T_MAX // 4:
            check(CFUND_TOO_LARGE)
        else:
            size *= shape[axis]
    return 0 if is_empty else size


cdef cnp.ndarray new_array(int ndim, const cnp.npy_intp *shape, int typenum, bint channels_last):
    """Return an unfilled array of numbers; with `channels_last`, axis 1 varies fastest."""
    cdef cnp.npy_intp strides[cnp.NPY_MAXDIMS]
    cdef Py_ssize_t item = cnp.PyArray_DescrFromType(typenum).itemsize
    cdef Block block = allocate(lay_out(strides, ndim, shape, item, channels_last))
    return view(block, ndim, shape, strides, typenum)


cdef int to_sizes(cnp.npy_intp *sizes, tuple shape) except -1:
    """Fill in up to NPY_MAXDIMS sizes, and return their number."""
    cdef Py_ssize_t i, ndim = len(shape)
    if ndim > cnp.NPY_MAXDIMS:
        raise ValueError(f"shape has {ndim} axes, more than NumPy allows")
    for i in range(ndim):
        sizes[i] = PyNumber_AsSsize_t(<object>PyTuple_GetItem(shape, i), ValueError)
    return ndim


cpdef tuple dense_strides(shape, unsigned char itemsize, bint channels_last):
    """Return the strides in bytes of the array that `empty` would make."""
    cdef cnp.npy_intp sizes[cnp.NPY_MAXDIMS]
    cdef cnp.npy_intp strides[cnp.NPY_MAXDIMS]
    cdef int ndim = to_sizes(sizes, tuple(shape))
    lay_out(strides, ndim, sizes, itemsize, channels_last)
    return tuple([strides[i] for i in range(ndim)])


cdef extern from "numpy/arrayobject.h":
    bint is_descriptor "PyArray_DescrCheck"(object)


cdef int number_type(dtype) except -1:
    cdef cnp.dtype descriptor = <cnp.dtype>(dtype if is_descriptor(dtype) else np.dtype(dtype))
    # A dtype from another package can have the number -1.
    if descriptor.type_num < 0 or not cnp.PyTypeNum_ISNUMBER(descriptor.type_num):
        raise TypeError(f"expected a dtype of numbers, got {descriptor}")
    return descriptor.type_num


cpdef cnp.ndarray empty(shape, dtype, bint channels_last=False):
    """Return an unfilled, aligned array; with `channels_last`, axis 1 varies fastest."""
    cdef cnp.npy_intp sizes[cnp.NPY_MAXDIMS]
    cdef int ndim = to_sizes(sizes, tuple(shape))
    return new_array(ndim, sizes, number_type(dtype), channels_last)


cpdef bint is_channels_last(cnp.ndarray array) except -1:
    """Tell whether axis 1 of (N, C, *spatial) varies faster than every spatial axis."""
    if array is None:
        raise TypeError("expected an array, got None")
    if array.ndim < 3 or array.strides[1] == 0:
        return False
    cdef int axis
    for axis in range(array.ndim - 1, 1, -1):
        if array.shape[axis] > 1:
            if array.shape[1] == 1:  # A tie, unless the channel's stride says otherwise.
                return array.strides[1] == array.strides[axis]
            return abs(array.strides[1]) < abs(array.strides[axis])
    return False


def empty_like(cnp.ndarray array not None):
    """Return an unfilled, aligned array that is channels-last if `array` is."""
    return new_array(array.ndim, array.shape, number_type(array.descr), is_channels_last(array))


cdef bint has_no_gaps(cnp.ndarray array, bint channels_last) except -1:
    """Tell whether the array lies in memory as `new_array` would lay it out."""
    if not channels_last or array.ndim < 3:
        return cnp.PyArray_IS_C_CONTIGUOUS(array)
    cdef cnp.npy_intp strides[cnp.NPY_MAXDIMS]
    cdef int axis
    lay_out(strides, array.ndim, array.shape, cnp.PyArray_ITEMSIZE(array), True)
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and array.strides[axis] != strides[axis]:
            return False
    return True


cdef cnp.ndarray new_like(cnp.ndarray array, bint channels_last):
    return new_array(array.ndim, array.shape, cnp.PyArray_TYPE(array), channels_last)


cdef Block block_under(cnp.ndarray array):
    base = array
    while isinstance(base, cnp.ndarray):
        base = cnp.get_array_base(base)
    return base if isinstance(base, Block) else None


def seal(cnp.ndarray array not None):
    """Return `array` read-only for good. Nobody else may hold a writable view of its memory."""
    cdef Block block = block_under(array)
    if block is None:
        if not cnp.PyArray_ISNOTSWAPPED(array):
            return retain(array)
        block = Block.__new__(Block)
        block.memory, block.data, block.sealed = array, cnp.PyArray_BYTES(array), True
        return view(block, array.ndim, array.shape, array.strides, number_type(array.descr))
    block.sealed = True
    base = array
    while isinstance(base, cnp.ndarray):
        cnp.PyArray_CLEARFLAGS(base, cnp.NPY_ARRAY_WRITEABLE)
        base = cnp.get_array_base(base)
    return array


cpdef bint is_sealed(cnp.ndarray array) except -1:
    """Tell whether nobody can change `array`."""
    cdef Block block = block_under(array)
    return block is not None and block.sealed and not cnp.PyArray_ISWRITEABLE(array)


def retain(cnp.ndarray array not None):
    """Return an array with these values that nobody can change: itself if sealed, else a copy."""
    return array if is_sealed(array) else seal(copy(array, is_channels_last(array)))


# ---- Conversions to the C API ----

cdef cfund_dtype dtype_of(cnp.ndarray array) except *:
    """Return the dtype of an array that C can read: floats, aligned, in native byte order."""
    if array is not None and cnp.PyArray_ISBEHAVED_RO(array):
        if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32:
            return CFUND_FLOAT32
        if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64:
            return CFUND_FLOAT64
    raise TypeError("expected an aligned float32 or float64 array in native byte order")


cdef inline void *data_of(array) noexcept:
    return NULL if array is None else cnp.PyArray_DATA(<cnp.ndarray>array)


cdef inline ptrdiff_t stride_of(cnp.ndarray array, int axis, cfund_dtype dtype) noexcept:
    if array.shape[axis] == 1:  # NumPy allows any stride on an axis of length 1.
        return 0
    return array.strides[axis] >> (2 if dtype == CFUND_FLOAT32 else 3)


cdef cfund_activation to_activation(object activation) except *:
    """Convert None, or a pair of a name in ACTIVATIONS and a parameter."""
    name, parameter = activation or ("identity", 0.0)
    return cfund_activation(<cfund_activation_kind>choice(ACTIVATIONS, name), parameter)


cdef int choice(dict constants, name) except -1:
    constant = constants.get(name)
    if constant is None:
        raise ValueError(f"expected one of {', '.join(constants)}; got {name!r}")
    return constant


cdef cfund_dtype to_dtype(dtype) except *:
    cdef int typenum = number_type(dtype)
    if typenum != cnp.NPY_FLOAT32 and typenum != cnp.NPY_FLOAT64:
        raise TypeError(f"expected float32 or float64, got {np.dtype(dtype)}")
    return CFUND_FLOAT32 if typenum == cnp.NPY_FLOAT32 else CFUND_FLOAT64


cdef int to_three_axes(ptrdiff_t *axes, tuple values, ptrdiff_t missing) except -1:
    if len(values) > 3:
        raise ValueError(f"expected at most 3 spatial axes, got {values}")
    cdef int axis, first = 3 - len(values)
    for axis in range(3):
        axes[axis] = missing if axis < first else min(values[axis - first], PY_SSIZE_T_MAX)
    return 0


cdef int to_strides(ptrdiff_t *strides, tuple shape, layout, cfund_dtype dtype) except -1:
    """Find a tensor's strides. A layout is NumPy's strides, or whether channels are last."""
    cdef int axis, ndim = len(shape), shift = 2 if dtype == CFUND_FLOAT32 else 3
    if ndim > 5:
        raise ValueError(f"expected at most 5 axes, got {ndim}")
    if not isinstance(layout, tuple):
        layout = dense_strides(shape, 1 << shift, layout)
    if len(layout) != ndim:
        raise ValueError(f"expected strides for the shape {shape}, got {layout}")
    for axis in range(5):
        strides[axis] = 0
    for axis in range(ndim):
        strides[axis if axis < 2 else axis + 5 - ndim] = <ptrdiff_t>layout[axis] >> shift
    return 0
