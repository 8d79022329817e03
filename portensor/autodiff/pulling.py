"""Applies a rule to one call: keeps what its pulls need, and runs them when the cotangent arrives."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..backends import Proxy, array_namespace, backend_of
from ..backends.generic import Generic
from ..backends.registry import is_array
from ..fusion.recorded import as_op
from ..fusion.settings import LARGE_TRACED, SETTINGS
from ..tracing.trace import Traced
from .rules import Pull, Rule
from .tape import Buffer, Layout, Node, conform

#: A pull, what it was given, and either the layout of a part that a kernel computes, or a number of parts.
Edge = tuple[Pull, dict[str, Any], Layout | int | None]


def link(
    trace: Any, rule: Rule, given: dict[str, Any], operands: Sequence[str], result: Any
) -> tuple[list[Node | None], Callable[[Any], Iterator[Any]]]:
    """Return the parents and the pull of a call. ``operands`` are the differentiated parameters."""
    several = isinstance(result, (tuple, list))
    first = result[0] if several else result
    # What a graph tracer is given will be fused anyway.
    fuses = rule.fuses and trace.fusable and not (isinstance(first, Traced) and not first.owner.level)
    parents: list[Node | None] = []
    edges: list[Edge] = []
    kept = {"y": result}
    for name in operands:
        x, pull = given[name], rule.pulls[name]
        assert pull is not None
        how: Layout | int | None = None
        if name == "arrays":
            parents += [each.node if trace.owns(each) else None for each in x]
            how = len(x)
        else:
            parents.append(x.node)
            if fuses and SETTINGS.get().wants(max(math.prod(x.shape), math.prod(first.shape)), LARGE_TRACED):
                how = None if backend_of(first).lazy else x.node.layout
        saved: dict[str, Any] = {}
        for want in pull.wants:
            if want == "shape":
                saved[want] = list(map(_shape, x)) if name == "arrays" else tuple(x.shape)
            elif want in kept:
                saved[want] = kept[want]
            elif want in given:
                saved[want] = kept[want] = trace.keep(given[want])
            elif want == "shapes":
                saved[want] = {
                    each: _shape(given[each]) for each in rule.pulls if given.get(each) is not None
                }
            elif want == "origin":
                saved[want] = x.device
        edges.append((pull, saved, how))
    # A cotangent may be a plain NumPy array where the result is traced or lazy.
    home = array_namespace(first) if trace.mixed else None
    pull_all = partial(_pull, edges, home, len(result) if several else 0)
    if isinstance(first, Traced) and isinstance(first.backend, Generic) and not several:
        # The operators of a library that we do not know may refuse a tracer on their right.
        owner: Any = first.owner
        return parents, lambda g: pull_all(g if isinstance(g, Proxy) else owner.constant(g))
    return parents, pull_all


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(getattr(x, "shape", ()))


def _pull(edges: list[Edge], home: Any, count: int, g: Any) -> Iterator[Any]:
    given = list(g.values()) if count else [g]
    g = [g.get(position) for position in range(count)] if count else g
    for pull, saved, how in edges:
        if type(how) is Layout:
            yield _fused(pull, saved, how, g)
            continue
        if pull.takes_namespace:
            part = pull.function(xp=_namespace(home, given), g=g, **saved)
        else:
            part = pull.function(g=g, **saved)
        if how is None:
            yield part
        else:
            yield from part


def _namespace(home: Any, cotangents: list[Any]) -> Any:
    xp = array_namespace(*cotangents)
    if home is None or home is xp:
        return xp
    follows = any(isinstance(g, Proxy) or backend_of(g).lazy for g in cotangents)
    return xp if follows and not home.__name__.startswith("portensor") else home


def _fused(pull: Pull, saved: dict[str, Any], layout: Layout, g: Any) -> Any:
    arrays = {
        name: x for name, x in saved.items() if isinstance(x, Proxy) or (is_array(x) and not np.isscalar(x))
    }
    options = {name: x for name, x in saved.items() if name not in arrays}

    def formula(g: Any, *values: Any) -> tuple[Any, ...]:
        more = {"xp": array_namespace(g, *values)} if pull.takes_namespace else {}
        part = pull.function(g=g, **dict(zip(names, values, strict=True)), **options, **more)
        return () if part is None else (conform(part, layout),)

    names = tuple(arrays)
    key = (pull.function, names, repr(options), layout.shape, layout.dtype)
    parts = as_op("a derivative", key, formula).direct(g, *arrays.values())
    if not parts:
        return None
    (part,) = parts
    fresh = (
        type(part) is np.ndarray and part.base is None and not any(part is x for x in (g, *arrays.values()))
    )
    return Buffer(part) if fresh else part
