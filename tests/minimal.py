"""An array library that gives the least that the 2024.12 standard allows.

It wraps array-api-strict, and takes more away. Dtypes and devices have only ``==``, and are new objects each
time. Arrays cannot be written, hashed, measured with ``len`` or exported. No shape may depend on values.
There are no extensions. The namespace, ``xp``, is not a module.
"""

import operator

import array_api_strict as strict
import numpy as np

_LEFT_OUT = "broadcast_shapes fft from_dlpack isin linalg nonzero".split()
_LEFT_OUT += [f"unique_{each}" for each in ("all", "counts", "inverse", "values")]
_DTYPE, _ARRAY = type(strict.bool), type(strict.asarray(0))


class _Opaque:
    __slots__ = ("_inner",)
    __hash__ = None

    def __init__(self, inner):
        self._inner = inner

    def __eq__(self, other):
        return type(other) is type(self) and self._inner == other._inner

    def __repr__(self):
        return f"minimal({self._inner!r})"


class Dtype(_Opaque):
    __slots__ = ()

    def __str__(self):
        return "a dtype"  # The standard promises no name.


class Device(_Opaque):
    __slots__ = ()


def _inward(value):
    if isinstance(value, _Opaque):
        return value._inner
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_inward, value))
    if type(value) not in (bool, int, float, complex, str, slice, type(None), type(...)):
        raise TypeError(f"the standard has no place for a {type(value).__name__} here")
    return value


def _outward(value):
    if kind := {_ARRAY: Array, _DTYPE: Dtype, strict.Device: Device}.get(type(value)):
        return kind(value)
    if isinstance(value, dict):
        return {name: _outward(each) for name, each in value.items()}
    return type(value)(map(_outward, value)) if type(value) in (list, tuple) else value


def _wrapped(function):
    def call(*args, **kwargs):
        return _outward(function(*_inward(args), **{name: _inward(x) for name, x in kwargs.items()}))

    return call


class Array(_Opaque):
    __slots__ = ()
    __array_ufunc__ = None

    def __array_namespace__(self, /, *, api_version=None):
        return xp

    def __dlpack__(self, /, **options):
        raise BufferError("this library cannot export its arrays")

    def __array__(self, *args, **options):
        raise TypeError("this library cannot export its arrays")  # or NumPy would make an array of one object

    def __getitem__(self, key):
        items = key if isinstance(key, tuple) else (key,)
        if any(isinstance(item, Array) and item.dtype == xp.bool for item in items):
            raise IndexError("this library has no boolean indexing")
        return Array(self._inner[_inward(key)])


for _name in "T device dtype mT ndim shape size".split():
    setattr(Array, _name, property(_wrapped(operator.attrgetter(_name))))
for _name in "abs bool complex eq float ge gt index int invert le lt ne neg pos".split():
    setattr(Array, f"__{_name}__", _wrapped(getattr(_ARRAY, f"__{_name}__")))
for _name in "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor".split():
    for _side in ("", "r"):
        setattr(Array, f"__{_side}{_name}__", _wrapped(getattr(_ARRAY, f"__{_side}{_name}__")))
Array.to_device = _wrapped(_ARRAY.to_device)


def _asarray(x, /, **options):
    if not isinstance(x, (Array, list, tuple, int, float, complex)) or isinstance(x, np.generic):
        x = Array(strict.asarray(np.array(memoryview(x))))
    return _wrapped(strict.asarray)(x, **options)


def _repeat(x, repeats, /, *, axis=None):
    if not isinstance(repeats, int):
        raise TypeError("this library has no shapes that depend on values")
    return _wrapped(strict.repeat)(x, repeats, axis=axis)


def _expand_dims(x, /, *, axis=0):
    return _wrapped(strict.expand_dims)(x, axis=operator.index(axis))


def _permute_dims(x, /, axes):
    if min(axes, default=0) < 0:
        raise ValueError("permute_dims takes no negative axes before 2025.12")
    return _wrapped(strict.permute_dims)(x, axes)


class _Info:
    def capabilities(self):
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": None}

    def __getattr__(self, name):
        return _wrapped(getattr(strict.__array_namespace_info__(), name))


class _Namespace:
    __slots__ = ()
    __array_api_version__ = "2024.12"
    __array_namespace_info__ = _Info

    def __getattr__(self, name):
        if name in _LEFT_OUT or name.startswith("_") or "strict" in name.lower() or name == "Device":
            raise AttributeError(f"this library has no {name}")
        value = getattr(strict, name)
        return globals().get(f"_{name}") or (_wrapped(value) if callable(value) else _outward(value))


xp = _Namespace()
