"""The dispatch of torch's functions that are restated as ops. A layer above this one fills the table.

A restatement has torch's own signature, and gives None for a call that it does not cover. torch then runs
that call, as it does if the restatement raises, so errors are torch's own.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ...base.dtypes import KIND
from ...ir.trace import layers
from ..array import TracedArray
from ..scope import Invocation, traced_in
from ..views import in_order
from .table import Decomposition, Function

#: Who runs a call that nothing differentiates. With ``"elementwise"`` and ``"op"``, the op does. With
#: ``"batched"`` it does only under ``vmap``, and with ``"torch"`` never, as torch's own kernel is quicker.
Runner = Literal["elementwise", "op", "batched", "torch"]

# With any of these, torch would write to an operand.
_WRITING = ("inplace", "max_norm", "out")


class TorchFunction(NamedTuple):
    """One of torch's functions or methods."""

    #: Such as ``"F.relu"``, ``"torch.relu"``, or ``".relu"`` for a method.
    name: str
    function: Function
    parameters: tuple[str, ...]
    runner: Runner
    #: Lists of arguments, which the tests run.
    examples: tuple[str, ...]

    def arguments(self, call: Invocation) -> dict[str, Any]:
        """Return a call's arguments by name."""
        return dict(zip(self.parameters, call.args, strict=False)) | call.kwargs


TORCH_FUNCTIONS: dict[str, TorchFunction] = {}
#: What to use in place of functions that are not restated.
TORCH_INSTEAD: dict[str, str] = {}


def restates(names: str, runner: Runner, *examples: str) -> Callable[[Function], Function]:
    """Enter a restatement in the table. Its docstring states any limit."""

    def enter(function: Function) -> Function:
        parameters = tuple(inspect.signature(function).parameters)
        for name in names.split():
            TORCH_FUNCTIONS[name] = TorchFunction(name, function, parameters, runner, examples)
        return function

    return enter


def torch_function(name: str) -> Any:
    """Return the function of a name in the table, or None if this version of torch lacks it."""
    module, _, own = name.rpartition(".")
    return getattr(sys.modules.get({"F": "torch.nn.functional"}.get(module, module)), own, None)


@functools.cache
def _names() -> dict[Any, str]:
    """Tell functions by identity, as ``torch.batch_norm`` and ``F.batch_norm`` have other signatures."""
    names = [*TORCH_FUNCTIONS, *TORCH_INSTEAD]
    names += [f"{name}_" for name in names]
    # Where one function has two names, the first is kept.
    return {function: name for name in reversed(names) if (function := torch_function(name)) is not None}


def name_of(call: Invocation) -> str:
    """Return the name that the tables would have for a call, or nothing if it is not one of torch's."""
    if not call.native or call.backend.name != "torch":
        return ""
    return call.name if call.name.startswith(".") else _names().get(call.host, "")


def updates_statistics(given: dict[str, Any]) -> bool:
    """Whether a norm with these arguments would write to its running statistics."""
    learning = given.get("training", False) or given.get("use_input_stats", False)
    return bool(learning) and any(given.get(each) is not None for each in ("running_mean", "running_var"))


def _suits(entry: TorchFunction, arrays: list[TracedArray]) -> bool:
    """Whether an op gives the dtype that torch would, and is either needed or no slower."""
    dtypes = {x.dtype_name for x in arrays if KIND[x.dtype_name] in "fc"}
    if len(dtypes) != 1 or arrays[0].backend.autocasting():
        return False
    if KIND[arrays[0].dtype_name] != "f" and "embedding" not in entry.name:  # whose ids come first
        return False
    traces = [each.trace for x in arrays for each in layers(x.value) if not each.trace.writes_in_place]
    if entry.runner == "torch":
        return any(trace.level and not trace.batches for trace in traces)
    return entry.runner != "batched" or any(trace.level for trace in traces)


def torch_rule(call: Invocation) -> Decomposition | None:
    """Return the decomposition of a call of torch's, if it has one and the call writes to nothing."""
    if (entry := TORCH_FUNCTIONS.get(name_of(call))) is None:
        return None
    given = entry.arguments(call)
    if any(given.get(each) is not None and given[each] is not False for each in _WRITING):
        return None
    if updates_statistics(given):
        return None

    def run(host: Any, *args: Any, **kwargs: Any) -> Any:
        arrays = traced_in([*args, *[kwargs.get(name) for name in entry.parameters]])
        result = entry.function(*args, **kwargs) if _suits(entry, arrays) else None
        if entry.runner == "op" and isinstance(result, TracedArray):  # A view of it may rely on the layout.
            return in_order(result, list(range(result.ndim)))
        return result

    return Decomposition(run, fuses=entry.runner in ("elementwise", "op"))
