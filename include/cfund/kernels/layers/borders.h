/* Padding with an array's own cells, or with zeros. A *place* is an index along a padded axis. */

/* Returns -1 for a zero. */
static inline ptrdiff_t cell_at(const cfund_borders_spec *s, int axis, ptrdiff_t place) {
    const ptrdiff_t size = s->size[axis], cell = place - s->before[axis];
    if (cell >= 0 && cell < size) return cell;
    if (s->mode == CFUND_ZEROS) return -1;
    if (s->mode == CFUND_REFLECT) return cell < 0 ? -cell : 2 * (size - 1) - cell;
    if (s->mode == CFUND_WRAP) return cell < 0 ? cell + size : cell - size;
    return cell < 0 ? 0 : size - 1;
}

/* Leads through the places of a cell: its own, then those in the borders, and then to -1. */
static ptrdiff_t next_place(const cfund_borders_spec *s, int axis, ptrdiff_t cell,
                            ptrdiff_t place) {
    const ptrdiff_t before = s->before[axis];
    for (place = place == before + cell ? 0 : place + 1;; place++) {
        if (place == before) place += s->size[axis];
        if (place == padded_size(s, axis)) return -1;
        if (cell_at(s, axis, place) == cell) return place;
    }
}

/* The places from `first` to `end` of one row. */
static void pad_row(const cfund_borders_spec *s, real *y, const real *x, ptrdiff_t first,
                    ptrdiff_t end) {
    const ptrdiff_t channels = s->channels, before = s->before[2];
    for (ptrdiff_t place = first, run; place < end; place += run) {
        run = place < before ? 1 : most(least(before + s->size[2], end) - place, 1);
        const ptrdiff_t cell = cell_at(s, 2, place);
        if (run * channels == 1)
            y[place] = cell < 0 ? 0 : x[cell];
        else if (cell < 0)
            fill(y + place * channels, 0, channels);
        else
            copy_run(y + place * channels, x + cell * channels, run * channels);
    }
}

/* The cells from `first` to `end` of one row. */
static void fold_row(const cfund_borders_spec *s, real *dx, const real *dy, ptrdiff_t first,
                     ptrdiff_t end, int adds) {
    const ptrdiff_t channels = s->channels, before = s->before[2];
    if (adds)
        add_run(dx + first * channels, dy + (before + first) * channels, (end - first) * channels);
    else
        copy_run(dx + first * channels, dy + (before + first) * channels, (end - first) * channels);
    for (ptrdiff_t i = 0; i < before + s->after[2]; i++) {
        const ptrdiff_t place = i < before ? i : i + s->size[2], cell = cell_at(s, 2, place);
        if (cell < first || cell >= end) continue;
        if (channels == 1)
            dx[cell] += dy[place];
        else
            add_run(dx + cell * channels, dy + place * channels, channels);
    }
}

static void borders_task(void *argument, ptrdiff_t task, int worker) {
    const borders_job *job = argument;
    const cfund_borders_spec spec = *job->spec, *s = &spec;
    const ptrdiff_t padded[] = {padded_size(s, 0), padded_size(s, 1), padded_size(s, 2)};
    const ptrdiff_t *to = s->backward ? s->size : padded, *from = s->backward ? padded : s->size;
    const ptrdiff_t start = task * job->part, row = start / to[2], pitch = from[2] * s->channels;
    ptrdiff_t first = start % to[2], left = least(job->part, job->cells - start);
    ptrdiff_t y = row % to[1], z = row / to[1] % to[0];
    const real *image = (const real *)job->source + row / to[1] / to[0] * from[0] * from[1] * pitch;
    real *out = (real *)job->out + row * to[2] * s->channels;
    (void)worker;
    for (; left > 0; left -= to[2] - first, first = 0, out += to[2] * s->channels) {
        const ptrdiff_t end = least(first + left, to[2]);
        if (s->backward) {
            int adds = 0;
            for (ptrdiff_t i = s->before[0] + z; i >= 0; i = next_place(s, 0, z, i))
                for (ptrdiff_t j = s->before[1] + y; j >= 0; j = next_place(s, 1, y, j), adds = 1)
                    fold_row(s, out, image + (i * from[1] + j) * pitch, first, end, adds);
        } else if (cell_at(s, 0, z) < 0 || cell_at(s, 1, y) < 0) {
            fill(out + first * s->channels, 0, (end - first) * s->channels);
        } else {
            pad_row(s, out, image + (cell_at(s, 0, z) * from[1] + cell_at(s, 1, y)) * pitch, first,
                    end);
        }
        if (++y == to[1]) y = 0, z++;
        if (z == to[0]) z = 0, image += from[0] * from[1] * pitch;
    }
}
