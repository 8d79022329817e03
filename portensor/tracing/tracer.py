"""The array face of a traced value: attributes, operators, and the hooks that hosts call."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backends.containers import Container
from ..backends.spelling import numpy_call
from .namespace import namespace_for
from .trace import Traced, dispatch, innermost

_NUMPY_LIKE = ("numpy", "dask", "cupy")


class _Size(int):
    """The standard's ``size``, which can also be called as torch's method of that name."""

    method: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)


def _native(name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = innermost((*args, *kwargs.values()))
    return NotImplemented if trace is None else trace.native(name, host, args, kwargs)


class Tracer(Traced):
    """A stand-in for an array, which hands whatever is done with it to its trace."""

    __slots__ = ()

    def __hash__(self) -> int:
        scalar = not self.shape and self.backend.scalar_results and self.immutable
        return int(self.owner.convert(hash, self)) if scalar else object.__hash__(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return namespace_for(self.owner.backend)

    @property
    def dtype(self) -> Any:
        return self.owner.backend.dtypes[self.dtype_name]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        if not callable(self.array_type.size):
            return math.prod(self.shape)
        size = _Size(math.prod(self.shape))
        size.method = lambda dim=None: self.shape if dim is None else self.shape[dim]
        return size

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        return self.__array_namespace__().astype(self, self.dtype, copy=False, device=device)

    @property
    def T(self) -> Any:
        return self.__array_namespace__().permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Any:
        return self.__array_namespace__().matrix_transpose(self)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(
                "len() of a 0-d array; to join traced values, use the stack of pt.array_namespace(x)"
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return dispatch("getitem", self.backend.xp.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        (innermost((self, key, value)) or self.owner).set_item(self, key, value)

    def __bool__(self) -> bool:
        if self.backend.lazy:  # array-api-compat's is_lazy_array probes with bool()
            raise TypeError(
                "the truth of a traced lazy array is not known; use xp.where, or compute it first"
            )
        return bool(self.owner.convert(bool, self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or hasattr(type(self), name):
            raise AttributeError(name)
        if not callable(getattr(self.array_type, name)):
            return self.owner.native(f".{name}", operator.attrgetter(name), (self,), {})

        def host(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(x, name)(*args, **kwargs)

        host.__name__ = name
        return lambda *args, **kwargs: _native(f".{name}", host, (self, *args), kwargs)

    def __copy__(self, memo: Any = None) -> Any:
        return self.__array_namespace__().astype(self, self.dtype)

    __deepcopy__ = __copy__

    def exported(self, convert: Callable[[Any], Any]) -> Any:
        return self.owner.export(self, convert)

    def __reduce__(self) -> Any:
        return self.owner.capture(self, lambda x: (operator.getitem, ([x], 0)))

    def __dask_tokenize__(self) -> Any:
        """Without this hook, Dask would put a tracer in its graph as it is."""
        from dask.base import tokenize

        return self.owner.capture(self, tokenize)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.owner.export(self, lambda x: np.array(x, dtype=dtype, copy=copy))

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device, "copy": copy}
        given = {name: value for name, value in options.items() if value is not None}
        return self.owner.export(self, lambda x: x.__dlpack__(**given))

    def __dlpack_device__(self) -> Any:
        return self.owner.convert(operator.methodcaller("__dlpack_device__"), self)

    def to_dask_array(self) -> Any:
        """Give Dask the value. Without this hook it would take a tracer for a scalar."""
        import dask.array as da

        return self.owner.export(self, da.asarray)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if method == "__call__" and ufunc is vars(np).get(name, np):
            foreign = self.backend.name not in _NUMPY_LIKE and isinstance(args[0], np.generic) and not kwargs
            if foreign and (standard := numpy_call(name, args, {})):  # np.sqrt(2) * tensor
                return dispatch(standard[0], self.backend.function(standard[0]), (args[0].item(), self), {})
            return self.__array_function__(ufunc, (), args, kwargs)
        name = name if method == "__call__" else f"{name}.{method}"
        return _native(f"ufunc {name}", getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{getattr(function, '__module__', 'numpy')}.{function.__name__}"
        own = self.owner.backend.name in _NUMPY_LIKE
        return _native(name.removeprefix("numpy.") if own else name, function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trace, name = innermost((*args, *kwargs.values())), getattr(function, "__name__", "")
        own = trace is not None and trace.backend.name == "torch"
        return _native(name if own else f"torch.{name}", function, args, kwargs)


def _add_operator(dunder: str, name: str) -> None:
    host = getattr(operator, f"__{dunder}__")

    def forward(self: Tracer, *other: Any) -> Any:
        if name == "matmul" and isinstance(other[0], Container):
            return NotImplemented
        args = (self, *other)
        return (innermost(args) or self.owner).call(name, host, args, {})

    def reflected(self: Tracer, other: Any) -> Any:
        return dispatch(name, host, (other, self), {})

    def augmented(self: Tracer, other: Any) -> Any:
        trace = innermost((self, other)) or self.owner
        return trace.update(self, forward, getattr(operator, f"__i{dunder}__"), other)

    setattr(Tracer, f"__{dunder}__", forward)
    if hasattr(operator, f"__i{dunder}__"):
        setattr(Tracer, f"__r{dunder}__", reflected)
        setattr(Tracer, f"__i{dunder}__", augmented)


def _add_conversion(dunder: str, host: Callable[..., Any]) -> None:
    setattr(Tracer, f"__{dunder}__", lambda self, *args: self.owner.convert(host, self, *args))


for _dunder, _name in {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{
        "mod": "remainder",
        "pow": "pow",
        "matmul": "matmul",
        "neg": "negative",
        "pos": "positive",
        "abs": "abs",
    },
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_invert"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}.items():
    _add_operator(_dunder, _name)
for _host in (float, int, complex, operator.index, operator.contains, format, repr, round, str):
    _add_conversion(_host.__name__, _host)
