/* Runs the strips of a map, which api/map.h describes. */

/* `operation` must be a constant once inlined. */
CFUND_INLINE vec voperate(cfund_map_operation operation, vec a, vec b, vec c) {
    const vec zero = vset(0), one = vset(1);
    switch (operation) {
    case CFUND_MAP_ADD: return vadd(a, b);
    case CFUND_MAP_SUBTRACT: return vsub(a, b);
    case CFUND_MAP_MULTIPLY: return vmul(a, b);
    case CFUND_MAP_DIVIDE: return vdiv(a, b);
    case CFUND_MAP_NEGATIVE: return vmul(a, vset(-1));
    case CFUND_MAP_ABSOLUTE: return vabs(a);
    case CFUND_MAP_SIGN: return vselect(vless(zero, a), one, vselect(vless(a, zero), vset(-1), a));
    case CFUND_MAP_SQUARE: return vmul(a, a);
    case CFUND_MAP_SQRT: return vsqrt(a);
    case CFUND_MAP_RECIPROCAL: return vdiv(one, a);
    case CFUND_MAP_EXP: return vexp(a);
    case CFUND_MAP_LOG: return vlog(a);
    case CFUND_MAP_LOG1P: return vlog1p(a);
    case CFUND_MAP_MAXIMUM: return vselect(vequal(a, a), vmax(a, b), a);
    case CFUND_MAP_MINIMUM: return vselect(vequal(a, a), vmin(a, b), a);
    case CFUND_MAP_LESS: return vselect(vless(a, b), one, zero);
    case CFUND_MAP_LESS_EQUAL: return vselect(vless(a, b), one, vselect(vequal(a, b), one, zero));
    case CFUND_MAP_EQUAL: return vselect(vequal(a, b), one, zero);
    case CFUND_MAP_NOT_EQUAL: return vselect(vequal(a, b), zero, one);
    case CFUND_MAP_LEAK: return vselect(vless(zero, a), a, vmul(a, b));
    default: return vselect(vequal(a, zero), c, b);
    }
}

/* The result may be any of the operands. Those that the operation lacks must still be readable. */
CFUND_INLINE void operate(cfund_map_operation operation, operand_rows rows) {
    const ptrdiff_t whole = rows.cols / LANES * LANES, n = rows.cols - whole;
    for (ptrdiff_t row = 0; row < rows.count; row++) {
        real *to = rows.to + row * rows.to_pitch;
        const real *a = rows.from[0] + row * rows.from_pitch[0],
                   *b = rows.from[1] + row * rows.from_pitch[1];
        const real *c = rows.from[2] + row * rows.from_pitch[2];
        for (ptrdiff_t i = 0; i < whole; i += LANES)
            vstore(to + i, voperate(operation, vload(a + i), vload(b + i), vload(c + i)));
        if (n == 0) continue;
        const vec last = voperate(operation, vload_part(a + whole, n), vload_part(b + whole, n),
                                  vload_part(c + whole, n));
        vstore_part(to + whole, last, n);
    }
}

CFUND_INLINE const ptrdiff_t *strides_of(const map_pass *pass, int place, const ptrdiff_t *dense) {
    return place < pass->operand_count ? pass->operands[place].strides : dense;
}

CFUND_INLINE void compute_step(const map_pass *pass, const map_step *step, real *const *places,
                               const ptrdiff_t *extent, const ptrdiff_t *dense) {
    const cfund_map_instruction *instruction = &step->instruction;
    const cfund_activation activation = {instruction->activation, instruction->parameter};
    const int *from = instruction->operands;
    operand_rows rows = {places[step->to],
                         {places[from[0]], places[from[1]], places[from[2]]},
                         .count = 1,
                         .cols = dense[2] * extent[2]};
    if (step->kind == STEP_COMPUTE_ROWS) {
        rows.count = extent[1], rows.cols = extent[0];
        rows.to_pitch = strides_of(pass, step->to, dense)[1];
        for (int k = 0; k < 3; k++) rows.from_pitch[k] = strides_of(pass, from[k], dense)[1];
    }
#define CASE(name)                                                                                 \
    case CFUND_MAP_##name: operate(CFUND_MAP_##name, rows); break
    switch (instruction->operation) {
        CASE(ADD);
        CASE(SUBTRACT);
        CASE(MULTIPLY);
        CASE(DIVIDE);
        CASE(NEGATIVE);
        CASE(ABSOLUTE);
        CASE(SIGN);
        CASE(SQUARE);
        CASE(SQRT);
        CASE(RECIPROCAL);
        CASE(EXP);
        CASE(LOG);
        CASE(LOG1P);
        CASE(MAXIMUM);
        CASE(MINIMUM);
        CASE(LESS);
        CASE(LESS_EQUAL);
        CASE(EQUAL);
        CASE(NOT_EQUAL);
        CASE(WHERE);
        CASE(LEAK);
    case CFUND_MAP_ACTIVATE: activate_rows(&rows, activation); break;
    case CFUND_MAP_ACTIVATE_BACKWARD: activate_rows_backward(&rows, activation); break;
    default: fill(rows.to, (real)instruction->parameter, rows.cols);
    }
#undef CASE
}

