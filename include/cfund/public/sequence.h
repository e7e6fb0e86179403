/* A list of plans that is itself a plan: a whole model, or a part of one. */
#ifndef CFUND_PUBLIC_SEQUENCE_H
#define CFUND_PUBLIC_SEQUENCE_H

enum {
    CFUND_NOWHERE = -1, /* for an optional array that is left out */
    CFUND_SCRATCH = -2  /* workspace, which holds values from one step to another */
};

/* Where one array of a step starts: so many bytes into an array of the sequence. */
typedef struct {
    ptrdiff_t array, offset;
} cfund_place;

typedef struct {
    const cfund_plan *plan;    /* It must outlive the sequence. */
    const cfund_place *places; /* one for each of its arrays */
} cfund_step;

typedef struct {
    int array_count;
    const cfund_array_info *arrays; /* One of CFUND_BYTES can hold arrays of any kind. */
    ptrdiff_t scratch_bytes, step_count;
    const cfund_step *steps;
    /* The steps do not depend on each other, so each is one thread's task. Then there is no
     * scratch, and each step has workspace that stays in its thread's cache. */
    int side_by_side;
} cfund_sequence;

/* A step that would reach outside its place is a bad shape. */
cfund_status cfund_plan_sequence(const cfund_context *context, const cfund_sequence *sequence,
                                 cfund_plan **plan);

#endif
