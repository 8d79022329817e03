"""Moving nested arrays between libraries and devices, and computing lazy ones."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .base import Backend
from .registry import Proxy, backend_of, is_array

Tree = TypeVar("Tree")


def _is_leaf(x: Any) -> bool:
    return isinstance(x, Proxy) or is_array(x)


def _each(name: str, tree: Any, move: Callable[[Any], Any], computed: bool) -> Any:
    """Apply a function to each array of a tree. Lazy ones are first ``computed``, all in one pass."""
    import optree

    leaves, structure = optree.tree_flatten(tree)
    try:
        lazy = [place for place, x in enumerate(leaves) if computed and is_array(x) and backend_of(x).lazy]
        if lazy:
            values = backend_of(leaves[lazy[0]]).compute([leaves[place] for place in lazy])
            for place, value in zip(lazy, values, strict=True):
                leaves[place] = value
        return structure.unflatten([move(x) if _is_leaf(x) else x for x in leaves])
    except TypeError as error:
        if type(error) is TypeError and len(error.args) == 1:
            error.args = (f"{name}: {error}",)
        raise


def _moved(x: Any, target: Backend, like: Any) -> Any:
    if isinstance(x, Proxy):
        if x.backend is target and (like is None or target.device(x) == target.device(like)):
            return x
        return x.exported(lambda value: _each("convert", value, lambda x: _moved(x, target, like), True))
    source = backend_of(x)
    if source is target and source.lazy:
        return x
    x = source.adopt(source.finish(x))
    dtype = source.dtype_name(x.dtype)
    if dtype not in target.dtypes:
        raise TypeError(
            f"{target.name} has no {dtype}; cast the array to a dtype that it has, such as float32"
        )
    target.arithmetic_dtype(dtype)  # which raises if the dtype would be narrowed
    return target.receive(x, source, like)


def convert(tree: Any, /, *, like: Any) -> Any:
    """Move arrays to the library and the device of ``like``, keeping their values and dtypes.

    Memory is shared where both libraries allow it, so a later write may show in both. An array is copied if
    it changes device, or if it is read-only, big-endian or reversed and the other library cannot say so. A
    dtype that the other library lacks or would narrow is a ``TypeError``, and so is a masked array. Dask
    arrays are computed, in one pass, unless ``like`` is one too. No gradient flows between libraries.

    Parameters
    ----------
    tree : array, or arrays nested in lists, tuples and dicts
        Anything else in it is left as it is.
    like : array

    Examples
    --------
    >>> import torch
    >>> pt.convert({"w": np.arange(3, dtype=">f4"), "name": "layer"}, like=torch.empty(0))
    {'w': tensor([0., 1., 2.]), 'name': 'layer'}
    """
    if not _is_leaf(like):
        raise TypeError(f"convert: like must be an array, got {type(like).__name__}")
    target = backend_of(like)
    return _each("convert", tree, lambda x: _moved(x, target, like), computed=not target.lazy)


def to_numpy(tree: Any, /) -> Any:
    """Return nested arrays as NumPy arrays. This is `convert` with a NumPy array for ``like``.

    Examples
    --------
    >>> import dask.array as da, torch
    >>> pt.to_numpy([da.arange(3), torch.ones(1, requires_grad=True)])
    [array([0, 1, 2]), array([1.], dtype=float32)]
    """
    like = np.empty(0)
    return _each("to_numpy", tree, lambda x: _moved(x, backend_of(like), like), computed=True)


def compute(tree: Tree, /) -> Tree:
    """Compute all the Dask arrays in a nested structure together, so that they share their work.

    The results are arrays of the library of the chunks. Everything else is returned as it is.

    Examples
    --------
    >>> import dask.array as da
    >>> x = da.arange(4.0, chunks=2)
    >>> pt.compute({"total": x.sum(), "squares": x * x})
    {'total': array(6.), 'squares': array([0., 1., 4., 9.])}
    """

    def concrete(x: Any) -> Any:
        return x.exported(compute) if isinstance(x, Proxy) and x.backend.lazy else x

    result: Tree = _each("compute", tree, concrete, computed=True)
    return result
