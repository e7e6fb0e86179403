"""Learning-rate schedules: functions of the number of optimizer steps taken so far."""

from __future__ import annotations

import math

from cfund._checks import integer, real


class _Schedule:
    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


class StepSchedule(_Schedule):
    """Multiply the learning rate by `gamma` every `step_size` optimizer steps.

    Examples
    --------
    >>> schedule = StepSchedule(1.0, step_size=100, gamma=0.5)
    >>> schedule(99), schedule(100), schedule(200)
    (1.0, 0.5, 0.25)
    """

    def __init__(self, lr: float, step_size: int, gamma: float = 0.1) -> None:
        self.lr = real(lr, "lr", 0)
        self.step_size = integer(step_size, "step_size")
        self.gamma = real(gamma, "gamma", 0, 1)

    def __call__(self, step: int) -> float:
        return self.lr * self.gamma ** (step // self.step_size)


class LinearSchedule(_Schedule):
    """Rise to `lr` over `warmup` steps, then fall in a straight line to `final`.

    Parameters
    ----------
    lr : float
        The highest rate.
    steps : int
        The optimizer step, warm-up included, from which the rate stays at `final`.
    warmup : int
        The number of steps over which the rate rises.
    final : float
        The last rate.

    Examples
    --------
    >>> schedule = LinearSchedule(1.0, steps=6, warmup=2)
    >>> [schedule(step) for step in range(7)]
    [0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0]
    """

    def __init__(self, lr: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> None:
        self.lr = real(lr, "lr", 0)
        self.steps = integer(steps, "steps")
        self.warmup = integer(warmup, "warmup", 0)
        self.final = real(final, "final", 0)
        if self.warmup >= self.steps:
            raise ValueError(f"warmup must be below steps ({steps}), got {warmup}")

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        progress = min(1.0, (step - self.warmup) / (self.steps - self.warmup))
        return self.final + (self.lr - self.final) * self._share_left(progress)

    def _share_left(self, progress: float) -> float:
        return 1 - progress


class CosineSchedule(LinearSchedule):
    """Rise to `lr` over `warmup` steps, then fall along half a cosine to `final`.

    The parameters are those of `LinearSchedule`.

    Examples
    --------
    >>> schedule = CosineSchedule(1.0, steps=100)
    >>> schedule(0), schedule(50), schedule(100)
    (1.0, 0.5, 0.0)
    """

    def _share_left(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