/* ---- Moving and summing tiles ---- */

CFUND_NOINLINE void copy_tile(real *to, const ptrdiff_t *to_strides, const real *from,
                              const ptrdiff_t *from_strides, const ptrdiff_t *extent) {
    const ptrdiff_t cols = extent[0], rows = extent[1];
    for (ptrdiff_t layer = 0; layer < extent[2]; layer++) {
        real *target = to + layer * to_strides[2];
        const real *source = from + layer * from_strides[2];
        if (from_strides[0] == 0 && to_strides[0] == 1 && cols > 1)
            for (ptrdiff_t i = 0; i < rows; i++)
                fill(target + i * to_strides[1], source[i * from_strides[1]], cols);
        else if (rows == 1 && (from_strides[0] != 1 || to_strides[0] != 1))
            for (ptrdiff_t j = 0; j < cols; j++)
                target[j * to_strides[0]] = source[j * from_strides[0]];
        else
            copy_matrix(target, to_strides[1], to_strides[0], source, from_strides[1],
                        from_strides[0], rows, cols);
    }
}

/* Leaves the sum of two or more dense rows at `to`, by adding halves. The rest of `to` is spoilt.
 */
CFUND_NOINLINE void fold_rows(real *to, const real *from, ptrdiff_t rows, ptrdiff_t cols) {
    for (; rows > 1; rows -= rows / 2, from = to) {
        const ptrdiff_t half = rows / 2 * cols, middle = rows % 2 * cols;
        operate(CFUND_MAP_ADD,
                (operand_rows){to, {from, from + half + middle, from}, .count = 1, .cols = half});
        if (from != to) copy_run(to + half, from + half, middle);
    }
}

CFUND_INLINE real sum_run(const real *x, ptrdiff_t count) {
    vec sums[4] = {vset(0), vset(0), vset(0), vset(0)};
    ptrdiff_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        CFUND_UNROLL
        for (int k = 0; k < 4; k++) sums[k] = vadd(sums[k], vload(x + i + k * LANES));
    }
    for (; i < count; i += LANES) sums[0] = vadd(sums[0], load_lanes(x + i, count - i));
    return vsum(vadd(vadd(sums[0], sums[1]), vadd(sums[2], sums[3])));
}

/* Sums a dense tile over the axes along which `to` does not move. */
CFUND_NOINLINE void sum_tile(real *to, const ptrdiff_t *to_strides, const real *from, real *scratch,
                             const ptrdiff_t *extent) {
    const ptrdiff_t cols = extent[0], strides[] = {1, cols, cols * extent[1]};
    ptrdiff_t left[] = {cols, extent[1], extent[2]};
    if (to_strides[2] == 0 && left[2] > 1) {
        fold_rows(scratch, from, left[2], strides[2]);
        from = scratch, left[2] = 1;
    }
    if (to_strides[1] == 0 && left[1] > 1) {
        for (ptrdiff_t at = 0; at < left[2] * strides[2]; at += strides[2])
            fold_rows(scratch + at, from + at, left[1], cols);
        from = scratch, left[1] = 1;
    }
    if (to_strides[0] != 0) {
        copy_tile(to, to_strides, from, strides, left);
        return;
    }
    for (ptrdiff_t layer = 0; layer < left[2]; layer++)
        for (ptrdiff_t i = 0; i < left[1]; i++)
            to[layer * to_strides[2] + i * to_strides[1]] =
                sum_run(from + layer * strides[2] + i * cols, cols);
}

