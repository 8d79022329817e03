"""A stand-in for CuPy 14 that computes with NumPy, and keeps the habits of CuPy that matter to us.

It refuses NumPy operands and silent conversion to NumPy. It has two devices, and works on the current one.
Its ``remainder`` is inexact, its ``sum`` adds serially, and its ``erf`` widens float16. It counts each call
that would wait for the device.
"""

import functools
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.special
from numpy.lib.mixins import NDArrayOperatorsMixin

state = SimpleNamespace(devices=[0], waits=0)


class Device:
    def __init__(self, device=None):
        self.id = state.devices[-1] if device is None else getattr(device, "id", device)

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        state.devices.append(self.id)
        return self

    def __exit__(self, *error):
        state.devices.pop()


def _inward(value, from_host=False):
    if isinstance(value, ndarray):
        if value.device != Device() and not from_host:
            raise ValueError("The device where the array resides is different from the current device")
        return value.values
    if isinstance(value, np.ndarray) and not from_host:
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_inward(each, from_host) for each in value)
    return value


def _outward(value):
    if isinstance(value, (np.ndarray, np.generic)):
        return ndarray(np.asarray(value))
    if isinstance(value, (list, tuple)):
        return getattr(type(value), "_make", type(value))(map(_outward, value))
    return value


def _wrapped(function, from_host=False):
    @functools.wraps(function)
    def call(*args, **kwargs):
        state.waits += getattr(function, "__name__", "") in ("nonzero", "unique", "flatnonzero")
        options = {name: _inward(x, from_host) for name, x in kwargs.items() if name != "like"}
        with np.errstate(all="ignore"):
            return _outward(function(*_inward(args, from_host), **options))

    return call


class ndarray(NDArrayOperatorsMixin):
    __module__, __array_priority__, __hash__ = "cupy", 100, None

    def __init__(self, values):
        self.values, self.device = values, Device()

    @property
    def data(self):
        return SimpleNamespace(ptr=self.values.ctypes.data)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if any(hasattr(x, "__array_ufunc__") and not isinstance(x, (ndarray, np.ndarray)) for x in args):
            return NotImplemented
        function = _INEXACT.get(ufunc.__name__, ufunc) if method == "__call__" else getattr(ufunc, method)
        result = _wrapped(function)(*args, **kwargs)
        return kwargs["out"][0] if "out" in kwargs else result

    def __array_function__(self, function, types, args, kwargs):
        module = cupy if function.__module__ == "numpy" else getattr(cupy, function.__module__[6:], cupy)
        ours = all(issubclass(each, (ndarray, np.ndarray)) for each in types)
        return getattr(module, function.__name__)(*args, **kwargs) if ours else NotImplemented

    def __getitem__(self, key):
        return _outward(self.values[self._key(key)])

    def __setitem__(self, key, value):
        self.values[self._key(key)] = _inward(value)

    def _key(self, key):
        key = _inward(key, from_host=True)
        state.waits += any(
            getattr(x, "dtype", None) == "bool" for x in (key if type(key) is tuple else [key])
        )
        return key

    def __len__(self):
        return len(self.values)

    def __reduce__(self):
        return ndarray, (self.values,)

    def get(self):
        state.waits += 1
        return self.values.copy()


for _name in "dtype flags itemsize nbytes ndim shape size strides".split():
    setattr(ndarray, _name, property(lambda self, name=_name: getattr(self.values, name)))
for _name in "T base imag mT real".split():
    setattr(ndarray, _name, property(_wrapped(lambda x, name=_name: getattr(x, name))))
for _name in "all any astype conj copy max min ravel reshape squeeze sum transpose view".split():
    setattr(ndarray, _name, _wrapped(getattr(np.ndarray, _name)))
for _name in ("__bool__", "__complex__", "__float__", "__index__", "__int__", "item", "tolist"):
    setattr(ndarray, _name, lambda self, name=_name: getattr(self.get(), name)())


def _serial_sum(x, axis=None, dtype=None, keepdims=False):
    if x.dtype != np.float32 or axis not in (None, 0, (0,)) or x.ndim != 1 or not x.size:
        return np.sum(x, axis, dtype, keepdims=keepdims)
    return np.cumsum(x, dtype=dtype)[-1:].reshape((1,) * keepdims)


def _remainder(a, b, **options):
    return a - np.floor(a / b) * b if np.result_type(a, b).kind == "f" else np.remainder(a, b, **options)


_INEXACT = {"remainder": _remainder, "sum": _serial_sum}


def _module(name, source=None, **members):
    module = ModuleType(name)
    for key in getattr(source, "__all__", ()):
        value = getattr(source, key)
        if not isinstance(value, ModuleType):
            plain = not callable(value) or isinstance(value, type)
            setattr(module, key, value if plain else _wrapped(_INEXACT.get(key, value)))
    vars(module).update(members)
    module.__all__ = [key for key in vars(module) if not key.startswith("_")]
    return module


def _asarray(x, *args, **options):
    alike = (
        isinstance(x, ndarray)
        and x.device == Device()
        and not args
        and options.get("dtype") in (None, x.dtype)
    )
    return x if alike else _wrapped(np.array, from_host=True)(x, *args, **options)


def _erf(function):
    return _wrapped(lambda x: function(x.astype(float) if x.dtype == np.float16 else x))


_special = _module("cupyx.scipy.special", erf=_erf(scipy.special.erf), erfc=_erf(scipy.special.erfc))
_runtime = SimpleNamespace(is_hip=False, getDevice=lambda: state.devices[-1])
_device = _module("cupy.cuda.device", Device=Device)
cupy = _module(
    "cupy",
    np,
    ndarray=ndarray,
    array=_wrapped(np.array, from_host=True),
    asarray=_asarray,
    asnumpy=ndarray.get,
    cuda=_module("cupy.cuda", Device=Device, device=_device, runtime=_runtime, is_available=lambda: True),
    fft=_module("cupy.fft", np.fft),
    linalg=_module("cupy.linalg", np.linalg),
    lib=SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_wrapped(np.lib.stride_tricks.as_strided))),
)
for _name in ("add", "maximum", "minimum", "multiply"):
    getattr(cupy, _name).at = _wrapped(getattr(np, _name).at)

#: What to put in ``sys.modules``.
MODULES = {
    each.__name__: each
    for each in (
        cupy,
        cupy.cuda,
        cupy.fft,
        cupy.linalg,
        _device,
        _module("cupyx"),
        _module("cupyx.scipy", special=_special),
        _special,
    )
}
