"""Padding that repeats the input's own cells, and its gradient. The C library pads with zeros."""

import functools
from collections.abc import Iterator

from cfund._checks import Array
from cfund._convolution.options import Pads, Shape
from cfund._native import copy, copy_into, empty, is_channels_last

Index = tuple[slice, ...]
Border = tuple[int, Index, Index]  # Its axis, its cells, and the cells that it repeats.


def check(sizes: Shape, pads: Pads, mode: str) -> None:
    """Refuse more padding than the axes have cells for."""
    for size, widths in zip(sizes, pads, strict=True):
        widest = {"reflect": size - 1, "circular": size}.get(mode, size and max(widths))
        if max(widths) > max(widest, 0):
            raise ValueError(
                f"padding_mode={mode!r} can add at most {max(widest, 0)} cells to each end of an "
                f"axis of {size}, got padding {pads}"
            )


def pad(x: Array, pads: Pads, mode: str) -> Array:
    """Return the batch `x` with its spatial axes padded."""
    sizes, interior, borders = _parts(x.shape[2:], pads, mode)
    padded = empty(x.shape[:2] + sizes, x.dtype, is_channels_last(x))
    copy_into(padded[interior], x)
    for _, border, source in borders:
        copy_into(padded[border], padded[source])
    return padded


def fold(gradient: Array, sizes: Shape, pads: Pads, mode: str) -> Array:
    """Turn the gradient for a padded batch, which is overwritten, into that for the batch."""
    _, interior, borders = _parts(sizes, pads, mode)
    for axis, border, source in reversed(borders):
        part, total = gradient[border], gradient[source]
        total += part.sum(axis, keepdims=True) if mode == "replicate" else part
    return copy(gradient[interior], is_channels_last(gradient))


@functools.lru_cache(maxsize=256)
def _parts(sizes: Shape, pads: Pads, mode: str) -> tuple[Shape, Index, list[Border]]:
    """Return the padded sizes, the cells of the input, and the borders."""
    check(sizes, pads, mode)
    padded = tuple(size + sum(widths) for size, widths in zip(sizes, pads, strict=True))
    return padded, _interior(sizes, pads), list(_borders(sizes, pads, mode))


def _interior(sizes: Shape, pads: Pads) -> Index:
    spatial = (slice(before, before + size) for size, (before, _) in zip(sizes, pads, strict=True))
    return (slice(None), slice(None), *spatial)


def _borders(sizes: Shape, pads: Pads, mode: str) -> Iterator[Border]:
    """Yield the borders in the order to fill."""
    interior = _interior(sizes, pads)
    for axis, (before, after) in enumerate(pads, start=2):
        start, end = interior[axis].start, interior[axis].stop
        sources = {
            "reflect": (slice(2 * start, start, -1), slice(end - 2, end - 2 - after, -1)),
            "replicate": (slice(start, start + 1), slice(end - 1, end)),
            "circular": (slice(end - before, end), slice(start, start + after)),
        }[mode]
        earlier, later = (slice(None),) * axis, interior[axis + 1 :]
        for border, source in zip((slice(0, start), slice(end, end + after)), sources, strict=True):
            if border.stop > border.start:
                if source.stop < 0:  # A reflection that runs to cell 0.
                    source = slice(source.start, None, -1)
                yield axis, (*earlier, border, *later), (*earlier, source, *later)
