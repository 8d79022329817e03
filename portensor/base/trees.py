"""Nested lists, tuples, dicts, dataclasses, containers and xarray's objects.

optree is slow to import, so it is loaded on first use.
"""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property, partial  # noqa: TID251
from operator import attrgetter
from typing import Any

import numpy as np

from .containers import KINDS, Container
from .labelled import Labels, is_labelled, labelled_kinds, taken_apart
from .locks import NO_FORK

#: The two ways to see a container: as all its arrays, or as those that have gradients.
ARRAYS, VARYING = "portensor", "portensor.varying"
#: All that code could tell trees apart by: the order of a dict's keys, and every attribute of a dataclass.
WHOLE = "portensor.whole"

_registered: set[type] = set()
_dataclasses: set[type] = set()
_labelled: set[type] = set()


@dataclass(frozen=True)
class _Rest:
    """What a container holds beside its varying arrays."""

    settings: tuple[Any, ...]
    fixed: list[Any] = field(compare=False, repr=False)


def _varying_of(x: Container) -> Any:
    (arrays, settings), count = x.taken_apart(), len(x.varying)
    return arrays[:count], _Rest(settings, arrays[count:]), x.varying


def _with_varying(kind: type[Container], rest: _Rest, arrays: Any) -> Container:
    return kind.put_together(rest.settings, [*arrays, *rest.fixed])


def _library() -> Any:
    """Return optree, which knows the containers in the namespaces `ARRAYS` and `VARYING`."""
    if len(_registered) < len(KINDS):
        with NO_FORK:
            import optree

            register: Any = optree.register_pytree_node
            for kind in set(KINDS.values()) - _registered:
                for namespace in (ARRAYS, WHOLE):
                    register(kind, attrgetter("parts"), kind.put_together, namespace=namespace)
                register(kind, _varying_of, partial(_with_varying, kind), namespace=VARYING)
                _registered.add(kind)
    import optree

    return optree


class FieldName(str):
    """The name of a dataclass's field, as a step in the path to a leaf."""

    __slots__ = ()


@dataclass(frozen=True)
class _Attributes:
    """What a dataclass holds beside its leaves: its static fields, and attributes that are not fields."""

    #: The fields that hold the leaves.
    names: tuple[str, ...]
    static: tuple[tuple[str, Any], ...]
    others: dict[str, Any] = field(compare=False, repr=False)


def is_nested_dataclass(kind: type) -> bool:
    """Whether a class is a dataclass that is taken apart. Arrays, enums and built-in subclasses are not."""
    if not hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__array_namespace__"):
        return False
    built_in = any(base.__module__ == "builtins" for base in kind.__mro__[1:-1])
    return not built_in and not issubclass(kind, Enum)


def assembled(kind: type, /, **attributes: Any) -> Any:
    """Make a dataclass without its ``__post_init__``, which may check values that a gradient lacks."""
    x: Any = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(x, name, value)
    return x


def _add_dataclass(kind: Any) -> None:
    fields = dataclasses.fields(kind)
    static = [each.name for each in fields if each.metadata.get("static")]
    nested = [FieldName(each.name) for each in fields if each.name not in static]
    # A cached property follows from the old leaves, so a copy must compute it again.
    cached = [
        name for base in kind.__mro__ for name, x in vars(base).items() if isinstance(x, cached_property)
    ]
    not_others = {*static, *nested, *cached}

    def flatten(namespace: str, x: Any) -> Any:
        names = tuple([name for name in nested if hasattr(x, name)])  # With init=False, one may be unset.
        settings = tuple([(name, getattr(x, name)) for name in static if hasattr(x, name)])
        others = {name: each for name, each in getattr(x, "__dict__", {}).items() if name not in not_others}
        # An array that __post_init__ derived is a leaf too, or it would be left behind by the others.
        names += tuple(
            [FieldName(name) for name, each in others.items() if hasattr(each, "shape") or namespace == WHOLE]
        )
        others = {name: each for name, each in others.items() if name not in names}
        return [getattr(x, name) for name in names], _Attributes(names, settings, others), names

    def unflatten(rest: _Attributes, leaves: Any) -> Any:
        values = dict(zip(map(str, rest.names), leaves, strict=True))
        return assembled(kind, **values, **dict(rest.static), **rest.others)

    with NO_FORK:
        if kind not in _dataclasses:
            for namespace in (ARRAYS, VARYING, WHOLE):
                _library().register_pytree_node(
                    kind, partial(flatten, namespace), unflatten, namespace=namespace
                )
            _dataclasses.add(kind)


