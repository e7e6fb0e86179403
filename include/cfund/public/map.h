/* Maps: any chain of elementwise operations, with broadcasting and sums, in one pass over memory.
 */
#ifndef CFUND_PUBLIC_MAP_H
#define CFUND_PUBLIC_MAP_H

#define CFUND_MAP_MAX_RANK 8
#define CFUND_MAP_MAX_OPERANDS 32 /* inputs and outputs together */
#define CFUND_MAP_MAX_INSTRUCTIONS 256

/* As in NumPy, except that comparisons give 0 or 1, and that denormal numbers count as zero.
 *
 * `saved` is the output for sigmoid and tanh, and the input for the rest. For ReLU, ReLU6, and
 * leaky ReLU with a slope that is not negative, either serves. A sigmoid whose output has rounded
 * to 0 or 1 has the slope CFUND_SATURATED_SLOPE, so that a loss can divide by it as by any other.
 * A smaller one would make that quotient blow up in layers that do not cancel it, such as softmax.
 */
#define CFUND_SATURATED_SLOPE 1e-12
typedef enum {
    CFUND_MAP_CONSTANT, /* the parameter */
    CFUND_MAP_ADD,
    CFUND_MAP_SUBTRACT,
    CFUND_MAP_MULTIPLY,
    CFUND_MAP_DIVIDE,
    CFUND_MAP_NEGATIVE,
    CFUND_MAP_ABSOLUTE,
    CFUND_MAP_SIGN,
    CFUND_MAP_SQUARE,
    CFUND_MAP_SQRT,
    CFUND_MAP_RECIPROCAL,
    CFUND_MAP_EXP,
    CFUND_MAP_LOG,
    CFUND_MAP_LOG1P,
    CFUND_MAP_MAXIMUM,
    CFUND_MAP_MINIMUM,
    CFUND_MAP_LESS,
    CFUND_MAP_LESS_EQUAL,
    CFUND_MAP_EQUAL,
    CFUND_MAP_NOT_EQUAL,
    CFUND_MAP_WHERE,
    CFUND_MAP_LEAK,              /* a where it is above 0, and else a * b */
    CFUND_MAP_ACTIVATE,          /* of x */
    CFUND_MAP_ACTIVATE_BACKWARD, /* of dy and `saved` */
    CFUND_MAP_OPERATION_COUNT
} cfund_map_operation;

/* Values are numbered: first the inputs, and then the result of each instruction. */
typedef struct {
    cfund_map_operation operation;
    int operands[3]; /* earlier values, as many as the operation takes */
    cfund_activation_kind activation;
    double parameter; /* of a constant or an activation */
} cfund_map_instruction;

/* All arrays have one shape, and strides of their own. Along an axis of stride 0, an input repeats
 * and an output is summed. An output may be the array of an input that has its strides. With an
 * empty shape, nothing is written. */
typedef struct {
    cfund_dtype dtype;
    int rank, input_count, output_count, instruction_count;
    ptrdiff_t shape[CFUND_MAP_MAX_RANK];
    const ptrdiff_t (*strides)[CFUND_MAP_MAX_RANK]; /* of each input, and then of each output */
    const cfund_map_instruction *instructions;
    const int *results; /* the value that each output takes */
} cfund_map;

/* Arrays: the inputs, and then the outputs. */
cfund_status cfund_plan_map(const cfund_context *context, const cfund_map *map, cfund_plan **plan);

#endif
