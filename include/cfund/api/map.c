/* Plans a map as a list of passes: the program, and then the sums of parts that it leaves. */
#include <stdlib.h>
#include <string.h>

#include "cfund/api/map_program.h"
#include "cfund/api/plan.h"

/* A tile stays in L1 with its temporaries. A transpose that has none moves larger squares. */
#define TILE_BYTES 4096
#define TRANSPOSE_TILE_BYTES 16384

typedef struct {
    cfund_plan header;
    map_pass *first, **last;
    cfund_task *task;
} map_plan;

static double instruction_cycles(const cfund_map_instruction *instruction) {
    switch (instruction->operation) {
    case CFUND_MAP_CONSTANT: return 0;
    case CFUND_MAP_ACTIVATE:
    case CFUND_MAP_ACTIVATE_BACKWARD: return activation_cycles(instruction->activation);
    case CFUND_MAP_EXP:
    case CFUND_MAP_LOG:
    case CFUND_MAP_LOG1P: return COSTLY_CYCLES;
    default: return CHEAP_CYCLES;
    }
}

/* Chooses the largest tile whose temporaries fit, and the steps that go with it. */
static void fit_tile(const cfund_map *map, map_pass *pass) {
    const ptrdiff_t item = dtype_bytes(map->dtype);
    const int transposes = bring_forward_transposed(pass);
    for (ptrdiff_t bytes = transposes ? TRANSPOSE_TILE_BYTES : TILE_BYTES;;
         bytes = least(bytes / 2, TILE_BYTES)) {
        choose_tile(pass, most(bytes / item, WHOLE_VECTORS), transposes);
        pass->along = choose_direction(pass, map->input_count);
        compile_steps(map, pass);
        const ptrdiff_t tile_bytes = pass->temporary_size * item;
        if (tile_bytes > TILE_BYTES && (pass->temporaries > 0 || pass->end - pass->before > 1))
            continue;
        if (pass->temporaries * pass->temporary_size <= MAP_SCRATCH_SIZE) return;
    }
}

/* The workers to cut a sum for, whatever the thread count is: a power of two, for even shares. */
static int summing_workers(cfund_context context, double cycles) {
    int workers = 32;
    context.threads = workers;
    while (workers > workers_for(&context, cycles)) workers /= 2;
    return workers;
}

static cfund_status add_pass(map_plan *plan, const cfund_map *map, const ptrdiff_t *shape,
                             const map_operand *operands);

/* If several strips share an output's cells, gives each its own, and plans a pass to sum those. */
static cfund_status split_sum(map_plan *plan, cfund_dtype dtype, const map_pass *pass,
                              map_operand *output) {
    static const int first_value = 0;
    const cfund_map sum = {dtype, .input_count = 1, .output_count = 1, .results = &first_value};
    map_operand operands[2] = {{.array = -1}, *output}, parts = {.array = -1};
    ptrdiff_t shape[CFUND_MAP_MAX_RANK], size = 1;
    int is_shared = 0;
    for (int summed = 0; summed < 2; summed++)
        for (int axis = 0; axis < CFUND_MAP_MAX_RANK; axis++) {
            if ((output->strides[axis] == 0) != summed) continue;
            shape[axis] = summed ? pass->strips[axis] : pass->shape[axis];
            operands[0].strides[axis] = shape[axis] > 1 ? size : 0;
            parts.strides[axis] = summed ? 0 : size;
            parts.strip_strides[axis] = summed ? size : size * pass->strip[axis];
            size *= shape[axis];
            is_shared |= summed && shape[axis] > 1;
        }
    if (!is_shared) return CFUND_OK;
    parts.offset = reserve(&plan->header.info.workspace_bytes, size, dtype_bytes(dtype));
    operands[0].offset = parts.offset;
    *output = parts;
    return add_pass(plan, &sum, shape, operands);
}

/* Takes the program from `map`, and the axes, which may come in any order, from the others. */
static cfund_status add_pass(map_plan *plan, const cfund_map *map, const ptrdiff_t *shape,
                             const map_operand *operands) {
    const int count = map->input_count + map->output_count;
    map_pass *pass = malloc(sizeof *pass + (size_t)count * sizeof *operands +
                            (size_t)most_steps(map) * sizeof(map_step));
    if (!pass) return CFUND_NO_MEMORY;
    *plan->last = pass, plan->last = &pass->next;
    pass->next = NULL, pass->operand_count = count;
    memcpy(pass->shape, shape, sizeof pass->shape);
    memcpy(pass->operands, operands, (size_t)count * sizeof *operands);
    order_axes(pass);
    fit_tile(map, pass);

    double cycles = (pass->shape[1] > 1 ? 1.5 : 1) * STREAM_CYCLES; /* Rows cost their starts. */
    int sums = 0;
    ptrdiff_t bytes = count * dtype_bytes(map->dtype);
    for (int axis = 0; axis < CFUND_MAP_MAX_RANK; axis++)
        bytes = capped_product(bytes, pass->shape[axis]);
    pass->fetches = pass->after - pass->each > 1 && bytes > 2 * L2_BYTES;
    for (int i = 0; i < map->instruction_count; i++)
        cycles += instruction_cycles(&map->instructions[i]);
    for (int axis = 0; axis < CFUND_MAP_MAX_RANK; axis++) cycles *= (double)pass->shape[axis];
    for (int i = map->input_count; i < count; i++) sums |= is_summed(pass, &pass->operands[i]);
    plan->header.info.cycles += cycles;
    pass->workers = workers_for(&plan->header.context, cycles);
    choose_strips(pass, sums ? summing_workers(plan->header.context, cycles) : pass->workers);
    plan->header.info.workers = (int)most(plan->header.info.workers, pass->workers);

    cfund_status status = CFUND_OK;
    for (int i = map->input_count; i < count && status == CFUND_OK; i++)
        status = split_sum(plan, map->dtype, pass, &pass->operands[i]);
    return status;
}

