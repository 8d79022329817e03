"""Fusion for pure functions of the library's own, such as backward passes. They are recorded only once."""

from collections.abc import Callable, Sequence
from typing import Any

from ..backends import backend_of, common_backend
from ..tracing.recording import record
from ..tracing.trace import NotRecordable, WholeOp, innermost
from .cache import BoundedCache
from .execute import Runner, runner_for
from .settings import SETTINGS

_runners: BoundedCache[Any, Runner | None] = BoundedCache(1024)


def as_op(name: str, key: Any, formula: Callable[..., tuple[Any, ...]]) -> WholeOp:
    """Return an op that fuses a function from arrays to a tuple of them. Equal keys mean equal functions."""

    def direct(*arrays: Any) -> Any:
        trace = innermost(arrays)
        if trace is None:
            return run_fused(key, formula, arrays)
        return trace.call_op(as_op(name, key, formula), arrays)

    direct.__name__ = name
    return WholeOp(name, formula, direct, key, large=True)


def run_fused(key: Any, formula: Callable[..., tuple[Any, ...]], arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Run a function of plain arrays, fused if an executor takes them."""
    backend, settings = common_backend(list(arrays)), SETTINGS.get()
    arrays = [backend.adopt(backend_of(x).finish(x)) for x in arrays]
    executor = None if settings.fuse == "never" else backend.executor(arrays)
    if executor is None:
        return formula(*arrays)
    shapes = tuple([tuple(x.shape) for x in arrays])
    full_key = (key, backend, executor, shapes, *[x.dtype for x in arrays])
    runner = _runners.get(full_key)
    if runner is None and full_key not in _runners:
        try:
            graph, scalars, _ = record(formula, backend, arrays)
            runner = (
                runner_for(executor, backend, graph, scalars, shapes, settings, 0) if graph.outputs else None
            )
        except NotRecordable:
            pass
        if key is not None:
            _runners.keep(full_key, runner)
    return formula(*arrays) if runner is None else tuple(runner.run(arrays, settings))
