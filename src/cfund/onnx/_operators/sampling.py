"""Reading an image between its cells, at places that are data."""

import itertools
import math
from typing import Literal

import numpy as np

from cfund._checks import Array
from cfund._core.tracer import Value
from cfund.nn import functional as F
from cfund.onnx._limits import check_size
from cfund.onnx._operators.resizing import cubic_weights
from cfund.onnx._operators.table import Flag, Numbers, Seen, operator


@operator("AffineGrid")
def affine_grid(theta: Value, size: Numbers, *, align_corners: Flag = 0) -> Value:
    check_size(size[2:])
    ends = [1 if align_corners else 1 - 1 / n for n in size[2:]]
    axes = [np.linspace(-end, end, n) for end, n in zip(ends, size[2:], strict=True)]
    places = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], -1)
    grid = places.reshape(-1, len(axes) + 1).astype(theta.dtype) @ theta.mT
    return grid.reshape(len(theta), *size[2:], len(axes))


def _taps(places: Value, mode: str) -> list[tuple[Value, Value]]:
    """Return the cells around each place along one axis, with their weights."""
    if mode == "nearest":
        return [(np.rint(F.detach(places)), np.ones((), places.dtype))]
    before = np.floor(F.detach(places))
    past = places - before
    if mode.endswith("linear"):
        return [(before, 1 - past), (before + 1, past)]
    return [(before + i, cubic_weights(abs(past - i), -0.75)) for i in range(-1, 3)]


@operator("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: Flag = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    """The grid goes from -1 to 1, and has its coordinates with the last axis first."""
    if (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), x.ndim - 2):
        raise ValueError(f"a grid of shape {grid.shape} does not fit {x.shape}")
    axes = []
    for i, size in enumerate(x.shape[2:]):
        places = ((grid[..., -1 - i] + 1) * (size - align_corners) - (1 - align_corners)) / 2
        taps, period = [], max(2 * (size - align_corners), 1)
        for cell, weight in _taps(places, mode):
            if padding_mode == "reflection":
                cell = np.minimum(cell % period, period - (1 - align_corners) - cell % period)
            elif padding_mode == "zeros":
                weight = np.where((cell >= 0) & (cell < size), weight, 0)
            inside = np.where(cell > 0, np.minimum(cell, size - 1), 0)
            taps.append((inside.astype(np.intp) * math.prod(x.shape[3 + i :]), weight))
        axes.append(taps)
    table = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]).astype(grid.dtype, copy=False)
    first_rows = np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2)) * math.prod(x.shape[2:])
    y: Value = 0
    for corner in itertools.product(*axes):
        offsets, weights = zip(*corner, strict=True)
        share: Value = math.prod(weights)
        y = y + F.embedding(sum(offsets, first_rows), table) * share[..., None]
    return np.moveaxis(y, -1, 1).astype(x.dtype, copy=False)


def _bin_means(start: float, length: float, bins: int, samples: int, size: int) -> Array:
    """Return the weight of each cell of an axis in each bin's mean, as (bins, size)."""
    samples = samples or max(math.ceil(length / bins), 0)
    check_size((bins, samples, size))
    steps = np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)
    places = (start + steps * length / bins)[..., None]
    weights = np.maximum(1 - abs(places.clip(0, size - 1) - np.arange(size)), 0)
    return (weights * ((places >= -1) & (places <= size))).sum(1) / max(samples, 1)  # type: ignore[no-any-return]


@operator("RoiAlign", since=16)
def regions(
    x: Value,
    boxes: Seen,
    samples: Seen,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """A box is (left, top, right, bottom). Its means are a product with a matrix on each side."""
    is_centred, bins = coordinate_transformation_mode == "half_pixel", (output_height, output_width)
    corners = boxes.reshape(-1, 2, 2)[..., ::-1] * spatial_scale - 0.5 * is_centred
    parts = []
    for sample, (start, end) in zip(samples.tolist(), corners, strict=True):
        lengths = end - start if is_centred else np.maximum(end - start, 1)
        down, across = map(_bin_means, start, lengths, bins, [sampling_ratio] * 2, x.shape[2:])
        rows, columns = (_used(weights) for weights in (down, across))
        down, across = down[:, rows].astype(x.dtype), across[:, columns].astype(x.dtype)
        parts.append(down @ x[sample, :, rows, columns] @ across.T)
    return np.stack(parts) if parts else np.zeros((0, x.shape[1], *bins), x.dtype)


def _used(weights: Array) -> slice:
    cells = np.flatnonzero(weights.any(0)).tolist() or [0]
    return slice(cells[0], cells[-1] + 1)


@operator("RoiAlign", passes_on=regions)
def older_regions(x: Value, boxes: Seen, samples: Seen, **options: Value) -> Value:
    return regions(x, boxes, samples, coordinate_transformation_mode="output_half_pixel", **options)
