"""An op for operands of particular dtypes: its casts, its ``out``, and the choice of who runs it."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backends import Proxy, array_namespace, backend_of
from ..backends.registry import is_array
from ..base.dtypes import BITS, KIND, wrap_integer
from ..base.settings import DEFAULT, LARGE_TRACED, SETTINGS, Settings
from ..compiler.compile import PLANS, Plan, largest, run_call
from ..frontend.array import TracedArray, unwrapped
from ..frontend.calls import untraced
from ..frontend.decompositions.elementwise import MASKING
from ..frontend.scope import bind_call, enclosing
from ..ir.terms import Scalar
from ..ir.trace import Call, NotRecordable
from ..transforms.reverse import call_vjp
from .operands import Domain, Typing

Scalars = tuple[Any, ...]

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
    views: bool
    #: The places of the operands that are masks, and of the options that turn masking on.
    mask_operands: tuple[int, ...]
    mask_options: tuple[int, ...]


class _Weight(TracedArray):
    """A run-time scalar that is neither 0 nor 1, which are the values that an op's body asks about."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if other not in (0, 1):
            raise NotRecordable("a weight's value")
        return False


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
        #: Whether the types of the operands do not say all that this formula depends on.
        self.conditional = self.by_default or self.traced
        self.compiling = not remember
        #: NumPy arrays have one device, and their types say all that the executor needs to know.
        self.numpy = backend.name == "numpy"
        lacking = op.needs is not None and op.needs not in backend.natives
        self.fuse_from = 0 if backend.lazy else 1 if lacking else op.fuse_from
        if op.domain == "any":  # what counts in a copy is bytes
            self.fuse_from *= 32 / BITS[typing.result]
        #: The places of the options that may be -0.0, which a key would take for 0.0.
        self.floats = [place for place, x in enumerate(options) if isinstance(x, (float, np.floating))]
        #: The same formula for the arrays behind traced operands.
        self.plain = None if self.traced else self
        self.identity = None
        if remember:
            self.identity = repr((backend.name, typing.result, self.places, self.dtypes, *map(type, options)))

    def still_holds(self, operands: Sequence[Any]) -> bool:
        """Whether traced operands are of this backend, and its default dtype is still the one taken here."""
        backend, result = self.backend, self.typing.result
        if self.traced and any(x is not None and backend_of(x) is not backend for x in operands):
            return False
        return not self.by_default or (
            KIND[result] != "c" and backend.default_dtype(KIND[result], operands[0]) == result
        )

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
        if KIND[self.typing.result] == "f" and KIND[self.backend.dtype_name(result.dtype)] == "i":
            return result  # such as a rank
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
                    plan = PLANS.get(key)
                except TypeError:  # an option that cannot be hashed
                    plan = PLANS.get(key := _hashable(key))
                plan = plan or self._plan(key, arrays, weights, options, settings)
                if (runner := plan.runner) is not None:
                    if None in key_weights:
                        runner = runner.with_scalars([x.value for x in self._run_time(weights)])
                    if out is None:
                        results = runner.run(arrays, settings)
                        return results[0] if plan.present is None else tuple(results)
                    _check_out_shape(out, runner.result_shape)
                    runner.run_into(arrays, settings, out)
                    return out
            elif wanted and out is None and self._fuses_under_autograd(arrays):
                return self._in_host_autograd(self._call(weights, options), arrays)
            if settings.log is not None:
                settings.note(f"on {backend.name}: {self.op.name}, as written")
            if backend.lazy:  # The executor's tasks would have checked their chunks.
                operands = list(map(backend.guarded, operands))
        result = backend.without_warnings(self.apply, operands, weights, options)
        if out is None:
            return tuple(map(backend.finish, result)) if type(result) is tuple else backend.finish(result)
        _check_out_shape(out, result.shape)
        backend.write(out, result)
        return out

    def _traced(self, values: Sequence[Any], weights: Scalars, options: Scalars) -> Any:
        """Run the body on values."""
        op = self.op
        masks = any(place in self.places for place in op.mask_operands) or any(
            options[place] for place in op.mask_options
        )
        operands, token = self._with_gaps(list(map(TracedArray, values))), MASKING.set(masks)
        try:
            return unwrapped(self.backend.without_warnings(self.apply, operands, weights, options))
        finally:
            MASKING.reset(token)

    def _plan(
        self, key: Any, arrays: Sequence[Any], weights: Scalars, options: Scalars, settings: Settings
    ) -> Plan:
        def function(*values: Any) -> Any:
            general = map(_Weight, values[len(arrays) :])
            given = tuple([w if w in (0, 1) else next(general) for w in weights])
            return self._traced(values[: len(arrays)], given, options)

        backend = self.backend
        plan = untraced(Plan, function, backend, backend.executor(arrays), arrays, self._run_time(weights))
        estimated = self.op.expands and not backend.lazy  # Only now is its size known.
        if (
            plan.graph
            and estimated
            and not settings.wants(largest(plan.graph, plan.shapes, False), self.fuse_from)
        ):
            plan.graph = None
        if key is not None and self.identity is not None and self._is_constant(options):
            PLANS.keep(key, plan)
        return plan  # type: ignore[no-any-return]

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

    def _call(self, weights: Scalars, options: Scalars) -> Call:
        """Return this call of the op, as a function of its arrays alone."""

        def direct(*values: Any, out: Any = None) -> Any:
            operands = self._with_gaps([self.backend.adopt(backend_of(x).finish(x)) for x in values])
            if self.plain is None:
                self.plain = Formula(self.op, self.typing, operands, options, True)
            return self.plain.run(operands, weights, options, out)

        direct.__name__ = self.op.name
        known = self.identity is not None and self._is_constant(options)
        key = (self.op.body, self.identity, repr((weights, options))) if known else None
        function = lambda *values: self._traced(values, weights, options)  # noqa: E731
        return Call(self.op.name, function, key, self.fuse_from, self.op.expands, direct)

    def _hand_to_trace(self, arrays: Sequence[Any], weights: Scalars, options: Scalars, out: Any) -> Any:
        scope = enclosing([x for x in (*arrays, out) if isinstance(x, Proxy)])
        if self.op.views:  # The scope must see each view being taken.
            return self.apply(self._with_gaps(arrays), weights, options)
        call = self._call(weights, options)
        if out is None:
            return scope.apply_op(call, arrays)
        scope.apply_into(out, partial(bind_call, call), call.direct, arrays)  # type: ignore[arg-type]
        return out

    def _fuses_under_autograd(self, arrays: Sequence[Any]) -> bool:
        """Whether an executor would take these arrays, but for the library's own autograd."""
        autograd = self.backend.autograd
        if autograd is None or not autograd.taped or not autograd.watching(arrays):
            return False
        with autograd.switched(False):
            return self.backend.executor(arrays) is not None

    def _in_host_autograd(self, call: Call, arrays: Sequence[Any]) -> Any:
        """Run the op as one node of the library's autograd, whose backward pass is fused too."""

        def backward(needs: tuple[bool, ...], cotangents: Sequence[Any], values: Sequence[Any]) -> Any:
            return untraced(call_vjp, call, needs, (), cotangents, values)

        return self.backend.autograd.attach(lambda *xs: run_call(call, xs), backward, arrays)  # type: ignore[union-attr]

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
