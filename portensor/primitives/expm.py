"""The matrix exponential, by a Taylor polynomial of the scaled matrix, which is then squared.

The scale comes from the norms of the third and fourth powers, which can be far below the matrix's own. Each
element of the diagonal is carried both as it is and less 1, as a small matrix would otherwise lose its digits
beside the identity. That keeps stiff and triangular matrices accurate through any number of squarings.
"""

import math
from collections.abc import Callable
from typing import Any

from ..backends.base import add_portable
from ..backends.registry import backend_of
from ..base.settings import SETTINGS
from ..ir.batching import broadcasting
from ..ir.primitive import Primitive
from ..ir.trace import Call, Frontend
from .calls import CALL
from .linalg import transposed

#: A matrix is first scaled until no element is above 2 to this power, so that its powers cannot overflow.
LARGEST_EXPONENT = 10
#: By the bits of a real number, the most blocks of four terms that the polynomial has.
BLOCKS = {32: 3, 64: 5}
#: The most squarings where the values cannot be read, as under ``jax.jit``. A matrix that needs more gives
#: NaN.
BLIND_SQUARINGS = 40
# From this many elements, the work between the products is worth compiling.
_COMPILED_FROM = 1 << 15

#: A matrix without its diagonal, that diagonal, and the diagonal less 1.
State = tuple[Any, Any, Any]


def reach(blocks: int, bits: int) -> float:
    """Return the norm up to which the terms left out change a matrix by less than rounding does."""
    degree = 4 * blocks
    first: float = (2.0 ** (-24 if bits == 32 else -53) * math.factorial(degree + 1)) ** (1 / degree)
    return first * math.exp(-first / degree)


def _eye(xp: Any, like: Any) -> Any:
    places = xp.iota(like, like.shape[-1])
    return places[:, None] == places


def _halvings(xp: Any, size: Any) -> Any:
    """Return how often to halve a size to bring it to 1, or 0 if it is not finite."""
    return xp.ceil(xp.log2(xp.where((size > 1) & (size < math.inf), size, 1.0)))


def _powers(xp: Any, a: Any) -> tuple[Any, ...]:
    """Return how often a matrix was halved, the rate at which its powers grow, and the first four."""
    top = xp.max(xp.abs(xp.stop_gradient(a)), axis=(-2, -1), keepdims=True)
    count = _halvings(xp, top * 2.0**-LARGEST_EXPONENT)
    first = a * xp.where(top < math.inf, 2.0**-count, math.nan)
    second = xp.matmul(first, first)
    third, fourth = xp.matmul(second, first), xp.matmul(second, second)
    cube, last = (
        xp.max(xp.sum(xp.abs(xp.stop_gradient(x)), axis=-1, keepdims=True), axis=-2, keepdims=True)
        for x in (third, fourth)
    )
    return count, xp.maximum(cube ** (1 / 3), last**0.25), first, second, third, fourth


def _polynomial(xp: Any, blocks: int, scale: Any, *powers: Any) -> State:
    """Evaluate the Taylor polynomial at ``scale * powers[0]``, by Horner's rule in the fourth power."""
    eye, square = _eye(xp, powers[0]), scale * scale
    scales = scale, square, square * scale, square * square
    total = powers[3] * (scales[3] / float(math.factorial(4 * blocks)))
    for block in reversed(range(blocks)):
        for k in (3, 2, 1):
            total = total + powers[k - 1] * (scales[k - 1] / float(math.factorial(4 * block + k)))
        if block:
            total = xp.matmul(xp.where(eye, total + 1 / math.factorial(4 * block), total), powers[3])
            total = total * scales[3]
    less_one = xp.sum(xp.where(eye, total, 0), axis=-1, keepdims=True)
    return xp.where(eye, 0, total), less_one + 1, less_one


