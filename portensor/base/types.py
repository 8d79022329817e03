"""Static types for arrays and namespaces.

The op decorator also reads these names in an op's signature, to tell what each parameter is.
"""

from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar


class SupportsArrayAPI(Protocol):
    """What the arrays of every backend have in common."""

    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, key: Any, /) -> Self: ...
    def __add__(self, other: Any, /) -> Self: ...
    def __sub__(self, other: Any, /) -> Self: ...
    def __mul__(self, other: Any, /) -> Self: ...
    def __truediv__(self, other: Any, /) -> Self: ...
    def __lt__(self, other: Any, /) -> Any: ...


#: The array type that goes into an op comes out of it.
Array = TypeVar("Array", bound=SupportsArrayAPI)
#: An array, or a nested list or scalar that stands beside one. The op's body sees an array.
Operand: TypeAlias = Any
#: A boolean operand. It takes no part in promotion.
Mask: TypeAlias = Any
#: An integer operand, which takes no part in promotion either.
Index: TypeAlias = Any
#: A numeric operand that keeps its own dtype and takes no part in promotion. Python's floats become the
#: widest.
Unpromoted: TypeAlias = Any
#: A Python scalar that multiplies an operand. Its kind (integer, real, complex) takes part in promotion.
Weight: TypeAlias = complex

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | tuple[int, ...] | None


def name_of(namespace: Any) -> str:
    """Return the name of a namespace, which need not be a module."""
    return str(getattr(namespace, "__name__", type(namespace).__module__))


class Namespace(Generic[Array]):
    """An array API namespace: everything in ``source``, but for the functions in ``repairs``."""

    #: The backend that it belongs to.
    _backend: Any
    # Declared so that type checkers follow the array type through the commonest calls.
    astype: Callable[..., Array]
    betaln: Callable[..., Array]
    chunk_like: Callable[..., Array]
    concat: Callable[..., Array]
    contract: Callable[..., Array]
    cumulative_extreme: Callable[..., Array]
    digamma: Callable[..., Array]
    digamma_derivative: Callable[..., Array]
    distances: Callable[..., Array]
    erf: Callable[..., Array]
    erfc: Callable[..., Array]
    erfinv: Callable[..., Array]
    exp: Callable[..., Array]
    gamma: Callable[..., Array]
    gammaln: Callable[..., Array]
    gather: Callable[..., Array]
    i0_derivative: Callable[..., Array]
    log: Callable[..., Array]
    log_ndtr: Callable[..., Array]
    logit: Callable[..., Array]
    matmul: Callable[..., Array]
    max: Callable[..., Array]
    maximum: Callable[..., Array]
    min: Callable[..., Array]
    minimum: Callable[..., Array]
    ndtr: Callable[..., Array]
    ndtri: Callable[..., Array]
    permute_dims: Callable[..., Array]
    reciprocal: Callable[..., Array]
    reshape: Callable[..., Array]
    shortcut: Callable[..., Array]
    sqrt: Callable[..., Array]
    squeeze: Callable[..., Array]
    stop_gradient: Callable[..., Array]
    sum: Callable[..., Array]
    where: Callable[..., Array]
    windows: Callable[..., Array]

    def __init__(self, source: Any, repairs: dict[str, Any]) -> None:
        self._source = source
        # Copied, because a miss that reaches __getattr__ costs as much as a small array operation.
        members = getattr(source, "__dict__", {})
        vars(self).update({name: value for name, value in members.items() if not name.startswith("_")})
        # array-api-compat's is_numpy_namespace and its kin go by this name.
        self.__name__: str = name_of(source)
        vars(self).update(repairs)

    def __getattr__(self, name: str) -> Any:
        if name == "_source":
            raise AttributeError(name)
        return getattr(self._source, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._source), *vars(self)})

    def __repr__(self) -> str:
        return f"<portensor namespace over {self.__name__}>"
