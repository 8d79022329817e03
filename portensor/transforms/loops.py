"""``scan`` and ``while_loop``, and the choice of how to run one: staged, in Python, or by the library."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..backends import backend_of
from ..backends.loops import Loops
from ..backends.staging import OUR_STAGE, uncompiled
from ..base.shapes import integer
from ..base.trees import flattened
from ..frontend.array import TracedArray
from ..frontend.namespace import array_namespace
from ..frontend.scope import SCOPE, Scope, enclosing
from ..ir.trace import Tracer, ground
from . import loops_rules  # noqa: F401  It registers them.
from .checkpoint import checkpoint as checkpointed
from .loops_carry import Carry, Retyped, is_array
from .loops_python import python_scan, python_while, unchanged
from .loops_staged import staged_scan, staged_while
from .session import check_callable, describe

C = TypeVar("C")
R = TypeVar("R")


def _carry(name: str, init: Any, beside: Sequence[Any]) -> tuple[Scope, Carry]:
    """Return the scope that a loop is in, and its carry."""
    scope = SCOPE.get()
    carry = Carry(name, init, beside, None if scope is None else scope.backend)
    traced = [x for x in carry.arrays if isinstance(x, TracedArray)]
    return enclosing(traced, not traced), carry


def _is_staged(outer: Scope, carry: Carry) -> bool:
    """Whether values may be unknown, differ between examples, or be recorded."""
    if outer is Scope.pure or (outer.owns_new_arrays and OUR_STAGE.get() is not None):
        return True
    values = [x.value for x in carry.arrays if isinstance(x, TracedArray)]
    return any(isinstance(x, Tracer) and x.trace.level for x in map(ground, values))


def _until_typed(run: Callable[[], R]) -> R:
    while True:
        try:
            return run()
        except Retyped:
            continue


def _length(xs: Sequence[Any], length: Any) -> int:
    for x in xs:
        if not is_array(x):
            raise TypeError(f"scan: xs holds {describe(x)}, but only arrays can be scanned")
        if not x.shape:
            raise ValueError(f"scan: xs holds {describe(x)}, which has no axis to scan")
    sizes = list(dict.fromkeys([x.shape[0] for x in xs]))
    if len(sizes) > 1 or any(map(math.isnan, sizes)):
        raise ValueError(f"scan: the first axes of xs must have one known size, but their sizes are {sizes}")
    if length is None:
        if not sizes:
            raise ValueError("scan: give xs or length")
        return int(sizes[0])
    if (count := integer(length, "scan: length")) < 0:
        raise ValueError(f"scan: length must not be negative, got {count}")
    if sizes and sizes[0] != count:
        raise ValueError(f"scan: length is {count}, but the first axes of xs have size {sizes[0]}")
    return count


def _library_scan(loops: Loops, step: Any, carry: Carry, xs: list[Any], *options: Any) -> Any:
    structures = []

    def flat(leaves: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        new, y = step(carry.structure.unflatten(leaves), slices)
        ys, structure = carry.outputs(y)
        structures.append(structure)
        return carry.leaves(new), ys

    return *loops.scan(flat, carry.given, xs, *options), structures[-1]


def _with_rows(x: Any, count: int) -> Any:
    """Return zeros like an array, with another size of the first axis."""
    device = x.device if isinstance(x, TracedArray) else backend_of(x).device(x)
    return array_namespace(x).zeros((count, *x.shape[1:]), dtype=x.dtype, device=device)


@uncompiled
def scan(
    f: Callable[[C, Any], tuple[C, Any]],
    init: C,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoint: bool = False,
) -> tuple[C, Any]:
    """Loop over the first axis of some arrays with a state, and stack the results, as ``jax.lax.scan`` does.

    Computes ``carry, ys[t] = f(carry, xs[t])`` for each ``t``, starting from ``init``. ``f`` gets arrays of
    its own, so it may write to them, and neither ``init`` nor ``xs`` changes. On Dask the result is lazy.

    Under ``jit``, `vmap` and `make_graph`, and on JAX, ``f`` is traced once for all steps. There it cannot
    branch on the carry or on a slice, write to an array from outside, or draw from a generator that was made
    outside; draw from ``rng.fold_in(step)``. Elsewhere this is a loop in Python.

    Parameters
    ----------
    f : callable
        ``(carry, x) -> (carry, y)``. The new carry has the structure, shapes and dtypes of the old.
    init : arrays and numbers, nested in any way
        A Python number becomes a 0-d array, of the dtype that ``f`` makes of it. To find that dtype, the
        first step may run again.
    xs : arrays, nested in any way, or None
    length : int, optional
        The number of steps, which is needed if there are no ``xs``. If it is 0, ``f`` is still called once,
        on zeros, for the shapes of its results.
    reverse : bool
        Whether to go from the last slice to the first. ``ys[t]`` still belongs to ``xs[t]``.
    unroll : int or bool
        A hint for JAX's compiler. It never changes the result.
    checkpoint : bool
        Whether `grad`, and JAX's own, keep only the carries, and run each step again on the way back.

    Returns
    -------
    carry, ys
        The last carry, and each array of ``y`` stacked along a new first axis.

    Examples
    --------
    >>> pt.scan(lambda total, x: (total + x, total * x), 0.0, np.asarray([1.0, 2.0, 3.0]))
    (array(6.), array([0., 2., 9.]))
    """
    check_callable("scan", f)
    arrays, structure = flattened(xs)
    count, reverse = _length(arrays, length), bool(reverse)
    if not isinstance(unroll, bool) and integer(unroll, "scan: unroll") < 0:
        raise ValueError(f"scan: unroll must not be negative, got {unroll}")
    outer, carry = _carry("scan", init, arrays)

    def step(state: Any, slices: list[Any]) -> tuple[Any, Any]:
        pair = f(state, structure.unflatten(slices))
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"scan: f must return a pair (carry, y), got {describe(pair)}")
        return pair[0], pair[1]

    def run(arrays: list[Any], count: int) -> tuple[list[Any], list[Any], Any]:
        loops = carry.backend.loops
        if _is_staged(outer, carry) or (loops is not None and outer.owns_new_arrays):
            return staged_scan(outer, step, f, carry, arrays, count, reverse, checkpoint)
        if loops is not None:
            return _library_scan(loops, step, carry, arrays, count, reverse, unroll, checkpoint)  # type: ignore[no-any-return]
        return python_scan(outer, checkpointed(step) if checkpoint else step, carry, arrays, count, reverse)

    if count:
        last, ys, nesting = _until_typed(lambda: run(arrays, count))
    else:
        once = functools.partial(run, [_with_rows(x, 1) for x in arrays], 1)
        _, ys, nesting = carry.backend.without_warnings(_until_typed, once)
        last, ys = unchanged(outer, carry), [_with_rows(y, 0) for y in ys]
    return carry.structure.unflatten(map(carry.lazy, last)), nesting.unflatten(map(carry.lazy, ys))


@uncompiled
def while_loop(cond_fun: Callable[[C], Any], body_fun: Callable[[C], C], init_val: C) -> C:
    """Apply a function to a state for as long as a condition holds, as ``jax.lax.while_loop`` does.

    Computes ``while cond_fun(carry): carry = body_fun(carry)``, starting from ``init_val``, which never
    changes. The carry and the functions follow the rules of `scan`. Under `vmap`, the loop runs until every
    example is done. On Dask each step is computed, and the carry is kept in memory.

    `jvp` works everywhere. `grad` needs to know the number of steps, so it does not work under ``jit`` or
    `make_graph`, or inside a `vmap`; use `scan` there.

    Parameters
    ----------
    cond_fun : callable
        From the carry to one boolean. It may not write to the carry.
    body_fun : callable
        From the carry to a new one, of the same structure, shapes and dtypes.
    init_val : arrays and numbers, nested in any way

    Examples
    --------
    >>> pt.while_loop(lambda c: c[1] < 100, lambda c: (c[0] + 1, c[1] * 3), (0, 1.0))
    (array(5), array(243.))
    """
    check_callable("while_loop", cond_fun)
    check_callable("while_loop", body_fun)
    outer, carry = _carry("while_loop", init_val, ())
    nested = carry.structure.unflatten

    def run() -> list[Any]:
        loops = carry.backend.loops
        if _is_staged(outer, carry) or (loops is not None and outer.owns_new_arrays):
            return staged_while(outer, cond_fun, body_fun, carry)
        if loops is None:
            return python_while(outer, cond_fun, body_fun, carry)
        return loops.while_loop(
            lambda leaves: carry.truth(cond_fun(nested(leaves))),
            lambda leaves: carry.leaves(body_fun(nested(leaves))),
            carry.given,
        )

    result: C = nested(map(carry.lazy, _until_typed(run)))
    return result
