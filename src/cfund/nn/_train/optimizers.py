"""Optimizers, with PyTorch's equations and defaults. The arithmetic is one C pass for all."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from cfund import _native
from cfund._checks import Array, as_array, flag, integer, real
from cfund._errors import NonFiniteError
from cfund._native import empty
from cfund.nn._module import Module
from cfund.nn._slots import Slot, converted, slots, walk
from cfund.nn._train.cohorts import Cohort, State, structure_guard
from cfund.nn._train.gradients import as_gradients, finite_norm
from cfund.nn._train.groups import GROUP_OPTIONS, Groups, options_by_parameter
from cfund.nn._train.interrupts import Uninterrupted

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Rate: TypeAlias = float | Callable[[int], float]

_HARMLESS = 1e30  # Adding less than this takes no finite float32 to infinity.


class _Sorted(NamedTuple):
    """The parameters in cohorts, which one step leaves for the next."""

    cohorts: list[Cohort]
    guard: _native.Guard  # Holds for as long as the model has these parameters.
    averages: int  # For each parameter.


class Optimizer:
    """What `SGD`, `Adam` and `AdamW` share.

    Attributes
    ----------
    model : Module
        The model whose parameters `step` replaces.
    lr : float or callable
        The learning rate, or a function that gives it from `steps`. It may be assigned to.
    steps : int
        The number of steps taken.
    """

    weight_decay: float
    _decoupled = False  # Whether the decay stays out of the running averages.
    _is_adam = False
    _cohorts: _Sorted | None = None

    def __init__(self, model: Module, lr: Rate, groups: Groups | None, **options: Any) -> None:
        if not isinstance(model, Module):
            raise TypeError(
                f"model must be a Module, got {type(model).__name__}; pass the model itself, and "
                "freeze the layers that should not change"
            )
        self.model = model
        self.lr = lr if callable(lr) else real(lr, "lr", 0)
        self.steps = 0
        self._states: dict[str, State] = {}
        self._norm_sum = 0.0  # Of all gradients so far. It bounds their running averages.
        self._own_options: dict[str, dict[str, Any]] = {}  # From groups, by parameter.
        self._option_names = tuple(options)
        self._configure(**options)
        if groups is not None:
            self.set_groups(groups)

    def set_groups(self, groups: Groups) -> None:
        """Give some parameters a learning rate or a weight decay of their own, from now on.

        Parameters
        ----------
        groups : dict
            Each key chooses parameters: by a name or a pattern such as ``"*.bias"``, by a module
            or its name, by a class of modules, or by a tuple of these. Each value is a dict with
            any of ``lr`` (a number or a schedule), ``lr_scale`` (a factor on the rate) and
            ``weight_decay``. Where groups set the same option, the later one holds.

        Examples
        --------
        >>> from cfund import nn
        >>> model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 2))
        >>> optimizer = nn.AdamW(model, groups={("*.bias", nn.LayerNorm): {"weight_decay": 0}})
        >>> optimizer.set_groups({"0": {"lr_scale": 0.1}})
        """
        for name, options in options_by_parameter(self.model, groups).items():
            self._own_options[name] = self._own_options.get(name, {}) | options
        self._cohorts = None

    def _rates(self, cohorts: list[Cohort]) -> list[tuple[float, float]]:
        """Return the learning rate and the weight decay of each cohort, for the next step."""
        known = {id(self.lr): self._rate(self.lr)}  # A schedule is called once for all its users.
        rates = []
        for cohort in cohorts:
            own = cohort.options
            if id(lr := own.get("lr", self.lr)) not in known:
                known[id(lr)] = self._rate(lr)
            decay = own.get("weight_decay", self.weight_decay)
            rates.append((known[id(lr)] * own.get("lr_scale", 1), decay))
        return rates

    def _rate(self, lr: Rate) -> float:
        rate = lr(self.steps) if callable(lr) else lr
        return rate if type(rate) is float and 0 <= rate < math.inf else real(rate, "lr", 0)

    def _configure(self, *args: Any, **options: Any) -> None:
        """Check the options, and keep each in the attribute of its name."""
        raise NotImplementedError

    def _average_names(self) -> tuple[str, ...]:
        """Name the running averages that each parameter needs, as PyTorch does."""
        raise NotImplementedError

    def _gain(self) -> float:
        """Return a bound on how far a weight moves, over lr times the largest average."""
        raise NotImplementedError

    def _settings(self, lr: float, decay: float, step: int) -> tuple[float, ...]:
        """Return the kernel's settings, for parameters that have had `step` steps."""
        raise NotImplementedError

    def step(self, grads: Mapping[str, ArrayLike]) -> None:
        """Replace every parameter that is not frozen, given the gradients from ``backward``.

        Either the whole step is taken, or neither the model nor the optimizer changes, even if
        Ctrl-C arrives meanwhile.

        Raises
        ------
        ValueError
            If a key is missing or unknown, or a shape is wrong.
        NonFiniteError
            If a gradient or a new weight is NaN or infinite.
        """
        averages = len(self._average_names())
        kept = self._cohorts
        if not (
            kept
            and kept.averages == averages
            and kept.guard.holds()
            and all(map(Cohort.is_current, kept.cohorts))
        ):
            kept = self._sort_parameters(averages)
        cohorts = kept.cohorts
        gradients = _gradients_of(cohorts, grads)
        rates = self._rates(cohorts)
        # Without averages nothing changes in place, so a fault can wait to show in the weights.
        norm_sum, is_safe = self._bound(cohorts, gradients, rates) if averages else (0.0, True)
        if not is_safe:  # The averages advance in place, except in the rare step that might fail.
            self._cohorts = None
            for cohort in cohorts:
                cohort.use([state.copy() for state in cohort.states])
        with Uninterrupted():
            results = []
            for cohort, own, (lr, decay) in zip(cohorts, gradients, rates, strict=True):
                settings = self._settings(lr, decay, cohort.states[0].step)
                result = cohort.stepper.step(settings, cohort.weights, own)
                if not result[1] < math.inf:
                    finite_norm(_by_name(cohorts, gradients))
                    _refuse_overflow(cohort, result[0], lr)
                results.append(result)
            for cohort, result in zip(cohorts, results, strict=True):
                cohort.advance(*result)
                if kept is not self._cohorts:
                    self._states.update(zip(cohort.names, cohort.states, strict=True))
            self._cohorts, self._norm_sum = kept, norm_sum or self._norm_sum
            self.steps += 1

    def _sort_parameters(self, averages: int) -> _Sorted:
        modules = walk(self.model)
        by_key: dict[Any, tuple[list[Slot], list[State], dict[str, Any]]] = {}
        for name, slot in slots(self.model, modules).items():
            if slot.trainable:
                state, own = self._state_for(name, slot.value), self._own_options.get(name, {})
                options = [(key, id(v) if callable(v) else v) for key, v in own.items()]
                members = by_key.setdefault((slot.value.dtype, state.step, *options), ([], [], own))
                members[0].append(slot)
                members[1].append(state)
        cohorts = [Cohort(self._is_adam, *members) for members in by_key.values()]
        return _Sorted(cohorts, structure_guard(modules), averages)

    def _bound(
        self, cohorts: list[Cohort], gradients: list[list[Array]], rates: list[tuple[float, float]]
    ) -> tuple[float, bool]:
        """Return the next sum of all norms, and whether the step is sure to overflow nowhere."""
        squares = 0.0
        for cohort, own in zip(cohorts, gradients, strict=True):
            squares += cohort.stepper.sum_of_squares(own)
        norm = (
            math.sqrt(squares) if squares < math.inf else finite_norm(_by_name(cohorts, gradients))
        )
        norm_sum, top_lr, shrinks = self._norm_sum + norm, 0.0, True
        for cohort, (lr, decay) in zip(cohorts, rates, strict=True):
            top_lr, shrinks = max(top_lr, lr), shrinks and lr * decay <= 1
            if decay and not self._decoupled:
                norm_sum += decay * math.sqrt(
                    cohort.squares or _native.sum_of_squares(cohort.weights)
                )
        move = top_lr * self._gain() * (norm_sum + 1)
        return norm_sum, shrinks and norm_sum * norm_sum < _HARMLESS and move < _HARMLESS

    def _state_for(self, name: str, weights: Array) -> State:
        """Return the state of a parameter: a new one, if its layer was swapped for another size."""
        state, count = self._states.get(name), len(self._average_names())
        if state is not None and len(state.averages) == count:
            first = state.averages[0] if count else weights
            if first.shape == weights.shape and first.dtype == weights.dtype:
                return state
        state = State(0, [empty(weights.shape, weights.dtype) for _ in range(count)])
        for average in state.averages:
            average.fill(0)
        return state

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of the options, step counts and running averages, as named arrays.

        A schedule is left out, since it is code: `load_state_dict` keeps the optimizer's own.
        """
        names = ("steps", *self._option_names, *(() if callable(self.lr) else ("lr",)))
        arrays = {name: np.array(getattr(self, name)) for name in names}
        for name, own in self._own_options.items():
            for option, value in own.items():  # NaN marks a schedule.
                arrays[f"{name}.{option}"] = np.array(math.nan if callable(value) else value)
        for name, state in self._states.items():
            arrays[f"{name}.step"] = np.array(state.step)
            for kind, average in zip(self._average_names(), state.averages, strict=False):
                arrays[f"{name}.{kind}"] = average.copy()
        return arrays

    def load_state_dict(self, mapping: Mapping[str, ArrayLike]) -> None:
        """Take over all of a `state_dict` or, after an error, none of it."""
        vars(self).update(self._attributes_from(mapping))

    def _attributes_from(self, mapping: Mapping[str, ArrayLike]) -> dict[str, Any]:
        """Return the attributes that this optimizer would have after loading `mapping`."""
        if not isinstance(mapping, Mapping):
            raise TypeError(f"mapping must map names to arrays, got {type(mapping).__name__}")
        unused = dict(mapping)
        loaded = copy.copy(self)
        if missing := [name for name in ("steps", *self._option_names) if name not in unused]:
            raise self._misfit([f"missing keys: {', '.join(missing)}"])
        if "lr" not in unused and not callable(self.lr):
            raise self._misfit(["it was saved with a schedule, which must be given as lr again"])

        def option(name: str) -> Any:
            return as_array(unused.pop(name), name).tolist()

        loaded._configure(**{name: option(name) for name in self._option_names})
        loaded.steps = integer(option("steps"), "steps", 0)
        if "lr" in unused:
            lr = real(option("lr"), "lr", 0)
            loaded.lr = self.lr if callable(self.lr) else lr
        loaded._states, loaded._norm_sum, loaded._cohorts, faults = {}, 0.0, None, []
        loaded._own_options = {name: dict(own) for name, own in self._own_options.items()}
        for name, slot in slots(self.model).items():
            for kind in (kind for kind in GROUP_OPTIONS if f"{name}.{kind}" in unused):
                own, value = loaded._own_options.setdefault(name, {}), option(f"{name}.{kind}")
                if callable(own.get(kind)):
                    continue
                if isinstance(value, float) and math.isnan(value):
                    faults.append(f"{name} was saved with a schedule, which groups must give again")
                else:
                    own[kind] = real(value, kind, 0)
            if f"{name}.step" not in unused:  # It has been frozen all along.
                continue
            state = loaded._states[name] = State(integer(option(f"{name}.step"), "step", 0), [])
            for key in (f"{name}.{kind}" for kind in loaded._average_names()):
                try:
                    average = converted(unused.pop(key), key, slot.value.shape, slot.value.dtype)
                    state.averages.append(average)
                    loaded._norm_sum += math.sqrt(_native.sum_of_squares([average]))
                except KeyError:
                    faults.append(f"missing key: {key}")
                except (TypeError, ValueError) as error:
                    faults.append(str(error))
        if unused:
            faults.append(f"unknown keys: {', '.join(unused)}")
        if faults:
            raise self._misfit(faults)
        return vars(loaded)

    def _misfit(self, faults: list[str]) -> ValueError:
        heading = f"the state does not fit this {type(self).__name__}, which is unchanged:"
        return ValueError("\n  ".join([heading, *faults]))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cohorts": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # joblib and Dask may hand back arrays that are read-only, or shared between processes.
        states = {name: old.copy() for name, old in state["_states"].items()}
        vars(self).update(state, _states=states)

    def __repr__(self) -> str:
        options = (f"{name}={getattr(self, name)!r}" for name in ("lr", *self._option_names))
        return f"{type(self).__name__}({', '.join(options)})"


def _gradients_of(cohorts: list[Cohort], grads: Mapping[str, ArrayLike]) -> list[list[Array]]:
    """Return the gradients of each cohort's weights, as its kernel takes them."""
    if type(grads) is dict:
        found: Any = [_native.picked_like(grads, c.names, c.weights) for c in cohorts]
        if None not in found and sum(map(len, found)) == len(grads):
            return found  # type: ignore[no-any-return]
    matched = _matched(as_gradients(grads), _by_name(cohorts, [c.weights for c in cohorts]))
    return [[matched[name] for name in cohort.names] for cohort in cohorts]


