"""A loop's carry: nested arrays and Python numbers, whose structure and types no step may change."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends import Backend, backend_of, common_backend
from ..base.dtypes import KIND, RANK, SCALAR_KINDS
from ..base.trees import flattened
from ..frontend.array import TracedArray, is_traceable
from ..ir.trace import sample
from .session import describe

_NUMBERS = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_NARROW = {"float16", "bfloat16", "float32", "complex64"}


class Retyped(Exception):
    """The first step has shown which dtype or library a Python number should have, so the loop restarts."""


def is_array(x: Any) -> bool:
    """Whether ``x`` is an array or a NumPy scalar, traced or not, that a loop can take."""
    return isinstance(x, TracedArray) or is_traceable(x)


def home_of(x: Any) -> Backend:
    """Return the backend of an array, traced or not."""
    return x.backend if isinstance(x, TracedArray) else backend_of(x)


def dtype_name(x: Any) -> str:
    """Return the name of the dtype of an array, traced or not."""
    return x.dtype_name if isinstance(x, TracedArray) else backend_of(x).names[x.dtype]


def _plain(x: Any) -> Any:
    return sample(x.value) if isinstance(x, TracedArray) else x


def _path(structure: Any, place: int) -> str:
    return "".join(f"[{key!r}]" for key in structure.paths()[place])


class Carry:
    """The types of a carry, and its first leaves."""

    def __init__(self, name: str, init: Any, beside: Sequence[Any], ambient: Backend | None) -> None:
        """``beside`` holds the loop's other arrays. With none at all, it takes the ``ambient`` backend."""
        self.name = name
        self.given, self.structure = flattened(init)
        for place, x in enumerate(self.given):
            if type(x) not in SCALAR_KINDS and not is_array(x):
                raise TypeError(
                    f"{name}: carry{_path(self.structure, place)} is {describe(x)}, but a carry holds only "
                    "arrays and numbers"
                )
        #: The arrays that the loop was given, which Python numbers are made to suit.
        self.arrays = [x for x in (*self.given, *beside) if type(x) not in SCALAR_KINDS]
        self._settle(self.arrays, ambient)
        #: By place, the dtypes that a Python number has been given, of which the last holds.
        self._tried: dict[int, list[str]] = {}
        #: Whether a step has been taken, after which no type can change.
        self.fixed = False

    def _settle(self, arrays: Sequence[Any], ambient: Backend | None = None) -> None:
        # NumPy's scalars go with any library, as Python's do.
        samples = [_plain(x) for x in arrays if not isinstance(x, np.generic)]
        self._placed = bool(samples)
        self.backend = common_backend(samples) if samples else ambient or backend_of(np.empty(0))
        own = [x for x in samples if backend_of(x) is self.backend]
        self._like = own[0] if own else self.backend.xp.zeros(())
        widths = {name for name in map(dtype_name, arrays) if KIND[name] in "fc"}
        widths = widths or {self.backend.default_dtype("f", self._like)}
        self._wide = not widths <= _NARROW

    def _default(self, kind: str) -> str:
        """Return the dtype of a Python number, which like the number does not widen the arrays beside it."""
        if kind in "fc":
            return ("float32", "float64", "complex64", "complex128")[self._wide + 2 * (kind == "c")]
        return "bool" if kind == "b" else self.backend.default_dtype("i", self._like)

    def array(self, x: Any, dtype: str | None = None) -> Any:
        """Return a number as a 0-d array or a NumPy scalar, and an array as it is."""
        on_numpy = self.backend.lazy or self.backend.scalar_results
        if isinstance(x, np.generic) and not on_numpy:
            x, dtype = x.item(), dtype or dtype_name(x)
        if type(x) not in SCALAR_KINDS:
            return x
        dtype = dtype or self._default(SCALAR_KINDS[type(x)])
        x = _NUMBERS[KIND[dtype]](x)
        return np.asarray(x, dtype)[()] if on_numpy else self.backend.asarray(x, dtype, self._like)

    def lazy(self, x: Any) -> Any:
        """Return a NumPy array as a lazy one if the loop has others, and anything else as it is."""
        return (
            self.backend.receive(x, backend_of(x), self._like)
            if self.backend.lazy and type(x) is np.ndarray
            else x
        )

    def start(self) -> list[Any]:
        """Return the first leaves, as arrays."""
        leaves = [self.array(x, self._tried.get(place, [None])[-1]) for place, x in enumerate(self.given)]
        self.types = [(x.shape, dtype_name(x)) for x in leaves]
        #: Which leaves the body sees as NumPy scalars.
        self.scalars = [isinstance(x, np.generic) or (type(x) is TracedArray and x.scalar) for x in leaves]
        return leaves

    def notice(self, results: Sequence[Any]) -> None:
        """If the loop was given only numbers, move them to the library of the arrays that it computes."""
        if not self._placed and not self.fixed:
            others = [x for x in results if is_array(x) and home_of(x) is not self.backend]
            if others := [x for x in others if not home_of(x).scalar_results]:
                self._settle(others)
                raise Retyped

    def leaves(self, carry: Any) -> list[Any]:
        """Return the leaves of a new carry, which must be nested as the first."""
        leaves, structure = flattened(carry)
        if structure != self.structure:
            raise TypeError(
                f"{self.name}: the body must return a carry that is nested as the one it gets, "
                f"{self.structure}, but it returned {structure}"
            )
        return leaves

    def checked(self, carry: Any) -> list[Any]:
        """Return the leaves of a new carry as arrays, which must have the types of the first."""
        leaves, changed = self.leaves(carry), []
        self.notice(leaves)
        for place, (x, (shape, dtype)) in enumerate(zip(leaves, self.types, strict=True)):
            if type(x) in SCALAR_KINDS:
                fits = RANK[SCALAR_KINDS[type(x)]] <= RANK[KIND[dtype]]
                leaves[place] = x = self.array(x, dtype if fits else None)
            if not is_array(x) or x.shape != shape or dtype_name(x) != dtype:
                changed.append(place)
        if any([self._retype(place, leaves[place]) for place in changed]):  # noqa: C419  It retypes them all.
            raise Retyped
        for place in changed:
            shape, dtype = self.types[place]
            raise TypeError(
                f"{self.name}: carry{_path(self.structure, place)} goes into the body with dtype {dtype} and "
                f"shape {tuple(shape)}, but comes out as {describe(leaves[place])}. A carry keeps its shape "
                "and dtype: change the first one, or cast the new one"
            )
        self.fixed = True
        return leaves

    def _retype(self, place: int, new: Any) -> bool:
        """Give a Python number the dtype that the body makes of it, if that can hold it."""
        if self.fixed or type(self.given[place]) not in SCALAR_KINDS or not is_array(new) or new.shape:
            return False
        before, after = self.types[place][1], dtype_name(new)
        if RANK[KIND[after]] < RANK[KIND[before]]:
            return False
        tried = self._tried.setdefault(place, [before])
        # An int64 would have widened a float32, which the number that it stands for does not.
        dtype = self._default(KIND[after]) if RANK[KIND[after]] > RANK[KIND[before]] else after
        if dtype in tried:
            return False
        tried.append(dtype)
        return True

    def outputs(self, y: Any, first: tuple[Sequence[Any], Any] | None = None) -> tuple[list[Any], Any]:
        """Return a step's other results as arrays, with their structure. They must be like the ``first``."""
        leaves, structure = flattened(y)
        if first is not None and structure != first[1]:
            raise TypeError(f"{self.name}: y is nested as {first[1]} at one step, and {structure} at another")
        for place, x in enumerate(leaves):
            expected = None if first is None else first[0][place]
            if type(x) in SCALAR_KINDS:
                dtype = None if expected is None else dtype_name(expected)
                fits = dtype is not None and RANK[SCALAR_KINDS[type(x)]] <= RANK[KIND[dtype]]
                leaves[place] = x = self.array(x, dtype if fits else None)
            if not is_array(x):
                raise TypeError(
                    f"{self.name}: y{_path(structure, place)} is {describe(x)}, which cannot be stacked"
                )
            if expected is not None and (x.shape != expected.shape or x.dtype != expected.dtype):
                raise TypeError(
                    f"{self.name}: y{_path(structure, place)} is {describe(expected)} at one step, and "
                    f"{describe(x)} at another"
                )
        return leaves, structure

    def truth(self, result: Any) -> Any:
        """Return what a condition gave, which must be one boolean."""
        self.notice([result])
        if type(result) is not bool and not (
            is_array(result) and not result.shape and dtype_name(result) == "bool"
        ):
            raise TypeError(f"{self.name}: cond_fun must return one boolean, got {describe(result)}")
        return result
