"""The array face of a traced value: attributes, operators, and the hooks that hosts call."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .namespace import namespace_for, perform
from .rules import RULES, getitem
from .trace import NotRecordable, Trace, Traced, innermost


def native_call(trace: Trace, name: str, host: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Take a call of one of the host's own functions or methods."""
    standard = trace.backend.standard_call(name, args, kwargs) if args and trace.records(args) else None
    if standard is not None and standard[0] in RULES:
        name, standard_args, options = standard
        try:
            return RULES[name](trace, getattr(trace.backend.xp, name), *standard_args, **options)
        except (NotRecordable, TypeError, ValueError, IndexError, OverflowError):
            pass
    return trace.on_backend(host, args, kwargs, pure=False)


class Tracer(Traced):
    """A stand-in for an array, which hands whatever is done with it to its trace."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return namespace_for(self.trace.backend)

    @property
    def dtype(self) -> Any:
        return self.trace.backend.dtypes[self.dtype_name]

    @property
    def device(self) -> Any:
        return self.trace.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return self.__getattr__("size") if callable(self.trace.array_type.size) else math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.__array_namespace__().permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Any:
        return self.__array_namespace__().matrix_transpose(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return perform(self.trace, getitem, operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.trace.on_backend(operator.setitem, (self, key, value), {}, pure=False)

    def __bool__(self) -> bool:
        if self.trace.backend.lazy:  # array-api-compat's is_lazy_array probes with bool()
            raise TypeError(
                "the truth of a traced lazy array is not known; use xp.where, or compute it first"
            )
        return bool(self.trace.on_backend(bool, (self,), {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Traced.__slots__:
            raise AttributeError(name)
        if not callable(getattr(self.trace.array_type, name)):
            return self.trace.on_backend(operator.attrgetter(name), (self,), {}, pure=False)

        def host(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(x, name)(*args, **kwargs)

        host.__name__ = name
        return lambda *args, **kwargs: native_call(self.trace, name, host, (self, *args), kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.trace.export(self, lambda x: np.array(x, dtype=dtype, copy=copy))

    def __dlpack__(self, /, **options: Any) -> Any:
        return self.trace.export(self, lambda x: x.__dlpack__(**options))

    def __dlpack_device__(self) -> Any:
        return self.trace.on_backend(operator.methodcaller("__dlpack_device__"), (self,), {})

    def to_dask_array(self) -> Any:
        """Give Dask the value. Without this hook it would take a tracer for a scalar."""
        import dask.array as da

        return self.trace.export(self, da.asarray)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and getattr(np, ufunc.__name__, None) is ufunc:
            return self.__array_function__(ufunc, (), args, kwargs)
        return self.trace.on_backend(getattr(ufunc, method), args, kwargs, pure=False)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        top_level = vars(np).get(function.__name__) is function
        if top_level and self.trace.backend.name in ("numpy", "dask"):
            return native_call(self.trace, function.__name__, function, args, kwargs)
        return self.trace.on_backend(function, args, kwargs, pure=False)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trace = innermost(args) or innermost(list(kwargs.values()))
        if trace is None:
            return NotImplemented
        if trace.backend.name == "torch":
            return native_call(trace, getattr(function, "__name__", ""), function, args, kwargs)
        return trace.on_backend(function, args, kwargs, pure=False)


def _add_operator(dunder: str, name: str) -> None:
    host, rule = getattr(operator, f"__{dunder}__"), RULES[name]

    def forward(self: Tracer, *other: Any) -> Any:
        return perform(self.trace, rule, host, (self, *other), {})

    def reflected(self: Tracer, other: Any) -> Any:
        return perform(self.trace, rule, host, (other, self), {})

    def augmented(self: Tracer, other: Any) -> Any:
        return self.trace.update(self, forward, getattr(operator, f"__i{dunder}__"), other)

    setattr(Tracer, f"__{dunder}__", forward)
    if hasattr(operator, f"__i{dunder}__"):
        setattr(Tracer, f"__r{dunder}__", reflected)
        setattr(Tracer, f"__i{dunder}__", augmented)


def _add_conversion(dunder: str, host: Callable[..., Any]) -> None:
    setattr(Tracer, f"__{dunder}__", lambda self, *args: self.trace.on_backend(host, (self, *args), {}))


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
for _host in (float, int, complex, operator.index, operator.contains, divmod, format, repr, round, str):
    _add_conversion(_host.__name__, _host)
