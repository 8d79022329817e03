"""Takes trees of parameters and gradients apart, and says where one does not match another."""

from typing import Any

from ...backends import array_namespace, backend_of
from ...backends.registry import is_array_or_tracer, plain_like
from ...base.dtypes import KIND
from ...base.paths import Place, spelled
from ...base.trees import VARYING, FieldName, flattened

Leaves = dict[Place, Any]


def leaves_of(tree: Any) -> tuple[Leaves, Any]:
    """Return the leaves by their places, and a structure with an ``unflatten`` method."""
    leaves, structure = flattened(tree, namespace=VARYING)
    return dict(zip(structure.paths(), leaves, strict=True)), structure


def dtype_of(x: Any) -> str:
    """Return the name of an array's dtype."""
    return backend_of(x).dtype_name(x.dtype)


def real_count(step: Any) -> Any:
    """Return a count of steps as a number or a floating array, since the standard divides no integers."""
    if not is_array_or_tracer(step) or KIND[dtype_of(step)] == "f":
        return step
    backend = backend_of(step)
    return array_namespace(step).astype(step, backend.dtypes[backend.default_dtype("f", step)])


def floating_leaves(name: str, tree: Any) -> tuple[Leaves, Any]:
    """Do as `leaves_of` for real floating arrays. A Python float becomes one, beside the others."""
    leaves, structure = leaves_of(tree)
    for place, x in leaves.items():
        if type(x) is float:
            like = plain_like(next(filter(is_array_or_tracer, leaves.values()), None))
            backend = backend_of(like)
            leaves[place] = backend.asarray(x, backend.default_dtype("f", like), like)
        elif not is_array_or_tracer(x) or KIND[dtype_of(x)] != "f":
            got = dtype_of(x) if is_array_or_tracer(x) else type(x).__name__
            if place and isinstance(place[-1], FieldName):
                got += '; if it is a setting, declare it with field(metadata={"static": True})'
            raise TypeError(f"{spelled(name, place)} must be a real floating array, got {got}")
    return leaves, structure


def check_places(name: str, leaves: Leaves, params: Leaves) -> None:
    """Raise unless there is one leaf for each parameter."""
    if leaves.keys() == params.keys():
        return
    for place in params:
        if place not in leaves:
            raise ValueError(f"there is no {spelled(name, place)} to go with {spelled('params', place)}")
    place = next(place for place in leaves if place not in params)
    raise ValueError(f"there is no {spelled('params', place)} to go with {spelled(name, place)}")


def matching(name: str, tree: Any, params: Leaves, partly: bool = False) -> Leaves:
    """Return the leaves of a tree that has an array of the shape of each parameter, or ``partly`` of some."""
    leaves, _ = floating_leaves(name, tree)
    check_places(name, params | leaves if partly else leaves, params)
    for place, x in leaves.items():
        if x.shape != params[place].shape:
            raise ValueError(
                f"{spelled(name, place)} is {tuple(x.shape)}, "
                f"but {spelled('params', place)} is {tuple(params[place].shape)}"
            )
    return leaves
