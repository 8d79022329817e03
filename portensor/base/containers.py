"""The base of the sparse and quantized containers."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

#: Each class of container, by the name that files know it by.
KINDS: dict[str, type["Container"]] = {}


class Container:
    """Several arrays that together stand for one. Transforms see through it, and ops hand it their calls.

    Its fields are the arguments of its constructor, by name, and cannot be changed.
    """

    kind: ClassVar[str]
    #: The fields that hold the arrays with gradients, those that hold the other arrays, and the rest.
    varying: ClassVar[tuple[str, ...]]
    fixed: ClassVar[tuple[str, ...]]
    settings: ClassVar[tuple[str, ...]]
    #: The settings whose default is the class's attribute. `fields` leaves them out while they have it.
    optional: ClassVar[tuple[str, ...]] = ()
    #: By an op's name, a function that takes all its arguments by keyword and runs in its place. The one
    #: under ``"@"`` takes the operator's two sides.
    hooks: ClassVar[dict[str, Callable[..., Any]]]
    #: The function that gives the array that it stands for.
    expander: ClassVar[str]

    shape: tuple[int, ...]
    #: Its arrays, its settings and the arrays' names, ready for a tree to be flattened on every call.
    parts: tuple[Any, ...]
    __array_ufunc__ = None  # so that NumPy's operators give way

    def __init_subclass__(cls) -> None:
        KINDS.setdefault(cls.kind, cls)

    @classmethod
    def unchecked(cls, **fields: Any) -> Self:
        """Make one from fields that are known to fit, or that only stand in for arrays."""
        made = object.__new__(cls)
        made._fill(**fields)
        return made

    def _fill(self, **fields: Any) -> None:
        for name, value in fields.items():  # torch 2.11 cannot compile an update of vars()
            object.__setattr__(self, name, value)
        object.__setattr__(self, "parts", (*self.taken_apart(), (*self.varying, *self.fixed)))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of the array that it stands for."""
        return getattr(self, self.varying[0]).dtype

    def refuse(self, name: str) -> NoReturn:
        """Raise the error for an argument that may not be such a container."""
        raise TypeError(
            f"{name} is a {type(self).__name__}, which is not supported here; "
            f"expand it with {self.expander}({name})"
        )

    def __matmul__(self, other: Any) -> Any:
        return self.hooks["@"](self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self.hooks["@"](other, self)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse("x")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot be changed; make a new one")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in self.fields().items())})"

    def fields(self) -> dict[str, Any]:
        """Return the arguments that would make it again."""
        usual = [name for name in self.optional if getattr(self, name) == getattr(type(self), name)]
        names = (*self.varying, *self.fixed, *self.settings)
        return {name: getattr(self, name) for name in names if name not in usual}

    def taken_apart(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Return the arrays and the settings."""
        arrays = [getattr(self, name) for name in (*self.varying, *self.fixed)]
        return arrays, tuple([getattr(self, name) for name in self.settings])

    @classmethod
    def put_together(cls, settings: tuple[Any, ...], arrays: Any) -> Self:
        """Undo `taken_apart`."""
        names = (*cls.varying, *cls.fixed, *cls.settings)
        return cls.unchecked(**dict(zip(names, (*arrays, *settings), strict=True)))


def refuse_containers(**arguments: Any) -> None:
    """Raise if one of some arguments is a container."""
    for name, x in arguments.items():
        if isinstance(x, Container):
            x.refuse(name)
