"""JAX."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from .base import Backend
from .dtypes import DTYPES


class Jax(Backend):
    """JAX arrays, and the tracers of ``jax.jit`` and ``jax.grad``."""

    writable = False
    natives: ClassVar[dict[str, Any]] = {"erf": jax.lax.erf, "erfc": jax.lax.erfc}

    def find_dtypes(self) -> dict[str, Any]:
        return {name: jnp.dtype(name) for name in DTYPES}

    def repairs(self) -> dict[str, Any]:
        return {}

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
                    "move one with jax.device_put"
                )


BACKEND = Jax("jax", jnp)
