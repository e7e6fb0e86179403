"""Drawing a directed acyclic graph in layers, causes above their effects.

Each layer is a band as tall as its tallest label. Inside a band a line is upright, in its own
node's column or in one kept free for it, and it bends only in the gaps between bands. So no line
crosses a node. Lengths are in inches, before the drawing is scaled to fit.
"""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from cfund._checks import Array
from cfund._optional import require
from cfund._plotting import axes, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Edge = tuple[Hashable, Hashable]
Route = list[Hashable]  # An edge's two ends, with a placeholder for each layer between them.

_FONT_POINTS = 10.0
_LINE_INCHES = 0.175  # At that font size.
_PADDING = 0.5  # Around a label, in font sizes.
_CLEARANCE = 0.3  # Between neighbours in a layer.
_GAP = 0.5  # Between layers, at the least.
_LARGEST_INCHES = 30.0
_SMALLEST_SCALE = 0.1  # Matplotlib has no font below one point.
_SWEEPS = 4


def draw_dag(
    nodes: Sequence[Hashable],
    edges: Iterable[Edge],
    *,
    bidirected: Iterable[Edge] = (),
    colors: Mapping[Any, str] | None = None,
    notes: Mapping[Any, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw `edges` as arrows and `bidirected` as dashed two-headed ones, and return the axes.

    `colors` fills some nodes, and `notes` puts lines of text under their names.
    """
    patches = require("matplotlib.patches", "plot")
    colors, notes, edges = colors or {}, notes or {}, list(edges)
    wrap = textwrap.TextWrapper(20, break_long_words=False).wrap
    lines = {n: wrap(str(n)) + notes.get(n, "").splitlines() for n in nodes}
    layout = _Layout({n: _size(lines[n]) for n in nodes}, edges, list(bidirected))
    ax, scale = _fitted_axes(ax, layout.extent)
    boxes = {}
    for node in nodes:
        box = {
            "boxstyle": f"round,pad={_PADDING}",
            "fc": colors.get(node, "white"),
            "ec": "0.3",
            "lw": scale,
        }
        x, y = layout.centre(node)
        text = literal("\n".join(lines[node]))
        label = ax.text(x, y, text, ha="center", va="center", size=_FONT_POINTS * scale, bbox=box)
        boxes[node] = label.get_bbox_patch()
    for number, route in enumerate(layout.routes):
        curve = layout.curve(number)
        style: dict[str, Any] = {"arrowstyle": "-|>", "color": "0.25"}
        if number >= len(edges):
            style = {"arrowstyle": "<|-|>", "color": "tab:red", "linestyle": "--"}
        # Arrows come after the labels, whose boxes have no size until they are drawn.
        style |= {"mutation_scale": 12 * scale, "linewidth": scale, "zorder": 4}
        style |= {"patchA": boxes[route[0]], "patchB": boxes[route[-1]]}
        style |= {"shrinkA": scale, "shrinkB": scale, "connectionstyle": _along(curve, ax)}
        ax.add_artist(patches.FancyArrowPatch(curve[0], curve[-1], **style))
    return ax


def _size(lines: Sequence[str]) -> tuple[float, float]:
    """Return the width and height of the box around a label."""
    measure = require("matplotlib.textpath", "plot").text_to_path.get_text_width_height_descent
    font = require("matplotlib.font_manager", "plot").FontProperties(size=_FONT_POINTS)
    points = max((measure(line, font, False)[0] for line in lines), default=0)
    padding = 2 * _PADDING * _FONT_POINTS / 72
    return 1.05 * points / 72 + padding, _LINE_INCHES * max(len(lines), 1) + padding


def _fitted_axes(ax: Axes | None, extent: Array) -> tuple[Axes, float]:
    """Return axes that show `extent` from the origin, and the scale at which it fits them."""
    size = np.maximum(extent * min(1, _LARGEST_INCHES / extent.max()), 1) + 0.1
    ax = axes(ax, (size[0], size[1]))
    ax.set_axis_off()
    figure: Any = ax.figure
    if (engine := figure.figure.get_layout_engine()) is not None:
        engine.execute(figure.figure)  # Or the axes would change their size after it is read.
    room = np.array(ax.bbox.size) / figure.dpi
    scale = max(min(1.0, *room / extent), _SMALLEST_SCALE)
    # Spare room spreads the nodes a little, and the rest is margin.
    margins = np.maximum(room / scale / 1.3 - extent, 0) / 2
    ax.set(xlim=(-margins[0], extent[0] + margins[0]), ylim=(extent[1] + margins[1], -margins[1]))
    return ax, scale


def _along(curve: Array, ax: Axes) -> Any:
    """Return a connection style that follows cubic Bézier pieces, given in data coordinates."""
    path = require("matplotlib.path", "plot").Path
    codes = [path.MOVETO] + [path.CURVE4] * (len(curve) - 1)
    style = require("matplotlib.patches", "plot").ConnectionStyle.Arc3()
    style.connect = lambda *_: path(ax.transData.transform(curve), codes)
    return style


class _Layout:
    """Where the nodes and lines go, with y growing downwards."""

    def __init__(
        self, sizes: dict[Hashable, tuple[float, float]], edges: list[Edge], bidirected: list[Edge]
    ) -> None:
        self._sizes, self._depth = sizes, _depths(list(sizes), edges)
        self.routes = [self._route(*edge) for edge in edges]
        self.routes += [
            self._route(*sorted(ends, key=self._depth.__getitem__)) for ends in bidirected
        ]
        layers: list[list[Hashable]] = [[] for _ in range(max(self._depth.values(), default=0) + 1)]
        for node, depth in self._depth.items():
            layers[depth].append(node)
        links = nx.Graph([link for route in self.routes for link in pairwise(route)])
        links.add_nodes_from(self._depth)
        _untangle(layers, links)
        self._x = _spread(layers, links, {n: self._size(n)[0] for n in self._depth})

        # A gap is taller where its lines run far sideways. The first is for lines within a layer.
        gaps = [_CLEARANCE] + [_GAP] * (len(layers) - 1)
        for a, b in links.edges:
            below = max(self._depth[a], self._depth[b])
            gaps[below] = max(gaps[below], _GAP, min(abs(self._x[a] - self._x[b]) / 5, 3 * _GAP))
        self._gaps = gaps
        self._heights = [max((self._size(n)[1] for n in layer), default=0) for layer in layers]
        self._tops = np.add(gaps, self._heights).cumsum() - self._heights
        right = max((x + self._size(n)[0] / 2 for n, x in self._x.items()), default=0)
        self.extent = np.array([right, self._tops[-1] + self._heights[-1]]) + _CLEARANCE
        self._ports = self._assign_ports()

    def centre(self, node: Hashable) -> tuple[float, float]:
        depth = self._depth[node]
        return self._x[node], self._tops[depth] + self._heights[depth] / 2

    def curve(self, number: int) -> Array:
        """Return a route's first point, and then two control points and an end for each piece."""
        route = self.routes[number]
        xs = [self._ports.get((number, node), self._x[node]) for node in route]
        points = [np.array([xs[0], self.centre(route[0])[1]])]

        def upright_to(y: float) -> None:
            points.extend(np.linspace(points[-1], (points[-1][0], y), 4)[1:])

        for (a, b), (x0, x1) in zip(pairwise(route), pairwise(xs), strict=True):
            depth = self._depth[b]
            end, gap = self._tops[depth], self._gaps[depth]
            start = end if self._depth[a] == depth else end - gap
            # A line meets a box at a slant, which keeps the heads of several arrows apart.
            lean = (x1 - x0) / 5
            lift = 0.9 * gap if start == end else gap / 2
            leave = (x0 + lean * (a in self._sizes), end - lift)
            arrive = (x1 - lean * (b in self._sizes), end - lift)
            upright_to(start)
            points.extend(np.array([leave, arrive, (x1, end)]))
        upright_to(self.centre(route[-1])[1])
        return np.array(points)

    def _size(self, node: Hashable) -> tuple[float, float]:
        return self._sizes.get(node, (0.0, 0.0))

    def _route(self, start: Hashable, end: Hashable) -> Route:
        bends = {object(): depth for depth in range(self._depth[start] + 1, self._depth[end])}
        self._depth.update(bends)
        return [start, *bends, end]

    def _assign_ports(self) -> dict[tuple[int, Hashable], float]:
        """Return where each route meets its ends: spread along the box, in order of arrival."""
        sides: dict[tuple[Hashable, bool], list[tuple[float, int]]] = {}
        for number, route in enumerate(self.routes):
            for node, other in ((route[0], route[1]), (route[-1], route[-2])):
                side = (node, self._depth[other] > self._depth[node])
                sides.setdefault(side, []).append((self._x[other], number))
        ports = {}
        for (node, _), arrivals in sides.items():
            step = min(0.2, 0.8 * self._size(node)[0] / len(arrivals))
            for place, (_, number) in enumerate(sorted(arrivals)):
                ports[number, node] = self._x[node] + step * (place - (len(arrivals) - 1) / 2)
        return ports


def _depths(nodes: list[Hashable], edges: list[Edge]) -> dict[Hashable, int]:
    """Return each node's layer, which is just above that of its highest child."""
    graph = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from(edges)
    depth = {n: d for d, layer in enumerate(nx.topological_generations(graph)) for n in layer}
    for node in reversed(list(depth)):
        depth[node] = min((depth[child] - 1 for child in graph[node]), default=depth[node])
    return {node: depth[node] for node in nodes}


def _untangle(layers: list[list[Hashable]], links: nx.Graph) -> None:
    """Lessen crossings: sort each layer by the mean place of its neighbours in the one before."""
    for sweep in [layers[::-1], layers] * _SWEEPS:
        for fixed, layer in pairwise(sweep):
            place = {node: (index + 0.5) / len(fixed) for index, node in enumerate(fixed)}
            pull = {
                node: fmean(
                    [place[n] for n in links[node] if n in place] or [(i + 0.5) / len(layer)]
                )
                for i, node in enumerate(layer)
            }
            layer.sort(key=pull.__getitem__)


def _spread(
    layers: list[list[Hashable]], links: nx.Graph, widths: dict[Hashable, float]
) -> dict[Hashable, float]:
    """Return each node's x: as near its neighbours as its layer's order and widths allow."""
    from scipy.optimize import isotonic_regression

    x: dict[Hashable, float] = {}
    packed = []
    for layer in layers:
        room = np.array([widths[node] + _CLEARANCE for node in layer])
        packed.append(room.cumsum() - (room + room.sum()) / 2)
        x.update(zip(layer, packed[-1], strict=True))
    for layer, tight in list(zip(layers, packed, strict=True)) * 3 * _SWEEPS:
        wanted = [fmean([x[n] for n in links[node]] or [x[node]]) for node in layer]
        # Nodes are clear of each other as long as their shifts from `tight` never fall.
        x.update(zip(layer, tight + isotonic_regression(wanted - tight).x, strict=True))
    left = min((x[node] - widths[node] / 2 for node in x), default=0) - _CLEARANCE
    return {node: float(x[node] - left) for node in x}
