# Chains of elementwise operations.

cdef extern from "cfund.h" nogil:
    enum:
        CFUND_MAP_MAX_RANK
        CFUND_MAP_MAX_OPERANDS
        CFUND_MAP_MAX_INSTRUCTIONS

    ctypedef enum cfund_map_operation:
        CFUND_MAP_CONSTANT, CFUND_MAP_ADD, CFUND_MAP_SUBTRACT, CFUND_MAP_MULTIPLY
        CFUND_MAP_DIVIDE, CFUND_MAP_NEGATIVE, CFUND_MAP_ABSOLUTE, CFUND_MAP_SIGN, CFUND_MAP_SQUARE
        CFUND_MAP_SQRT, CFUND_MAP_RECIPROCAL, CFUND_MAP_EXP, CFUND_MAP_LOG, CFUND_MAP_LOG1P
        CFUND_MAP_MAXIMUM, CFUND_MAP_MINIMUM, CFUND_MAP_LESS, CFUND_MAP_LESS_EQUAL, CFUND_MAP_EQUAL
        CFUND_MAP_NOT_EQUAL, CFUND_MAP_WHERE, CFUND_MAP_LEAK, CFUND_MAP_ACTIVATE
        CFUND_MAP_ACTIVATE_BACKWARD

    ctypedef struct cfund_map_instruction:
        cfund_map_operation operation
        int[3] operands
        cfund_activation_kind activation
        double parameter

    ctypedef struct cfund_map:
        cfund_dtype dtype
        int rank, input_count, output_count, instruction_count
        ptrdiff_t[CFUND_MAP_MAX_RANK] shape
        const void *strides
        const cfund_map_instruction *instructions
        const int *results

    cfund_status cfund_plan_map(const cfund_context *, const cfund_map *, cfund_plan **)


MAP_MAX_RANK = CFUND_MAP_MAX_RANK
MAP_MAX_OPERANDS = CFUND_MAP_MAX_OPERANDS
MAP_MAX_INSTRUCTIONS = CFUND_MAP_MAX_INSTRUCTIONS

# Each name's operation, and how many operands it takes. Activations and their gradients add theirs.
cdef dict MAP_OPERATIONS = {
    "constant": (CFUND_MAP_CONSTANT, 0), "add": (CFUND_MAP_ADD, 2),
    "subtract": (CFUND_MAP_SUBTRACT, 2), "multiply": (CFUND_MAP_MULTIPLY, 2),
    "divide": (CFUND_MAP_DIVIDE, 2), "negative": (CFUND_MAP_NEGATIVE, 1),
    "absolute": (CFUND_MAP_ABSOLUTE, 1), "sign": (CFUND_MAP_SIGN, 1),
    "square": (CFUND_MAP_SQUARE, 1), "sqrt": (CFUND_MAP_SQRT, 1),
    "reciprocal": (CFUND_MAP_RECIPROCAL, 1), "exp": (CFUND_MAP_EXP, 1), "log": (CFUND_MAP_LOG, 1),
    "log1p": (CFUND_MAP_LOG1P, 1), "maximum": (CFUND_MAP_MAXIMUM, 2),
    "minimum": (CFUND_MAP_MINIMUM, 2), "less": (CFUND_MAP_LESS, 2),
    "less_equal": (CFUND_MAP_LESS_EQUAL, 2), "equal": (CFUND_MAP_EQUAL, 2),
    "not_equal": (CFUND_MAP_NOT_EQUAL, 2), "where": (CFUND_MAP_WHERE, 3),
    "leak": (CFUND_MAP_LEAK, 2),
}


cdef int to_instruction(
    cfund_map_instruction *instruction, str name, operands, parameter
) except -1:
    memset(instruction, 0, sizeof(cfund_map_instruction))
    if name in MAP_OPERATIONS:
        operation, count = MAP_OPERATIONS[name]
    else:
        function = name.removesuffix("_backward")
        instruction.activation = to_activation((function, 0.0)).kind
        count = 1 if function == name else 2
        operation = CFUND_MAP_ACTIVATE if count == 1 else CFUND_MAP_ACTIVATE_BACKWARD
    if len(operands) != count:
        raise ValueError(f"{name} takes {count} operands, got {operands}")
    instruction.operation, instruction.parameter = operation, parameter
    for k in range(count):
        instruction.operands[k] = operands[k]
    return 0


cdef int to_map_axes(ptrdiff_t *axes, values, int rank) except -1:
    if len(values) != rank:
        raise ValueError(f"expected {rank} strides, got {values}")
    for axis in range(rank):
        axes[axis] = values[axis]
    return 0


def plan_map(dtype, shape, inputs, instructions, outputs, int threads=0):
    """Plan a chain of elementwise operations. Arrays: the inputs, and then the outputs.

    An input is its strides, in elements; an instruction is (name, operands, parameter); an output
    is (value, strides). A name is NumPy's, an activation's, or that with "_backward".
    """
    cdef ptrdiff_t[CFUND_MAP_MAX_OPERANDS][CFUND_MAP_MAX_RANK] strides
    cdef cfund_map_instruction[CFUND_MAP_MAX_INSTRUCTIONS] program
    cdef int[CFUND_MAP_MAX_OPERANDS] results
    cdef cfund_map m
    m.dtype, m.rank, m.instruction_count = to_dtype(dtype), len(shape), len(instructions)
    m.input_count, m.output_count = len(inputs), len(outputs)
    if not (
        0 <= m.rank <= CFUND_MAP_MAX_RANK
        and 0 <= m.input_count <= CFUND_MAP_MAX_OPERANDS
        and 0 <= m.output_count <= CFUND_MAP_MAX_OPERANDS - m.input_count
        and 0 <= m.instruction_count <= CFUND_MAP_MAX_INSTRUCTIONS
    ):
        raise ValueError("the map has too many axes, arrays or instructions")
    to_map_axes(m.shape, shape, m.rank)
    cdef int i
    for i in range(m.input_count):
        to_map_axes(strides[i], inputs[i], m.rank)
    for i in range(m.output_count):
        results[i], output_strides = outputs[i]
        to_map_axes(strides[m.input_count + i], output_strides, m.rank)
    for i in range(m.instruction_count):
        name, operands, parameter = instructions[i]
        to_instruction(&program[i], name, operands, parameter)
    m.strides, m.instructions, m.results = <void *>strides, program, results
    cdef cfund_plan *plan
    check(cfund_plan_map(context_for(threads), &m, &plan))
    return own(plan)
