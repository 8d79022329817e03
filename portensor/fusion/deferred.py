"""``fuse`` and ``explain``: fusion for a user's own function."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..backends import Proxy, backend_of, common_backend
from ..tracing.arguments import SIMPLE, Copies, arrays_in, mapped
from ..tracing.trace import ACTIVE
from .cache import BoundedCache
from .settings import DEFAULT, SETTINGS, Log, changed

P = ParamSpec("P")
R = TypeVar("R")


def fuse(function: Callable[P, R], /) -> Callable[P, R]:
    """Return the same function, with its array work fused into as few passes over memory as can be.

    ``fuse(f)(x)`` is ``f(x)``: the same shapes and dtypes, and values equal to rounding. ``f`` runs on every
    call, so closures and globals are never stale, and it may branch on values and write in place. What
    cannot be fused runs on the backend. Arrays may be nested in lists, tuples and dicts.

    Examples
    --------
    >>> @pt.fuse
    ... def rms(x):
    ...     xp = pt.array_namespace(x)
    ...     return xp.sqrt(xp.mean(x * x, axis=-1))
    >>> rms(np.full((2, 50_000), 3.0))
    array([3., 3.])
    """
    if not callable(function):
        raise TypeError(f"fuse: expected a function, got {type(function).__name__}")

    small: BoundedCache[Any, None] = BoundedCache(256)

    @functools.wraps(function)
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = _call(function, args, kwargs, small)
        return result

    return fused


_FUSED_CODE = fuse(print).__code__


def unfused(function: Any) -> Callable[..., Any] | None:
    """Return what a function was made from, if `fuse` made it."""
    made = getattr(function, "__code__", None) is _FUSED_CODE and not hasattr(function, "__self__")
    return function.__wrapped__ if made else None


def _call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    small: BoundedCache[Any, None],
) -> Any:
    """Call ``function``. ``small`` holds the shapes and options for which a trace found nothing to fuse."""
    values = (*args, *kwargs.values())
    found = list(map(arrays_in, values))
    arrays = [x for each in found for x in each]
    try:
        backend = common_backend(arrays) if arrays else None
    except TypeError:  # The function may well convert them.
        backend = None
    if (backend is not None and backend.compiling()) or ACTIVE.get() is not None:
        return function(*args, **kwargs)

    settings = SETTINGS.get()
    key = (
        *[x.shape for x in arrays],
        *[x for x in values if isinstance(x, SIMPLE) and type(x) is not float],
    )
    if backend is None or any(isinstance(x, Proxy) for x in arrays):
        reason = "its arguments are not arrays of one library"
    elif settings.fuse == "never":
        reason = "fusion is turned off"
    elif not backend.lazy and settings is DEFAULT and key in small:
        reason = "the arrays are small"
    elif (executor := backend.executor(arrays)) is None:
        reason = f"no executor takes these {backend.name} arrays"
    else:
        from .pending import PendingTrace

        trace = PendingTrace(backend, executor, next(x for x in arrays if backend_of(x) is backend))
        result = _traced(trace, function, args, kwargs, found)
        if trace.nothing_to_fuse and not backend.lazy:
            small.keep(key, None)
        return result
    settings.note(f"run as written, as {reason}")
    return function(*args, **kwargs)


def _traced(trace: Any, function: Callable[..., Any], args: Any, kwargs: Any, found: list[list[Any]]) -> Any:
    from ..tracing.recording import value_of

    tracers = {id(x): trace.argument(x) for each in found for x in each if backend_of(x) is trace.backend}
    copies = Copies("fuse")
    values = [
        copies.with_tracers(value, lambda x: tracers.get(id(x), x)) if arrays else value
        for value, arrays in zip((*args, *kwargs.values()), found, strict=True)
    ]
    token = ACTIVE.set(trace)
    try:
        result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        # This also evaluates tracers that were stored away, which go on working as their values do.
        trace.flush()
    finally:
        trace.open = False
        ACTIVE.reset(token)
    copies.check_unchanged()
    return mapped(value_of, result)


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
    with changed(log=log):
        result = fuse(function)(*args, **kwargs)
    if lazy := [x for x in arrays_in(result) if backend_of(x).lazy]:
        from .chunked.report import summary

        return "\n".join([summary(log, lazy), *log])
    kernels, passes = (sum(line.startswith(start) for line in log) for start in ("kernel:", "  pass"))
    return "\n".join([f"{kernels} kernel(s), {passes} pass(es) over the data", *log])
