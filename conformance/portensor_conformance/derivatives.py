"""Derivatives of a call: by the op under ``pt.grad``, and by finite differences of the spec's reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import portensor as pt

from .oracle import reference
from .spec import Call, Spec
from .targets import Target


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
                    weights = target.array(np.asarray(w, np.result_type(*self.inputs)))
                    total = total + xp.real(xp.sum(xp.where(weights != 0, y, 0) * weights))
            return total

        return loss


def dot(target: Target, gradients: Sequence[Any], directions: Sequence[Any]) -> tuple[float, float]:
    """Return a gradient's slope along a direction, and the size of the terms that it adds up."""
    terms = [target.numpy(g) * v for g, v in zip(gradients, directions, strict=True)]
    return float(sum(np.sum(each).real for each in terms)), float(sum(np.sum(abs(each)) for each in terms))
