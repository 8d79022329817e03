"""The primitives that multiply over a list of entries, with the rules that record them."""

from collections.abc import Callable
from typing import Any

from ..backends import sparsity
from .indexed import as_called, on_host
from .namespace import namespace_for
from .primitives import Primitive, define
from .rules import RULES
from .trace import PrimitiveTrace as Trace

SPARSE_PRODUCT = define(
    "sparse_product", "other", lambda shapes, size: (size, *shapes[1][1:]), on_host("sparse_product")
)
SAMPLED_PRODUCT = define("sampled_product", "other", lambda shapes: shapes[2], on_host("sampled_product"))


def _rule(primitive: Primitive) -> Callable[..., Any]:
    def rule(trace: Trace, host: Any, *args: Any) -> Any:
        if not trace.backend.lazy:
            return as_called(primitive, 4)(trace, host, *args)
        # Gathers and scatters already know how to cross chunks.
        definition = getattr(sparsity, primitive.name)
        return definition(namespace_for(trace.backend), True, *map(trace.lift, args[:4]), *args[4:])

    return rule


RULES.update({each.name: _rule(each) for each in (SPARSE_PRODUCT, SAMPLED_PRODUCT)})