static cfund_status run_map(const cfund_plan *header, void *const *arrays, char *workspace,
                            ptrdiff_t workspace_bytes) {
    const map_plan *plan = (const map_plan *)header;
    (void)workspace_bytes;
    for (const map_pass *pass = plan->first; pass; pass = pass->next) {
        map_job job = {pass, arrays, workspace};
        if (pass->tasks == 1)
            plan->task(&job, 0, 0);
        else
            cfund_pool_run(header->context.pool, pass->workers, pass->tasks, plan->task, &job);
    }
    return CFUND_OK;
}

static void release_map(cfund_plan *header) {
    for (map_pass *pass = ((map_plan *)header)->first, *next; pass; pass = next) {
        next = pass->next;
        free(pass);
    }
}

static int is_within(int value, int low, int high) { return value >= low && value <= high; }

static int is_program(const cfund_map *map) {
    const int inputs = map->input_count, values = inputs + map->instruction_count;
    if (!map->results || (map->instruction_count && !map->instructions)) return 0;
    for (int v = inputs; v < values; v++) {
        const cfund_map_instruction *instruction = &map->instructions[v - inputs];
        if ((unsigned)instruction->operation >= CFUND_MAP_OPERATION_COUNT ||
            (unsigned)instruction->activation >= CFUND_ACTIVATION_COUNT)
            return 0;
        for (int k = 0; k < operands_of(instruction->operation); k++)
            if (!is_within(instruction->operands[k], 0, v - 1)) return 0;
    }
    for (int i = 0; i < map->output_count; i++)
        if (!is_within(map->results[i], 0, values - 1)) return 0;
    return 1;
}

cfund_status cfund_plan_map(const cfund_context *context, const cfund_map *map, cfund_plan **made) {
    if (!can_plan(context, map, made) || !is_dtype(map->dtype) || !map->strides ||
        !is_within(map->rank, 0, CFUND_MAP_MAX_RANK) ||
        !is_within(map->output_count, 1, CFUND_MAP_MAX_OPERANDS) ||
        !is_within(map->input_count, 0, CFUND_MAP_MAX_OPERANDS - map->output_count) ||
        !is_within(map->instruction_count, 0, CFUND_MAP_MAX_INSTRUCTIONS) || !is_program(map))
        return CFUND_BAD_ARGUMENT;
    ptrdiff_t shape[CFUND_MAP_MAX_RANK], size = 1; /* with the last axis first */
    for (int axis = 0; axis < CFUND_MAP_MAX_RANK; axis++) {
        shape[axis] = axis < map->rank ? map->shape[map->rank - 1 - axis] : 1;
        if (shape[axis] < 0) return CFUND_BAD_SHAPE;
        size = capped_product(size, shape[axis]);
    }

    const int count = map->input_count + map->output_count;
    map_plan *plan = cfund_plan_begin(context, sizeof *plan, count, "map", run_map);
    if (!plan) return CFUND_NO_MEMORY;
    plan->header.release = release_map;
    plan->header.info.flops = (double)size * map->instruction_count;
    plan->task = layer_kernels(context, map->dtype)->map;
    plan->last = &plan->first;
    cfund_status status = size < CFUND_SIZE_LIMIT ? CFUND_OK : CFUND_TOO_LARGE;
    map_operand operands[CFUND_MAP_MAX_OPERANDS];
    for (int i = 0; i < count; i++) {
        const int is_input = i < map->input_count;
        cfund_add_strided_array(&plan->header, is_input ? "input" : "output", reals(map->dtype),
                                map->rank, map->shape, map->strides[i],
                                is_input ? ARRAY_READ : ARRAY_WRITTEN);
        if (plan->header.info.arrays[i].bytes >= CFUND_SIZE_LIMIT) status = CFUND_TOO_LARGE;
        operands[i] = (map_operand){.array = i};
        for (int axis = 0; axis < map->rank; axis++)
            if (shape[axis] > 1) operands[i].strides[axis] = map->strides[i][map->rank - 1 - axis];
    }
    if (status == CFUND_OK && size > 0) status = add_pass(plan, map, shape, operands);
    if (status == CFUND_OK) return cfund_plan_finish(&plan->header, made);
    cfund_plan_destroy(&plan->header);
    return status;
}
