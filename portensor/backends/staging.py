"""Finds the transform, if any, that runs Python once and then repeats its effect.

A draw of any library's arrays is repeated there, so this asks each library that is loaded, and imports none.
"""

import functools
import importlib
import itertools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Stage(NamedTuple):
    """One run of such a transform."""

    transform: str
    #: Tells it from the runs around it and inside it.
    number: int = 0
    #: If it can call Python on each repeat: ``each_call(x, function, like)`` gives the integers of
    #: ``function(x)``, as arrays of one element.
    each_call: Callable[..., list[Any]] | None = None


#: The run of ``pt.vmap`` or ``pt.make_graph`` that this thread is in.
OUR_STAGE: ContextVar[Stage | None] = ContextVar("portensor_stage", default=None)
_JAX_STAGED = "jax.jit, jax.checkpoint or the body of a jax.lax loop or branch"
#: JAX's traces by the names of their classes: those that repeat, and those that only differentiate.
_JAX_REPEATING = {
    "DynamicJaxprTrace": _JAX_STAGED,
    "BatchTrace": "jax.vmap",
    "ShardMapTrace": "jax.shard_map",
}
_JAX_DIFFERENTIATING = ("JVPTrace", "LinearizeTrace", "JaxprTrace")
_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count(1)


def _jax_trace() -> Any:
    """Return the innermost trace that does more than differentiate. The chain of traces is private to JAX."""
    core = sys.modules.get("jax.extend.core") or importlib.import_module("jax.extend.core")
    trace = core.find_top_trace(())
    while type(trace).__name__ in _JAX_DIFFERENTIATING:
        trace = trace.parent_trace
    return trace


def _jax_stage(jax: Any) -> Stage | None:
    try:
        trace = _jax_trace()
        if (kind := type(trace).__name__) == "EvalTrace":
            return None
        return Stage(_JAX_REPEATING[kind], _numbers.setdefault(trace, next(_next_number)))
    except (AttributeError, ImportError, KeyError, TypeError):
        # Even a constant is traced in a staged body. That does not show vmap, or one body inside another.
        return Stage(_JAX_STAGED) if isinstance(jax.lax.iota("int32", 1), jax.core.Tracer) else None


def _torch_stage(torch: Any) -> Stage | None:
    if torch.compiler.is_dynamo_compiling():  # torch.compile leaves the counting of calls to Python.
        return None
    if torch.jit.is_tracing():
        return Stage("torch.jit.trace")
    try:  # None of these is in every release, and only the first is public.
        if torch.compiler.is_exporting():
            return Stage("torch.export")
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
            return Stage("torch's make_fx")
        for each in reversed(torch._C._functorch.get_interpreter_stack() or ()):
            if each.key().name == "Vmap":
                return Stage("torch.vmap", each.level())
    except (AttributeError, TypeError):
        pass
    return None


def current_stage() -> Stage | None:
    """Return the innermost such transform that is running on this thread."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    # Another thread may be halfway through importing one.
    stage = _torch_stage(torch) if hasattr(torch, "compiler") and hasattr(torch, "jit") else None
    stage = stage or (_jax_stage(jax) if hasattr(jax, "numpy") else None)
    compiler = getattr(torch, "compiler", None)  # torch.compile cannot read a context variable.
    return stage if stage or (compiler and compiler.is_compiling()) else OUR_STAGE.get()


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Return a function that ``torch.compile`` calls rather than reads. It cannot follow traced arrays."""

    @functools.wraps(function, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        run: Callable[P, R] = compiler.disable(function) if compiler and compiler.is_compiling() else function
        return run(*args, **kwargs)

    return call
