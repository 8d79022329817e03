"""Runs a function under ``jit``, so that its result comes from a recording that was made on other values."""

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import portensor as pt

from .derivatives import apart
from .evidence import note
from .targets import Target


def replayed(
    target: Target, function: Callable[..., Any], originals: Sequence[Any], choose: random.Random
) -> tuple[Any, list[Any]]:
    """Return the result, and the arrays that it was given, which have the backend's less usual layouts."""
    seed, runs = choose.getrandbits(32), list[None]()
    rng = np.random.default_rng(seed)

    def laid_out(values: Sequence[Any]) -> list[Any]:
        same = random.Random(seed)
        return [target.awkward(x, same, place == 0) for place, x in enumerate(values)]

    @pt.jit
    def jitted(*arrays: Any) -> Any:
        runs.append(None)
        return function(*arrays)

    others = laid_out([apart(rng, rng.permutation(x.ravel()).reshape(x.shape)) for x in originals])
    note(way="under jit", actual=None)
    with contextlib.suppress(IndexError, ValueError):  # These values need not suit the op.
        jitted(*others)
    result = jitted(*(arrays := laid_out(originals)))
    swapped = any(not target.numpy(x).dtype.isnative for x in arrays)  # Those run as written.
    assert swapped or len(runs) == 1, "the function ran again, and was not replayed"
    return result, arrays
