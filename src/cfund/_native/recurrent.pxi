# Stacks of recurrent layers. A state is a tuple: (h,), or (h, c) for an LSTM.

# Allocating would take a good part of a single step's time, so its workspace goes on the stack.
cdef enum:
    STACK_BYTES = 16384

# The number of gates of each cell, in the order of cfund_cell.
GATES = {"tanh": 1, "relu": 1, "sigmoid": 1, "lstm": 4, "gru": 3, "gru_reset_before": 3}


cdef inline bint is_array_of(value, int typenum) noexcept:
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == typenum
        and cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>value)
    )


cdef inline bint has_shape(value, int typenum, int ndim, const cnp.npy_intp *shape) noexcept:
    return (
        is_array_of(value, typenum)
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == ndim
        and cnp.PyArray_CompareLists(
            cnp.PyArray_DIMS(<cnp.ndarray>value), <cnp.npy_intp *>shape, ndim
        )
    )


cdef cfund_rnn_weights to_weights(tuple arrays):
    input, hidden, input_bias, hidden_bias = (arrays + (None, None))[:4]
    return cfund_rnn_weights(
        data_of(input), data_of(hidden), data_of(input_bias), data_of(hidden_bias)
    )


@cython.final
@cython.internal
cdef class Layer:
    """One layer's weights, both as they came and packed."""

    cdef cfund_rnn spec
    cdef cfund_rnn_weights weights[2]
    cdef list arrays  # for each direction, views whose shapes nobody else can change
    cdef Block packed
    cdef ptrdiff_t step_bytes  # the workspace for one step of one sequence


cdef Layer new_layer(cfund_rnn spec, int gates, directions):
    cdef Layer layer = Layer.__new__(Layer)
    cdef cfund_rnn_sizes sizes
    cdef cfund_status status
    layer.spec, layer.arrays = spec, []
    rows = gates * spec.hidden
    shapes = [(rows, spec.inputs), (rows, spec.hidden), (rows,), (rows,)]
    for i in range(spec.directions):
        arrays = tuple([retain(array).view() for array in directions[i]])
        if len(arrays) not in (2, 4):
            raise ValueError("expected two matrices, and either two biases or none")
        for array, shape in zip(arrays, shapes):
            is_dense = array.flags.c_contiguous
            if dtype_of(array) != spec.dtype or array.shape != shape or not is_dense:
                raise ValueError(f"expected dense weights of one dtype, with shape {shape}")
        layer.arrays.append(arrays)
        layer.weights[i] = to_weights(arrays)
    cdef cfund_rnn_batch one_step = cfund_rnn_batch(1, 1, NULL)
    check(cfund_rnn_measure(context(), &spec, &one_step, &sizes))
    layer.step_bytes = sizes.forward_workspace_bytes
    layer.packed = allocate(sizes.packed_bytes)
    with nogil:
        status = cfund_rnn_pack(context(), &spec, layer.weights, layer.packed.data)
    check(status)
    return layer


cdef struct Shapes:
    # Those of one call. Without a batch axis, `ndim` is 2.
    int ndim, time_axis
    cfund_rnn_batch batch
    cnp.npy_intp y[3]
    cnp.npy_intp state[3]


cdef cfund_sequences to_sequences(array, const Shapes *shapes) noexcept:
    """View None, or an array that has been checked."""
    cdef cfund_sequences view
    cdef int last = shapes.ndim - 1, shift
    cdef const cnp.npy_intp *strides
    view.data = data_of(array)
    view.strides[:] = [0, 0, 1]
    if array is not None:
        strides = cnp.PyArray_STRIDES(<cnp.ndarray>array)
        shift = 2 if cnp.PyArray_TYPE(<cnp.ndarray>array) == cnp.NPY_FLOAT32 else 3
        view.strides[0] = strides[shapes.time_axis] >> shift
        view.strides[1] = strides[1 - shapes.time_axis] >> shift if last == 2 else 0
        if cnp.PyArray_SIZE(<cnp.ndarray>array):
            view.strides[2] = strides[last] >> shift
    return view