def _add_labelled(kind: type) -> None:
    """Have optree take apart one of xarray's classes. To `WHOLE` it stays a leaf."""
    with NO_FORK:
        if kind not in _labelled:
            for namespace in (ARRAYS, VARYING):
                flatten = partial(taken_apart, coordinates=namespace == ARRAYS)
                _library().register_pytree_node(kind, flatten, Labels.on, namespace=namespace)
            _labelled.add(kind)


def flattened(
    tree: Any, is_leaf: Callable[[Any], bool] | None = None, namespace: str = ARRAYS
) -> tuple[list[Any], Any]:
    """Return the leaves of a tree, and a structure with an ``unflatten`` method."""
    while True:
        leaves, structure = _library().tree_flatten(tree, is_leaf, namespace=namespace)
        # torch.compile cannot look into NumPy's class.
        kinds = {type(x) for x in leaves if not isinstance(x, np.ndarray)}
        found = [kind for kind in kinds if is_nested_dataclass(kind)]
        if is_leaf is not None and found:
            found = list({type(x) for x in leaves if type(x) in found and not is_leaf(x)})
        labelled = [kind for kind in kinds if issubclass(kind, labelled_kinds()) and kind not in _labelled]
        if not found and not labelled:
            return leaves, structure
        for kind in labelled:
            _add_labelled(kind)
        for kind in found:
            _add_dataclass(kind)


@cache
def _keep_order() -> None:
    """Have optree keep the order of keys, for good, in the one namespace."""
    # It has only a context manager for that, and one that is left open fails as Python exits. So two are
    # closed in the order that they were opened, and the second restores what the first had set.
    modes = [_library().dict_insertion_ordered(True, namespace=WHOLE) for _ in range(2)]
    with NO_FORK:
        for mode in modes:
            mode.__enter__()
        for mode in modes:
            mode.__exit__(None, None, None)


def whole_tree(tree: Any) -> tuple[list[Any], Any]:
    """Do as `flattened`, with structures that are equal only if code cannot tell them apart."""
    _keep_order()
    return flattened(tree, None, WHOLE)


def children_of(node: Any) -> tuple[dict[Any, Any], Any]:
    """Return what one level of a tree holds, by key, index or field, and the structure of that level."""
    depth = itertools.count()
    if is_nested_dataclass(type(node)) and type(node) not in _dataclasses:
        _add_dataclass(type(node))
    children, structure = _library().tree_flatten(
        node, lambda x: next(depth) > 0 or is_labelled(x), namespace=ARRAYS
    )
    return dict(zip(structure.entries(), children, strict=True)), structure


def tree_map(
    function: Callable[..., Any], tree: Any, /, *others: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Apply a function to each leaf of nested lists, tuples, dicts and dataclasses.

    With ``others``, which must be nested as ``tree`` is, it gets the matching leaf of each too. None holds no
    leaves. A dataclass's field with ``metadata={"static": True}`` is kept as it is. A ``DataArray`` or a
    ``Dataset`` of xarray's is one leaf.

    Examples
    --------
    >>> params, gradients = {"w": np.ones(2), "b": [1.0]}, {"w": np.full(2, 0.5), "b": [2.0]}
    >>> pt.tree_map(lambda p, g: p - 0.5 * g, params, gradients)
    {'w': array([0.75, 0.75]), 'b': [0.0]}
    """
    whole = (lambda x: is_labelled(x) or bool(is_leaf and is_leaf(x))) if labelled_kinds() else is_leaf
    leaves, structure = flattened(tree, whole)
    try:
        matching = [structure.flatten_up_to(other) for other in others]
    except ValueError as error:
        raise ValueError(f"tree_map: the trees are not nested alike: {error}") from None
    return structure.unflatten(map(function, leaves, *matching))
