"""``fuse`` and ``explain``: fusion for a user's own function."""

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..backends import Proxy, backend_of, common_backend
from ..base.cache import BoundedCache
from ..base.settings import DEFAULT, SETTINGS, Log, NeedsValues, changed
from ..compiler.lazy import LazyTrace, start_deferring
from ..compiler.payoff import MEDIUM
from ..frontend.arguments import SIMPLE, Copies, arrays_in, mapped
from ..frontend.array import TracedArray
from ..frontend.in_memory import MemoryScope
from ..frontend.scope import SCOPE
from ..ir.trace import LAZY, Tracer, ground
from .session import check_callable

P = ParamSpec("P")
R = TypeVar("R")
_OPTIONS = (*SIMPLE, np.integer, np.bool_)
_FILLERS = ("random", "permuted")


def fuse(function: Callable[P, R], /) -> Callable[P, R]:
    """Return the same function, with its array work fused into as few passes over memory as can be.

    ``fuse(f)(x)`` is ``f(x)``: the same shapes and dtypes, and values equal to rounding. ``f`` runs on every
    call, so closures and globals are never stale, and it may branch on values and write in place. What
    cannot be fused runs on the backend. Arrays may be nested in lists, tuples, dicts and dataclasses.

    Examples
    --------
    >>> @pt.fuse
    ... def rms(x):
    ...     xp = pt.array_namespace(x)
    ...     return xp.sqrt(xp.mean(x * x, axis=-1))
    >>> rms(np.full((2, 50_000), 3.0))
    array([3., 3.])
    """
    check_callable("fuse", function)
    needs_memory = _needs_real_arrays(getattr(function, "__code__", None))
    small: BoundedCache[Any, None] = BoundedCache(256)

    @functools.wraps(function)
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = _call(function, args, kwargs, None if needs_memory else small)
        return result if type(result) is np.ndarray else _bounded(result)

    return fused


def _bounded(result: Any) -> Any:
    """Bound the memory of lazy results, which may come from captured arrays that no trace has seen."""
    if "dask.array" not in sys.modules or SCOPE.get() is not None:
        return result
    lazy = [x for x in arrays_in(result) if not isinstance(x, Proxy) and backend_of(x).lazy]
    pairs = zip(lazy, backend_of(lazy[0]).bounded(lazy) if lazy else (), strict=True)
    renewed = {id(old): new for old, new in pairs if new is not old}
    return mapped(lambda x: renewed.get(id(x), x), result) if renewed else result


def _needs_real_arrays(code: Any) -> bool:
    """Whether code may have a NumPy generator fill or shuffle an array, which it does without any hook."""
    if not isinstance(code, types.CodeType):
        return False
    keywords = {name for each in code.co_consts if type(each) is tuple for name in each if type(name) is str}
    fills = "out" in keywords and any(
        name in _FILLERS or name.startswith("standard_") for name in code.co_names
    )
    return fills or "shuffle" in code.co_names or any(map(_needs_real_arrays, code.co_consts))


def _inside_transform(
    function: Callable[..., Any], args: Any, kwargs: Any, arrays: Sequence[Any], key: Any, small: Any
) -> Any:
    """Defer work from here on, until the outermost transform has made all its passes."""
    bottoms = [ground(x.value) if isinstance(x, TracedArray) else x for x in arrays]
    if LAZY.get() is not None or key in small or any(isinstance(x, Tracer) for x in bottoms):
        return function(*args, **kwargs)
    lazy = start_deferring([backend_of(x).finish(x) for x in bottoms])
    result = function(*args, **kwargs)
    if lazy is not None and not lazy.used and not lazy.backend.lazy and SETTINGS.get() is DEFAULT:
        small.keep(key, None)
    return result


