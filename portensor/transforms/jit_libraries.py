"""``jit`` with a library's own machinery: JAX's compiler, and torch's autograd."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..backends import Backend, backend_of
from ..backends.registry import RunTimeState, is_array, is_array_or_tracer
from ..base.cache import BoundedCache
from ..base.dtypes import INEXACT
from ..base.trees import whole_tree
from ..ir.errors import GradientError, JitError
from .gradients import vjp
from .names import Name
from .reach import Reach


def _with(leaves: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    given = dict(zip(places, values, strict=True))
    return [given.get(place, x) for place, x in enumerate(leaves)]


class _Compiled:
    """A function as a library has compiled it. The leaves at ``places`` are its run-time inputs."""

    def __init__(
        self, compiler: Any, function: Any, leaves: Sequence[Any], structure: Any, places: list[int]
    ) -> None:
        rest = _with(leaves, places, [None] * len(places))
        self.places, self.guards = places, list[Name]()

        def flat(*values: Any) -> list[Any]:
            reach = Reach(function, rest)
            args, kwargs = structure.unflatten(_with(rest, places, values))
            results, self.nesting = whole_tree(function(*args, **kwargs))
            reach.check_effects()
            self.guards = reach.guards(set())
            self.outputs = [place for place, y in enumerate(results) if is_array(y)]
            self.constants = _with(results, self.outputs, [None] * len(self.outputs))
            return [results[place] for place in self.outputs]

        self.run = compiler(flat)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        arrays = self.run(*[leaves[place] for place in self.places])
        return self.nesting.unflatten(_with(self.constants, self.outputs, arrays))


class ByLibrary:
    """A function, for one signature, under the library's own compiler."""

    def __init__(self, backend: Backend, function: Callable[..., Any]) -> None:
        self.backend, self.function = backend, function
        #: The types of the numbers that it needs the values of. Each is tried as a run-time input first.
        self.static: tuple[type, ...] = ()
        self.compiled: BoundedCache[Any, _Compiled] = BoundedCache(16)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = whole_tree((args, kwargs))
        key = (
            self.static,
            *[repr(x) for x in leaves if type(x) in self.static],
            *[x.constants() for x in leaves if isinstance(x, RunTimeState)],
        )
        compiled = self.compiled.get(key)
        if compiled is None or not all(each.holds() for each in compiled.guards):
            varying = {int, float}.difference(self.static)
            places = [place for place, x in enumerate(leaves) if is_array(x) or type(x) in varying]
            compiled = self.compiled.keep(
                key, _Compiled(self.backend.jit, self.function, leaves, structure, places)
            )
        try:
            return compiled(leaves)
        except (TypeError, IndexError) as error:
            untried = [kind for kind in (int, float) if kind not in self.static and kind in map(type, leaves)]
            if untried:
                self.static += (untried[0],)
                return self(*args, **kwargs)
            if isinstance(error, self.backend.concretization_errors):
                raise JitError(f"jit: {error}") from error
            raise


@dataclass(frozen=True)
class _Differentiated:
    """How a call's leaves are nested, and the places of those that need gradients. It is one option."""

    structure: Any = field(metadata={"static": True})
    places: tuple[int, ...] = field(metadata={"static": True})


def _is_inexact(y: Any) -> bool:
    return is_array_or_tracer(y) and backend_of(y).names.get(y.dtype) in INEXACT


def _pull(
    function: Callable[..., Any], leaves: list[Any], call: _Differentiated, cotangents: list[Any]
) -> Any:
    def of_varying(*values: Any) -> list[Any]:
        args, kwargs = call.structure.unflatten(_with(leaves, call.places, values))
        return list(filter(_is_inexact, whole_tree(function(*args, **kwargs))[0]))

    return vjp(of_varying, *[leaves[place] for place in call.places])[1](cotangents)


class InAutograd:
    """A function, for one signature, as one node of the library's autograd. Its VJP is recorded too.

    It runs as written if it writes to an argument, returns a view, draws random numbers, or calls something
    that only the library can differentiate.
    """

    def __init__(self, forward: Any, backend: Backend) -> None:
        self.forward, self.backward = forward, type(forward)(functools.partial(_pull, forward.function))
        self.autograd: Any = backend.autograd
        #: The recording of each recording's VJP, and whether one could not be made.
        self.pullbacks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.as_written = False

    @staticmethod
    def takes(backend: Backend, arrays: Sequence[Any]) -> bool:
        """Whether only the library's autograd keeps kernels from some arrays."""
        if (autograd := backend.autograd) is None or not autograd.taped:
            return False
        with autograd.switched(False):
            return backend.executor(arrays) == "cpu"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = whole_tree((args, kwargs))
        places = tuple([place for place, x in enumerate(leaves) if getattr(x, "requires_grad", False)])
        call = _Differentiated(structure, places)
        detached = _with(leaves, places, [leaves[place].detach() for place in places])
        found = None if self.as_written else self.forward.prepare(*structure.unflatten(detached))
        if type(found) is not tuple or not (recording := found[0]).is_pure:
            return self.forward.function(*args, **kwargs)
        results, nesting = whole_tree(recording.replay(*found[1:]))
        outputs = [place for place, y in enumerate(results) if _is_inexact(y)]
        made = [results[place] for place in outputs]
        if recording not in self.pullbacks:
            pullback = None
            with suppress(GradientError), self.autograd.switched(False):
                pullback = self.backward.prepare((leaves, call, made), {}) if outputs else None
            if type(pullback) is not tuple:
                self.as_written = True
                return self.forward.function(*args, **kwargs)
            self.pullbacks[recording] = pullback[0]
        # Every array is saved, so that the library notices a write to one before the backward pass.
        saved, rest = recording.arrays, _with(leaves, recording.arrays, [None] * len(recording.arrays))

        def rule(needs: tuple[bool, ...], cotangents: Sequence[Any], values: Sequence[Any]) -> Any:
            given = _with(rest, saved, values[: len(saved)])
            if recording.stale() is None:
                gradients = self.backward.call((given, call, list(cotangents)), {})
            else:
                gradients = self._as_recorded(recording, given, call, cotangents)
            found = dict(zip(places, gradients, strict=True))
            return [*map(found.get, saved), *[None] * len(recording.tensors)]

        inputs = [*[leaves[place] for place in saved], *recording.tensors]
        attached = self.autograd.attach(lambda *values: tuple(made), rule, inputs)
        made.clear()
        return nesting.unflatten(_with(results, outputs, attached))

    def _as_recorded(
        self, recording: Any, given: list[Any], call: _Differentiated, cotangents: Sequence[Any]
    ) -> Any:
        """Pull back with what the function captured in the forward pass, which has since been replaced."""
        pullback = self.pullbacks[recording]
        laid_out = [pullback.backend.empty(*layout) for layout in pullback.layouts[-len(cotangents) :]]
        for y, cotangent in zip(laid_out, cotangents, strict=True):
            y[...] = cotangent
        leaves = whole_tree(((given, call, laid_out), {}))[0]
        arrays, numbers = [leaves[place] for place in pullback.arrays], pullback.numbers_for(leaves)
        if numbers is None or self.autograd.enabled():
            raise JitError(
                f"jit: {recording.stale().label} changed between the forward and the backward pass; pass it "
                "to the function as an argument"
            )
        return pullback.replay(arrays, list(map(pullback.address, arrays)), numbers)
