"""Joining operations that follow each other, where that spares a pass over memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cfund._core.op import Op
from cfund._ops.activations import RELU, Activate
from cfund._ops.conv import Conv
from cfund._ops.normalization import BatchNorm
from cfund._ops.resampling import Resample


class Link(NamedTuple):
    """An operation in a chain, which takes the output of the one before and then its `operands`."""

    op: Op | None  # None for what the rules cannot see into.
    operands: tuple[Any, ...] = ()
    is_fixed: bool = True  # Whether it runs as in inference, with no gradient for `operands`.
    length: int = 1  # The links that it stands for. Their operands follow each other.
    ndim: int | None = None  # The axes that the input must have for that to be right.


# A rule takes two links, the operation after them and whether a gradient will pass.
Rule = Callable[[Link, Link, Op | None, bool], Link | None]


def _joined(op: Op, first: Link, second: Link, ndim: int | None = None) -> Link:
    operands, is_fixed = first.operands + second.operands, first.is_fixed and second.is_fixed
    return Link(op, operands, is_fixed, first.length + second.length, ndim or first.ndim)


def is_relu(op: Op | None) -> bool:
    return type(op) is Activate and op.kernel == RELU.kernel


def _is_max_pool(op: Op | None) -> bool:
    return isinstance(op, Resample) and op.maximum


def fold_norm(first: Link, second: Link, after: Op | None, recording: bool) -> Link | None:
    """Fold a BatchNorm's running statistics into the weights before it."""
    conv, norm = first.op, second.op
    if not isinstance(conv, Conv) or not isinstance(norm, BatchNorm) or conv.norm_eps is not None:
        return None
    if conv.activation or conv.adds:
        return None
    weight, options = first.operands[0], conv.options
    channels = weight.shape[1] * options.groups if options.transposed else weight.shape[0]
    fits = (norm.channels, norm.dtype) == (channels, weight.dtype) and weight.ndim in norm.ranks
    # Folded weights would give the gradients of neither layer's own parameters.
    if recording and norm.activation and not norm.activation.settled_by_output:
        return None
    if norm.measures or not (fits and first.is_fixed and second.is_fixed):
        return None
    return _joined(
        conv.replace(norm_eps=norm.eps, activation=norm.activation), first, second, weight.ndim
    )


def activate_in_conv(first: Link, second: Link, after: Op | None, recording: bool) -> Link | None:
    """Compute an activation as the convolution before it stores its sums."""
    conv, activation = first.op, second.op
    if not isinstance(conv, Conv) or conv.activation or type(activation) is not Activate:
        return None
    # A max pool takes a ReLU on with no pass for its gradient.
    is_left_to_pool = is_relu(activation) and _is_max_pool(after)
    if recording and (is_left_to_pool or not activation.settled_by_output):
        return None
    return _joined(conv.replace(activation=activation), first, second)


def activate_in_norm(first: Link, second: Link, after: Op | None, recording: bool) -> Link | None:
    """Compute an activation as a BatchNorm stores its output. Its gradient recomputes that."""
    norm, activation = first.op, second.op
    if isinstance(norm, BatchNorm) and not norm.activation and type(activation) is Activate:
        return _joined(norm.replace(activation=activation), first, second)
    return None


def relu_after_pool(first: Link, second: Link, after: Op | None, recording: bool) -> Link | None:
    """Let a max pool clip its own output."""
    if _is_max_pool(first.op) and is_relu(second.op):
        return _joined(first.op.replace(relu=True), first, second)  # type: ignore[union-attr]
    return None


def relu_before_pool(first: Link, second: Link, after: Op | None, recording: bool) -> Link | None:
    """Move a ReLU into the max pool after it: the two commute."""
    if is_relu(first.op) and _is_max_pool(second.op):
        return _joined(second.op.replace(relu=True), first, second)  # type: ignore[union-attr]
    return None


RULES: list[Rule] = [
    fold_norm,
    activate_in_conv,
    activate_in_norm,
    relu_after_pool,
    relu_before_pool,
]


def join(first: Link, second: Link, after: Op | None, recording: bool) -> Link | None:
    """Return the one link that computes the same as two, if a rule knows one."""
    for rule in RULES:
        if joined := rule(first, second, after, recording):
            return joined
    return None


def fuse(chain: Sequence[Link], recording: bool) -> list[Link]:
    """Return links that compute the same as `chain`; `recording` says that gradients will pass."""
    fused: list[Link] = []
    for i, link in enumerate(chain):
        after = chain[i + 1].op if i + 1 < len(chain) else None
        if fused and (joined := join(fused[-1], link, after, recording)):
            fused[-1] = joined
        else:
            fused.append(link)
    return fused
