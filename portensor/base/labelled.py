"""xarray's objects, as arrays and their labels. xarray is never imported: if one exists, it is loaded."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any


def labelled_kinds() -> tuple[type, ...]:
    """Return ``DataArray`` and ``Dataset``, or nothing if xarray has not been imported."""
    xarray: Any = sys.modules.get("xarray")
    return (
        (xarray.DataArray, xarray.Dataset)
        if hasattr(xarray, "Dataset") and hasattr(xarray, "DataArray")
        else ()
    )


def is_labelled(x: Any) -> bool:
    """Whether ``x`` is a ``DataArray`` or a ``Dataset``."""
    return issubclass(type(x), labelled_kinds())


def _is_dataset(x: Any) -> bool:
    return issubclass(type(x), labelled_kinds()[1])


def unlabelled(x: Any) -> Any:
    """Return the data of a ``DataArray``, and anything else as it is."""
    return x.data if is_labelled(x) and not _is_dataset(x) else x


def refuse_labelled(name: str, x: Any) -> None:
    """Raise if an operand has labels, which an op would ignore."""
    if is_labelled(x):
        kind, data = ("Dataset", "the .data of a variable") if _is_dataset(x) else ("DataArray", "its .data")
        raise TypeError(
            f"{name} is an xarray {kind}; pass {data}, and find an axis by its name with .get_axis_num()"
        )


#: Stands for the name of a ``DataArray``'s own variable.
_DATA: Hashable = ("data",)


def _variable(x: Any, name: Hashable) -> Any:
    return x.variable if name is _DATA else x.variables[name] if _is_dataset(x) else x.coords.variables[name]


class Labels:
    """All of an xarray object but some of its arrays. Equal ones have arrays that line up."""

    def __init__(self, x: Any, names: Sequence[Hashable]) -> None:
        self.like, self.names = x.copy(deep=False), tuple(names)
        self._layout = tuple([(name, _variable(x, name).dims) for name in names])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels) or self._layout != other._layout:
            return False
        ours, theirs = self.like.xindexes, other.like.xindexes
        return all(ours[name].equals(theirs[name]) for name in ours if name in theirs)

    def __hash__(self) -> int:
        return hash(self._layout)

    def __repr__(self) -> str:
        return ", ".join([str(dims) if name is _DATA else f"{name}: {dims}" for name, dims in self._layout])

    def on(self, arrays: Sequence[Any]) -> Any:
        """Return the object with other arrays."""
        x = self.like.copy(deep=False)
        for name, array in zip(self.names, arrays, strict=True):
            variable = _variable(x, name)
            if tuple(getattr(array, "shape", ())) != variable.shape:
                raise TypeError(
                    f"the labels of an xarray {type(x).__name__} with dimensions {dict(variable.sizes)} do "
                    f"not fit the shape {getattr(array, 'shape', ())} of this transform; pass its .data"
                )
            variable.data = array
        return x


def taken_apart(x: Any, coordinates: bool) -> tuple[list[Any], Labels, tuple[Hashable, ...]]:
    """Return the numeric data of an object, its `Labels`, and their names.

    With ``coordinates``, those that a transform has traced count too, or they would outlive it.
    """
    if _is_dataset(x):
        names = [name for name in x.data_vars if getattr(x.variables[name].dtype, "kind", "O") in "biufc"]
    else:
        if isinstance(x.variable, sys.modules["xarray"].IndexVariable):  # It can hold only an index.
            x = type(x)(x.variable.to_base_variable(), x.coords, name=x.name)
        names = [_DATA] if getattr(x.dtype, "kind", "O") in "biufc" else []
    for name, variable in x.coords.variables.items() if coordinates else ():
        # Its public attribute would read a coordinate that is still on disk.
        if hasattr(type(getattr(variable, "_data", None)), "exported"):
            names.append(name)
    return [_variable(x, name).data for name in names], Labels(x, names), tuple(names)


def description(x: Any) -> list[Any]:
    """Return the objects that make up the labels, so that a change in place shows as a change of identity."""
    variables = {**x.coords.variables, **(x.variables if _is_dataset(x) else {x.name: x.variable})}
    attributes = [x.attrs, *[variable.attrs for variable in variables.values()]]
    items = [*variables.items(), *[item for each in attributes for item in each.items()]]
    return [each for item in items for each in item]
