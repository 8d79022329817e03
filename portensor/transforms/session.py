"""What every transform does around a user's function: nested arguments going in, and results coming out."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..backends import Backend, backend_of, common_backend
from ..backends.numpy_dtypes import kind_of
from ..backends.registry import is_array_or_tracer
from ..base.dtypes import KIND
from ..base.trees import flattened
from ..compiler.lazy import Symbol, start_deferring
from ..frontend.arguments import Copies, arrays_in
from ..frontend.array import TracedArray, is_traceable
from ..frontend.functional import FunctionalScope
from ..frontend.scope import SCOPE, Scope, enclosing
from ..ir.errors import into_plain_array
from ..ir.trace import LAZY, Tracer, backend_among, bind, dtype_of, ground, layers, next_level
from ..primitives.elementwise import ASTYPE, STOP_GRADIENT


class Session:
    """One call of a transformed function. As a context manager it spans all the passes, which fuse."""

    def __init__(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], beside: Any = None) -> None:
        """``beside`` holds any arrays that the transform takes, and the function does not."""
        self.name, self.given, self.keywords = name, [*args, *kwargs.values()], list(kwargs)
        self.found = [[x] if type(x) is np.ndarray else arrays_in(x) for x in self.given]
        self.arrays = [*itertools.chain(*self.found), *(() if beside is None else arrays_in(beside))]
        traced = [x for x in self.arrays if type(x) is TracedArray]
        self.outer = enclosing(traced, not traced) if traced or SCOPE.get() else Scope.outside
        #: The backends of the arrays, each once.
        self._backends = dict.fromkeys(map(backend_of, self.arrays))
        #: Whether a result that is a plain array may stay one.
        self._plain = not traced
        #: The ids of the values that are spoken for: the arguments, and the results so far.
        self.taken = {id(x) for x in self.arrays}
        self.taken.update([id(ground(x.value)) for x in traced])
        #: Arrays in dataclasses, and their new values. The tape may need the old ones until the end.
        self._writes: list[tuple[Any, Any]] = []
        self.detaches, self._level = False, next_level()

    def __enter__(self) -> Self:
        self._before = LAZY.get()
        for backend in self._backends:
            if backend.lazy:
                self.defer_like([x.value if isinstance(x, TracedArray) else x for x in self.arrays])
        return self

    def defer_like(self, values: Sequence[Any]) -> None:
        """Fuse if any value is on Dask, where only the fused executor keeps memory bounded."""
        arrays = [x for x in map(ground, values) if not isinstance(x, Tracer) and backend_of(x).lazy]
        if arrays and self.outer is not Scope.pure:
            start_deferring(arrays[:1])

    def __exit__(self, *error: object) -> None:
        if self.outer is Scope.outside and (lazy := LAZY.get()) is not self._before:
            try:
                lazy.close()
            finally:
                LAZY.set(self._before)
        for target, new in self._writes if error[0] is None else ():
            target[...] = new

    def backend(self, first: Sequence[Any]) -> Backend:
        """Return the backend of some arguments, or Dask's if they are NumPy parameters beside Dask data."""
        if (
            len(self._backends) == 1
            and len(first) == 1
            and (backend := backend_of(first[0])) in self._backends
        ):
            return backend
        backend = common_backend(list(first) or self.arrays[:1] or [np.zeros(())])
        return (
            next((each for each in self._backends if each.lazy), backend)
            if backend.name == "numpy"
            else backend
        )

    def scope(self, first: Sequence[Any], **options: bool) -> FunctionalScope:
        """Return a scope to run the function in."""
        scope = FunctionalScope(self.name, self.backend(first), **options)
        self.detaches = scope.detaches
        return scope

    def call(self, scope: FunctionalScope, function: Callable[..., Any], ready: dict[int, Any]) -> Any:
        """Call the function, with constants for the arrays in all arguments but those that are ``ready``."""

        def constant(x: Any) -> Any:
            if type(x) is TracedArray:
                return x if x.scope is scope else scope.argument(x)
            if type(x) is np.ndarray:
                usual = (
                    scope.backend.name in ("numpy", "dask")
                    and kind_of(x.dtype) in "biufc"
                    and x.dtype.char not in "gG"
                )
                return scope.argument(x) if usual else x
            if isinstance(x, np.generic) or not is_traceable(x):
                return x
            home = backend_of(x)
            ours = home is scope.backend or {home.name, scope.backend.name} == {"numpy", "dask"}
            return scope.argument(x) if ours and not (home.lazy and math.isnan(sum(x.shape))) else x

        values, copies = list(self.given), Copies(self.name, function)
        for place, arrays in enumerate(self.found):
            values[place] = x = ready.get(place, values[place])
            if type(x) is np.ndarray or (type(x) is TracedArray and place not in ready):
                values[place] = constant(x)
            elif (
                arrays
                and type(x) is not TracedArray
                and (place not in ready or len(arrays) > self._traced(x, scope))
            ):
                values[place] = copies.with_tracers(x, constant)
        if not self.keywords:
            result = function(*values)
        else:
            count = len(values) - len(self.keywords)
            result = function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))
        copies.check_unchanged()
        if copies.objects:
            self._pass_back(scope, copies, ready)
        return result

    def _pass_back(self, scope: FunctionalScope, copies: Copies, ready: dict[int, Any]) -> None:
        """Let the state that a function keeps in a dataclass, such as a count or a running mean, reach it."""
        traced = {id(x) for tree in ready.values() for x in arrays_in(tree)}

        def constant(x: Any) -> Any:
            value = scope.operand(x)
            inside = any(each.trace.confined and each.trace.level >= self._level for each in layers(value))
            return x if inside else self.outer.adopt(value, x.scalar)

        for _, _, attributes in copies.objects.values():
            for x in arrays_in(list(attributes.values())):
                if id(x) in scope.arguments and id(x) not in traced and x.alias and x.alias.written:
                    if (new := constant(x)) is x:
                        raise into_plain_array()
                    self._writes.append((scope.arguments.pop(id(x))[1], new))
        copies.pass_back(constant)

    @staticmethod
    def _traced(tree: Any, scope: Scope) -> int:
        return sum(type(x) is TracedArray and x.scope is scope for x in flattened(tree)[0])

    def fresh(self, value: Any) -> Any:
        """Return a value with memory of its own."""
        if self.outer.owns_new_arrays:
            return value
        if type(value) is np.ndarray and value.base is None and id(value) not in self.taken:
            self.taken.add(id(value))
            return value
        bottom = ground(value)
        if type(bottom) is Symbol:
            shared = bottom.term.primitive.kind == "view" and not bottom.backend.lazy
        else:
            shared = not isinstance(bottom, Tracer) and backend_of(bottom).is_view(
                backend_of(bottom).finish(bottom)
            )
        if (shared or id(bottom) in self.taken) and backend_among([value]).writable:
            value = bind(ASTYPE, (value,), dtype_of(value))
        self.taken.add(id(ground(value)))
        return value

    def deliver_value(self, value: Any, scalar: bool = False) -> Any:
        """Return a value as the caller should get it."""
        if self._plain and type(value) is np.ndarray and not scalar:
            return value
        value = bind(STOP_GRADIENT, (value,), dtype_of(value)) if self.detaches else value
        plain = self._plain and not isinstance(value, Tracer)
        return (Scope.outside if plain else self.outer).adopt(value, scalar)

    def deliver(self, x: Any) -> Any:
        """The same for an output, which is a traced array of no scope if it is traced at all."""
        return self.deliver_value(x.value, x.scalar) if type(x) is TracedArray else x


