"""The kernel IR: a fused group of nodes, as scalar expressions over one loop nest."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

#: For each axis of an array, the loop that runs along it, or None for an axis of size 1.
Dims: TypeAlias = tuple[int | None, ...]

#: The ops that reduce over all of a kernel's reduced loops, each with its binary combiner.
REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
#: The largest window, in elements, that a kernel unrolls.
WINDOW_LIMIT = 49


class Expr(NamedTuple):
    """An elementwise primitive, a reduction, or a ``load``, whose argument indexes the kernel's loads."""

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
    #: Whether it is a matrix product with its prologues and epilogue. That is then its only reduction.
    is_product: bool = False


def fuse_horizontally(first: Kernel, second: Kernel) -> Kernel:
    """Fuse two kernels with the same loops horizontally."""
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
    """Return each expression's level: the longest chain of reductions that it depends on.

    A kernel runs one stage (a loop over the reduced axes) for each level, then an epilogue that stores.
    """
    found: list[int] = []
    for expr in exprs:
        found.append(max([found[arg] for arg in expr.operands], default=0) + (expr.op in REDUCTIONS))
    return found


def find_varying(exprs: Sequence[Expr], varying_loads: Sequence[bool]) -> list[bool]:
    """Return whether each expression varies along the reduced loops. The others are uniform."""
    varying: list[bool] = []
    for expr in exprs:
        if expr.op == "load":
            varying.append(varying_loads[expr.args[0]])
        else:
            varying.append(expr.op not in REDUCTIONS and any(varying[arg] for arg in expr.args))
    return varying


def carried(exprs: Sequence[Expr], varying: Sequence[bool], results: Iterable[int]) -> list[int]:
    """Return the uniform expressions that depend on a reduction and are live after its stage."""
    level = levels(exprs)
    needed = set(results)
    for index, expr in enumerate(exprs):
        needed.update(arg for arg in expr.operands if varying[index] or level[index] > level[arg])
    return [index for index in sorted(needed) if level[index] and not varying[index]]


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
    """Extract the expressions that ``roots`` need. ``replaced`` maps an expression to a load to use instead.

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