cdef Block copy_lengths(lengths, Shapes *shapes):
    """Give the batch a private copy of `lengths`, which C checks and then relies on."""
    cdef ptrdiff_t i
    if len(lengths) != shapes.batch.size:
        raise ValueError("expected one length for each sequence")
    cdef Block block = allocate(shapes.batch.size * sizeof(ptrdiff_t))
    cdef const cnp.npy_intp[:] values = lengths
    for i in range(shapes.batch.size):
        (<ptrdiff_t *>block.data)[i] = values[i]
    shapes.batch.lengths = <ptrdiff_t *>block.data
    return block


@cython.final
@cython.auto_pickle(False)
cdef class Stack:
    """Layers that feed each other. `weights[layer][direction]` holds 2 or 4 arrays."""

    cdef list layers
    cdef cfund_rnn first
    cdef int typenum, state_parts
    cdef bint batch_first

    def __cinit__(self, str cell, weights, bint batch_first):
        cdef cfund_rnn spec
        spec.cell = <cfund_cell><int>list(GATES).index(cell)
        spec.directions = len(weights[0])
        spec.dtype = dtype_of(weights[0][0][0])
        spec.inputs, spec.hidden = weights[0][0][0].shape[1], weights[0][0][1].shape[1]
        if spec.directions > 2:
            raise ValueError("expected one or two directions")
        self.first, self.layers, self.batch_first = spec, [], batch_first
        self.typenum = cnp.NPY_FLOAT32 if spec.dtype == CFUND_FLOAT32 else cnp.NPY_FLOAT64
        self.state_parts = 2 if spec.cell == CFUND_LSTM else 1
        for directions in weights:
            self.layers.append(new_layer(spec, GATES[cell], directions))
            spec.inputs = spec.directions * spec.hidden

    cdef bint fits(self, x, ptrdiff_t inputs, Shapes *shapes) noexcept:
        """Tell whether a layer of so many inputs takes `x` as it is, and find the shapes."""
        if not is_array_of(x, self.typenum):
            return False
        cdef int ndim = cnp.PyArray_NDIM(<cnp.ndarray>x)
        cdef const cnp.npy_intp *sizes = cnp.PyArray_DIMS(<cnp.ndarray>x)
        if not 2 <= ndim <= 3 or sizes[ndim - 1] != inputs:
            return False
        shapes.ndim, shapes.time_axis = ndim, self.batch_first and ndim == 3
        shapes.batch.steps = sizes[shapes.time_axis]
        shapes.batch.size = sizes[1 - shapes.time_axis] if ndim == 3 else 1
        shapes.batch.lengths = NULL
        shapes.y[0], shapes.y[1] = sizes[0], sizes[1]
        shapes.y[ndim - 1] = self.first.directions * self.first.hidden
        shapes.state[0] = len(self.layers) * self.first.directions
        shapes.state[1] = shapes.batch.size
        shapes.state[ndim - 1] = self.first.hidden
        return True

    cdef inline bint is_state(self, part, const Shapes *shapes) noexcept:
        return part is None or (
            has_shape(part, self.typenum, shapes.ndim, shapes.state)
            and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>part)
        )

    cdef tuple split_state(self, tuple state, const Shapes *shapes, bint writable=False):
        """Return (h, c), either of which may be None."""
        if state is None or len(state) != self.state_parts:
            raise ValueError(f"expected a state of {self.state_parts} arrays")
        for part in state:
            if not self.is_state(part, shapes):
                raise ValueError("a state has the wrong shape or dtype, or is not dense")
            if writable and part is not None and not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>part):
                raise ValueError("a state is read-only")
        return state if self.state_parts == 2 else (state[0], None)

    cdef void *layer_state(self, part, Py_ssize_t index, const Shapes *shapes) noexcept:
        if part is None:
            return NULL
        cdef Py_ssize_t count = self.first.directions * shapes.batch.size * self.first.hidden
        return <char *>data_of(part) + index * count * cnp.PyArray_ITEMSIZE(<cnp.ndarray>part)

    cdef void set_states(
        self, cfund_rnn_arrays *arrays, Py_ssize_t index, const Shapes *shapes,
        first_h, first_c, last_h, last_c,
    ) noexcept:
        arrays.first_h = self.layer_state(first_h, index, shapes)
        arrays.first_c = self.layer_state(first_c, index, shapes)
        arrays.last_h = self.layer_state(last_h, index, shapes)
        arrays.last_c = self.layer_state(last_c, index, shapes)

    cdef new_sequences(self, const Shapes *shapes, bint wanted):
        if not wanted:
            return None
        if shapes.batch.steps == 1:  # Too small to gain from warm, aligned memory.
            return cnp.PyArray_EMPTY(shapes.ndim, <cnp.npy_intp *>shapes.y, self.typenum, 0)
        return new_array(shapes.ndim, shapes.y, self.typenum, False)

    cdef tuple run(self, x, h, c, const Shapes *shapes, bint keep_y, bint keep_cells):
        """Return y, the last state as users see it, and the cells."""
        cdef cfund_rnn_arrays values
        cdef Py_ssize_t index, top = len(self.layers) - 1
        cdef cnp.npy_intp *shape = <cnp.npy_intp *>shapes.state
        last_h = cnp.PyArray_EMPTY(shapes.ndim, shape, self.typenum, 0)
        last_c = None
        if self.state_parts == 2:
            last_c = cnp.PyArray_EMPTY(shapes.ndim, shape, self.typenum, 0)
        for index in range(top + 1):
            y = self.new_sequences(shapes, keep_y or index < top)
            cells = self.new_sequences(shapes, keep_cells and index == top)
            values.x, values.y = to_sequences(x, shapes), to_sequences(y, shapes)
            values.cells = to_sequences(cells, shapes)
            self.set_states(&values, index, shapes, h, c, last_h, last_c)
            forward(self.layers[index], &shapes.batch, &values, False)
            x = y
        return y, (last_h if last_c is None else (last_h, last_c)), cells

    def try_infer(self, x, state):
        """Return (y, state) for a user's own arguments, or None if they need checks or changes."""
        cdef Shapes shapes
        h, c = state, None
        if self.state_parts == 2 and state is not None:
            if type(state) is not tuple or len(<tuple>state) != 2:
                return None
            h, c = <tuple>state
        if not (
            self.fits(x, self.first.inputs, &shapes)
            and self.is_state(h, &shapes)
            and self.is_state(c, &shapes)
        ):
            return None
        y, state, _ = self.run(x, h, c, &shapes, True, False)
        return y, state

    def infer(self, x, tuple state, lengths, bint keep_y, bint keep_cells):
        """Return y, the last state (h alone, or a pair) and the top layer's cells."""
        cdef Shapes shapes
        if not self.fits(x, self.first.inputs, &shapes):
            raise ValueError("x has the wrong shape or dtype")
        _lengths = None if lengths is None else copy_lengths(lengths, &shapes)
        h, c = self.split_state(state, &shapes)
        return self.run(x, h, c, &shapes, keep_y, keep_cells)

    def record(self, Py_ssize_t index, x, tuple first, tuple last, lengths, bint keep_cells):
        """Run one layer for training, and fill in its part of the `last` state."""
        cdef Tape tape = Tape.__new__(Tape)
        cdef Shapes *shapes = &tape.shapes
        if not 0 <= index < len(self.layers):
            raise IndexError("no such layer")
        cdef Layer layer = self.layers[index]
        tape.x = retain(x)
        if not self.fits(tape.x, layer.spec.inputs, shapes):
            raise ValueError("x has the wrong shape or dtype")
        tape.lengths = None if lengths is None else copy_lengths(lengths, shapes)
        h, c = self.split_state(first, shapes)
        last_h, last_c = self.split_state(last, shapes, True)
        tape.first_h = None if h is None else retain(h)
        y, cells = self.new_sequences(shapes, True), self.new_sequences(shapes, keep_cells)
        tape.values.x, tape.values.y = to_sequences(tape.x, shapes), to_sequences(y, shapes)
        tape.values.cells = to_sequences(cells, shapes)
        self.set_states(&tape.values, index, shapes, tape.first_h, c, last_h, last_c)
        tape.gates = forward(layer, &shapes.batch, &tape.values, True)
        tape.y, tape.cells = seal(y), None if cells is None else seal(cells)
        tape.stack, tape.index = self, index
        return tape


