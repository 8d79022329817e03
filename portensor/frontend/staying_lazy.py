"""NumPy's calls on Dask arrays under ``fuse``, where Dask would refuse them or compute their operands.

Dask's own function comes first, if it has one, as its blocked factorisations take matrices that ours cannot.
"""

from collections.abc import Callable
from typing import Any

from ..backends.registry import backend_of, is_array
from .array import TracedArray
from .calls import decomposed, standard_forms
from .decompositions.numpy import TABLE, numpy_rule
from .scope import Invocation, Scope

# What NumPy's functions call the array that they write to.
_TARGETS = ("a", "arr", "dst")


def _write(scope: Scope, call: Invocation, value_of: Callable[[Any], Any]) -> None:
    """Carry out one of NumPy's writes. Dask would make it on a computed copy, where it is lost."""
    rule = numpy_rule(call, writes=True)
    new = None if rule is None else decomposed(call, rule, value_of)
    if new is None or not isinstance(call.args[0], TracedArray):
        raise TypeError(
            f"np.{call.name.removeprefix('ufunc ')} cannot write to a Dask array with these arguments. Pass "
            "the array to the function, or use an assignment such as x[key] = value, or np.where"
        )
    scope.set_item(call.args[0], ..., scope.adopt(new.value))


def _writes_to_lazy(call: Invocation) -> bool:
    target = (
        call.args[0] if call.args else next((x for name, x in call.kwargs.items() if name in _TARGETS), None)
    )
    writes = call.name == "place" or (call.name in TABLE and TABLE[call.name].writes)
    if isinstance(target, TracedArray):
        return writes and target.backend.lazy
    return writes and is_array(target) and backend_of(target).lazy


def _distinct(result: Any, call: Invocation) -> Any:
    """Return a new array where NumPy would, though Dask gave back the operand, which a write would change."""
    if not isinstance(result, TracedArray) or not any(result is x for x in call.args):
        return result
    copies = any(form.kwargs.get("copy") or not rule.views for form, rule in standard_forms(call))
    return result.__array_namespace__().astype(result, result.dtype) if copies else result


def staying_lazy(
    scope: Scope, call: Invocation, value_of: Callable[[Any], Any], by_library: Callable[[], Any]
) -> Any:
    """Carry out a call in the library's own spelling, for which no fused form was found."""
    if _writes_to_lazy(call):
        return _write(scope, call, value_of)
    refusal = None
    if call.backend.implements(call.host):
        try:
            return _distinct(by_library(), call)
        except (NotImplementedError, TypeError, ValueError) as error:
            refusal = error
    for form, rule in standard_forms(call):
        if not form.native:
            return scope.call(form)
        if isinstance(result := decomposed(form, rule, value_of), TracedArray):
            return scope.adopt(result.value)
    if refusal is not None:
        raise refusal
    return by_library()
