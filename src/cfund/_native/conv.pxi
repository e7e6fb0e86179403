# Plans for the convolution's three passes.

FORWARD = CFUND_CONV_FORWARD
TRANSPOSED = CFUND_CONV_TRANSPOSED
WEIGHT_GRADIENT = CFUND_CONV_WEIGHT_GRADIENT


cdef int to_three_axes(ptrdiff_t *axes, tuple values, int rank, ptrdiff_t missing) except -1:
    cdef int i
    for i in range(3):
        axes[i] = missing if i < 3 - rank else min(values[i - 3 + rank], PY_SSIZE_T_MAX)
    return 0


cdef const void *contiguous(cnp.ndarray array, cfund_dtype dtype, cnp.npy_intp size) except NULL:
    if dtype_of(array) != dtype or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise TypeError("the weights must be contiguous, and have the plan's dtype")
    if cnp.PyArray_SIZE(array) != size:
        raise ValueError(f"expected {size} weights, got {array.size}")
    return cnp.PyArray_DATA(array)


@cython.final
@cython.auto_pickle(False)
cdef class Plan:
    """One pass of the convolution from an x of `x_shape` to a y of `y_shape`."""

    cdef cfund_conv_plan *plan
    cdef cfund_conv_shape shape
    cdef cfund_conv_pass which
    cdef int ndim, typenum
    cdef cnp.npy_intp result_shape[5]
    cdef cnp.npy_intp weight_count
    cdef ptrdiff_t workspace_bytes
    cdef readonly tuple packing  # Plans can share prepared weights if this is equal.

    def __cinit__(
        self, int which, bint single, tuple x_shape not None, tuple y_shape not None,
        tuple kernel not None, tuple stride not None, tuple dilation not None, tuple pad not None,
        ptrdiff_t groups, bint direct, bint source_channels_last, bint target_channels_last,
        bint prepacked,
    ):
        cdef int rank = len(kernel)
        cdef cfund_conv_shape *s = &self.shape
        if rank > 3:
            raise ValueError(f"a kernel has at most 3 axes, got {rank}")
        s.dtype = CFUND_FLOAT32 if single else CFUND_FLOAT64
        s.batch, s.in_channels, s.out_channels = x_shape[0], x_shape[1], y_shape[1]
        s.groups, s.direct, s.prepacked = groups, direct, prepacked
        s.source_channels_last, s.target_channels_last = source_channels_last, target_channels_last
        to_three_axes(s.input, x_shape[2:], rank, 1)
        to_three_axes(s.output, y_shape[2:], rank, 1)
        to_three_axes(s.kernel, kernel, rank, 1)
        to_three_axes(s.stride, stride, rank, 1)
        to_three_axes(s.dilation, dilation, rank, 1)
        to_three_axes(s.pad, pad, rank, 0)
        self.which = <cfund_conv_pass>which
        check(cfund_conv_plan_create(context(), s, self.which, &self.plan))

        self.ndim = rank + 2
        self.typenum = cnp.NPY_FLOAT32 if single else cnp.NPY_FLOAT64
        self.workspace_bytes = cfund_conv_workspace_bytes(self.plan)
        self.weight_count = s.out_channels * (s.in_channels // groups)
        self.weight_count *= s.kernel[0] * s.kernel[1] * s.kernel[2]
        w_shape = (s.out_channels, s.in_channels // groups, *kernel)
        self.packing = (
            which, cfund_conv_packing(self.plan), single, prepacked, w_shape, groups, stride,
            dilation,
        )
        for i in range(self.ndim):
            self.result_shape[i] = (y_shape, x_shape, w_shape)[which][i]

    def __dealloc__(self):
        cfund_conv_plan_destroy(self.plan)

    @property
    def algorithm(self):
        """The name of the algorithm that the cost model chose."""
        return cfund_conv_algorithm(self.plan).decode()

    def prepare(self, cnp.ndarray weight not None, cnp.ndarray bias, activation):
        """Return weights for `run`, packed now if the plan is prepacked."""
        cdef Weights weights = Weights.__new__(Weights)
        weights.arrays = (weight, bias)
        weights.w = contiguous(weight, self.shape.dtype, self.weight_count)
        if bias is not None:
            weights.bias = contiguous(bias, self.shape.dtype, self.result_shape[1])
        weights.activation = to_activation(activation)
        if self.shape.prepacked:
            self.pack(weights)
        weights.packing = self.packing
        return weights

    cdef pack(self, Weights weights):
        weights.block = allocate(cfund_conv_packed_bytes(self.plan))
        weights.packed = weights.block.data
        cdef Block workspace = borrow_workspace(self.workspace_bytes)
        cdef cfund_status status
        with nogil:
            status = cfund_conv_pack(
                self.plan, weights.w, weights.bias, weights.packed, workspace.data, workspace.size
            )
        give_back(workspace)
        check(status)

    def run(self, cnp.ndarray source not None, Weights weights not None):
        """Return the target of a forward or a transposed pass."""
        if weights.packing is not self.packing and weights.packing != self.packing:
            raise ValueError("the weights were prepared for another kind of plan")
        cdef cfund_tensor source_tensor, target_tensor
        to_tensor(source, self.shape.dtype, &source_tensor)
        target = new_array(
            self.ndim, self.result_shape, self.typenum, self.shape.target_channels_last
        )
        to_tensor(target, self.shape.dtype, &target_tensor)
        cdef Block workspace = borrow_workspace(self.workspace_bytes)
        cdef cfund_status status
        cdef cfund_watch watch
        with nogil:
            begin_watch(&watch)
            status = cfund_conv_run(
                self.plan, &source_tensor, weights.w, weights.bias, weights.packed,
                weights.activation, &target_tensor, workspace.data, workspace.size,
            )
            status = end_watch(&watch, status)
        give_back(workspace)
        check(status)
        return target

    def weight_gradient(self, cnp.ndarray x not None, cnp.ndarray dy not None, bint with_bias):
        """Return dw, and dbias or None."""
        cdef cfund_tensor x_tensor, dy_tensor
        to_tensor(x, self.shape.dtype, &x_tensor)
        to_tensor(dy, self.shape.dtype, &dy_tensor)
        cdef cnp.ndarray dw = new_array(self.ndim, self.result_shape, self.typenum, False)
        cdef cnp.ndarray dbias = new_array(1, self.result_shape, self.typenum, False)
        cdef void *dw_data = cnp.PyArray_DATA(dw)
        cdef void *dbias_data = cnp.PyArray_DATA(dbias) if with_bias else NULL
        cdef Block workspace = borrow_workspace(self.workspace_bytes)
        cdef cfund_status status
        cdef cfund_watch watch
        with nogil:
            begin_watch(&watch)
            status = cfund_conv_weight_gradient(
                self.plan, &x_tensor, &dy_tensor, dw_data, dbias_data, workspace.data,
                workspace.size,
            )
            status = end_watch(&watch, status)
        give_back(workspace)
        check(status)
        return dw, dbias if with_bias else None


@cython.final
@cython.auto_pickle(False)
cdef class Weights:
    """Weights, bias and activation, as `Plan.prepare` leaves them."""

    cdef tuple arrays, packing
    cdef Block block
    cdef const void *w
    cdef const void *bias
    cdef void *packed
    cdef cfund_activation activation
