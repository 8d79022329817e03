"""An op for operands of particular dtypes: its casts, its ``out``, and the choice of who runs it."""

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..autodiff.whole_ops import in_host_autograd
from ..backends import Proxy, array_namespace, backend_of
from ..backends.dtypes import BITS, KIND, wrap_integer
from ..backends.registry import is_array
from ..fusion.cache import BoundedCache
from ..fusion.execute import Runner, can_compile, largest, runner_for
from ..fusion.settings import DEFAULT, LARGE_TRACED, SETTINGS, Settings
from ..tracing.recording import record
from ..tracing.trace import NotRecordable, Scalar, WholeOp, innermost
from .operands import Domain, Typing

Scalars = tuple[Any, ...]

#: What ran each recent large call, and whether it gave a tuple. None stands for the body as written.
_runners: BoundedCache[Any, tuple[Runner | None, bool]] = BoundedCache(1024)
_shape_of = operator.attrgetter("shape")
_CONSTANTS = (bool, int, float, complex, str, range, type(None), type, np.dtype, np.number, np.bool_)


class Definition(NamedTuple):
    """An op's body, as a function of ``(operands, weights, options)``, and the arguments of its decorator."""

    name: str
    body: Callable[..., Any]
    domain: Domain
    fuse_from: float
    expands: bool
    needs: str | None
    weighted: bool


