"""Nested lists, tuples, dicts and containers. optree is slow to import, so it is loaded on first use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Any

from .containers import KINDS, Container

#: The two ways to see a container: as all its arrays, or as those that have gradients.
ARRAYS, VARYING = "portensor", "portensor.varying"

_registered: set[type] = set()
_registering = Lock()


@dataclass(frozen=True)
class _Rest:
    """What a container holds beside its varying arrays."""

    settings: tuple[Any, ...]
    fixed: list[Any] = field(compare=False, repr=False)


def _all_of(x: Container) -> Any:
    return *x.taken_apart(), (*x.varying, *x.fixed)


def _varying_of(x: Container) -> Any:
    (arrays, settings), count = x.taken_apart(), len(x.varying)
    return arrays[:count], _Rest(settings, arrays[count:]), x.varying


def _with_varying(kind: type[Container], rest: _Rest, arrays: Any) -> Container:
    return kind.put_together(rest.settings, [*arrays, *rest.fixed])


def library() -> Any:
    """Return optree, which knows the containers in the namespaces `ARRAYS` and `VARYING`."""
    import optree

    if len(_registered) < len(KINDS):
        register: Any = optree.register_pytree_node
        with _registering:
            for kind in set(KINDS.values()) - _registered:
                register(kind, _all_of, kind.put_together, namespace=ARRAYS)
                register(kind, _varying_of, partial(_with_varying, kind), namespace=VARYING)
                _registered.add(kind)
    return optree


def flattened(
    tree: Any, is_leaf: Callable[[Any], bool] | None = None, namespace: str = ARRAYS
) -> tuple[list[Any], Any]:
    """Return the leaves of a tree, and a structure with an ``unflatten`` method."""
    found: tuple[list[Any], Any] = library().tree_flatten(tree, is_leaf, namespace=namespace)
    return found


def tree_map(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Apply a function to each leaf of a tree."""
    leaves, structure = flattened(tree, is_leaf)
    return structure.unflatten(map(function, leaves))
