"""Describes a tree in JSON's terms, with a name for each array, and builds it again.

Files that users keep hold this description. docs/training.md specifies it, and a change needs a new version.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...backends import Proxy, backend_of
from ...backends.registry import is_array
from ...base.containers import KINDS, Container
from ...base.paths import Place, spelled
from ...base.trees import children_of, is_nested_dataclass

#: The newest version of the format. Every earlier one must go on loading.
VERSION = 2
_RESERVED = "__metadata__"
#: From an array's name, the first name of the same array, and whether it is stored as pairs, to the array.
Reader = Callable[[str, str, bool], Any]


class Description:
    """A tree as ``root``, a value that JSON can hold, and ``arrays``, by their names in the file."""

    def __init__(self, tree: Any) -> None:
        self.arrays: dict[str, Any] = {}
        self._first_names: dict[int, str] = {}
        self._enclosing: dict[int, Place] = {}
        #: The oldest version of the format that can hold the tree.
        self.version = 1
        self.root = self._node(tree, ())

    def _node(self, x: Any, place: Place) -> Any:
        while isinstance(x, Proxy):  # such as one that a fused function stored away
            x = x.exported(lambda array: array)
        if is_array(x):
            return self._array(x, place)
        if not isinstance(x, (Container, Mapping, list, tuple)) and not is_nested_dataclass(type(x)):
            return _scalar(x, place, "")
        if (outer := self._enclosing.setdefault(id(x), place)) != place:
            raise ValueError(f"{spelled('tree', outer)} contains itself, at {spelled('tree', place)}")
        node: dict[str, Any]
        if isinstance(x, Container):
            fields = {name: self._node(field, (*place, name)) for name, field in x.fields().items()}
            node = {"container": x.kind, "fields": fields}
            if fields.keys() & x.optional:
                self.version = 2
        elif isinstance(x, Mapping):
            node = {"dict": [[_scalar(key, place), self._node(x[key], (*place, key))] for key in x]}
        elif not isinstance(x, (list, tuple)):
            fields = children_of(x)[0]
            node = {"dict": [[str(name), self._node(fields[name], (*place, name))] for name in fields]}
        else:
            kind = "list" if isinstance(x, list) else "tuple"
            node = {kind: [self._node(item, (*place, index)) for index, item in enumerate(x)]}
        del self._enclosing[id(x)]
        return node

    def _array(self, x: Any, place: Place) -> dict[str, Any]:
        try:
            dtype = backend_of(x).dtype_name(x.dtype)
        except TypeError as error:
            raise TypeError(f"at {spelled('tree', place)}, {error}") from None
        name = natural = ".".join(map(str, place)) if place else "array"
        count = 1
        while name in self.arrays or name == _RESERVED:
            count += 1
            name = f"{natural}#{count}"
        self.arrays[name] = x
        node: dict[str, Any] = {"array": name}
        if (first := self._first_names.setdefault(id(x), name)) != name:
            node["same"] = first
        return node | {"pairs": True} if dtype == "complex128" else node


def _scalar(x: Any, place: Place, role: str = "a key of ") -> Any:
    if isinstance(x, float) and not math.isfinite(x):
        return {"float": repr(float(x))}
    if x is None or isinstance(x, (int, float, str)):
        return x
    if isinstance(x, complex):
        return {"complex": repr(complex(x))}
    if isinstance(x, tuple):
        return {"tuple": [_scalar(item, place) for item in x]}
    raise TypeError(
        f"{role}{spelled('tree', place)} is of type {type(x).__name__}, which cannot be stored; "
        "use arrays, Python numbers, strings and None, in dicts, lists, tuples and dataclasses"
    )


class Damage(ValueError):
    """What is wrong with a file, to follow its name."""


def _no_array(name: str, first: str, pairs: bool) -> Any:
    raise Damage(f"the array {name!r} stands where a key or a setting belongs")


def _container(kind: type[Container], fields: dict[str, Any], array: Reader, checked: bool) -> Container:
    arrays = (*kind.varying, *kind.fixed)
    if {*fields, *kind.optional} != {*arrays, *kind.settings}:
        raise Damage(
            f"a {kind.__name__} has the fields {[*arrays, *kind.settings]}, got {list(fields)!r:.80}"
        )
    for name in arrays:
        if not isinstance(fields[name], dict) or "array" not in fields[name]:
            raise Damage(f"the {name} of a {kind.__name__} must be an array, got {fields[name]!r:.60}")
    given = {name: built(node, array if name in arrays else _no_array) for name, node in fields.items()}
    try:
        return kind(**given) if checked else kind.unchecked(**given)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise Damage(f"the fields beside {fields[arrays[0]]['array']!r} do not fit: {error}") from None


def built(node: Any, array: Reader, checked: bool = True) -> Any:
    """Return the tree for a description. Unless ``array`` gives arrays, containers cannot be ``checked``."""
    match node:
        case None | int() | float() | str():
            return node
        case {"array": str(name), **rest} if rest.keys() <= {"same", "pairs"}:
            first, pairs = rest.get("same", name), rest.get("pairs", False)
            if isinstance(first, str) and isinstance(pairs, bool):
                return array(name, first, pairs)
        case {"container": str(kind), "fields": dict(fields)} if kind in KINDS:
            return _container(KINDS[kind], fields, array, checked)
        case dict() if len(node) != 1:
            pass
        case {"dict": list(items)} if all(isinstance(item, list) and len(item) == 2 for item in items):
            tree = {built(key, _no_array): built(value, array, checked) for key, value in items}
            if len(tree) != len(items):
                raise Damage(f"a dict with the keys {list(tree)!r:.60} has one of them twice")
            return tree
        case {"list": list(items)}:
            return [built(item, array, checked) for item in items]
        case {"tuple": list(items)}:
            return tuple([built(item, array, checked) for item in items])
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
    raise Damage(f"{node!r:.60} is no part of the format")


def containers_in(node: Any) -> Iterator[Any]:
    """Yield the nodes of the containers in a well-formed description."""
    match node:
        case {"container": _}:
            yield node
        case {"dict": items} | {"list": items} | {"tuple": items} | list(items):
            for item in items:
                yield from containers_in(item)


class Mismatch(ValueError):
    """How a sound file differs from the tree that it is to be nested as."""


def is_branch(x: Any) -> bool:
    """Whether a part of a template says how a file is nested there."""
    if isinstance(x, (dict, list, tuple)):
        return not children_of(x)[1].is_leaf()
    return is_nested_dataclass(type(x))


def nested_as(like: Any, node: Any, build: Callable[[Any, Any], Any], place: Place = ()) -> Any:
    """Return the tree for a well-formed description, in the classes of a template.

    ``build(node, leaf)`` gives the part that stands where the template has a leaf.
    """
    if not is_branch(like):
        return build(node, like)
    wanted, structure = children_of(like)
    where = spelled("like", place)
    match node:
        case {"dict": items} if not isinstance(like, (list, tuple)):
            saved = {built(key, _no_array): value for key, value in items}
        case {"list": items} | {"tuple": items} if isinstance(like, (list, tuple)):
            saved = dict(enumerate(items))
        case _:
            found = f"the {next(iter(node))}" if isinstance(node, dict) else f"{node!r:.40}"
            raise Mismatch(f"{where} is of type {type(like).__name__}, unlike {found} that was saved there")
    for key in wanted:
        if key not in saved:
            raise Mismatch(f"it has nothing for {spelled('like', (*place, key))}")
    for key in saved:
        if key not in wanted:
            raise Mismatch(f"it has {key!r} at {where}, which has no such entry")
    return structure.unflatten([nested_as(x, saved[key], build, (*place, key)) for key, x in wanted.items()])
