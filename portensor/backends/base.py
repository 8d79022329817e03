"""What portensor needs from an array library. The defaults serve any library that follows the standard."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from ..base import indices as indexing
from ..base.dtypes import DTYPES, HALVES
from ..base.shapes import one_axis, some_axes
from ..base.types import Axes, Namespace, Shape
from . import norms, scalars
from .autograd import Autograd
from .gpu import Gpu
from .loops import Loops
from .numpy_internals import without_warnings
from .openmp import OpenMp
from .stored_dtypes import cast_into
from .summation import BLOCK, blocked_sum

#: Who can run a graph over some arrays: kernels on the CPU or a GPU, one task per chunk, or nobody.
Executor: TypeAlias = Literal["cpu", "gpu", "chunks"] | None
#: A scan's body: ``(carry, x_t) -> (carry, y_t)``.
ScanBody: TypeAlias = Callable[[Any, Sequence[Any]], tuple[Any, Any]]

#: The functions that our namespaces add to the standard, each as ``f(xp, ...)`` in the standard's terms.
#: Primitives register them, and an adapter may repair any with a quicker one.
PORTABLE: dict[str, Callable[..., Any]] = {}
#: By backend, what loads the algorithms that a target adds to its namespace.
LOWERINGS: dict[str, Callable[[], dict[str, Any]]] = {}
_backends: list["Backend"] = []


def add_portable(name: str, function: Callable[..., Any]) -> None:
    """Add ``function(xp, ...)`` to the namespace of every backend."""
    PORTABLE[name] = function
    for backend in _backends:
        vars(backend.xp)[name] = backend.portable(name)


class Backend:
    """One array library."""

    #: Whether arrays can be the ``out`` of an op.
    writable = True
    #: Whether reading a value starts a computation.
    lazy = False
    #: Whether a result's shape may depend on values, as that of ``nonzero`` does.
    data_dependent_shapes = True
    #: Whether 0-d results are immutable scalars.
    scalar_results = False
    #: Whether indexing down to one element gives a view.
    element_views = False
    #: Whether assignment takes every key that gives a view, None and negative steps included.
    assigns_any_view = False
    #: The functions that may wrap a Python integer that does not fit the dtype of the array beside it.
    wrap_scalars: tuple[str, ...] = scalars.TAKE_SCALARS
    #: Whether sorting puts NaN above everything.
    sorts_nan = False
    #: Whether its BLAS may multiply a matrix by a vector on one thread, so that a kernel is quicker.
    slow_gemv = False
    #: Integer functions that raise on some values, which a kernel would not.
    checked_integer_ops: tuple[str, ...] = ()
    #: How kernels reach the library's arrays on a GPU, if they are to.
    gpu: Gpu | None = None
    #: The primitives beyond the standard that the library has itself, by name.
    natives: ClassVar[dict[str, Any]] = {}

    #: The library's own automatic differentiation.
    autograd: Autograd | None = None
    #: The library's own loops, which ``scan`` and ``while_loop`` then use.
    loops: Loops | None = None
    #: The library's own threads, if the CPU's kernels should run on those.
    openmp: OpenMp | None = None
    #: The library's own compiler of whole functions, if `jit` should use that.
    jit: Any = None
    #: What that raises where a function needs a value that it does not have.
    concretization_errors: tuple[type[Exception], ...] = ()

    def __init__(self, name: str, source: Any) -> None:
        self.name = name
        self.source = source
        _backends.append(self)
        self.xp: Namespace[Any] = Namespace(source, self.primitives() | self.repairs() | self.natives)
        self.xp._backend = self
        self.dtypes: dict[str, Any] = self.find_dtypes()
        self.names = self.index_dtypes()
        vars(self.xp).update(scalars.repairs(self))
        for name in ("linalg", "fft"):
            if (extension := self.extension(name)) is not None:
                vars(self.xp)[name] = extension

    def index_dtypes(self) -> Mapping[Any, str]:
        """Return the name of each dtype."""
        return {dtype: name for name, dtype in self.dtypes.items()}

    def extension(self, name: str) -> Namespace[Any] | None:
        """Return the ``linalg`` or ``fft`` extension with our repairs, or None to leave it as it is."""
        if (own := getattr(self.xp, name, None)) is None:
            return None
        repairs = [key for key in norms.REPAIRS if hasattr(own, key)]
        return Namespace(own, {key: partial(norms.REPAIRS[key], self, getattr(own, key)) for key in repairs})

    def find_dtypes(self) -> dict[str, Any]:
        """Return the dtypes that the library has, by name."""
        return {name: getattr(self.source, name) for name in DTYPES if hasattr(self.source, name)}

    def primitives(self) -> dict[str, Any]:
        """Return the functions that our namespace adds to the standard, defined in its terms."""
        return {name: self.portable(name) for name in PORTABLE} | {
            "stop_gradient": lambda x: x,
            # An elementwise function of many operations, which a library may do better to take whole.
            "as_one_step": lambda function, *operands: function(*operands),
            "chunk_like": lambda x, like: x,
            "with_item": self._with_item,
            "getitem": operator.getitem,
            "iota": self._iota,
            "grid": self._grid,
            "widened": self._widened,
            "checked": self._checked,
            "check_indices": self.check_indices,
            "gather": lambda *args: indexing.gather(self.source, *args),
        }

    def portable(self, name: str) -> Callable[..., Any]:
        """Return one of those functions as the standard alone gives it, without any repair."""
        function = PORTABLE[name]
        return lambda *args: function(self.xp, *args)

    def or_portable(self, repairs: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
        """Return repairs that may give None, with the portable definition taking those calls."""

        def either(repair: Callable[..., Any], portable: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: portable(*args) if (result := repair(*args)) is None else result

        return {name: either(repair, self.portable(name)) for name, repair in repairs.items()}

    def repairs(self) -> dict[str, Any]:
        """Return the functions that our namespace has in place of the library's, or of `primitives`."""
        return {"permute_dims": self._permute_dims, "sum": self._sum}

    def function(self, name: str) -> Any:
        """Return a function of the namespace by a name such as ``"linalg.solve"``."""
        return getattr(self.xp, name) if "." not in name else operator.attrgetter(name)(self.xp)

    def _permute_dims(self, x: Any, /, axes: Shape) -> Any:
        # The standard has negative axes here only since 2025.12.
        return self.source.permute_dims(x, tuple([one_axis(axis, x.shape) for axis in axes]))

    def _with_item(self, x: Any, key: Any, value: Any, /) -> Any:
        result = self.snapshot(self.finish(x))
        result[key] = value
        return result

    def _iota(self, like: Any, size: int, /) -> Any:
        """Return the indices of an axis, beside ``like``."""
        dtype = self.dtypes[self.default_dtype("i", like)]
        return self.source.arange(size, dtype=dtype, device=self.device(like))

    def _grid(self, like: Any, shape: Shape, dtype: Any, chunks: Any, /) -> list[Any]:
        """Return the indices of each axis of a new array, which on a lazy backend has these chunks."""
        if chunks is not None:
            raise TypeError(f"chunks is for Dask arrays, not {self.name}'s")
        return [self.source.arange(size, dtype=dtype, device=self.device(like)) for size in shape]

    def _widened(self, x: Any, /) -> Any:
        """Return float32 as float64 where the device is sure to have it, and anything else as it is."""
        wide = x.dtype == self.dtypes["float32"] and self.has_float64(x)
        return self.xp.astype(x, self.dtypes["float64"]) if wide else x

    def _checked(self, x: Any, valid: Any, message: str, /) -> Any:
        """Return ``x``, but raise a ``ValueError`` if ``valid`` can be read and is not all true."""
        if self.readable(valid) and not bool(self.xp.all(valid)):
            raise ValueError(message)
        return x

    def check_indices(self, indices: Any, size: int, negative: bool = True, /) -> Any:
        """Return indices counted from the front, in the default dtype, or raise if one is out of range."""
        xp, low = self.source, -1
        if 0 not in indices.shape and self.readable(indices):
            low, high = self.index_range(indices)
            indexing.check_range(low, high, size, negative)
        indices = xp.astype(indices, self.dtypes[self.default_dtype("i", indices)], copy=False)
        return xp.where(indices < 0, indices + size, indices) if low < 0 and negative else indices

    def index_range(self, indices: Any) -> tuple[int, int]:
        """Return the least and the greatest of some integers."""
        return int(self.xp.min(indices)), int(self.xp.max(indices))

    def scatter(self, start: Any, values: Any, indices: Any, size: int, axis: int, reduce: str) -> Any:
        """Combine slices into a copy of ``start``, or into the identity. None means "sort them instead"."""
        return None

    def sorting_namespace(self) -> Any:
        """Return a namespace that can sort and search a vector of indices."""
        return self.xp

    def fori_loop(self, start: int, stop: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        """Apply ``body(index, carry)`` for each index."""
        for index in range(start, stop):
            carry = body(index, carry)
        return carry

    def scan(self, body: ScanBody, carry: Any, arrays: Sequence[Any], backwards: bool) -> Any:
        """Run ``body`` for each slice along the arrays' first axis, and stack the results."""
        order, results = -1 if backwards else 1, []
        for now in list(zip(*map(self.xp.unstack, arrays), strict=True))[::order]:
            carry, result = body(carry, now)
            results.append(result)
        return self.xp.stack(results[::order])

    def readable(self, x: Any) -> bool:
        """Whether the values of ``x`` can be read now."""
        return not self.lazy

    def has_float64(self, x: Any) -> bool:
        """Whether the device of ``x`` is sure to have float64."""
        return False

    def _sum(self, x: Any, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Any:
        # The standard says nothing of accuracy, and a serial float32 sum is 1% off after a million terms.
        axes = some_axes(axis, x.shape)
        inexact = self.xp.isdtype(x.dtype, ("real floating", "complex floating"))
        if not inexact or None in x.shape or math.prod([x.shape[each] for each in axes]) <= BLOCK:
            return self.source.sum(x, axis=axis, dtype=dtype, keepdims=keepdims)
        total = blocked_sum(self.xp, self.source.sum, x, axes, dtype)
        return total if keepdims else self.xp.squeeze(total, axis=axes)

    #: Calls a function as ops are run: without floating-point warnings, which kernels lack, or autocast.
    without_warnings = staticmethod(without_warnings)

    def dtype_name(self, dtype: Any) -> str:
        """Return the name of a dtype that ops support."""
        name = self.names.get(dtype)
        if name is None:
            raise TypeError(f"dtype {dtype} is not supported; cast to one of {', '.join(self.dtypes)}")
        return name

    def named(self, dtype: Any) -> str:
        """Return the name of a dtype that a user gave, which may also be a name or NumPy's."""
        if not isinstance(dtype, (type, str)) and dtype in self.names:
            return self.names[dtype]
        name = np.dtype(dtype).name if isinstance(dtype, (type, np.dtype)) else dtype
        if isinstance(name, str) and name in self.dtypes:
            return name
        raise TypeError(f"dtype must be one of {self.name}'s {', '.join(self.dtypes)}, got {dtype!r}")

    def default_dtype(self, kind: str, like: Any) -> str:
        """Return the default integer (``"i"``) or floating (``"f"``) dtype on the device of ``like``."""
        defaults = self.xp.__array_namespace_info__().default_dtypes(device=self.device(like))
        return self.names[defaults["integral" if kind == "i" else "real floating"]]

    def arithmetic_dtype(self, name: str) -> str:
        """Return the dtype in which to compute a result of dtype ``name``."""
        return "float32" if name in HALVES else "int32" if name == "bool" else name

    def size(self, x: Any) -> float:
        """Return the number of elements of ``x``, or 0 if it is not known."""
        size: float = x.size or 0
        return size

    def device(self, x: Any) -> Any:
        """Return the device to make arrays on, so that they can stand beside ``x``."""
        return x.device

    def adopt(self, x: Any) -> Any:
        """Return an operand in the form that ops work on, or raise if it would lose its meaning."""
        return x

    def check(self, arrays: Sequence[Any]) -> None:
        """Raise unless the arrays can be used together. This runs on every call of an op."""
        first = self.device(arrays[0])
        for x in arrays[1:]:
            if self.device(x) != first:
                raise TypeError(
                    f"operands are on different devices, {first} and {self.device(x)}; "
                    "move one with pt.convert(x, like=other)"
                )

    def selecting(self, x: Any) -> AbstractContextManager[Any] | None:
        """Return the context in which to work on ``x``, if the library works on another device by default."""
        return None

    def asarray(self, value: Any, dtype: str, like: Any) -> Any:
        """Make an array beside ``like`` from a Python scalar or a nested list."""
        return self.xp.asarray(value, dtype=self.dtypes[dtype], device=self.device(like))

    def to_host(self, x: Any) -> Any:
        """Return a NumPy array with the values of ``x``, on the same memory if it can be."""
        return np.from_dlpack(x, device="cpu")

    def receive(self, x: Any, source: "Backend", like: Any) -> Any:
        """Return an array of ``source`` as one of this library, on the device of ``like``."""
        return self.xp.asarray(x if source is self else source.to_host(x), device=self.device(like))

    def receive_bits(self, bits: Any, dtype: str, like: Any) -> Any:
        """Return NumPy integers that hold the bits of a small float, as an array of that dtype."""
        if dtype not in self.dtypes:
            raise TypeError(f"{self.name} has no {dtype}")
        singles = np.empty(bits.shape, np.float32)  # The standard has no way to reinterpret bits.
        cast_into(singles.reshape(-1), bits.reshape(-1), dtype)
        return self.astype(self.xp.asarray(singles, device=self.device(like)), dtype)

    def together(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Return a call's operands with chunks of one library, if they are lazy."""
        return operands

    def guarded(self, x: Any) -> Any:
        """Return a lazy operand whose tasks check each chunk, as `adopt` checks an array."""
        return x

    def bounded(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Return lazy arrays, which other code may have made, in a form that holds no large array."""
        return arrays

    @staticmethod
    def without_computing(name: str, function: Callable[[], Any], arrays: Sequence[Any]) -> Any:
        """Call a function, which is an error if it computes a large one of some lazy arrays."""
        return function()

    @staticmethod
    def implements(function: Callable[..., Any]) -> bool:
        """Whether the library has its own form of a function, which may be NumPy's."""
        return True

    def in_one_pass(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Return a call's operands, such that no large lazy one is held while the call waits for another."""
        return operands

    def compute(self, arrays: Sequence[Any]) -> list[Any]:
        """Return the values of some lazy arrays."""
        raise NotImplementedError

    def persisted(self, arrays: Sequence[Any]) -> list[Any]:
        """Return some values, with the lazy arrays among them computed and kept, but still lazy."""
        return list(arrays)

    def astype(self, x: Any, dtype: str) -> Any:
        """Cast ``x``, which may be returned as it is."""
        return self.xp.astype(x, self.dtypes[dtype], copy=False)

    def finish(self, result: Any) -> Any:
        """Return an op's result as an array, if the library made it a scalar."""
        return result

    def check_out(self, out: Any) -> None:
        """Raise if ``out`` cannot be written."""
        if not self.writable:
            raise TypeError(f"out cannot be used with {self.name} arrays; use the returned array instead")

    def write(self, out: Any, value: Any) -> None:
        """Copy ``value``, which does not overlap it, into ``out``."""
        out[...] = value

    def written(self, x: Any) -> None:
        """Tell the library that a kernel has changed ``x``."""

    def compiling(self) -> bool:
        """Whether the library's own compiler is reading this call, so that no cache may be touched."""
        return False

    def executor(self, arrays: Sequence[Any]) -> Executor:
        """Say who can run a graph over these arrays."""
        return None

    def snapshot(self, x: Any) -> Any:
        """Return an array that later writes to ``x`` do not change."""
        return self.xp.asarray(x, copy=True)

    def is_view(self, x: Any) -> bool:
        """Whether ``x`` may share its memory with another array."""
        return self.writable

    def memory(self, x: Any) -> tuple[int, Shape] | None:
        """Return the address of the first element of ``x`` and its strides in bytes, if they can be known."""
        return None

    def layout_key(self, x: Any) -> Any:
        """Return all that a recording assumes of an argument."""
        return None

    def exact_errors(self) -> bool:
        """Whether the user has asked for floating-point errors, which kernels do not raise."""
        return False

    def autocasting(self) -> bool:
        """Whether the library is choosing the dtypes of products by itself."""
        return False


class MemoryBackend(Backend):
    """A library whose arrays the CPU's kernels can read and write in place."""

    def strides(self, x: Any) -> Shape:
        """Return the strides of ``x`` in bytes."""
        raise NotImplementedError

    def address(self, x: Any) -> int:
        """Return the address of the first element of ``x``."""
        raise NotImplementedError

    def memory(self, x: Any) -> tuple[int, Shape] | None:
        return self.address(x), self.strides(x)

    def empty(self, shape: Shape, dtype: str, strides: Shape) -> Any:
        """Allocate an array with dense, positive strides, given in bytes.

        The caller must write every element, as a large one may hold an earlier result.
        """
        raise NotImplementedError

    def layout_key(self, x: Any) -> Any:
        found = self.memory(x)
        return tuple(x.shape), found and found[1], x.dtype, self.executor([x])

    def at(self, address: int, shape: Shape, strides: Shape, dtype: str, owner: Any = None) -> Any:
        """Return an array over the memory at an address. It keeps alive the ``owner``, if one is given."""
        raise NotImplementedError

    def product(self, a: Any, b: Any, shape: Shape) -> Any:
        """Multiply stacks of matrices into a new array, whose shape is given."""
        return self.xp.matmul(a, b)


def check_distinct_elements(shape: Shape, strides: Shape) -> None:
    """Raise if ``out`` is a broadcast view, whose elements share memory."""
    if 0 in strides and 0 not in shape and any(n > 1 and not s for n, s in zip(shape, strides, strict=True)):
        raise ValueError(f"out is a broadcast view of shape {tuple(shape)}, so its elements share memory")
