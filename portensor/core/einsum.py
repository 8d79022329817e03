"""Einstein summation, as matrix products."""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backends import Array, Proxy, Shape, array_namespace, backend_of
from ..backends.registry import is_array
from ..dispatch import ALWAYS, op

# The axes that an ellipsis stands for get labels from here on, counted from its end.
_UNNAMED = 0x4E00


class _Term(NamedTuple):
    """An array, with a label for each axis."""

    array: Any
    labels: str


def _expanded(term: str, rank: int | None, place: str) -> tuple[str, str]:
    """Return the labels before a term's ellipsis and those after it, having checked them against a rank."""
    before, dots, after = term.partition("...")
    if wrong := set(before + after) - set(string.ascii_letters):
        raise ValueError(
            f"subscripts has {min(wrong)!r} in {place}, where only letters and one ... may stand"
        )
    count = len(before + after)
    if rank is not None and (count > rank or (count < rank and not dots)):
        raise ValueError(f"subscripts gives {place} the labels {term!r}, but it has {rank} axes")
    return before, after


def _unnamed(count: int) -> str:
    return "".join([chr(_UNNAMED + axis) for axis in reversed(range(count))])


def _parse(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[str], str, dict[str, int]]:
    """Return the labels of each operand and of the result, and the size of each label."""
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string, got {type(subscripts).__name__}")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(shapes):
        raise ValueError(f"subscripts {subscripts!r} has {len(terms)} term(s) for {len(shapes)} operand(s)")
    inputs, spare = [], 0
    sizes: dict[str, int] = {}
    for place, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        before, after = _expanded(term, len(shape), f"operand {place}")
        spare = max(spare, extra := len(shape) - len(before + after))
        inputs.append(labels := before + _unnamed(extra) + after)
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                name = repr(label) if label in string.ascii_letters else "an axis of ..."
                raise ValueError(
                    f"{name} in {subscripts!r} has several sizes, as the operands are {list(shapes)}"
                )
            sizes[label] = size if known == 1 else known
    if not arrow:
        once = [label for label in string.ascii_uppercase + string.ascii_lowercase if left.count(label) == 1]
        return inputs, _unnamed(spare) + "".join(once), sizes
    before, after = _expanded(right, None, "the result")
    if spare and "..." not in right:
        raise ValueError(f"subscripts {subscripts!r} needs ... in the result, as it stands for {spare} axes")
    for label in before + after:
        if label not in sizes or right.count(label) > 1:
            raise ValueError(f"{label!r} must be in an operand, and once in the result, of {subscripts!r}")
    return inputs, before + _unnamed(spare) + after, sizes


def _arranged(xp: Any, term: _Term, labels: str) -> Any:
    """Order a term's axes as in ``labels``, with a new axis for each that it lacks."""
    order = tuple([term.labels.index(label) for label in labels if label in term.labels])
    x = term.array if order == tuple(range(len(order))) else xp.permute_dims(term.array, order)
    if len(order) == len(labels):
        return x
    return x[tuple([slice(None) if label in term.labels else None for label in labels])]


def _without_repeats(xp: Any, term: _Term, sizes: dict[str, int]) -> _Term:
    """Drop the axes that only broadcast, and take the diagonal where a label repeats."""
    x, labels = term
    if ones := tuple([axis for axis, label in enumerate(labels) if x.shape[axis] != sizes[label]]):
        x, labels = (
            xp.squeeze(x, axis=ones),
            "".join([c for axis, c in enumerate(labels) if axis not in ones]),
        )
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = labels.index(label), labels.rindex(label)
            rest = [axis for axis in range(len(labels)) if axis not in pair]
            x = xp.linalg.diagonal(xp.permute_dims(x, (*rest, *pair)))
            labels = "".join([labels[axis] for axis in rest]) + label
    return _Term(x, labels)


def _summed(xp: Any, term: _Term, needed: str) -> _Term:
    axes = tuple([axis for axis, label in enumerate(term.labels) if label not in needed])
    if not axes:
        return term
    total = xp.astype(xp.sum(term.array, axis=axes), term.array.dtype, copy=False)
    return _Term(total, "".join([label for label in term.labels if label in needed]))


