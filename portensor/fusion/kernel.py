"""A kernel: a stretch of a graph restated as expressions over one nest of loops."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

#: For each axis of an array, the loop that runs along it, or None for an axis of size 1.
Dims: TypeAlias = tuple[int | None, ...]

#: Expressions that fold their operand over all of a kernel's reduced loops, with the operation of each.
FOLDS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
#: The most elements of a window that a kernel takes one by one, rather than in loops.
WINDOW_LIMIT = 49


class Expr(NamedTuple):
    """An elementwise primitive, a fold, or a ``load``, whose one argument is a position among the loads."""

    op: str
    dtype: str
    args: tuple[int, ...]

    @property
    def operands(self) -> tuple[int, ...]:
        """The expressions that this one reads."""
        return () if self.op == "load" else self.args


class Kernel(NamedTuple):
    """Work that is independent along every loop but the ``reduced`` ones.

    A store runs along all the loops, or along exactly those that are not reduced.
    """

    sizes: tuple[int, ...]
    reduced: tuple[int, ...]
    exprs: tuple[Expr, ...]
    #: The graph node and the loops of each load.
    loads: tuple[tuple[int, Dims], ...]
    #: The graph node, the loops and the expression of each store.
    stores: tuple[tuple[int, Dims, int], ...]


def side_by_side(first: Kernel, second: Kernel) -> Kernel:
    """Return one kernel that does the work of two with the same loops."""
    shift, loads = len(first.exprs), len(first.loads)
    exprs = [
        e._replace(args=tuple([a + (loads if e.op == "load" else shift) for a in e.args]))
        for e in second.exprs
    ]
    stores = [(node, dims, index + shift) for node, dims, index in second.stores]
    return first._replace(
        exprs=(*first.exprs, *exprs), loads=first.loads + second.loads, stores=(*first.stores, *stores)
    )


def levels(exprs: Sequence[Expr]) -> list[int]:
    """Return how many folds, one after another, each expression waits for."""
    found: list[int] = []
    for expr in exprs:
        found.append(max([found[arg] for arg in expr.operands], default=0) + (expr.op in FOLDS))
    return found


def widths(exprs: Sequence[Expr], wide_loads: Sequence[bool]) -> list[bool]:
    """Return whether each expression is wide: whether it varies along the reduced loops."""
    wide: list[bool] = []
    for expr in exprs:
        if expr.op == "load":
            wide.append(wide_loads[expr.args[0]])
        else:
            wide.append(expr.op not in FOLDS and any(wide[arg] for arg in expr.args))
    return wide


def carried(exprs: Sequence[Expr], wide: Sequence[bool], results: Iterable[int]) -> list[int]:
    """Return the narrow expressions that depend on a fold and are needed after its sweep."""
    level = levels(exprs)
    needed = set(results)
    for index, expr in enumerate(exprs):
        needed.update(arg for arg in expr.operands if wide[index] or level[index] > level[arg])
    return [index for index in sorted(needed) if level[index] and not wide[index]]


def reachable(exprs: Sequence[Expr], roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """Return, in order, the expressions that computing ``roots`` reads, looking no further than ``known``."""
    found, stop = set(roots), set(known)
    for index in range(max(found, default=-1), -1, -1):
        if index in found and index not in stop:
            found.update(exprs[index].operands)
    return sorted(found)


def extract(
    exprs: Sequence[Expr], roots: Sequence[int], replaced: Mapping[int, int]
) -> tuple[tuple[Expr, ...], list[int], list[int]]:
    """Cut out what ``roots`` need, with the expressions in ``replaced`` read from the loads that it names.

    Return the new expressions, the old position of each new load, and the new roots.
    """
    new: list[Expr] = []
    loads: list[int] = []
    place: dict[int, int] = {}
    for index in reachable(exprs, roots, replaced):
        expr = exprs[index]
        place[index] = len(new)
        if index in replaced or expr.op == "load":
            new.append(Expr("load", expr.dtype, (len(loads),)))
            loads.append(replaced.get(index, expr.args[0]))
        else:
            new.append(expr._replace(args=tuple([place[arg] for arg in expr.args])))
    return tuple(new), loads, [place[root] for root in roots]
