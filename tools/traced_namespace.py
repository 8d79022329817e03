"""An array API module whose arrays are all tracers, for the public suite data-apis/array-api-tests.

``TRACER`` is ``grad`` or ``fuse``, and ``HOST`` is the module of the array library, by default ``numpy``.
With ``grad``, every floating array is differentiated, and every call is also run backwards.
"""

import importlib
import os
from typing import Any

import portensor as pt
from portensor.autodiff.tape import Node, backward
from portensor.autodiff.trace import GradTrace
from portensor.backends import backend_of
from portensor.backends.dtypes import KIND
from portensor.fusion.pending import PendingTrace
from portensor.fusion.settings import SETTINGS, Settings
from portensor.tracing.namespace import namespace_for
from portensor.tracing.trace import ACTIVE

_LIKE = importlib.import_module(os.environ.get("HOST", "numpy")).asarray(0.0)
_BACKEND = backend_of(_LIKE)


class _Exercising(GradTrace):
    def constant(self, result: Any, borrowed: bool = False) -> Any:
        x = super().constant(result, borrowed)
        if self.owns(x) and KIND[x.dtype_name] in "fc":
            x.node = self.differentiated(x.value).node
        return x

    def call(self, name: str, host: Any, args: Any, kwargs: Any) -> Any:
        return _plain(self, *args) if name == "stop_gradient" else super().call(name, host, args, kwargs)

    def recorded(self, *call: Any) -> Any:
        result = super().recorded(*call)
        results = [y for y in (result if isinstance(result, (tuple, list)) else [result]) if y.node]
        seeds = [(y.node, pt.array_namespace(y.value).ones_like(y.value)) for y in results]
        try:
            for leaf, g in self.below(_BACKEND.quietly, backward, seeds, True).items():
                assert (g.shape, _BACKEND.names[g.dtype]) == (leaf.layout.shape, leaf.layout.dtype)
        except Exception as error:
            if "singular" not in str(error).lower():  # where there is no derivative
                raise
        for y in results:
            y.node = Node(y.node.layout)
        return result

    # The suite reads values with float(), which a differentiated value refuses.

    def convert(self, host: Any, x: Any, *args: Any) -> Any:
        return super().convert(host, _plain(self, x), *args)

    def export(self, x: Any, convert: Any) -> Any:
        return super().export(_plain(self, x), convert)


def _plain(trace: GradTrace, x: Any) -> Any:
    x.catch_up()
    return GradTrace.constant(trace, x.value)


if os.environ["TRACER"] == "grad":
    ACTIVE.set(_Exercising(_BACKEND, [_LIKE]))
else:
    SETTINGS.set(Settings(fuse="always"))
    ACTIVE.set(PendingTrace(_BACKEND, _BACKEND.executor([_LIKE]), _LIKE))

xp = namespace_for(_BACKEND)