def _squared(xp: Any, wanted: Any, *state: Any) -> State:
    """Square the wanted matrices. The others go through as zeros, since their squares might overflow."""
    (rest, diagonal, less_one), eye = (xp.where(wanted, x, 0) for x in state), _eye(xp, state[0])
    product = xp.matmul(rest, rest)
    loops = xp.sum(xp.where(eye, product, 0), axis=-1, keepdims=True)
    rest = xp.where(eye, 0, product + rest * (diagonal + transposed(xp, diagonal)))
    diagonal, less_one = diagonal * diagonal + loops, less_one * (diagonal + 1) + loops
    near = xp.abs(less_one) < 0.5
    return (
        xp.where(wanted, rest, state[0]),
        xp.where(wanted, xp.where(near, less_one + 1, diagonal), state[1]),
        xp.where(wanted, xp.where(near, less_one, diagonal - 1), state[2]),
    )


def _compiled(xp: Any, stage: Callable[..., Any], options: tuple[Any, ...], *arrays: Any) -> Any:
    def function(*values: Any) -> Any:
        return Frontend.with_namespace(xp._backend, lambda xp, *given: stage(xp, *options, *given), *values)

    # Not bound, as `fuse` would then defer what the next step must read.
    return CALL.impl(xp._backend, arrays, "", Call("expm", function, (stage, options), 0))


def _as_written(xp: Any, stage: Callable[..., Any], options: tuple[Any, ...], *arrays: Any) -> Any:
    return stage(xp, *options, *arrays)


def _repeated(xp: Any, step: Callable[..., Any], counts: Any, most: int, state: Any, /) -> Any:
    """Apply ``step(counts > turn, *state)`` for each turn. A library with loops of its own can skip some."""
    for turn in range(most):
        state = step(counts > turn, *state)
    return state


add_portable("repeated", _repeated)


def expm(xp: Any, a: Any, /) -> Any:
    """Return the exponential of each matrix."""
    if 0 in a.shape:
        return a * 1.0
    backend, bits = backend_of(a), xp.finfo(a.dtype).bits
    readable = backend.readable(a)
    large = readable and backend.executor([a]) and SETTINGS.get().wants(math.prod(a.shape), _COMPILED_FROM)
    run = _compiled if large else _as_written
    counts, growth, *powers = run(xp, _powers, (), a)
    blocks, most = BLOCKS[bits], BLIND_SQUARINGS
    more = _halvings(xp, growth / reach(blocks, bits))
    counts = counts + more
    if readable := readable and backend.readable(counts):
        most, fastest = int(xp.max(counts)), float(xp.max(growth))
        blocks = next((each for each in range(1, blocks) if fastest <= reach(each, bits)), blocks)
    state = run(xp, _polynomial, (blocks,), 2.0**-more, *powers)
    del powers
    rest, diagonal, _ = xp.repeated(lambda *arrays: run(xp, _squared, (), *arrays), counts, most, state)
    result = xp.where(_eye(xp, a), diagonal, rest)
    return result if readable else xp.where(counts > most, math.nan, result)


def _along(xp: Any, a: Any, step: Any) -> Any:
    """Return the derivative along a step, which is a corner of the exponential of a matrix of blocks."""
    if 0 in a.shape:
        return step
    # The step's size must not change the number of squarings.
    size = xp.max(xp.abs(xp.stop_gradient(step)), axis=(-2, -1), keepdims=True)
    size = xp.where(size > 0, size, 1.0)
    a, step = xp.broadcast_arrays(a, step / size)
    rows = [xp.concat(pair, axis=-1) for pair in ([a, step], [xp.zeros_like(a), a])]
    return xp.expm(xp.concat(rows, axis=-2))[..., : a.shape[-1], a.shape[-1] :] * size


EXPM = Primitive(
    "expm",
    "library",
    portable=expm,
    vjp=[lambda xp, g, x: _along(xp, transposed(xp, x), g)],
    jvp=lambda xp, tangents, x: _along(xp, x, tangents[0]),
    batch=broadcasting,
)
