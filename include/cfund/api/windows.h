/* The windows of pooling and upsampling, along one axis. */
#ifndef CFUND_WINDOWS_H
#define CFUND_WINDOWS_H

#include "cfund/api/layers.h"

/* From a window's first cell to just past its last, padding included. Both rise with the output. */
typedef struct {
    ptrdiff_t start, end;
} cell_window;

CFUND_INLINE cell_window sliding_window(const cfund_resampling *layer, int axis, ptrdiff_t i) {
    const ptrdiff_t start = i * layer->stride[axis] - layer->padding[axis];
    return (cell_window){start, start + (layer->kernel[axis] - 1) * layer->dilation[axis] + 1};
}

/* The inputs in a window. An empty one starts just past the axis. */
static inline cell_span cells_inside(cell_window cells, ptrdiff_t n, ptrdiff_t step) {
    const ptrdiff_t end = least(cells.end, n);
    ptrdiff_t first = cells.start;
    if (first < 0) first += round_up(-first, step);
    if (first >= end) return (cell_span){n, 0};
    return (cell_span){first, step == 1 ? end - first : ceil_div(end - first, step)};
}

/* This axis's factor of the weight that a mean gives to each cell of the window. */
static inline double window_weight(const cfund_resampling *layer, int axis, cell_window cells) {
    if (layer->divisor != 0) return axis == 0 ? 1 / layer->divisor : 1;
    const int padded = layer->windows == CFUND_SLIDING && layer->count_padding;
    const ptrdiff_t margin = padded ? layer->padding[axis] : 0;
    return 1 / (double)(least(cells.end, layer->input[axis] + margin) - most(cells.start, -margin));
}

#endif
