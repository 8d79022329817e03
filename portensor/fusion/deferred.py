"""``fuse`` and ``explain``: fusion for a user's own function."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..backends import LITERALS, Proxy, backend_of, common_backend
from ..backends.registry import is_array
from ..tracing.trace import ACTIVE
from .settings import LARGE, SETTINGS, changed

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

    @functools.wraps(function)
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = _call(function, args, kwargs)
        return result

    return fused


def _arrays_in(value: Any) -> list[Any]:
    if is_array(value) or isinstance(value, Proxy):
        return [] if isinstance(value, LITERALS) else [value]
    if value is None or isinstance(value, (str, int, float)):
        return []
    import optree

    return [
        x
        for x in optree.tree_leaves(value)
        if (is_array(x) or isinstance(x, Proxy)) and not isinstance(x, LITERALS)
    ]


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = [_arrays_in(value) for value in (*args, *kwargs.values())]
    arrays = [x for each in found for x in each]
    if not arrays or any(isinstance(x, Proxy) for x in arrays):
        return function(*args, **kwargs)
    try:
        backend = common_backend(arrays)
    except TypeError:  # The function may well convert them.
        backend = None
    if backend is not None and backend.compiling():
        return function(*args, **kwargs)

    settings = SETTINGS.get()
    if backend is None:
        reason = "the arguments come from several libraries"
    elif settings.fuse == "never":
        reason = "fusion is turned off"
    elif ACTIVE.get() is not None:
        return function(*args, **kwargs)
    # An input can broadcast against itself, as in pairwise distances.
    elif not backend.lazy and not settings.wants(max([math.prod(x.shape) for x in arrays]) ** 2, 16 * LARGE):
        reason = "the arrays are small"
    elif (executor := backend.executor(arrays)) is None:
        reason = f"no executor takes these {backend.name} arrays"
    else:
        from .pending import PendingTrace

        like = next(x for x in arrays if backend_of(x) is backend)
        return _traced(PendingTrace(backend, executor, like), function, args, kwargs, found)
    settings.note(f"run as written, as {reason}")
    return function(*args, **kwargs)


def _traced(trace: Any, function: Callable[..., Any], args: Any, kwargs: Any, found: list[list[Any]]) -> Any:
    import optree

    from ..tracing.recording import GraphTracer

    tracers = {id(x): trace.argument(x) for each in found for x in each if backend_of(x) is trace.backend}
    values, containers = [], []
    for value, arrays in zip((*args, *kwargs.values()), found, strict=True):
        if id(value) in tracers:
            value = tracers[id(value)]
        elif arrays:
            value = optree.tree_map(lambda x: tracers.get(id(x), x), value)
            containers.append((value, *optree.tree_flatten(value)))
        values.append(value)
    token = ACTIVE.set(trace)
    try:
        result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        # This also evaluates tracers that were stored away, which go on working as their values do.
        trace.flush()
    finally:
        trace.open = False
        ACTIVE.reset(token)
    for container, leaves, structure in containers:
        leaves_now, structure_now = optree.tree_flatten(container)
        if structure_now != structure or any(a is not b for a, b in zip(leaves, leaves_now, strict=True)):
            raise TypeError(
                f"fuse: the function changed a {type(container).__name__} of arrays that it was given, "
                "which is a copy under fuse; return the new value instead"
            )
    return optree.tree_map(lambda x: x.term.value if isinstance(x, GraphTracer) else x, result)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Describe how ``fuse(function)(*args, **kwargs)`` runs: its kernels and passes, and what is not fused.

    The function is called, since its path may depend on values. On Dask nothing is computed.

    Examples
    --------
    >>> print(pt.explain(pt.nn.softmax, np.zeros((512, 512), np.float32)))
    1 kernel(s), 1 pass(es) over the data
    kernel: max, subtract, exp, sum, divide, multiply -> float32[512, 512]
      pass over 512 x 512: 16 tile(s) of 32 x 512
    """
    log: list[str] = []
    with changed(log=log):
        fuse(function)(*args, **kwargs)
    kernels, passes = (sum(line.startswith(start) for line in log) for start in ("kernel:", "  pass"))
    layers = sum(line.startswith("tasks:") for line in log)
    summary = (
        f"{layers} layer(s) of fused tasks"
        if layers
        else f"{kernels} kernel(s), {passes} pass(es) over the data"
    )
    return "\n".join([summary, *log])