def _call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    small: BoundedCache[Any, None] | None,
) -> Any:
    """Call ``function``. ``small`` holds the types and options for which recording did not pay."""
    values = (*args, *kwargs.values())
    found = list(map(arrays_in, values))
    arrays = [x for each in found for x in each]
    try:
        backend = common_backend(arrays) if arrays else None
    except TypeError:  # The function may well convert them.
        backend = None
    if backend is not None and backend.compiling():
        return function(*args, **kwargs)

    settings = SETTINGS.get()
    options = [x for x in values if isinstance(x, _OPTIONS) and not isinstance(x, float)]
    if (outer := SCOPE.get()) is not None:
        if isinstance(outer, MemoryScope) and any(math.prod(x.shape) >= MEDIUM for x in arrays):
            outer.policy.repeatable = False  # If the caller ran as written, this call would fuse by itself.
        if backend is None or small is None or settings.fuse == "never":
            return function(*args, **kwargs)
        key: Any = (
            None,
            *[ground(getattr(x, "value", x) if isinstance(x, Proxy) else x).shape for x in arrays],
            *options,
        )
        return _inside_transform(function, args, kwargs, arrays, key if settings is DEFAULT else None, small)
    if any(type(x) is TracedArray for x in values):  # Their own call may have stopped recording.
        args, kwargs = tuple(map(_released, args)), {name: _released(x) for name, x in kwargs.items()}
        if any(map(operator.is_not, (*args, *kwargs.values()), values)):
            return _call(function, args, kwargs, small)
    key = (*[(x.shape, id(x.dtype)) for x in arrays], *options, *kwargs)  # A dtype may have no hash.
    if backend is None or any(isinstance(x, Proxy) for x in arrays):
        reason = "its arguments are not arrays of one library"
    elif settings.fuse == "never":
        reason = "fusion is turned off"
    elif small is None:
        reason = "a NumPy generator may write to its arrays"
    elif (
        not backend.lazy and settings is DEFAULT and (key in small or _in_full(key, arrays, values) in small)
    ):
        reason = "recording does not pay"
    elif (executor := backend.executor(arrays)) is None:
        reason = f"no executor takes these {backend.name} arrays"
    else:
        scope = MemoryScope(LazyTrace(backend, executor, next(x for x in arrays if backend_of(x) is backend)))
        result = _traced(scope, function, args, kwargs, found)
        if scope.policy.may_run_as_written and not scope.inspected:
            small.keep(key if scope.policy.all_small else _in_full(key, arrays, values), None)
        return result
    settings.note(f"run as written, as {reason}")
    return function(*args, **kwargs)


def _in_full(key: Any, arrays: Sequence[Any], values: Sequence[Any]) -> Any:
    """Add what can change how large arrays are fused: their layouts, and floats such as an exponent."""
    layouts = [x.strides for x in arrays if isinstance(x, np.ndarray)]
    return key, *layouts, *[x for x in values if isinstance(x, float)]


def _released(x: Any) -> Any:
    closed = type(x) is TracedArray and isinstance(x.scope, MemoryScope) and not x.scope.open
    return x.scope.result(x) if closed else x


def _traced(
    scope: MemoryScope, function: Callable[..., Any], args: Any, kwargs: Any, found: list[list[Any]]
) -> Any:
    given = {id(x): x for each in found for x in each if backend_of(x) is scope.backend}
    traced = {key: scope.argument(x) for key, x in given.items()}
    copies = Copies("fuse", function)
    values = [
        copies.with_tracers(value, lambda x: traced.get(id(x), x)) if arrays else value
        for value, arrays in zip((*args, *kwargs.values()), found, strict=True)
    ]
    token = LAZY.set(scope.lazy)
    try:
        with scope:
            result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    finally:
        scope.lazy.open = False
        LAZY.reset(token)
        copies.pass_back(scope.result)
    copies.check_unchanged()
    if isinstance(result, TracedArray):
        return scope.result(result)
    return copies.restored(result, scope.result)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Describe how ``fuse(function)(*args, **kwargs)`` runs: its kernels and passes, and what is not fused.

    The function is called, since its path may depend on values. On Dask nothing is computed, and the first
    line gives the passes, the tasks and the projected peak of memory.

    Examples
    --------
    >>> print(pt.explain(pt.nn.softmax, np.zeros((512, 512), np.float32)))
    1 kernel(s), 1 pass(es) over the data
    kernel: max, subtract, exp, sum, reciprocal, multiply -> float32[512, 512]
      pass over 512 x 512: 16 tile(s) of 32 x 512
    """
    log = Log()
    try:
        with changed(log=log):
            result = fuse(function)(*args, **kwargs)
    except NeedsValues as step:
        return "\n".join([f"no projected peak, as {step} needs the values of a lazy array", *log])
    if lazy := [x for x in arrays_in(result) if backend_of(x).lazy]:
        from ..targets.dask.report import summary

        return "\n".join([summary(log, lazy), *log])
    kernels, passes = (sum(line.startswith(start) for line in log) for start in ("kernel:", "  pass"))
    return "\n".join([f"{kernels} kernel(s), {passes} pass(es) over the data", *log])
