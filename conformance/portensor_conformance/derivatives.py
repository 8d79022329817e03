"""Derivatives of a call: by the op under ``pt.grad``, and by finite differences of the spec's reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import portensor as pt

from .oracle import reference
from .spec import Call, Spec
from .targets import Target


def apart(rng: np.random.Generator, x: Any) -> Any:
    """Draw values like ``x`` that lie well apart, and away from 0, so that no step crosses a kink."""
    if x.dtype.kind not in "fc":
        return x
    sizes = 0.5 + 1.5 * (rng.permutation(x.size) + rng.uniform(0.25, 0.75, x.size)) / max(x.size, 1)
    turns = np.exp(2j * np.pi * rng.random(x.size)) if x.dtype.kind == "c" else rng.choice([-1, 1], x.size)
    return np.asarray((sizes * turns).reshape(x.shape), x.dtype)


def nearby(rng: np.random.Generator, x: Any) -> Any:
    """Move values a little, mostly towards 0. That breaks ties, and seldom leaves a function's domain."""
    if x.dtype.kind not in "fc":
        return x
    step = rng.uniform(0.01, 0.05, x.shape)
    return np.asarray(np.where((x == 0) | ~np.isfinite(x), step, x * (1 - step)), x.dtype)


class Loss:
    """A weighted sum of a call's finite floating results, as a function of its floating arrays."""

    def __init__(self, spec: Spec, call: Call, weigh: Callable[[Any], Any]) -> None:
        self.spec, self.call = spec, call
        self.places = [place for place, x in enumerate(call.arrays()) if x.dtype.kind in "fc"]
        self.inputs = [call.arrays()[place] for place in self.places]
        self.results = self._reference(self.inputs)
        self.weights = [weigh(y) * np.isfinite(y) if y.dtype.kind in "fc" else None for y in self.results]

    def _among(self, inputs: Sequence[Any], convert: Callable[[Any], Any]) -> list[Any]:
        given = dict(zip(self.places, inputs, strict=True))
        return [given[place] if place in given else convert(x) for place, x in enumerate(self.call.arrays())]

    def _reference(self, inputs: Sequence[Any]) -> list[Any]:
        call = self.call.on(Call, self._among(inputs, np.asarray))
        return [np.asarray(each.value) for each in reference(self.spec, call, np.result_type(float, *inputs))]

    def exactly(self, *moves: tuple[float, Sequence[Any]]) -> float:
        """Return the loss by the reference, in 64 bits, after steps along some directions."""
        inputs = [
            np.asarray(x.astype(np.result_type(x, float)) + sum(step * along[i] for step, along in moves))
            for i, x in enumerate(self.inputs)
        ]
        terms = zip(self._reference(inputs), self.weights, strict=True)
        return float(sum(np.sum(np.where(w != 0, y, 0) * w).real for y, w in terms if w is not None))

    def slope(self, u: Sequence[Any], coarseness: float = 1) -> float:
        """Return the loss's slope along ``u``."""
        step = 1e-6 * coarseness
        return (self.exactly((step, u)) - self.exactly((-step, u))) / (2 * step)

    def differences(self, u: Sequence[Any], v: Sequence[Any], coarseness: float = 1) -> tuple[float, float]:
        """Return the loss's slope along ``u``, and that slope's own along ``v``."""
        h = 3e-5 * coarseness
        corners = sum(a * b * self.exactly((a * h, u), (b * h, v)) for a in (1, -1) for b in (1, -1))
        return self.slope(u, coarseness), corners / (4 * h * h)

    def on(self, target: Target) -> Callable[[list[Any]], Any]:
        """Return the loss by the op."""

        def loss(inputs: list[Any]) -> Any:
            results, xp = (
                self.call.on(self.spec.op, self._among(inputs, target.array)),
                pt.array_namespace(*inputs),
            )
            total: Any = 0
            for y, w in zip(results if isinstance(results, tuple) else (results,), self.weights, strict=True):
                if w is not None:
                    least = np.complex64 if np.iscomplexobj(w) else np.float16
                    weights = target.array(np.asarray(w, np.result_type(least, *self.inputs)))
                    term = xp.sum(xp.where(weights != 0, y, 0) * weights)
                    total = total + (xp.real(term) if xp.isdtype(term.dtype, "complex floating") else term)
            return total

        return loss


def dot(target: Target, gradients: Sequence[Any], directions: Sequence[Any]) -> tuple[float, float]:
    """Return a gradient's slope along a direction, and the size of the terms that it adds up."""
    terms = [target.numpy(g) * v for g, v in zip(gradients, directions, strict=True)]
    return float(sum(np.sum(each).real for each in terms)), float(sum(np.sum(abs(each)) for each in terms))


def directional_difference(spec: Spec, call: Call, place: int, direction: Any, result: int) -> Any:
    """Return the slope of one of the reference's results as one operand moves along ``direction``."""
    ends = []
    for step in (1e-6, -1e-6):
        arrays = spec.changed(call, lambda x: x.astype(float)).arrays()
        arrays[place] += step * direction
        ends.append(reference(spec, call.on(Call, arrays), np.dtype(float))[result].value)
    return (ends[0] - ends[1]) / 2e-6
