"""Threefry-2x32 with 20 rounds, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC11).

It is written with operators on int32, whose arithmetic wraps, so it serves every library's arrays and the
kernel emitter's values alike. torch has no arithmetic on uint32.
"""

from typing import Any

from ..backends.base import add_portable
from .elementwise import elementwise

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key0: Any, key1: Any, counter0: Any, counter1: Any, /) -> tuple[Any, Any]:
    """Return the two words that a key gives for a counter. With Python integers, the low 32 bits count."""
    keys = (key0, key1, key0 ^ key1 ^ _PARITY)
    a, b = counter0 + key0, counter1 + key1
    for turn in range(20):
        by = _ROTATIONS[turn % 8]
        a = a + b
        b = ((b << by) | ((b >> (32 - by)) & ((1 << by) - 1))) ^ a
        if turn % 4 == 3:
            done = turn // 4 + 1
            a, b = a + keys[done % 3], b + (keys[(done + 1) % 3] + done)
    return a, b


add_portable("threefry", lambda xp, *words: threefry(*words))
#: The two words of a block. A kernel that holds both computes their common part once.
THREEFRY = [
    elementwise(
        f"threefry{word}",
        "key0 key1 counter0 counter1",
        impl=lambda backend, args, dtype, word=word: backend.xp.threefry(*args)[word],
    )
    for word in range(2)
]
