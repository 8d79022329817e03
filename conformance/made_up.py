"""Array libraries for the harness's tests, such as ``made_up.inexact``: array-api-strict with one fault."""

import os
import sys
import types

import array_api_strict as strict

DEVICE = strict.Device("device1")
INFO = strict.__array_namespace_info__()
HOSTILE = "</pre><script>alert(1)</script> [/red] ]]> & \x1b[2J \x00 \ud800"


def library(name, **faults):
    xp = sys.modules[f"made_up.{name}"] = types.ModuleType(f"made_up.{name}")

    def convert(value, kind, change):
        if type(value) in (list, tuple):
            return type(value)(convert(each, kind, change) for each in value)
        return change(value) if isinstance(value, kind) else value

    def wrapped(function):
        def call(*args, **kwargs):
            args, values = convert((args, list(kwargs.values())), Array, lambda x: x.inner)
            return convert(function(*args, **dict(zip(kwargs, values, strict=True))), inner, Array)

        return call

    class Array:
        def __init__(self, inner):
            self.inner = inner

        def __array_namespace__(self, api_version=None):
            return xp

        def __dlpack__(self, **options):
            return self.inner.to_device(strict.Device("CPU_DEVICE")).__dlpack__(**options)

    inner = type(strict.ones(1))
    for key, member in vars(inner).items():
        if isinstance(member, property):
            setattr(Array, key, property(wrapped(member.fget)))
        elif key.startswith("__") and callable(member) and key not in (*vars(Array), "__new__"):
            setattr(Array, key, wrapped(member))
    names = {key: getattr(strict, key) for key in strict.__all__}
    names["asarray"] = lambda x, device=None, **options: strict.asarray(x, device=device or DEVICE, **options)
    for key, member in (names | faults).items():
        if member is not None:
            setattr(xp, key, wrapped(member) if isinstance(member, types.FunctionType) else member)
    dtypes = {key: x for key, x in INFO.dtypes().items() if hasattr(xp, key)}
    info = types.SimpleNamespace(dtypes=lambda kind: dtypes, default_dtypes=INFO.default_dtypes)
    if "__array_namespace_info__" not in faults:
        xp.__array_namespace_info__ = lambda: info
    xp.__version__ = "1.0 <b>"


def where_in_place(condition, a, b):
    b[...] = strict.where(condition, a, b)
    return b


def of_equal_shapes(x, indices, axis):
    assert all(x.shape[each] == indices.shape[each] for each in range(x.ndim) if each != axis % x.ndim)
    return strict.take_along_axis(x, indices, axis=axis)


def from_lists(x, /, device=None, **options):
    if not isinstance(x, (list, tuple, bool, int, float, complex, type(strict.ones(1)))):
        raise TypeError(f"asarray takes no {type(x).__name__}")
    return strict.asarray(x, device=device or DEVICE, **options)


def in_float32_only(function):
    def call(x):
        if x.dtype != strict.float32:
            raise NotImplementedError(f"an array of shape {x.shape} is not float32")
        return function(x)

    return call


def raise_hostile(x):
    raise RuntimeError(HOSTILE)


library("sound")
library("minimal", linalg=None, fft=None, nonzero=None, complex128=None, take_along_axis=of_equal_shapes)
library("inexact", exp=lambda x: strict.exp(x) * 1.0001)
library("widening", exp=lambda x: strict.exp(strict.astype(x, strict.float64)))
library("mutating", where=where_in_place)
library("forgetful", searchsorted=lambda x, y, side: strict.clip(strict.searchsorted(x, y) + 1, max=x.size))
library("misplacing", moveaxis=lambda *args: strict.moveaxis(*args).to_device(strict.Device("CPU_DEVICE")))
library("inexact64", exp=lambda x: strict.exp(x) * (1.0001 if x.dtype == strict.float64 else 1))
library("single", exp=in_float32_only(strict.exp))
library("single_and_inexact", exp=in_float32_only(lambda x: strict.exp(x) * 1.0001))
library("uninspectable", asarray=from_lists, __array_namespace_info__=None)
library("half_inspectable", __array_namespace_info__=lambda: types.SimpleNamespace(capabilities=dict))
library("unmakeable", asarray=lambda x: 1 / 0)
library("untyped", float64=None)
library("unreadable", asarray=lambda x, **options: strict.asarray(x, **options) * 2)
library("lacking", exp=None)
library("keywordless", sum=lambda x: strict.sum(x))
library("hostile", exp=raise_hostile)
library("crashing", exp=lambda x: os._exit(7))
