"""Resize and Upsample: by a kernel where one reads the same places, and else axis by axis."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cfund._checks import Array
from cfund._compile.forms import form_of
from cfund._core.axes import Shape
from cfund._core.op import Op
from cfund._core.tracer import Value, apply
from cfund._ops.indexing import along
from cfund.nn import functional as F
from cfund.onnx._limits import check_size
from cfund.onnx._operators.table import Flag, Numbers, is_exported, operator

_Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_SAVED_COORDINATES = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
_TIE = 1e-6  # How near to halfway a place must be to count as that, as in ONNX Runtime.
_ROUNDED: dict[str, Any] = {
    "round_prefer_floor": lambda places: np.ceil(places.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


class _Axis(NamedTuple):
    """An axis of `size` cells that gets `count`."""

    size: int
    count: int  # type: ignore[assignment]
    scale: float
    region: tuple[float, float] = (0, 1)

    def places(self, coordinates: str) -> Array:
        """Return where each new cell lies among the old. It rounds as runtimes do, in float32."""
        size, count, _, (start, end) = self
        cells, scale = np.arange(count, dtype=np.float32), np.float32(self.scale)
        centred = (cells + 0.5) / scale - 0.5
        if coordinates in ("align_corners", "tf_crop_and_resize"):
            if count == 1:
                return np.full(1, (start + end) * (size - 1) / 2 * (coordinates != "align_corners"))
            return start * (size - 1) + cells * (end - start) * (size - 1) / (count - 1)
        return {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (size - count / scale) / 2,
            "pytorch_half_pixel": centred * (count > 1),
            "asymmetric": cells / scale,
            "tf_half_pixel_for_nn": (cells + 0.5) / scale,
        }[coordinates]


def cubic_weights(distances: Value, a: float) -> Value:
    """Return the weights of cells at these distances from a place."""
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = a * (distances - 1) * (distances - 2) ** 2
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))


def _taps(
    places: Array, size: int, cubic: float | None, stretch: float, inside_only: bool
) -> tuple[Array, Array]:
    """Return the cells that each place reads, and their weights, both as (taps, places)."""
    radius = int(np.ceil((1 if cubic is None else 2) * stretch))
    cells = np.floor(places).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
    distances = abs(cells - places) / stretch
    weights = np.maximum(1 - distances, 0) if cubic is None else cubic_weights(distances, cubic)
    weights = weights * ((cells >= 0) & (cells < size)) if inside_only else weights
    return cells.clip(0, size - 1), weights / weights.sum(0)


def _by_kernel(x: Value, axes: Sequence[_Axis], places: Sequence[Array], is_linear: bool) -> Value:
    """Return the result if `F.interpolate` reads these places, and else None."""
    if x.dtype.kind != "f" or x.ndim - 2 not in _LINEAR_MODES:
        return None
    if any(axis.size != axis.count for axis in axes[:2]):
        return None

    def reads(coordinates: str) -> bool:
        own = [_Axis(size, count, count / size).places(coordinates) for size, count, *_ in axes]
        return all(
            np.allclose(a.clip(0, axis.size - 1), b.clip(0, axis.size - 1), 1e-6, 1e-6)
            for axis, a, b in zip(
                axes, places, own if is_linear else map(np.floor, own), strict=True
            )
        )

    sizes = [axis.count for axis in axes[2:]]
    if not is_linear:
        repeats = not any(axis.count % axis.size for axis in axes) and reads("asymmetric")
        factors = [axis.count // axis.size for axis in axes[2:]]
        return F.interpolate(x, scale_factor=factors) if repeats else None
    for coordinates in filter(reads, ("half_pixel", "align_corners")):
        mode, corners = _LINEAR_MODES[x.ndim - 2], coordinates == "align_corners"
        return F.interpolate(x, sizes, mode=mode, align_corners=corners)
    return None


def _new_axes(
    shape: Sequence[int], axes: Any, region: Any, scales: Any, sizes: Any, policy: str
) -> list[_Axis]:
    axes = normalize_axis_tuple(axes or range(len(shape)), len(shape))
    old = [int(shape[axis]) for axis in axes]
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [int(scales[0] * size + 0.5) for size in old]
    if not scales or min(scales) <= 0 or not all(shape):
        raise ValueError(f"an input of shape {shape} cannot be resized by the scales {scales}")
    sizes = sizes or [int(np.float32(f) * np.float32(n)) for f, n in zip(scales, old, strict=True)]
    region = region or [0] * len(axes) + [1] * len(axes)
    regions = zip(region[: len(axes)], region[len(axes) :], strict=True)
    new = dict(zip(axes, map(_Axis, old, sizes, scales, regions), strict=True))
    return [new.get(axis, _Axis(size, size, 1)) for axis, size in enumerate(shape)]


class Resized(Op):
    """A Resize that `save` writes back whole. Spelt out, it holds the places for one size."""

    shape: Shape
    scales: tuple[float, ...]  # If these and not the shape were given.
    attributes: tuple[tuple[str, Any], ...]

    def run(self, x: Array) -> Any:
        sizes = None if self.scales else self.shape
        return resize(x, None, self.scales, sizes, **dict(self.attributes))


form_of(Resized)(lambda op, x: (op.shape, x.dtype))


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Numbers = None,
    scales: Numbers = None,
    sizes: Numbers = None,
    *,
    antialias: Flag = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: _Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
) -> Value:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    new = _new_axes(x.shape, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    check_size([axis.count for axis in new])
    changed = [i for i, axis in enumerate(new) if axis != _Axis(axis.size, axis.size, 1)]
    is_newer = antialias or keep_aspect_ratio_policy != "stretch"  # Than the opset of `save`.
    is_savable = not is_newer and coordinate_transformation_mode in _SAVED_COORDINATES
    if is_exported(x) and is_savable and (sizes or changed):
        attributes = (
            ("coordinate_transformation_mode", coordinate_transformation_mode),
            ("cubic_coeff_a", cubic_coeff_a),
            ("exclude_outside", exclude_outside),
            ("mode", mode),
            ("nearest_mode", nearest_mode),
        )
        factors = () if sizes else tuple(axis.scale for axis in new)
        return apply(Resized(tuple(axis.count for axis in new), factors, attributes), x)
    exact = [
        axis.places(coordinate_transformation_mode) if i in changed else np.arange(axis.size)
        for i, axis in enumerate(new)
    ]
    places = list(map(_ROUNDED[nearest_mode], exact)) if mode == "nearest" else exact
    stretches = [1 / min(axis.scale, 1) if antialias else 1 for axis in new]
    is_plain = mode != "cubic" and not crops and max(stretches) == 1
    if changed and is_plain and (y := _by_kernel(x, new, places, mode == "linear")) is not None:
        return y

    y, cubic = x, cubic_coeff_a if mode == "cubic" else None
    for i in changed:
        size, spread = new[i].size, (-1, *[1] * (x.ndim - 1 - i))
        if mode == "nearest":
            y = y[along(i, places[i].astype(np.intp).clip(0, size - 1))]
        else:
            cells, weights = _taps(places[i], size, cubic, stretches[i], bool(exclude_outside))
            weights = weights.astype(np.result_type(x.dtype, np.float32))
            y = sum(y[along(i, c)] * w.reshape(spread) for c, w in zip(cells, weights, strict=True))
        if crops:
            is_outside = (exact[i] < 0) | (exact[i] > size - 1)
            y = np.where(is_outside.reshape(spread), extrapolation_value, y)
    is_rounded = x.dtype.kind != "f" and mode != "nearest"
    y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if is_rounded else y
    return y.astype(x.dtype, copy=False)


@operator("Resize", "Upsample")
def upsample(x: Value, scales: Numbers, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    """The older form. Its nearest cell is the one before, or where it shrinks, the one after."""
    options: Any = {"coordinate_transformation_mode": "asymmetric", "mode": mode}
    for rounding, pick in (("floor", max), ("ceil", min)):
        x = resize(x, None, [pick(f, 1) for f in scales], nearest_mode=rounding, **options)  # type: ignore[arg-type]
    return x
