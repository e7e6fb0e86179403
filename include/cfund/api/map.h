/* A map as api/map.c plans it, and kernels/layers/map.h runs it.
 *
 * Axes are sorted with the fastest first. A *tile* is a box over the first three that fits L1, and
 * each step of the program works on a whole tile: as one flat run, or row by row if there are gaps.
 * An operand whose tile has short rows, repeats or another order goes through a temporary.
 *
 * A task is a *strip* of tiles along one axis. What does not change along it (constants, broadcast
 * operands, and all that follows from those alone) is computed once, before the strip. A sum along
 * it grows in a temporary, and is reduced once, after the strip.
 *
 * Where several strips share a sum, each writes a part, and a later *pass* sums the parts. So long
 * sums are trees, which the shape alone decides. */
#ifndef CFUND_MAP_H
#define CFUND_MAP_H

#include "cfund/api/layers.h"

#define TILE_AXES 3
/* Each value has at most one temporary, and each output one more. They lie on the stack. */
#define MAP_VALUES (CFUND_MAP_MAX_OPERANDS + CFUND_MAP_MAX_INSTRUCTIONS)
#define MAP_PLACES (MAP_VALUES + CFUND_MAP_MAX_OPERANDS + 1)
/* Elements that fill whole vectors on any CPU. No tile need be smaller. */
#define WHOLE_VECTORS 16
#define MAP_SCRATCH_SIZE (MAP_PLACES * WHOLE_VECTORS)

typedef enum {
    STEP_COMPUTE,      /* to = the instruction's operation of its operands */
    STEP_COMPUTE_ROWS, /* the same, where a place has gaps between its rows */
    STEP_COPY,         /* to = operand 0, at any strides */
    STEP_SUM           /* the same, summed where `to` has no stride; operand 1 is scratch */
} map_step_kind;

/* Steps name *places*: first the operands, then the temporaries. */
typedef struct {
    map_step_kind kind;
    int to;
    cfund_map_instruction instruction;
} map_step;

typedef struct {
    int array;        /* among those of the call, or -1 for parts of a sum */
    ptrdiff_t offset; /* of such parts in the workspace, in bytes */
    ptrdiff_t strides[CFUND_MAP_MAX_RANK], strip_strides[CFUND_MAP_MAX_RANK];
} map_operand;

typedef struct map_pass {
    struct map_pass *next;
    int along, workers;
    int fetches; /* each next tile, since the arrays are too large to lie in a near cache */
    ptrdiff_t shape[CFUND_MAP_MAX_RANK], tile[CFUND_MAP_MAX_RANK];
    ptrdiff_t strip[CFUND_MAP_MAX_RANK], strips[CFUND_MAP_MAX_RANK], tasks;
    int operand_count, temporaries;
    ptrdiff_t temporary_size;
    map_step *before, *each, *after, *end; /* the three parts of the program */
    map_operand operands[];                /* and after them, the steps */
} map_pass;

typedef struct {
    const map_pass *pass;
    void *const *arrays;
    char *workspace;
} map_job;

#endif