class Formula:
    """An op's body, with the casts for operands like these. An operand that was not given is None."""

    def __init__(
        self, op: Definition, typing: Typing, operands: Sequence[Any], options: Scalars, remember: bool
    ) -> None:
        self.op, self.typing, self.by_default = op, typing, typing.by_default
        self.backend = backend = typing.backend
        self.places = [place for place, x in enumerate(operands) if x is not None]
        self.count = len(operands)
        self.dtypes = [backend.dtype_name(operands[place].dtype) for place in self.places]
        changes = zip(self.places, self.dtypes, typing.casts, strict=True)
        self.casts = [(place, backend.dtypes[to]) for place, dtype, to in changes if to != dtype]
        self.wraps = KIND[typing.working] in "iu" and op.weighted
        #: The body as written, with its casts.
        self.apply = self._cast if self.casts or self.wraps or typing.result != typing.working else op.body
        self.traced = any(isinstance(x, Proxy) for x in operands)
        self.compiling = not remember
        #: NumPy arrays have one device, and their types say all that the executor needs to know.
        self.numpy = backend.name == "numpy"
        lacking = op.needs is not None and op.needs not in backend.natives
        self.fuse_from = 0 if backend.lazy else 1 if lacking else op.fuse_from
        if op.domain == "any":  # what counts in a copy is bytes
            self.fuse_from *= 32 / BITS[typing.result]
        #: The places of the options that may be -0.0, which a key would take for 0.0.
        self.floats = [place for place, x in enumerate(options) if isinstance(x, (float, np.floating))]
        self.identity = None
        if remember:
            self.identity = repr((backend.name, typing.result, self.places, self.dtypes, *map(type, options)))

    def still_holds(self, like: Any) -> bool:
        """Whether the backend's default dtype is still the one that this formula took."""
        result = self.typing.result
        return KIND[result] != "c" and self.backend.default_dtype(KIND[result], like) == result

    def _cast(self, operands: Sequence[Any], weights: Scalars, options: Scalars) -> Any:
        operands, typing = list(operands), self.typing
        for place, dtype in self.casts:
            operands[place] = array_namespace(operands[place]).astype(operands[place], dtype)
        if self.wraps:  # so that beta=-1 subtracts unsigned integers too
            weights = tuple([wrap_integer(w, typing.working) if type(w) is int else w for w in weights])
        result = self.op.body(operands, weights, options)
        if typing.result == typing.working:
            return result
        return tuple(map(self._narrowed, result)) if type(result) is tuple else self._narrowed(result)

    def _narrowed(self, result: Any) -> Any:
        return array_namespace(result).astype(result, self.backend.dtypes[self.typing.result])

    def _with_gaps(self, arrays: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.places, arrays, strict=True))
        return [given.get(place) for place in range(self.count)]

    def run(self, operands: Sequence[Any], weights: Scalars, options: Scalars, out: Any) -> Any:
        """Carry out a call. Every line here is on the path of the smallest calls."""
        backend = self.backend
        arrays = operands if len(self.places) == self.count else [x for x in operands if x is not None]
        if self.traced or (out is not None and isinstance(out, Proxy)):
            return self._hand_to_trace(arrays, weights, options, out)
        if not self.numpy:
            backend.check(arrays)
            if (elsewhere := backend.selecting(arrays[0])) is not None:
                with elsewhere:
                    return self.run(operands, weights, options, out)
        if out is not None:
            self._check_out(out, arrays[0])
        if not self.compiling:
            settings = SETTINGS.get()
            size_of = backend.size
            size = size_of(arrays[0]) * size_of(arrays[1]) if self.op.expands else sum(map(size_of, arrays))
            fuse_from = self.fuse_from if out is None else min(self.fuse_from, LARGE_TRACED)
            wanted = size >= fuse_from if settings is DEFAULT else settings.wants(size, fuse_from)
            # Dask mishandles arrays with no elements, so its executor takes them even when fusion is off.
            wanted = wanted or (backend.lazy and not all(map(size_of, arrays)))
            if wanted and (executor := self.numpy or backend.executor(arrays)):
                key: Any = (
                    self.op.body,
                    self.identity,
                    executor,
                    settings.fuse,
                    key_weights := weights and tuple([w if w in (0, 1) else None for w in weights]),
                    options,
                    tuple([str(options[place]) for place in self.floats if not options[place]])
                    if self.floats
                    else (),
                    *map(_shape_of, arrays),
                )
                try:
                    found = _runners.get(key)
                except TypeError:  # an option that cannot be hashed
                    found = _runners.get(key := _hashable(key))
                runner, several = found or self._plan(key, arrays, weights, options, settings)
                if runner is not None:
                    if None in key_weights:
                        runner = runner.with_scalars([x.value for x in self._run_time(weights)])
                    if out is None:
                        results = runner.run(arrays, settings)
                        return tuple(results) if several else results[0]
                    _check_out_shape(out, runner.result_shape)
                    runner.run_into(arrays, settings, out)
                    return out
            elif wanted and out is None and backend.fuses_under_autograd(arrays):
                return in_host_autograd(backend, self._whole(weights, options, True), arrays)
            if settings.log is not None:
                settings.note(f"on {backend.name}: {self.op.name}, as written")
            if backend.lazy:  # The executor's tasks would have checked their chunks.
                operands = list(map(backend.guarded, operands))
        result = backend.quietly(self.apply, operands, weights, options)
        if out is None:
            return tuple(map(backend.finish, result)) if type(result) is tuple else backend.finish(result)
        _check_out_shape(out, result.shape)
        backend.write(out, result)
        return out

    def _plan(
        self, key: Any, arrays: Sequence[Any], weights: Scalars, options: Scalars, settings: Settings
    ) -> tuple[Runner | None, bool]:
        backend, shapes = self.backend, tuple([tuple(x.shape) for x in arrays])
        if not backend.lazy and not can_compile():
            return None, False

        def body(*tracers: Any) -> Any:
            general = iter(tracers[len(arrays) :])
            given = tuple([w if w in (0, 1) else next(general) for w in weights])
            return self.apply(self._with_gaps(tracers[: len(arrays)]), given, options)

        runner, several = None, False
        with suppress(NotRecordable):
            graph, scalars, several = record(body, backend, arrays, self._run_time(weights))
            if (
                backend.lazy
                or not self.op.expands
                or settings.wants(largest(graph, shapes, False), self.fuse_from)
            ):
                runner = runner_for(backend.executor(arrays), backend, graph, scalars, shapes, settings, 0)
        if key is not None and self.identity is not None and self._is_constant(options):
            _runners.keep(key, (runner, several))
        return runner, several

    def _is_constant(self, option: Any) -> bool:
        """Whether an option's value cannot change. A 0-d tensor keeps its hash, whatever is written to it."""
        if isinstance(option, (list, tuple)):
            return all(map(self._is_constant, option))
        if dataclasses.is_dataclass(option) and isinstance(option, Hashable):
            return self._is_constant(list(vars(option).values()))
        return isinstance(option, _CONSTANTS) or any(option is each for each in self.backend.dtypes.values())

    def _run_time(self, weights: Scalars) -> list[Scalar]:
        """Return the weights that a plan takes when it runs. The others, 0 and 1, change the formula."""
        dtype = self.typing.working
        convert = {"f": float, "c": complex}.get(KIND[dtype]) or (lambda w: wrap_integer(w, dtype))
        return [Scalar(convert(w), dtype) for w in weights if w not in (0, 1)]

    def _whole(self, weights: Scalars, options: Scalars, large: bool) -> WholeOp:
        def direct(*values: Any, out: Any = None) -> Any:
            adopted = [
                x if isinstance(x, Proxy) else self.backend.adopt(backend_of(x).finish(x)) for x in values
            ]
            operands = self._with_gaps(adopted)
            return Formula(self.op, self.typing, operands, options, True).run(operands, weights, options, out)

        def formula(*tracers: Any) -> Any:
            return self.apply(self._with_gaps(tracers), weights, options)

        direct.__name__ = self.op.name
        known = self.identity is not None and self._is_constant(options)
        key = (self.op.body, self.identity, repr((weights, options))) if known else None
        return WholeOp(self.op.name, formula, direct, key, large, self.op.expands)

    def _hand_to_trace(self, arrays: Sequence[Any], weights: Scalars, options: Scalars, out: Any) -> Any:
        sizes = [math.prod(x.shape) for x in arrays]
        large = SETTINGS.get().wants(math.prod(sizes[:2]) if self.op.expands else sum(sizes), self.fuse_from)
        trace = innermost([*arrays, out])
        assert trace is not None
        return trace.call_op(self._whole(weights, options, large), arrays, out)

    def _check_out(self, out: Any, like: Any) -> None:
        backend = self.backend
        if not is_array(out) or isinstance(out, np.generic):
            raise TypeError(f"out must be an array, got {type(out).__name__}")
        if backend.writable and backend_of(out) is not backend:
            raise TypeError(
                f"out is a {backend_of(out).name} array, but the operands are {backend.name} arrays"
            )
        backend.check_out(out)
        backend.check([like, out])
        if (dtype := backend.dtype_name(out.dtype)) != self.typing.result:
            raise TypeError(f"out has dtype {dtype}, but the result has dtype {self.typing.result}")


def _hashable(key: Any) -> Any:
    """Return a key with its lists spelled out, or None if it holds anything else that cannot be hashed."""
    if not isinstance(key, (list, tuple)):
        return (key,) if isinstance(key, Hashable) else None
    items = list(map(_hashable, key))
    return None if None in items else (type(key), *items)


def _check_out_shape(out: Any, shape: Sequence[int]) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {tuple(shape)}")
