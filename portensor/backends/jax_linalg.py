"""JAX's own routines for our primitives of linear algebra, whose steps ``jax.jit`` would unroll."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg


def _solve_triangular(a: Any, b: Any, lower: bool, unit: bool, /) -> Any:
    stack = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
    return jax.lax.linalg.triangular_solve(a, b, left_side=True, lower=lower, unit_diagonal=unit)


def _lu(x: Any, /) -> Any:
    if x.dtype.kind != "f" or not x.size:  # LAPACK compares complex pivots by the sums of their parts.
        return None
    # It multiplies by the reciprocal of each pivot, which XLA flushes to 0 for the largest numbers.
    top = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), axis=(-2, -1), keepdims=True)
    scale = jnp.where(top > jnp.finfo(x.dtype).max * 2.0**-16, 2.0**-16, 1.0).astype(x.dtype)
    permutation, lower, upper = jnp.vectorize(jax.scipy.linalg.lu, signature="(m,n)->(m,m),(m,k),(k,n)")(
        x * scale
    )
    return permutation, lower, upper / scale


def _repeated(step: Callable[..., Any], counts: Any, most: int, state: Any, /) -> Any:
    if not isinstance(counts, jax.core.Tracer):
        return None

    def turn(state: Any, number: Any) -> tuple[Any, None]:
        wanted = counts > number
        return jax.lax.cond(
            wanted.any(), lambda given: step(wanted, *given), lambda given: given, state
        ), None

    return jax.lax.scan(jax.checkpoint(turn), state, jnp.arange(most, dtype=counts.dtype))[0]


#: Each gives None for a call that the portable definition should take.
REPAIRS: dict[str, Callable[..., Any]] = {
    "lu": _lu,
    "repeated": _repeated,
    "solve_triangular": _solve_triangular,
}
