"""Moving nested arrays between libraries and devices, and computing lazy ones."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..base.labelled import is_labelled, labelled_kinds
from ..base.trees import flattened, tree_map
from .base import Backend
from .numpy_dtypes import Dtypes, ml_dtype
from .registry import Proxy, backend_of, is_array

Tree = TypeVar("Tree")


def _each(name: str, tree: Any, stays: Callable[[Any], bool], move: Callable[[Any], Any], lazy: bool) -> Any:
    """Move a tree's arrays, but not the tracers that stay. Unless ``lazy``, first compute all in one pass."""

    def untraced(x: Any) -> Any:
        return untraced(x.exported(lambda value: value)) if isinstance(x, Proxy) and not stays(x) else x

    leaves, structure = flattened(tree)
    try:
        leaves = list(map(untraced, leaves))
        places = [place for place, x in enumerate(leaves) if not lazy and is_array(x) and backend_of(x).lazy]
        if places:
            values = backend_of(leaves[places[0]]).compute([leaves[place] for place in places])
            for place, value in zip(places, values, strict=True):
                leaves[place] = value
        return structure.unflatten([move(x) if is_array(x) else x for x in leaves])
    except TypeError as error:
        if type(error) is TypeError and len(error.args) == 1:
            error.args = (f"{name}: {error}",)
        raise


def _moved(x: Any, target: Backend, like: Any) -> Any:
    source = backend_of(x)
    if source is target and source.lazy:
        if isinstance(x._meta, np.ndarray):
            backend_of(x._meta).adopt(x._meta)  # which raises if the chunks are masked
        return x
    # Only a scalar is made an array first, as that would drop a mask before it could be refused.
    x = source.adopt(np.asarray(x) if isinstance(x, np.generic) else x)
    dtype = source.dtype_name(x.dtype)
    if dtype not in target.dtypes:
        if isinstance(target.dtypes, Dtypes):
            ml_dtype(dtype)  # which says what to install
        raise TypeError(
            f"{target.name} has no {dtype}; cast the array to a dtype that it has, such as float32"
        )
    target.arithmetic_dtype(dtype)  # which raises if the dtype would be narrowed
    if isinstance(x, np.ndarray) and source is not target and any(step % x.itemsize for step in x.strides):
        x = x.copy()  # a field of a record, whose strides DLPack cannot describe
    return target.receive(x, source, like)


def _converted(name: str, tree: Any, like: Any) -> Any:
    target = backend_of(like)

    def stays(x: Any) -> bool:
        return x.backend is target and target.device(x) == target.device(like)

    return _each(name, tree, stays, lambda x: _moved(x, target, like), target.lazy)


def convert(tree: Any, /, *, like: Any) -> Any:
    """Move arrays to the library and the device of ``like``, keeping their values and dtypes.

    Memory is shared where both libraries allow it, so a later write may show in both. An array is copied if
    it changes device, or if it is read-only, big-endian or reversed and the other library cannot say so. A
    dtype that the other library lacks or would narrow is a ``TypeError``, and so is a masked array. Dask
    arrays are computed, in one pass, unless ``like`` is one too. No gradient flows between libraries.

    Parameters
    ----------
    tree : array, or arrays nested in lists, tuples, dicts and dataclasses
        Anything else in it is left as it is.
    like : array

    Examples
    --------
    >>> import torch
    >>> pt.convert({"w": np.arange(3, dtype=">f4"), "name": "layer"}, like=torch.empty(0))
    {'w': tensor([0., 1., 2.]), 'name': 'layer'}
    """
    if not isinstance(like, Proxy) and not is_array(like):
        raise TypeError(f"convert: like must be an array, got {type(like).__name__}")
    return _converted("convert", tree, like)


def to_numpy(tree: Any, /) -> Any:
    """Return nested arrays as NumPy arrays. This is `convert` with a NumPy array for ``like``.

    Examples
    --------
    >>> import dask.array as da, torch
    >>> pt.to_numpy([da.arange(3), torch.ones(1, requires_grad=True)])
    [array([0, 1, 2]), array([1.], dtype=float32)]
    """
    return _converted("to_numpy", tree, np.empty(0))


def compute(tree: Tree, /) -> Tree:
    """Compute all the Dask arrays in a nested structure together, so that they share their work.

    The results are arrays of the library of the chunks. xarray's objects keep their labels. Everything
    else is returned as it is.

    Examples
    --------
    >>> import dask.array as da
    >>> x = da.arange(4.0, chunks=2)
    >>> pt.compute({"total": x.sum(), "squares": x * x})
    {'total': array(6.), 'squares': array([0., 1., 4., 9.])}
    """
    result: Tree = _each("compute", tree, lambda x: not x.backend.lazy, lambda x: x, lazy=False)
    if labelled_kinds() and any(map(is_labelled, flattened(result, is_labelled)[0])):
        # Their coordinates, and data that are not numbers, may still be lazy.
        result = tree_map(lambda x: x.compute() if is_labelled(x) else x, result)
    return result
