/* Turns a map's instructions into steps over places. */
#ifndef CFUND_MAP_PROGRAM_H
#define CFUND_MAP_PROGRAM_H

#include <string.h>

#include "cfund/api/map_layout.h"

static int operands_of(cfund_map_operation operation) {
    switch (operation) {
    case CFUND_MAP_CONSTANT: return 0;
    case CFUND_MAP_ADD:
    case CFUND_MAP_SUBTRACT:
    case CFUND_MAP_MULTIPLY:
    case CFUND_MAP_DIVIDE:
    case CFUND_MAP_MAXIMUM:
    case CFUND_MAP_MINIMUM:
    case CFUND_MAP_LESS:
    case CFUND_MAP_LESS_EQUAL:
    case CFUND_MAP_EQUAL:
    case CFUND_MAP_NOT_EQUAL:
    case CFUND_MAP_LEAK:
    case CFUND_MAP_ACTIVATE_BACKWARD: return 2;
    case CFUND_MAP_WHERE: return 3;
    default: return 1;
    }
}

/* A step for each value, and up to three for each output. */
static int most_steps(const cfund_map *map) {
    return map->input_count + map->instruction_count + 3 * map->output_count;
}

typedef struct {
    int place;
    int last_use;  /* the last value to need it, the count of values for an output, or 0 if none */
    int is_steady; /* the same in every tile of a strip */
} map_value;

typedef struct {
    const cfund_map *map;
    map_pass *pass;
    int count; /* of the values */
    map_value values[MAP_VALUES];
    int free_places[MAP_VALUES], free_count;
} map_compiler;

static const cfund_map_instruction *instruction_of(const map_compiler *c, int value) {
    return &c->map->instructions[value - c->map->input_count];
}

static int stands_still(const map_pass *pass, int operand) {
    return pass->operands[operand].strides[pass->along] == 0 && tiles_along(pass, pass->along) > 1;
}

static void study_values(map_compiler *c) {
    const int inputs = c->map->input_count;
    for (int v = 0; v < c->count; v++) {
        c->values[v] = (map_value){v, 0, v >= inputs || stands_still(c->pass, v)};
        for (int k = 0; v >= inputs && k < operands_of(instruction_of(c, v)->operation); k++)
            c->values[v].is_steady &= c->values[instruction_of(c, v)->operands[k]].is_steady;
    }
    for (int i = 0; i < c->map->output_count; i++)
        c->values[c->map->results[i]].last_use = c->count;
    for (int v = c->count - 1; v >= inputs; v--)
        for (int k = 0; k < operands_of(instruction_of(c, v)->operation); k++) {
            map_value *operand = &c->values[instruction_of(c, v)->operands[k]];
            if (c->values[v].last_use && !operand->last_use) operand->last_use = v;
        }
}

static int new_temporary(map_compiler *c) {
    return c->pass->operand_count + c->pass->temporaries++;
}

static int any_temporary(map_compiler *c) {
    return c->free_count ? c->free_places[--c->free_count] : new_temporary(c);
}

static void emit_step(map_compiler *c, map_step step) {
    const map_pass *pass = c->pass;
    for (int k = 0; k <= 3 && step.kind == STEP_COMPUTE; k++) {
        const int place = k < 3 ? step.instruction.operands[k] : step.to;
        if (place < pass->operand_count && !is_flat(pass, &pass->operands[place]))
            step.kind = STEP_COMPUTE_ROWS;
    }
    *c->pass->end++ = step;
}

static void emit(map_compiler *c, map_step_kind kind, int to, cfund_map_operation operation, int a,
                 int b) {
    emit_step(c, (map_step){kind, to, {.operation = operation, .operands = {a, b, a}}});
}

/* An input that goes straight to an output is read last. That is safe only if it is the one output,
 * since any other may be the input's own array. */
static int is_read_in_place(const map_compiler *c, int input) {
    const map_pass *pass = c->pass;
    const int is_result = c->values[input].last_use == c->count;
    if (is_result && c->map->output_count > 1) return 0;
    if (!is_result) return is_in_rows(pass, &pass->operands[input]);
    const int output = c->map->input_count;
    if (stands_still(pass, output)) return is_in_rows(pass, &pass->operands[input]);
    return is_flat(pass, &pass->operands[input]) || !is_summed(pass, &pass->operands[output]);
}

