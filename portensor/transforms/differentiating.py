"""What the traces of forward and reverse mode have in common."""

from collections.abc import Sequence
from typing import Any

from ..base.dtypes import INEXACT
from ..frontend.array import with_namespace
from ..frontend.decompositions.numpy import advice
from ..frontend.decompositions.torch_advice import torch_advice
from ..ir.errors import escaped, lost
from ..ir.primitive import Primitive
from ..ir.trace import Trace, backend_among, bind, dtype_of
from ..primitives.calls import LIBRARY

_ADVISORS = {"numpy": advice, "dask": advice, "torch": torch_advice}


class DifferentiatingTrace(Trace):
    """A trace whose tracers carry derivatives, which are never silently lost."""

    differentiates = confined = True

    def lower(self, x: Any, reader: str, smooth: bool) -> Any:
        if not self.open and reader not in ("repr", "str"):
            raise escaped()
        if smooth:
            raise lost(reader)
        return x.value

    def with_no_derivative(
        self, primitive: Primitive, args: Sequence[Any], values: Sequence[Any], params: Any
    ) -> Any:
        """Trace a primitive's portable definition, or allow a library call whose results are discrete."""
        if primitive.portable is not None:
            return with_namespace(backend_among(args), primitive.portable, *args, *params)
        if primitive is not LIBRARY:
            raise lost(f"{primitive}, which has no derivative,")
        results, opaque = bind(LIBRARY, values, "", *params), params[0]
        if any(y is not None for y in results[len(results) - len(values) :]):
            reason = "writes in place"
        elif opaque.smooth:
            reason = f"gives a {opaque.other}"
        elif any(y is not None and dtype_of(y) in INEXACT for y in results):
            reason = "in this form has no derivative"
        else:
            return results
        advisor = _ADVISORS.get(backend_among(args).name)
        instead = advisor(opaque.name) if advisor else ""
        raise lost(f"{opaque.name}, which {reason},", instead)