def taken_out(scope: FunctionalScope, x: Any) -> Any:
    """Return an output of a function as a traced array of no scope, or as it is if it is not traced."""
    if not isinstance(x, TracedArray):
        return x
    result = TracedArray(scope.operand(x))
    result.scalar = x.scalar
    return result


def recorded_like(function: Any, transformed: Callable[..., Any], *options: Any) -> Callable[..., Any]:
    """Return a transform of a function, under ``jit`` if that is. Equal options share their recordings."""
    # A user's decorator copies attributes, and its own work would be lost in a replay.
    owner, jit, made = getattr(function, "__dict__", {}).get("_jit", (None, None, None))
    if owner is None or owner() is not function:
        return transformed
    found: Callable[..., Any] = made.get(key := repr(options)) or made.keep(key, jit(transformed))
    return found


def check_callable(name: str, function: Any) -> None:
    """Raise unless a transform was given a function."""
    if not callable(function):
        raise TypeError(f"{name}: expected a function, got {type(function).__name__}")


def describe(x: Any) -> str:
    """Name a value's type in an error, or its dtype and shape."""
    if not is_array_or_tracer(x):
        return f"a value of type {type(x).__name__}"
    return f"an array of dtype {backend_of(x).names.get(x.dtype, x.dtype)} and shape {tuple(x.shape)}"


def dtype_kind(x: Any) -> str | None:
    """Return the kind of an array's or a scalar's dtype."""
    if isinstance(x, TracedArray):
        return KIND[x.dtype_name]
    if is_array_or_tracer(x):
        return KIND.get(backend_of(x).names.get(x.dtype, ""))
    return {float: "f", complex: "c"}.get(type(x))


def beside(y: Any, values: Any) -> Any:
    """Return NumPy values as an array with the dtype of ``y``, that can stand beside it."""
    backend = y.backend if type(y) is TracedArray else backend_of(y)
    dtype = y.dtype_name if type(y) is TracedArray else backend.names[y.dtype]
    if backend.lazy or backend.name == "numpy":
        return np.asarray(values, dtype)
    return backend.asarray(np.asarray(values).tolist(), dtype, y)


def from_scalar(value: complex, neighbours: Sequence[Any]) -> Any:
    """Make an array of a Python scalar, which like the scalar does not widen the other arguments."""
    arrays = [x for x in neighbours if x.dtype in backend_of(x).names]
    widths = [x for x in arrays if KIND[backend_of(x).names[x.dtype]] in "fc"]
    like = (widths or arrays or [np.zeros(())])[0]
    backend = backend_of(like)
    names = {backend_of(x).names[x.dtype] for x in widths} or {backend.default_dtype("f", like)}
    wide = bool(names & {"float64", "complex128"})
    dtype = ("float32", "float64", "complex64", "complex128")[wide + 2 * isinstance(value, complex)]
    return np.asarray(value, dtype) if backend.lazy else backend.asarray(value, dtype, like)
