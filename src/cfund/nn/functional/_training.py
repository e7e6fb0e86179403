"""Random draws, and holding a gradient back.

Under `vjp` and `fit`, every draw comes from their ``rng=``. Otherwise it comes from the function's
own `rng`, and is unseeded without one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cfund._checks import Seed, flag, generator, real
from cfund._core.tracer import Value, apply, operand
from cfund._ops.elementwise import Detach
from cfund._ops.floats import float_operand
from cfund._ops.random import Dropout, Noise
from cfund.nn._run import draw, draw_key, run_of
from cfund.nn.functional._linear import named


def detach(input: Any) -> Value:
    """Return a copy through which no gradient passes."""
    return apply(Detach(), operand(input, "input"))


def _drawn(kind: str, input: Any, rng: Seed) -> Value:
    x = float_operand(input)
    run, form = run_of(x), (kind, x.shape, x.dtype)
    return apply(Noise(), x, run.draw(*form, rng) if run else draw(generator(rng), *form))


def randn_like(input: Any, *, rng: Seed = None) -> Value:
    """Return standard normal draws, in the shape and precision of `input`."""
    return _drawn("standard_normal", input, rng)


def rand_like(input: Any, *, rng: Seed = None) -> Value:
    """Return uniform draws from [0, 1), in the shape and precision of `input`."""
    return _drawn("random", input, rng)


def _dropout(rank: int) -> Callable[..., Value]:
    def function(
        input: Any,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        *,
        rng: Seed = None,
    ) -> Value:
        """In training, zero a share `p` of the elements, or of the channels, and scale up the rest.

        `dropout` drops elements, as `nn.Dropout` does; the 1d, 2d and 3d forms drop whole channels.
        Pass on the `training` that your `forward` is given, or this drops in inference too.
        """
        x, op = operand(input, "input"), Dropout(real(p, "p", 0, 1), rank)
        if not flag(training, "training"):
            return apply(op, x)
        run, own = run_of(x), None if rng is None else generator(rng)
        return apply(
            op.in_training(lambda: run.draw_key(own) if run else draw_key(generator(own))), x
        )

    return named(function, f"dropout{rank}d" if rank else "dropout")


dropout, dropout1d, dropout2d, dropout3d = map(_dropout, range(4))
