/* Look-ups and dropout. */

static void look_up_task(void *argument, ptrdiff_t task, int worker) {
    look_up_job *job = argument;
    const ptrdiff_t rows = job->rows, columns = job->columns, *tokens = job->tokens;
    const ptrdiff_t end = least((task + 1) * job->part, job->count);
    const real *table = job->source;
    real *out = job->out;
    (void)worker;
    for (ptrdiff_t i = task * job->part; i < end; i++) {
        const ptrdiff_t token = tokens[i];
        if (token >= 0 && token < rows)
            copy_run(out + i * columns, table + token * columns, columns);
        else
            cfund_atomic_store(&job->failed, 1);
    }
}

static inline ptrdiff_t chunk_end(const pointwise_job *job, ptrdiff_t task) {
    const cfund_layout layout = job->layout;
    return least((task + 1) * LAYER_CHUNK, layout.samples * layout.channels * layout.positions);
}

/* Each task reads all the tokens and adds up its own, so the sums run in the tokens' order.
 * It checks only its share of them. */
static void sum_by_token_task(void *argument, ptrdiff_t task, int worker) {
    look_up_job *job = argument;
    enum { AT_ONCE = 1024 };
    const ptrdiff_t columns = job->columns, *tokens = job->tokens;
    const ptrdiff_t first = task * job->part, own = least(job->part, job->rows - first);
    const real *dy = job->source;
    real *table = (real *)job->out + first * columns;
    (void)worker;
    fill(table, 0, own * columns);
    for (ptrdiff_t start = 0, count = job->count; start < count; start += AT_ONCE) {
        /* Listing them first takes no branch that the tokens would decide. */
        uint16_t mine[AT_ONCE], *end = mine;
        const ptrdiff_t length = least(AT_ONCE, count - start);
        for (ptrdiff_t i = 0; i < length; i++) {
            *end = (uint16_t)i;
            end += (size_t)tokens[start + i] - (size_t)first < (size_t)own;
        }
        for (const uint16_t *i = mine; i < end; i++) {
            /* Another thread may have changed the token since. */
            const size_t row = (size_t)tokens[start + *i] - (size_t)first;
            if (row < (size_t)own)
                add_run(table + (ptrdiff_t)row * columns, dy + (start + *i) * columns, columns);
        }
    }
    const ptrdiff_t share = ceil_div(job->count, ceil_div(most(job->rows, 1), job->part));
    for (ptrdiff_t i = task * share; i < least((task + 1) * share, job->count); i++)
        if ((size_t)tokens[i] >= (size_t)job->rows) cfund_atomic_store(&job->failed, 1);
}

/* Multiplies by the gain or by zero, as a hash of each element's index and both halves of the key
 * decides. The vector headers have no integers, so the hashing is left to the compiler. */
CFUND_INLINE void dropout_run(real *y, const real *x, ptrdiff_t count, uint32_t index,
                              uint32_t step, uint64_t key, real threshold, real gain) {
    const uint32_t odd = 0x9e3779b1u;
    for (ptrdiff_t i = 0; i < count; i += LANES, index += LANES * step) {
        real draws[LANES];
        for (uint32_t lane = 0; lane < LANES; lane++) {
            uint32_t hash = (index + lane * step) * odd + (uint32_t)key;
            hash = (hash ^ hash >> 16) * 0x85ebca6bu + (uint32_t)(key >> 32);
            hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
            draws[lane] = (real)(int32_t)((hash ^ hash >> 16) * odd >> 8);
        }
        const vec mask = vselect(vless(vload(draws), vset(threshold)), vset(0), vset(gain));
        store_lanes(y + i, vmul(load_lanes(x + i, count - i), mask), count - i);
    }
}

/* Indices are those of C order, so in channels-last memory they jump along each row. */
static void dropout_task(void *argument, ptrdiff_t task, int worker) {
    const pointwise_job job = *(const pointwise_job *)argument;
    const uint64_t key = *(const uint64_t *)job.other;
    const ptrdiff_t channels = job.layout.channels, positions = job.layout.positions;
    const ptrdiff_t first = task * LAYER_CHUNK, end = chunk_end(&job, task);
    const real threshold = (real)ceil(job.rate * 0x1p24); /* Draws have 24 bits. */
    const real gain = job.rate < 1 ? (real)(1 / (1 - job.rate)) : 0, *x = job.x;
    real *y = job.out;
    (void)worker;
    if (!job.layout.channels_last) {
        dropout_run(y + first, x + first, end - first, (uint32_t)first, 1, key, threshold, gain);
        return;
    }
    ptrdiff_t row = ceil_div(first, channels), position = row % positions;
    for (; row * channels < end; row++, position = position + 1 < positions ? position + 1 : 0)
        dropout_run(y + row * channels, x + row * channels, channels,
                    (uint32_t)((row - position) * channels + position), (uint32_t)positions, key,
                    threshold, gain);
}