def _contracted(xp: Any, a: _Term, b: _Term, needed: str, sizes: dict[str, int]) -> _Term:
    """Multiply two terms, and sum over the shared labels that are not ``needed`` later."""
    rows, columns = ("".join([c for c in x.labels if c not in y.labels]) for x, y in ((a, b), (b, a)))
    if rows and columns and needed.index(columns[0]) < needed.index(rows[0]):  # as the result will want them
        a, b, rows, columns = b, a, columns, rows
    larger = b if math.prod(b.array.shape) > math.prod(a.array.shape) else a
    shared = [label for label in larger.labels if label not in rows + columns]
    batch, inner = ("".join([c for c in shared if (c in needed) == kept]) for kept in (True, False))
    if not inner or not rows + columns:
        labels = "".join([label for label in dict.fromkeys(needed + inner) if label in a.labels + b.labels])
        return _summed(xp, _Term(_arranged(xp, a, labels) * _arranged(xp, b, labels), labels), needed)
    if backend_of(a.array).lazy:  # Merging axes would change their chunks, so all but the longest are stacks.
        longest = [max(group, key=sizes.__getitem__, default="") for group in (rows, columns)]
        batch += "".join([label for label in rows + columns if label not in longest])
        rows, columns = longest

    def matrices(term: _Term, *groups: str) -> Any:
        x = _arranged(xp, term, batch + "".join(groups))
        if all(len(group) == 1 for group in groups):
            return x
        return xp.reshape(
            x, (*x.shape[: len(batch)], *[math.prod([sizes[c] for c in each]) for each in groups])
        )

    product, labels = xp.matmul(matrices(a, rows, inner), matrices(b, inner, columns)), batch + rows + columns
    shape = tuple([sizes[label] for label in labels])
    return _Term(product if tuple(product.shape) == shape else xp.reshape(product, shape), labels)


@functools.lru_cache(maxsize=256)
def _order(expression: str, shapes: tuple[Shape, ...]) -> list[tuple[int, ...]]:
    import opt_einsum

    path: list[tuple[int, ...]] = opt_einsum.contract_path(expression, *shapes, shapes=True)[0]
    return path


def _cheapest(terms: Sequence[_Term], sizes: dict[str, int]) -> tuple[int, ...]:
    """Return the places of the two terms whose product takes the fewest multiplications."""
    best, least = (0, 1), math.inf
    for i, j in itertools.combinations(range(len(terms)), 2):
        cost = math.prod([size for c, size in sizes.items() if c in terms[i].labels + terms[j].labels])
        if cost < least:
            best, least = (i, j), cost
    return best


@op("arithmetic", fuse_from=ALWAYS)
def _einsum(arrays: Sequence[Array], subscripts: str, boolean: bool) -> Any:
    xp = array_namespace(*arrays)
    inputs, output, sizes = _parse(subscripts, [tuple(x.shape) for x in arrays])
    terms = [_without_repeats(xp, _Term(x, labels), sizes) for x, labels in zip(arrays, inputs, strict=True)]
    # A host's compiler cannot follow opt_einsum, so there each step is simply the cheapest.
    path: Sequence[tuple[int, ...] | None] = [(0, 1) if len(terms) == 2 else None] * (len(terms) - 1)
    if len(terms) > 2 and not backend_of(arrays[0]).compiling():
        shapes = tuple([tuple([max(size, 1) for size in term.array.shape]) for term in terms])
        path = _order(",".join([term.labels for term in terms]) + "->" + output, shapes)
    for places in path:
        taken = [terms.pop(place) for place in sorted(places or _cheapest(terms, sizes), reverse=True)]
        while len(taken) > 1:
            a, b = taken.pop(), taken.pop()
            needed = output + "".join([term.labels for term in terms + taken])
            a, b = _summed(xp, a, needed + b.labels), _summed(xp, b, needed + a.labels)
            if boolean:  # These are counts of true terms, whose products could wrap round to 0.
                a, b = (_Term(xp.astype(x != 0, x.dtype), labels) for x, labels in (a, b))
            taken.append(_contracted(xp, a, b, needed, sizes))
        terms += taken
    total = _summed(xp, terms[0], output)
    result = _arranged(xp, total, output)
    return xp.astype(result, result.dtype) if len(arrays) == 1 and total is terms[0] else result


def _is_boolean(x: Any) -> bool:
    return (is_array(x) or isinstance(x, Proxy)) and backend_of(x).names.get(x.dtype) == "bool"


def einsum(subscripts: str, /, *arrays: Array) -> Array:
    """Multiply arrays and sum over the labels that the result lacks, in NumPy's notation.

    It takes an ellipsis, repeated labels, an implicit result and any number of operands, and an axis of size
    1 broadcasts. opt_einsum orders the contractions, and each runs as a matrix product. The result is never a
    view, and integers keep their dtype.

    Examples
    --------
    >>> pt.einsum("...ij,j->...i", np.ones((2, 2, 3)), np.arange(3.0))
    array([[3., 3.],
           [3., 3.]])
    """
    result: Array = _einsum(arrays, subscripts, all(map(_is_boolean, arrays)))
    return result