/* ---- Strips ---- */

CFUND_NOINLINE void run_steps(const map_pass *pass, const map_step *step, const map_step *end,
                              real *const *places, const ptrdiff_t *extent) {
    const ptrdiff_t dense[] = {1, extent[0], extent[0] * extent[1]};
    for (; step < end; step++) {
        const int to = step->to, *from = step->instruction.operands;
        if (step->kind == STEP_COMPUTE || step->kind == STEP_COMPUTE_ROWS)
            compute_step(pass, step, places, extent, dense);
        else if (step->kind == STEP_SUM)
            sum_tile(places[to], strides_of(pass, to, dense), places[from[0]], places[from[1]],
                     extent);
        else
            copy_tile(places[to], strides_of(pass, to, dense), places[from[0]],
                      strides_of(pass, from[0], dense), extent);
    }
}

/* Starts an operand's next tile on its way from memory. Narrow gaps come too, since another operand
 * mostly lies in them. A compiler may drop a call that only fetches, so this is inlined. */
CFUND_INLINE void fetch_next_tile(const map_pass *pass, int operand, const real *tile,
                                  const ptrdiff_t *extent) {
    const ptrdiff_t *strides = pass->operands[operand].strides;
    const real *next = tile + extent[pass->along] * strides[pass->along];
    ptrdiff_t run = extent[0], rows = extent[1];
    if (strides[0] != 1 || next == tile) return;
    if (strides[1] >= 0 && strides[1] <= 2 * run) run += strides[1] * (rows - 1), rows = 1;
    for (ptrdiff_t row = 0; row < rows; row++)
        for (ptrdiff_t i = 0; i < run; i += LINE_BYTES / sizeof(real))
            cfund_prefetch(next + row * strides[1] + i);
}

/* Each step would wait for its own operands, and then leave the memory idle. So the next tile's are
 * fetched between the steps. */
static void run_and_fetch(const map_pass *pass, real *const *places, const ptrdiff_t *extent) {
    const ptrdiff_t steps = pass->after - pass->each, count = pass->operand_count;
    for (ptrdiff_t i = 0, fetched = 0; i < steps; i++) {
        for (; fetched * steps < (i + 1) * count; fetched++)
            fetch_next_tile(pass, (int)fetched, places[fetched], extent);
        run_steps(pass, pass->each + i, pass->each + i + 1, places, extent);
    }
}

static void map_task(void *argument, ptrdiff_t task, int worker) {
    const map_job *job = argument;
    const map_pass *pass = job->pass;
    const map_operand *operands = pass->operands;
    const int count = pass->operand_count, along = pass->along;
    CFUND_ALIGNED real scratch[MAP_SCRATCH_SIZE];
    real *places[MAP_PLACES];
    ptrdiff_t extent[CFUND_MAP_MAX_RANK];
    (void)worker;
    for (int i = 0; i < count; i++)
        places[i] = operands[i].array < 0 ? (real *)(job->workspace + operands[i].offset)
                                          : (real *)job->arrays[operands[i].array];
    for (int i = 0; i < pass->temporaries; i++)
        places[count + i] = scratch + i * pass->temporary_size;
    memcpy(extent, pass->strip, sizeof extent);
    for (int axis = 0; task > 0; task /= pass->strips[axis++]) {
        const ptrdiff_t strip = task % pass->strips[axis];
        extent[axis] = least(extent[axis], pass->shape[axis] - strip * extent[axis]);
        for (int i = 0; i < count; i++) places[i] += strip * operands[i].strip_strides[axis];
    }

    /* No tile reaches across a later axis than `along`, so a short last tile is a prefix. */
    const ptrdiff_t length = extent[along], tile = least(pass->tile[along], length);
    extent[along] = tile;
    if (pass->before < pass->each) run_steps(pass, pass->before, pass->each, places, extent);
    for (ptrdiff_t left = length;;) {
        if (pass->fetches)
            run_and_fetch(pass, places, extent);
        else
            run_steps(pass, pass->each, pass->after, places, extent);
        if ((left -= tile) <= 0) break;
        extent[along] = least(tile, left);
        for (int i = 0; i < count; i++) places[i] += tile * operands[i].strides[along];
    }
    extent[along] = tile;
    if (pass->after < pass->end) run_steps(pass, pass->after, pass->end, places, extent);
}
