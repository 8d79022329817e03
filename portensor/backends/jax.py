"""JAX."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from . import portable
from .base import Backend, Backward, Call
from .dtypes import DTYPES, KIND
from .spelling import numpy_call


def _scatter_reduce(values: Any, indices: Any, size: int, axis: int, reduce: str, /) -> Any:
    if reduce != "add":  # JAX cannot differentiate a product with duplicates.
        return portable.scatter_reduce(BACKEND.xp, values, indices, size, axis, reduce)
    total = jnp.zeros((*values.shape[:axis], size, *values.shape[axis + 1 :]), values.dtype)
    return total.at[(*[slice(None)] * axis, indices)].add(values)


def _check_indices(indices: Any, size: int, /) -> Any:
    if not isinstance(indices, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            return portable.check_indices(jnp, indices, size)
    indices = indices.astype(int)
    return jnp.where(indices < 0, indices + size, indices)


class Jax(Backend):
    """JAX arrays, and the tracers of ``jax.jit`` and ``jax.grad``."""

    writable = False
    natives: ClassVar[dict[str, Any]] = {"erf": jax.lax.erf, "erfc": jax.lax.erfc}

    def find_dtypes(self) -> dict[str, Any]:
        return {name: jnp.dtype(name) for name in DTYPES}

    def repairs(self) -> dict[str, Any]:
        return {
            "stop_gradient": jax.lax.stop_gradient,
            "with_item": lambda x, key, value: x.at[key].set(value),
            "scatter_reduce": _scatter_reduce,
            "check_indices": _check_indices,
        }

    def default_dtype(self, kind: str, like: Any) -> str:
        return self.names[jax.dtypes.canonicalize_dtype(int if kind == "i" else float)]

    def arithmetic_dtype(self, name: str) -> str:
        # JAX would silently compute in 32 bits.
        if jax.dtypes.canonicalize_dtype(self.dtypes[name]) != self.dtypes[name]:
            raise TypeError(f"the result needs {name}, which JAX has only with jax_enable_x64")
        return super().arithmetic_dtype(name)

    def device(self, x: Any) -> Any:
        return None  # An array that is not committed to a device follows its neighbours.

    def check(self, arrays: Sequence[Any]) -> None:
        placed = [x.devices() for x in arrays if not isinstance(x, jax.core.Tracer) and x.committed]
        for devices in placed[1:]:
            if devices != placed[0]:
                raise TypeError(
                    f"operands are on different devices, {placed[0]} and {devices}; "
                    "move one with pt.convert(x, like=other)"
                )

    def to_host(self, x: Any) -> Any:
        return np.asarray(x)

    def receive(self, x: Any, source: Backend, like: Any) -> Any:
        # A copy, because JAX takes it that its arrays never change.
        x = x if source is self else jnp.array(source.to_host(x))
        placed = isinstance(like, jax.Array) and not isinstance(like, jax.core.Tracer) and like.committed
        return jax.device_put(x, min(like.devices(), key=str)) if placed else x

    def snapshot(self, x: Any) -> Any:
        return x

    def watching(self, arrays: Sequence[Any]) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in arrays)

    def attach(self, forward: Callable[..., Any], backward: Backward, arrays: Sequence[Any]) -> Any:
        needs = tuple([KIND[self.names[x.dtype]] in "fc" for x in arrays])
        function = jax.custom_vjp(forward)
        function.defvjp(lambda *xs: (function(*xs), xs), lambda xs, gs: tuple(backward(needs, gs, xs)))
        return function(*arrays)

    def standard_call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
        return numpy_call(name, args, kwargs)


BACKEND = Jax("jax", jnp)
