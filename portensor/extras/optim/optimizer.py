"""Applies a rule for one array to every parameter in a tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias, TypeVar

from ...backends import array_namespace, backend_of
from ...backends.registry import RunTimeNumber, is_array_or_tracer
from ...base.dtypes import HALVES
from ...base.paths import spelled
from ...dispatch import named
from .leaves import Leaves, check_places, dtype_of, floating_leaves, leaves_of, matching, real_count
from .settings import in_range

Tree = TypeVar("Tree")
#: A number, a 0-d array, or a function from the count of steps so far to one of those.
Rate: TypeAlias = Any


def _cast(x: Any, dtype: str) -> Any:
    return x if dtype_of(x) == dtype else array_namespace(x).astype(x, backend_of(x).dtypes[dtype])


def _working_dtype(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def _zeros(param: Any) -> Any:
    dtype = backend_of(param).dtypes[_working_dtype(dtype_of(param))]
    return array_namespace(param).zeros_like(param, dtype=dtype)


def _beside(param: Any, factor: Any, dtype: str) -> Any:
    """Return a factor as a 0-d array. As an option, each new value would need a new plan."""
    if is_array_or_tracer(factor):
        return _cast(factor, dtype)
    if isinstance(factor, RunTimeNumber):
        return factor.as_array(backend_of(param), dtype)
    return backend_of(param).asarray(factor, dtype, param)


def _checked_rate(rate: Any) -> Any:
    if not is_array_or_tracer(rate) or isinstance(rate, Real):
        return in_range("learning_rate", rate)
    if rate.shape != ():
        raise ValueError(f"learning_rate must be a scalar, but is {tuple(rate.shape)}")
    return rate


class Optimizer:
    """A way to descend, from `sgd`, `adam` or `adamw`. It holds settings only, and changes no array.

    ``init(params)`` returns the first state. ``update(gradients, state, params)`` returns the new parameters
    and the new state, with one kernel for each parameter. Optax's ``update`` returns increments instead.

    The state is a dict of the count of steps and of trees that are nested as the parameters are. For float16
    and bfloat16 parameters it is float32, and holds what rounding took off each, so small steps add up.

    Examples
    --------
    >>> optimizer, params = pt.optim.sgd(0.25, momentum=0.5), {"w": np.ones(2)}
    >>> optimizer.update({"w": np.asarray([1.0, 2.0])}, optimizer.init(params), params)
    ({'w': array([0.75, 0.5 ])}, {'step': 1, 'velocity': {'w': array([1., 2.])}})
    """

    def __init__(
        self,
        learning_rate: Rate,
        rule: Callable[..., tuple[Any, ...]],
        averages: Sequence[str],
        factors: Callable[[Any, Any, bool], Mapping[str, Any]],
        mask: Any = None,
    ) -> None:
        # The factors follow from the rate, the number of the step, and the parameter's entry in the mask.
        self._rate = learning_rate if callable(learning_rate) else _checked_rate(learning_rate)
        self._rule, self._averages, self._factors, self._mask = rule, averages, factors, mask

    @named
    def init(self, params: Any) -> dict[str, Any]:
        """Return the state before the first step."""
        leaves, structure = floating_leaves("params", params)
        state = {"step": 0} | {
            name: structure.unflatten(map(_zeros, leaves.values())) for name in self._averages
        }
        remainders = [_zeros(x) if dtype_of(x) in HALVES else None for x in leaves.values()]
        return _with_remainders(state, structure, remainders)

    @named
    def update(self, gradients: Any, state: dict[str, Any], params: Tree) -> tuple[Tree, dict[str, Any]]:
        """Take one step, and return the new parameters and the new state."""
        self._check_keys(state)
        leaves, structure = floating_leaves("params", params)
        slopes = matching("gradients", gradients, leaves)
        averages = {name: matching(f"state[{name!r}]", state[name], leaves) for name in self._averages}
        remainders = matching("state['remainder']", state.get("remainder"), leaves, partly=True)
        marked, step = self._marked(params, leaves), state["step"] + 1
        rate = _checked_rate(self._rate(state["step"])) if callable(self._rate) else self._rate

        factors: dict[Any, dict[str, Any]] = {}
        devices: list[Any] = []  # The standard gives them == but no hash.
        rows = []
        for place, param in leaves.items():
            backend, dtype, gradient = backend_of(param), dtype_of(param), slopes[place]
            working, remainder = _working_dtype(dtype), remainders.get(place)
            if (device := backend.device(param)) not in devices:
                devices.append(device)
            key = (backend, devices.index(device), working, marked[place])
            if key not in factors:
                given = self._factors(rate, real_count(step), marked[place])
                factors[key] = {name: _beside(param, factor, working) for name, factor in given.items()}
            if remainder is not None or dtype in HALVES:
                remainder = _zeros(param) if remainder is None else _cast(remainder, working)
            try:
                row = self._rule(
                    param,
                    gradient if dtype_of(gradient) == dtype else _cast(gradient, working),
                    remainder=remainder,
                    **{name: _cast(each[place], working) for name, each in averages.items()},
                    **factors[key],
                    dtype=dtype,
                )
            except TypeError as error:
                raise TypeError(f"at {spelled('params', place)}, {error}") from None
            rows.append((*row, None))

        new, *trees = [structure.unflatten([row[i] for row in rows]) for i in range(len(averages) + 1)]
        state = {"step": step} | dict(zip(averages, trees, strict=True))
        return new, _with_remainders(state, structure, [row[len(averages) + 1] for row in rows])

    def _check_keys(self, state: Any) -> None:
        wanted = ["step", *self._averages]
        if not isinstance(state, dict) or state.keys() - {"remainder"} != set(wanted):
            got = f"the keys {list(state)!r:.80}" if isinstance(state, dict) else type(state).__name__
            raise ValueError(f"state must come from this optimiser's init, with the keys {wanted}, got {got}")
        if not is_array_or_tracer(state["step"]):
            in_range("state['step']", state["step"])

    def _marked(self, params: Any, leaves: Leaves) -> Leaves:
        if self._mask is None:
            return dict.fromkeys(leaves, True)
        marks, _ = leaves_of(self._mask(params) if callable(self._mask) else self._mask)
        check_places("mask", marks, leaves)
        return {place: bool(mark) for place, mark in marks.items()}


def _with_remainders(state: dict[str, Any], structure: Any, remainders: list[Any]) -> dict[str, Any]:
    if all(each is None for each in remainders):
        return state
    return state | {"remainder": structure.unflatten(remainders)}
