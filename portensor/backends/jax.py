"""JAX."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ..base import indices as indexing
from ..base.containers import KINDS
from ..base.dtypes import DTYPES, HALVES, KIND
from ..base.shapes import resized
from . import jax_linalg
from .autograd import Autograd, Backward
from .base import Backend, ScanBody
from .clipping import clip
from .loops import Loops, Step
from .summation import BLOCK


def _take(x: Any, indices: Any, /, *, axis: int | None = None) -> Any:
    # JAX answers an index that is out of range with NaN.
    return jnp.take(x, BACKEND.check_indices(indices, x.size if axis is None else x.shape[axis]), axis=axis)


def _take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    return jnp.take_along_axis(x, BACKEND.check_indices(indices, x.shape[axis]), axis=axis)


def _gather(x: Any, indices: Any, axis: int, /) -> Any:
    if 0 in x.shape:  # which JAX refuses, even with no indices
        return jnp.asarray(
            indexing.gather(np, np.empty(x.shape, x.dtype), np.zeros(indices.shape, int), axis)
        )
    return indexing.gather(jnp, x, indices, axis)


def _std(x: Any, /, *args: Any, **options: Any) -> Any:
    # JAX rounds the variance to a half dtype, where it may overflow, before it takes the root.
    if x.dtype.name not in HALVES or options.get("dtype") is not None:
        return jnp.std(x, *args, **options)
    return jnp.std(x.astype(jnp.float32), *args, **options).astype(x.dtype)


def _threefry(*words: Any) -> tuple[Any, Any]:
    # Keys are derived from keys, and XLA is slow to compile such a chain unrolled. JAX's own is a loop.
    if any(getattr(word, "shape", None) != (1,) for word in words):
        words = BACKEND.portable("threefry")(*words)
        return words[0], words[1]
    from jax.extend.random import threefry_2x32

    key0, key1, *counter = (word.astype(jnp.uint32) for word in words)
    both = threefry_2x32((key0[0], key1[0]), jnp.concat(counter)).astype(jnp.int32)
    return both[:1], both[1:]


@cache
def _one_step(function: Any) -> Any:
    """Compile a special function whole. JAX then differentiates the function, and not its approximation."""
    whole = jax.custom_jvp(lambda *xs: function(*xs))
    whole.defjvp(lambda xs, tangents: (y := whole(*xs), function.tangent(BACKEND.xp, y, xs, tangents)))
    return jax.jit(whole)


class _JaxAutograd(Autograd):
    def watching(self, arrays: Sequence[Any]) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in arrays)

    def attach(self, forward: Callable[..., Any], backward: Backward, arrays: Sequence[Any]) -> Any:
        needs = tuple([KIND[BACKEND.names[x.dtype]] in "fc" for x in arrays])
        function = jax.custom_vjp(forward)
        function.defvjp(lambda *xs: (function(*xs), xs), lambda xs, gs: tuple(backward(needs, gs, xs)))
        return function(*arrays)


class _JaxLoops(Loops):
    def scan(
        self,
        step: Step,
        carry: list[Any],
        xs: list[Any],
        length: int,
        reverse: bool,
        unroll: int = 1,
        checkpoint: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        body = jax.checkpoint(step, prevent_cse=False) if checkpoint else step
        carry, ys = jax.lax.scan(body, carry, xs, length, reverse, unroll)
        return carry, ys

    def while_loop(
        self, condition: Callable[[list[Any]], Any], body: Callable[[list[Any]], list[Any]], carry: list[Any]
    ) -> list[Any]:
        return list(jax.lax.while_loop(condition, body, carry))


class Jax(Backend):
    """JAX arrays, and the tracers of ``jax.jit`` and ``jax.grad``."""

    autograd = _JaxAutograd()
    loops = _JaxLoops()
    jit = staticmethod(jax.jit)
    concretization_errors = (
        jax.errors.ConcretizationTypeError,
        jax.errors.NonConcreteBooleanIndexError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    )

    def layout_key(self, x: Any) -> Any:
        return x.shape, x.dtype

    writable = False
    sorts_nan = True
    natives: ClassVar[dict[str, Any]] = {"erf": jax.lax.erf, "erfc": jax.lax.erfc}

    def find_dtypes(self) -> dict[str, Any]:
        return {name: jnp.dtype(name) for name in DTYPES}

    def repairs(self) -> dict[str, Any]:
        return {
            "stop_gradient": jax.lax.stop_gradient,
            "with_item": lambda x, key, value: x.at[key].set(value),
            "as_one_step": lambda function, *operands: _one_step(function)(*operands),
            "clip": self._clip,
            "gather": _gather,
            "permute_dims": self._permute_dims,
            "std": _std,
            "take": _take,
            "threefry": _threefry,
            "take_along_axis": _take_along_axis,
            **self.or_portable(jax_linalg.REPAIRS),
        }

    def _clip(self, x: Any, /, min: Any = None, max: Any = None) -> Any:
        # JAX wraps an integer bound that the dtype cannot hold.
        return clip(jnp, x, min, max) if jnp.isdtype(x.dtype, "integral") else jnp.clip(x, min, max)

    def scatter(self, start: Any, values: Any, indices: Any, size: int, axis: int, reduce: str) -> Any:
        # JAX adds one value after another, and cannot differentiate a product with duplicates.
        exact = reduce in ("min", "max") or (reduce == "add" and len(indices) <= BLOCK)
        if not exact or values.dtype == bool:
            return None
        if start is None:
            nothing = np.asarray(indexing.identity(jnp, reduce, values.dtype), values.dtype)
            start = jnp.full(resized(values.shape, axis, size), nothing)
        if not self.readable(indices):  # One that could not be checked is dropped, and must not wrap.
            indices = jnp.where(indices < 0, size, indices)
        return getattr(start.at[(*[slice(None)] * axis, indices)], reduce)(values)

    # jax.jit would unroll a loop in Python, which can take XLA minutes to compile.

    def fori_loop(self, start: int, stop: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        return (super().fori_loop if self.readable(carry) else jax.lax.fori_loop)(start, stop, body, carry)

    def scan(self, body: ScanBody, carry: Any, arrays: Sequence[Any], backwards: bool) -> Any:
        return jax.lax.scan(body, carry, list(arrays), reverse=backwards)[1]

    def readable(self, x: Any) -> bool:
        return not isinstance(x, jax.core.Tracer)

    def index_range(self, indices: Any) -> tuple[int, int]:
        values = np.asarray(indices)  # Under jax.jit, a reduction of a constant would be traced.
        return int(values.min()), int(values.max())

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

    def receive_bits(self, bits: Any, dtype: str, like: Any) -> Any:
        return self.receive(jnp.array(bits.view(getattr(jnp, dtype))), self, like)

    def snapshot(self, x: Any) -> Any:
        return x


for _kind in KINDS.values():  # so that jax.jit takes containers as arguments, and returns them
    jax.tree_util.register_pytree_node(_kind, _kind.taken_apart, _kind.put_together)

BACKEND = Jax("jax", jnp)
