"""From a key and an element's position to its value. All that decides an integer is arithmetic on int32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...backends import Array, array_namespace
from ...dispatch import ALWAYS, op
from ...primitives.special import polynomial

#: Takes the namespace, a function from 0 or 1 to two random words, a dtype and any int32 parameters.
Sampler = Callable[..., Any]

# sin(pi * t) / t as a series in t**2, which is exact to rounding for |t| <= 1/2.
_SINE = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(12)]


def _top(word: Any, bits: int) -> Any:
    """Return the leading bits of a word, as a number that is not negative."""
    return (word >> (32 - bits)) & ((1 << bits) - 1)


def uniform(xp: Any, block: Callable[[int], Any], dtype: Any) -> Any:
    """Multiples of ``eps / 2`` in [0, 1). A narrow dtype gets the leading digits of a wider one's value."""
    digits = 1 - round(math.log2(float(xp.finfo(dtype).eps)))
    first, second = block(0)
    if digits <= 24:
        return xp.astype(xp.astype(_top(first, digits), xp.float32) * 2.0**-digits, dtype, copy=False)
    return xp.astype(_top(first, 27), dtype) * 2.0**-27 + xp.astype(_top(second, 26), dtype) * 2.0**-53


def normal(xp: Any, block: Callable[[int], Any], dtype: Any) -> Any:
    """Box and Muller's transform. It needs only a sine of half a turn, which a short series gives."""
    wide = xp.finfo(dtype).bits == 64
    working = dtype if wide else xp.float32
    first, second = block(0)
    area, angle = xp.astype(_top(first, 31), working), xp.astype(second, working)
    if wide:
        more = [xp.astype(_top(word, 22), working) * 2.0**-22 + 2.0**-23 for word in block(1)]
        area, angle = area + more[0], angle + more[1]
    else:
        area, angle = area + 0.5, angle + 0.5
    turn = angle * 2.0**-32
    sine = turn * polynomial(turn * turn, _SINE if wide else _SINE[:7])
    return xp.astype(xp.sqrt(xp.log(area * 2.0**-31) * -2.0) * sine, dtype, copy=False)


def word(xp: Any, block: Callable[[int], Any], dtype: Any) -> Any:
    """32 random bits."""
    return block(0)[0]


def integer(xp: Any, block: Callable[[int], Any], dtype: Any, low0: Any, low1: Any, *count: Any) -> Any:
    """``low + floor(count * r / 2**n)`` for ``n`` random bits, 64 more than ``count`` has.

    No value is rejected, so each element depends on its position alone, and probabilities are equal to within
    a factor of ``1 + 2**-64``. ``count`` comes in 16-bit digits, lowest first, so that products fit a word.
    """
    words = [*block(0), *block(1)]
    digits = [half for each in words for half in (each & 0xFFFF, _top(each, 16))][: 4 + min(len(count), 4)]
    total: list[Any] = [None] * len(count)
    for digit in digits:  # Add digit * count, and shift one digit out.
        carry, shifted = None, []
        for factor, before in zip(count, total, strict=True):
            terms = [term for term in (before, carry) if term is not None]
            product = sum(terms, digit * factor)
            shifted.append(product & 0xFFFF)
            carry = _top(product, 16)
        total = [*shifted[1:], carry]
    wide = xp.iinfo(dtype).bits == 64
    working = xp.int64 if wide else xp.int32
    result = xp.astype(low0, working)
    if wide:
        result = (result & 0xFFFFFFFF) | (xp.astype(low1, working) << 32)
    for place, digit in enumerate(total[: 4 if wide else 2]):
        result = result + (xp.astype(digit, working) << 16 * place)
    return xp.astype(result, dtype, copy=False)


_SAMPLERS: dict[str, Sampler] = {each.__name__: each for each in (uniform, normal, word, integer)}


@op("any", fuse_from=ALWAYS)
def _random(arrays: Sequence[Array], shape: tuple[int, ...], sampler: str, dtype: Any) -> Any:
    """Fill an array. ``arrays`` is one with the keys and the parameters, then each axis's indices."""
    xp, (given, *axes) = array_namespace(*arrays), arrays
    words = [xp.astype(given[place : place + 1], xp.int32, copy=False) for place in range(given.shape[0])]
    position: Any = None
    for axis, indices in enumerate(axes):
        step = xp.reshape(
            indices * math.prod(shape[axis + 1 :]), (shape[axis], *[1] * (len(shape) - axis - 1))
        )
        position = step if position is None else position + step
    low = xp.astype(position, xp.int32, copy=False)
    high = 0 if position.dtype == xp.int32 else xp.astype(position >> 32, xp.int32)

    def block(number: int) -> Any:
        return xp.threefry(words[2 * number], words[2 * number + 1], low, high)

    return _SAMPLERS[sampler](xp, block, dtype, *words[4:])


sample: Callable[..., Any] = _random