def _by_name(cohorts: list[Cohort], arrays: Sequence[Sequence[Array]]) -> dict[str, Array]:
    pairs = zip(cohorts, arrays, strict=True)
    return {name: a for cohort, own in pairs for name, a in zip(cohort.names, own, strict=True)}


def _refuse_overflow(cohort: Cohort, updated: Sequence[Array], lr: float) -> None:
    for name, old, new in zip(cohort.names, cohort.weights, updated, strict=True):
        if (np.isfinite(old) & ~np.isfinite(new)).any():
            raise NonFiniteError(f"the update of {name} overflows at lr={lr:g}")


def _matched(grads: dict[str, Array], trainable: dict[str, Array]) -> dict[str, Array]:
    """Return a gradient for each parameter, in its dtype; or list what does not fit."""
    faults = []
    if grads.keys() != trainable.keys():
        if missing := [name for name in trainable if name not in grads]:
            faults.append(f"missing keys: {', '.join(missing)}")
        if unknown := [str(name) for name in grads if name not in trainable]:
            faults.append(f"unknown or frozen keys: {', '.join(unknown)}")
    for name, weights in trainable.items():
        gradient = grads.get(name, weights)
        if gradient.shape != weights.shape:
            faults.append(f"{name} must have shape {weights.shape}, got {gradient.shape}")
        elif gradient.dtype != weights.dtype:
            with np.errstate(over="ignore"):  # The check for finiteness comes next.
                grads[name] = gradient.astype(weights.dtype)
    if faults:
        raise ValueError("\n  ".join(["grads does not fit the model's parameters:", *faults]))
    return grads