cdef Block forward(
    Layer layer, const cfund_rnn_batch *batch, const cfund_rnn_arrays *values, bint record
):
    """Run one layer, and return the tape of its gates if it is to `record` them."""
    cdef cfund_rnn_sizes sizes
    cdef cfund_status status
    cdef char local[STACK_BYTES + CFUND_ALIGNMENT]
    cdef char *workspace = &local[0] + -<uintptr_t>local % CFUND_ALIGNMENT
    cdef ptrdiff_t workspace_bytes = STACK_BYTES
    cdef Block gates = None, block
    cdef void *tape = NULL
    if record or batch.steps != 1 or batch.size != 1 or layer.step_bytes > STACK_BYTES:
        check(cfund_rnn_measure(context(), &layer.spec, batch, &sizes))
        block = allocate(sizes.forward_workspace_bytes)
        workspace, workspace_bytes = block.data, block.size
        if record:
            gates = allocate(sizes.tape_bytes)
            tape = gates.data
    cdef cfund_watch watch
    with nogil:
        begin_watch(&watch)
        status = cfund_rnn_forward(
            context(), &layer.spec, batch, layer.packed.data, values, tape, workspace,
            workspace_bytes,
        )
        status = end_watch(&watch, status)
    check(status)
    return gates


@cython.final
@cython.auto_pickle(False)
cdef class Tape:
    """What one layer's forward pass leaves for its backward pass."""

    cdef readonly object y, cells
    cdef Stack stack
    cdef Py_ssize_t index
    cdef Shapes shapes
    cdef cfund_rnn_arrays values
    cdef object x, first_h  # These and the blocks keep alive what `values` and `shapes` point to.
    cdef Block lengths, gates

    def backward(
        self, dy, dcells, tuple dlast, tuple dfirst, Py_ssize_t truncate, bint need_dx,
        bint need_dw, bint need_flow,
    ):
        """Fill in this layer's part of `dfirst`; return dx, the weights' gradients and the flow."""
        cdef cfund_rnn_gradients gradients
        cdef cfund_rnn_weights dweights[2]
        cdef cfund_rnn_sizes sizes
        cdef cfund_status status
        cdef Stack stack = self.stack
        cdef Shapes *shapes = &self.shapes
        cdef cnp.ndarray weight
        if stack is None:
            raise ValueError("a tape comes from Stack.record")
        cdef Layer layer = stack.layers[self.index]
        for given in (dy, dcells):
            if given is not None and not has_shape(given, stack.typenum, shapes.ndim, shapes.y):
                raise ValueError("a gradient has the wrong shape or dtype")
        dlast_h, dlast_c = stack.split_state(dlast, shapes)
        dfirst_h, dfirst_c = stack.split_state(dfirst, shapes, True)

        cdef cnp.npy_intp x_shape[3]
        x_shape = shapes.y
        x_shape[shapes.ndim - 1] = layer.spec.inputs
        dx = new_array(shapes.ndim, x_shape, stack.typenum, False) if need_dx else None
        flow = stack.new_sequences(shapes, need_flow)
        grads = []
        for i in range(layer.spec.directions if need_dw else 0):
            arrays = [
                new_array(weight.ndim, weight.shape, stack.typenum, False)
                for weight in layer.arrays[i]
            ]
            dweights[i] = to_weights(tuple(arrays))
            grads += arrays

        gradients.arrays.x, gradients.arrays.y = to_sequences(dx, shapes), to_sequences(dy, shapes)
        gradients.arrays.cells = to_sequences(dcells, shapes)
        stack.set_states(
            &gradients.arrays, self.index, shapes, dfirst_h, dfirst_c, dlast_h, dlast_c
        )
        gradients.weights = &dweights[0] if need_dw else NULL
        gradients.flow = to_sequences(flow, shapes)
        gradients.truncate = truncate
        check(cfund_rnn_measure(context(), &layer.spec, &shapes.batch, &sizes))
        cdef Block workspace = allocate(sizes.backward_workspace_bytes)
        cdef cfund_watch watch
        with nogil:
            begin_watch(&watch)
            status = cfund_rnn_backward(
                context(), &layer.spec, &shapes.batch, layer.weights, &self.values, self.gates.data,
                &gradients, workspace.data, workspace.size,
            )
            status = end_watch(&watch, status)
        check(status)
        return dx, grads, flow
