"""Drawing a directed acyclic graph in layers, causes above their effects."""

from __future__ import annotations

import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np

from cfund._optional import require
from cfund._plotting import axes, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Edge = tuple[Hashable, Hashable]

_FONT_POINTS = 10.0
_CHARACTER_INCHES = 0.085  # At that font size.
_LINE_INCHES = 0.17
_LARGEST_INCHES = 30.0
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
    """Draw `edges` as arrows and `bidirected` as dashed arcs, and return the axes.

    `colors` fills some nodes, and `notes` puts lines of text under their names.
    """
    patches = require("matplotlib.patches", "plot")
    colors, notes = colors or {}, notes or {}
    wrap = textwrap.TextWrapper(20, break_long_words=False).wrap
    lines = {n: wrap(str(n)) + notes.get(n, "").splitlines() for n in nodes}
    widths = {n: 0.4 + _CHARACTER_INCHES * max(map(len, lines[n]), default=0) for n in nodes}
    spacing = 0.55 + _LINE_INCHES * max(map(len, lines.values()), default=1)

    layers, routes = _layers(nodes, edges)
    position = {}  # In inches.
    for depth, layer in enumerate(layers):
        sizes = np.array([widths.get(node, 0.3) for node in layer])
        for node, x in zip(layer, sizes.cumsum() - (sizes + sizes.sum()) / 2, strict=True):
            position[node] = (x, -depth * spacing)
    width = 2 * max((abs(position[n][0]) + widths.get(n, 0) / 2 for n in position), default=0) + 1
    height = max(len(layers), 1) * spacing + 0.3

    ax = axes(ax, (min(width, _LARGEST_INCHES), min(height, _LARGEST_INCHES)))
    ax.set(xlim=(-width / 2, width / 2), ylim=(spacing / 2 + 0.3 - height, spacing / 2 + 0.3))
    ax.set_axis_off()
    room = np.array(ax.bbox.size) / ax.figure.dpi
    scale = min(1.0, 1.15 * room[0] / width, 1.3 * room[1] / height)
    boxes = {}
    for node in nodes:
        box = {"boxstyle": "round,pad=0.35", "fc": colors.get(node, "white"), "ec": "0.3"}
        x, y = position[node]
        text = literal("\n".join(lines[node]))
        label = ax.text(x, y, text, ha="center", va="center", size=_FONT_POINTS * scale, bbox=box)
        boxes[node] = label.get_bbox_patch()

    def arrow(points: list[Any], start: Hashable, end: Hashable, **style: Any) -> None:
        # Arrows come after the labels, whose boxes have no size until they are drawn.
        style |= {"mutation_scale": 12 * scale, "linewidth": scale, "zorder": 4}
        patch = patches.FancyArrowPatch(
            points[0], points[-1], patchA=boxes[start], patchB=boxes[end], **style
        )
        ax.add_patch(patch)

    for route in routes:
        points = [position[node] for node in route]
        style: dict[str, Any] = {"arrowstyle": "-|>", "color": "0.25"}
        if len(points) > 2:
            style["connectionstyle"] = _through(points[1:-1], ax)
        arrow(points, route[0], route[-1], **style)
    for start, end in bidirected:
        style = {"arrowstyle": "<|-|>", "connectionstyle": "arc3,rad=0.4", "linestyle": "--"}
        arrow([position[start], position[end]], start, end, color="tab:red", **style)
    return ax


def _through(bends: list[Any], ax: Axes) -> Any:
    """Return a connection style that curves by way of `bends`, in data coordinates."""
    path = require("matplotlib.path", "plot").Path

    def connect(start: Any, end: Any) -> Any:
        points = [start, *ax.transData.transform(bends), end]
        vertices = [start]
        for (x0, y0), (x1, y1) in pairwise(points):  # Upright at each bend, to clear its labels.
            vertices += [(x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2), (x1, y1)]
        vertices[1], vertices[-2] = np.mean(vertices[:3:2], 0), np.mean(vertices[-3::2], 0)
        return path(vertices, [path.MOVETO] + [path.CURVE4] * (len(vertices) - 1))

    style = require("matplotlib.patches", "plot").ConnectionStyle.Arc3()
    style.connect = connect
    return style


def _layers(
    nodes: Sequence[Hashable], edges: Iterable[Edge]
) -> tuple[list[list[Hashable]], list[list[Hashable]]]:
    """Return the layers from the top, and each edge's route through them.

    An edge that skips layers gets a placeholder in each, so that it passes between the labels.
    """
    graph = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from(edges)
    depth = {n: d for d, layer in enumerate(nx.topological_generations(graph)) for n in layer}
    for node in reversed(list(depth)):  # Sink each node to just above its highest child.
        depth[node] = min((depth[child] - 1 for child in graph[node]), default=depth[node])
    layers: list[list[Hashable]] = [[] for _ in range(max(depth.values(), default=-1) + 1)]
    for node in nodes:
        layers[depth[node]].append(node)
    routes, links = [], nx.Graph()
    links.add_nodes_from(nodes)
    for start, end in graph.edges:
        bends = [object() for _ in range(depth[end] - depth[start] - 1)]
        for layer, bend in zip(layers[depth[start] + 1 :], bends, strict=False):
            layer.append(bend)
        routes.append([start, *bends, end])
        nx.add_path(links, routes[-1])

    # Fewer crossings: sort each layer by the mean place of its neighbours in the one before.
    for sweep in [layers[::-1], layers] * _SWEEPS:
        for fixed, layer in pairwise(sweep):
            place = {node: index - (len(fixed) - 1) / 2 for index, node in enumerate(fixed)}
            pull = {
                node: fmean([place[n] for n in links[node] if n in place] or [i - len(layer) / 2])
                for i, node in enumerate(layer)
            }
            layer.sort(key=pull.__getitem__)
    return layers, routes