class SGD(Optimizer):
    """Stochastic gradient descent.

    With ``g = gradient + weight_decay * w`` and ``b = momentum * b + (1 - dampening) * g``, a
    step is ``w -= lr * b``, or with `nesterov`, ``w -= lr * (g + momentum * b)``. The first b is g.

    Parameters
    ----------
    model : Module
    lr : float or callable
        The learning rate, or a schedule: a function of the number of steps taken.
    momentum, dampening, weight_decay : float
    nesterov : bool
    groups : dict, optional
        Other options for some of the parameters: see `Optimizer.set_groups`.

    Examples
    --------
    >>> from cfund import nn
    >>> layer = nn.Linear(1, 1, bias=False)
    >>> layer.weight = [[1.0]]
    >>> nn.SGD(layer, lr=0.25).step({"weight": [[2.0]]})
    >>> layer.weight
    array([[0.5]], dtype=float32)
    """

    def __init__(
        self,
        model: Module,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            model,
            lr,
            groups,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )

    def _configure(
        self, momentum: float, dampening: float, weight_decay: float, nesterov: bool
    ) -> None:
        self.momentum = real(momentum, "momentum", 0, 1)
        self.dampening = real(dampening, "dampening", 0, 1)
        self.weight_decay = real(weight_decay, "weight_decay", 0)
        self.nesterov = flag(nesterov, "nesterov")
        if nesterov and (dampening or not momentum):
            raise ValueError(
                f"nesterov needs momentum above 0 and no dampening, got {momentum} and {dampening}"
            )

    def _average_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def _gain(self) -> float:
        return 2

    def _settings(self, lr: float, decay: float, step: int) -> tuple[float, ...]:
        return lr, decay, self.momentum, self.dampening if step else 0.0, self.nesterov


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015).

    With ``g = gradient + weight_decay * w``, and m and v the running averages of g and g², each
    corrected for its start at zero, a step is ``w -= lr * m / (sqrt(v) + eps)``.

    Parameters
    ----------
    model : Module
    lr : float or callable
        The learning rate, or a schedule: a function of the number of steps taken.
    betas : pair of float
        The share of m and of v that each step keeps.
    eps, weight_decay : float
    amsgrad : bool
        Divide by the largest v so far.
    groups : dict, optional
        Other options for some of the parameters: see `Optimizer.set_groups`.

    Examples
    --------
    >>> from cfund import nn
    >>> layer = nn.Linear(2, 1, rng=0)
    >>> optimizer = nn.Adam(layer, lr=0.01)
    >>> y, backward = layer.vjp(np.ones((4, 2)))
    >>> value, dy = nn.mse_loss(y, np.zeros((4, 1)))
    >>> optimizer.step(backward(dy)[1])
    >>> optimizer.steps
    1
    """

    _is_adam = True

    def __init__(
        self,
        model: Module,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(
            model, lr, groups, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )

    def _configure(self, betas: Any, eps: float, weight_decay: float, amsgrad: bool) -> None:
        betas = betas.tolist() if isinstance(betas, np.ndarray) else betas
        is_pair = isinstance(betas, (tuple, list)) and len(betas) == 2
        if not is_pair or not all(0 <= real(beta, "betas") < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas!r}")
        self.betas = float(betas[0]), float(betas[1])
        self.eps = real(eps, "eps", 0)
        self.weight_decay = real(weight_decay, "weight_decay", 0)
        self.amsgrad = flag(amsgrad, "amsgrad")

    def _average_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad]

    def _gain(self) -> float:
        return 1 / (1 - self.betas[0]) / self.eps if self.eps else math.inf

    def _settings(self, lr: float, decay: float, step: int) -> tuple[float, ...]:
        decays = (0.0, decay) if self._decoupled else (decay, 0.0)
        return lr, *decays, *self.betas, self.eps, step + 1


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Each step multiplies w by ``1 - lr * weight_decay``, and the decay stays out of the running
    averages. The parameters are those of `Adam`.
    """

    _decoupled = True

    def __init__(
        self,
        model: Module,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(model, lr, betas, eps, weight_decay, amsgrad, groups=groups)
