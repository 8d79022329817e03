"""NumPy's calls on Dask arrays under ``fuse``, where Dask would refuse them or compute their operands.

Dask's own function comes first, if it has one, as its blocked factorisations take matrices that ours cannot.
"""

from collections.abc import Callable
from typing import Any

from .array import TracedArray
from .calls import decomposed, standard_forms
from .decompositions.numpy import numpy_rule
from .scope import Invocation, Scope


def staying_lazy(
    scope: Scope, call: Invocation, value_of: Callable[[Any], Any], by_library: Callable[[], Any]
) -> Any:
    """Carry out a call in the library's own spelling, for which no fused form was found."""
    target, rule = call.args[0], numpy_rule(call, writes=True)
    if rule is not None and isinstance(target, TracedArray) and target.backend.lazy:
        if (new := decomposed(call, rule, value_of)) is None:
            return by_library()
        scope.set_item(target, ..., scope.adopt(new.value))
        return None
    refusal = None
    if call.backend.implements(call.host):
        try:
            return by_library()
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