/* Whether an input that is needed after this value might be the output's own array. */
static int may_clobber(const map_compiler *c, const map_operand *output, int value) {
    for (int i = 0; i < c->map->input_count; i++)
        if (c->values[i].place == i && c->values[i].last_use > value &&
            memcmp(c->pass->operands[i].strides, output->strides, sizeof output->strides) == 0)
            return 1;
    return 0;
}

/* The output that a value can be computed into, or -1. Only a flat one can be summed later. */
static int output_for(const map_compiler *c, int value) {
    const int inputs = c->map->input_count;
    int found = -1, is_summed_too = 0;
    for (int i = 0; i < c->map->output_count; i++) {
        const map_operand *output = &c->pass->operands[inputs + i];
        if (c->map->results[i] != value) continue;
        if (is_summed(c->pass, output))
            is_summed_too = 1;
        else if (is_in_rows(c->pass, output) && !may_clobber(c, output, value))
            found = inputs + i;
    }
    return found >= 0 && is_summed_too && !is_flat(c->pass, &c->pass->operands[found]) ? -1 : found;
}

static void emit_instruction(map_compiler *c, int value) {
    map_value *result = &c->values[value];
    cfund_map_instruction instruction = *instruction_of(c, value);
    const int count = operands_of(instruction.operation);
    for (int k = 0; k < count; k++) {
        map_value *operand = &c->values[instruction.operands[k]];
        instruction.operands[k] = operand->place;
        if (operand->last_use != value || operand->is_steady) continue;
        if (operand->place >= c->pass->operand_count)
            c->free_places[c->free_count++] = operand->place;
        operand->last_use = 0;
    }
    result->place = result->is_steady ? new_temporary(c) : output_for(c, value);
    if (result->place < 0) result->place = any_temporary(c);
    for (int k = count; k < 3; k++) instruction.operands[k] = result->place;
    emit_step(c, (map_step){STEP_COMPUTE, result->place, instruction});
}

static void emit_values(map_compiler *c, int steady) {
    for (int v = 0; v < c->count; v++) {
        map_value *value = &c->values[v];
        if (!value->last_use || value->is_steady != steady) continue;
        if (v >= c->map->input_count)
            emit_instruction(c, v);
        else if (!is_read_in_place(c, v))
            emit(c, STEP_COPY, value->place = new_temporary(c), CFUND_MAP_CONSTANT, v, v);
    }
}

/* Writes the pass's steps, and counts its temporaries. */
static void compile_steps(const cfund_map *map, map_pass *pass) {
    map_compiler c;
    int totals[CFUND_MAP_MAX_OPERANDS]; /* by place: the temporary in which a sum grows */
    const int first = map->input_count, end = pass->operand_count;
    c.map = map, c.pass = pass, c.count = first + map->instruction_count, c.free_count = 0;
    pass->temporaries = 0;
    study_values(&c);

    pass->before = pass->end = (map_step *)(pass->operands + end);
    emit_values(&c, 1);
    for (int i = first; i < end; i++) {
        totals[i] = stands_still(pass, i) ? new_temporary(&c) : 0;
        if (totals[i]) emit(&c, STEP_COMPUTE, totals[i], CFUND_MAP_CONSTANT, totals[i], totals[i]);
    }

    pass->each = pass->end;
    emit_values(&c, 0);
    for (int i = first, scratch = 0; i < end; i++) {
        const int from = c.values[map->results[i - first]].place;
        if (totals[i]) {
            emit(&c, STEP_COMPUTE, totals[i], CFUND_MAP_ADD, totals[i], from);
        } else if (is_summed(pass, &pass->operands[i])) {
            scratch = scratch ? scratch : any_temporary(&c);
            emit(&c, STEP_SUM, i, CFUND_MAP_CONSTANT, from, scratch);
        } else if (from != i) {
            emit(&c, STEP_COPY, i, CFUND_MAP_CONSTANT, from, from);
        }
    }

    pass->after = pass->end;
    for (int i = first; i < end; i++)
        if (totals[i]) emit(&c, STEP_SUM, i, CFUND_MAP_CONSTANT, totals[i], totals[i]);
}

#endif
