"""The backends under test, and how NumPy arrays get to them and back."""

import contextlib
import functools
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import array_api_compat
import numpy as np

from portensor.backends.gpu import KERNELS

from .installation import needs_extra

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
STANDARD = ("float32", "float64", *INTEGERS, "bool", "complex64", "complex128")


class Unavailable(Exception):
    """A backend cannot run on this machine."""


def _strided(x: Any, choose: random.Random, backwards: bool) -> Any:
    """Return an equal array with its axes in some order in memory, and perhaps gaps or backward steps."""
    order = choose.sample(range(x.ndim), x.ndim) if choose.random() < 0.5 else list(range(x.ndim))
    steps = [choose.choice([1, 1, 1, 2, -1] if backwards else [1, 1, 2]) for _ in order]
    room: Any = np.zeros([x.shape[axis] * abs(steps[axis]) for axis in order], x.dtype).transpose(
        np.argsort(order)
    )
    view = room[(*[slice(None, None, step) for step in steps], ...)]
    view[...] = x
    return view


class Target:
    """One backend on one device. This class is NumPy's."""

    name = "numpy"
    dtypes: tuple[str, ...] = (*STANDARD, "float16")
    default_float, default_integer = "float64", "int64"
    #: Whether it has an executor, so that fused and plain runs differ.
    fuses = True
    writable = True
    #: Whether values are read only after the call, so that a bad index is found then.
    lazy = False
    #: The share of the usual examples to run, for backends that compile each operation.
    pace = 1.0
    #: The slow checks, which a run that is not full gives to some of the ops only, each with its turn.
    in_turns: ClassVar[dict[str, int]] = {"jit": 4}
    #: Whether such a run makes each call plain, fused or inside ``fuse``, rather than all three.
    one_way = False
    #: Whether a failing example is worth making smaller.
    shrinks = True
    #: Whether it has a compiler or an autograd of its own, for `machinery` and `gradients`.
    has_machinery = False

    def array_type(self) -> type:
        """Return the class of its arrays."""
        return type(self.array(np.zeros(1, self.default_float)))

    def version(self) -> str:
        """Return the library's version, if it tells."""
        library = self.array_type().__module__.partition(".")[0]
        modules: list[Any] = [sys.modules.get(self.name), sys.modules.get(library)]
        return next((str(each.__version__) for each in modules if hasattr(each, "__version__")), "")

    def gpu(self) -> str:
        """Return the name of the GPU that the arrays are on, if any."""
        return ""

    def namespace(self) -> Any:
        """Return the array API namespace, without portensor's repairs."""
        return array_api_compat.array_namespace(self.array(np.zeros(1, np.float32)))

    def as_default(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the namespace makes its arrays on this device, if it has a switch."""
        return contextlib.nullcontext()

    def holds(self, x: Any) -> bool:
        """Whether `array` takes the dtype of a NumPy array."""
        return True

    def array(self, x: Any) -> Any:
        """Return a copy of a NumPy array on this backend."""
        return x.copy()

    def permuted(self, x: Any, choose: random.Random) -> Any:
        """Return a copy with its axes in some order in memory."""
        order = choose.sample(range(x.ndim), x.ndim)
        if order == sorted(order):
            return self.array(x)
        return self.namespace().permute_dims(
            self.array(x.transpose(order)), tuple(np.argsort(order).tolist())
        )

    def awkward(self, x: Any, choose: random.Random, first: bool) -> Any:
        """Return a copy in one of the less usual forms that the backend's arrays take."""
        form = choose.choice(
            ["strided", "strided", "strided", "read-only", "big-endian", "unaligned", "mapped"]
        )
        if form == "big-endian":
            return x.astype(x.dtype.newbyteorder(">"))
        if form in ("unaligned", "mapped") and x.size:
            with tempfile.TemporaryFile() as file:
                memory = np.memmap(file, np.uint8, "w+", shape=x.nbytes + 1)
            moved = memory[1:] if form == "unaligned" else memory[:-1]
            moved = moved.view(x.dtype).reshape(x.shape)
            moved[...] = x
            return np.asarray(moved) if form == "unaligned" else moved
        view = _strided(x, choose, backwards=True)
        view.flags.writeable = form != "read-only"
        return view

    def numpy(self, x: Any) -> Any:
        """Return an array's values."""
        return np.asarray(x)

    def is_native(self, x: Any) -> bool:
        """Whether ``x`` is one of this backend's arrays, on the right device."""
        return type(x) in (np.ndarray, np.memmap)

    def calling(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context that ops are called in."""
        return contextlib.nullcontext()

    def screen(self) -> "Target | None":
        """Return a cheaper form of the target, if it has one. A check that fails there is run again here."""
        return None

    def at_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function in the form that the target calls it in."""
        return function

    def machinery(self) -> dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]]:
        """Return the backend's own transforms that must leave a function's tuple of results as it is."""
        return {}

    def gradients(self, function: Callable[..., Any], arrays: list[Any]) -> list[Any] | None:
        """Differentiate a scalar function with the backend's own machinery, if it has any."""
        return None


class Strict(Target):
    """array-api-strict, on its second device, which catches a missing ``device=``."""

    name, dtypes, fuses = "strict", STANDARD, False

    def __init__(self) -> None:
        import array_api_strict

        self.xp = array_api_strict
        self.device = array_api_strict.Device("device1")

    def array(self, x: Any) -> Any:
        return self.xp.asarray(x, device=self.device, copy=True)

    def awkward(self, x: Any, choose: random.Random, first: bool) -> Any:
        return self.array(x)

    def numpy(self, x: Any) -> Any:
        return np.from_dlpack(x.to_device(self.xp.Device("CPU_DEVICE")))

    def is_native(self, x: Any) -> bool:
        return bool(x.__array_namespace__() is self.xp and x.device == self.device)


class Torch(Target):
    name, default_float, device = "torch", "float32", "cpu"
    one_way = has_machinery = True
    in_turns: ClassVar = {"derivatives": 1, "batches": 2, "machinery": 3, "jit": 4}

    def __init__(self) -> None:
        import torch

        self.torch = torch

    def array(self, x: Any) -> Any:
        return self.torch.from_numpy(x.copy()).to(self.device)

    def awkward(self, x: Any, choose: random.Random, first: bool) -> Any:
        return self.torch.from_numpy(_strided(x, choose, backwards=False)).to(self.device)

    def numpy(self, x: Any) -> Any:
        return x.numpy(force=True)

    def is_native(self, x: Any) -> bool:
        return type(x) is self.torch.Tensor and x.device.type == self.device

    def machinery(self) -> dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]]:
        torch = self.torch

        def on_meta(function: Callable[..., Any]) -> Callable[..., Any]:
            def checked(*xs: Any) -> Any:
                results = function(*xs)
                for hollow, y in zip(function(*[x.to("meta") for x in xs]), results, strict=True):
                    assert (hollow.device.type, hollow.shape, hollow.dtype) == ("meta", y.shape, y.dtype)
                return results

            return checked

        def batched(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *xs: tuple(y[1] for y in torch.vmap(function)(*[torch.stack([x, x]) for x in xs]))

        torch.compiler.reset()
        return {
            "compile": functools.partial(torch.compile, backend="aot_eager", fullgraph=True),
            "vmap": batched,
            "meta": on_meta,
        }

    def gradients(self, function: Callable[..., Any], arrays: list[Any]) -> list[Any] | None:
        return list(self.torch.autograd.grad(function(*[x.requires_grad_() for x in arrays]), arrays))


class TorchCuda(Torch):
    name, device, fuses = "torch-cuda", "cuda", KERNELS

    def __init__(self) -> None:
        super().__init__()
        if not self.torch.cuda.is_available():
            raise Unavailable("torch has no CUDA device")

    def gpu(self) -> str:
        return str(self.torch.cuda.get_device_name())

    def as_default(self) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any] = self.torch.device(self.device)
        return context


class CuPy(Target):
    name, fuses = "cupy", KERNELS

    def __init__(self) -> None:
        import cupy

        self.cupy = cupy
        if not cupy.cuda.is_available():
            raise Unavailable("CuPy has no CUDA device")

    def gpu(self) -> str:
        runtime = self.cupy.cuda.runtime
        return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())

    def array(self, x: Any) -> Any:
        return self.cupy.array(x)

    def awkward(self, x: Any, choose: random.Random, first: bool) -> Any:
        return self.cupy.array(x, order=choose.choice("CF"))

    def numpy(self, x: Any) -> Any:
        return x.get()

    def is_native(self, x: Any) -> bool:
        return isinstance(x, self.cupy.ndarray)


class Jax(Target):
    """JAX as it comes, without 64-bit dtypes."""

    name, default_float, default_integer = "jax", "float32", "int32"
    dtypes = ("float32", "float16", "int8", "int32", "uint8", "uint16", "bool", "complex64")
    fuses = writable = False
    has_machinery = True
    pace = 0.125
    # The first three run the example one operation at a time, and so share what they compile.
    in_turns: ClassVar = {
        "lists": 0,
        "repeatable": 0,
        "machinery": 0,
        "derivatives": 1,
        "edges": 2,
        "kinks": 3,
        "laws": 4,
        "batches": 4,
    }

    def __init__(self) -> None:
        import jax

        self.jax = jax

    def gpu(self) -> str:
        device = self.jax.devices()[0]
        return str(device.device_kind) if device.platform == "gpu" else ""

    def array(self, x: Any) -> Any:
        return self.jax.numpy.array(x)

    def awkward(self, x: Any, choose: random.Random, first: bool) -> Any:
        return self.array(x)

    def is_native(self, x: Any) -> bool:
        return isinstance(x, self.jax.Array)

    def screen(self) -> Target:
        return _loader(_Jitted)()

    def machinery(self) -> dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]]:
        return {"jit": self.jax.jit}

    def gradients(self, function: Callable[..., Any], arrays: list[Any]) -> list[Any] | None:
        return list(self.jax.grad(function, range(len(arrays)))(*arrays))


class _Jitted(Jax):
    """JAX with one program for each call, which compiles much more quickly than one for each operation."""

    shrinks = False

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        """Have XLA spend little time on a program that runs once."""
        quick = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
        try:
            self.jax.jit(abs, compiler_options=quick)(1)
        except self.jax.errors.JaxRuntimeError:  # Not every version has them.
            return {}
        return quick

    def at_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            leaves, tree = self.jax.tree.flatten((args, kwargs))

            def of_arrays(arrays: dict[int, Any]) -> Any:
                args, kwargs = tree.unflatten([arrays.get(place, x) for place, x in enumerate(leaves)])
                return function(*args, **kwargs)

            program = self.jax.jit(of_arrays, compiler_options=self._options)
            return program({place: x for place, x in enumerate(leaves) if self.is_native(x)})

        return run


class Dask(Target):
    name, writable, lazy, pace = "dask", False, True, 0.5
    in_turns: ClassVar = {"lists": 0, "laws": 0, "derivatives": 1, "kinks": 2, "batches": 4}
    one_way = True

    def __init__(self) -> None:
        import dask.array

        self.dask = dask

    def array(self, x: Any) -> Any:
        return self.dask.array.from_array(x, chunks=tuple(max(1, (size + 1) // 2) for size in x.shape))

    def awkward(self, x: Any, choose: random.Random, first: bool) -> Any:
        """Chunk it raggedly, with some chunks empty. Later operands may stay NumPy arrays."""
        if not first and choose.random() < 0.3:
            return x.copy()
        cuts = [
            sorted(choose.randint(0, size) for _ in range(choose.choice([0, 1, 1, 2]))) for size in x.shape
        ]
        chunks = tuple(
            tuple(np.diff([0, *each, size]).tolist()) for each, size in zip(cuts, x.shape, strict=True)
        )
        return self.dask.array.from_array(x, chunks=chunks)

    def numpy(self, x: Any) -> Any:
        if not self.is_native(x):
            return x
        with np.errstate(all="ignore"):
            values = np.asarray(x.compute(scheduler="synchronous"))
        assert (values.shape, values.dtype) == (x.shape, x.dtype), f"{x} computed to {values!r}"
        return values

    def is_native(self, x: Any) -> bool:
        return isinstance(x, self.dask.array.Array)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise AssertionError("a Dask array was computed during the call")

        with self.dask.config.set(scheduler=refuse):
            yield


@functools.cache
def _loader(kind: type[Target]) -> Callable[[], Target]:
    @functools.cache
    def load() -> Target:
        try:
            return kind()
        except ModuleNotFoundError as error:
            library = kind.name.partition("-")[0]
            remedy = f"; it {needs_extra(library)}" if library in ("torch", "dask", "cupy") else ""
            raise Unavailable(f"{error.name} is not installed{remedy}") from None

    return load


#: Each gives a target, or raises ``Unavailable``.
TARGETS = {kind.name: _loader(kind) for kind in (Target, Strict, Torch, Dask, Jax, CuPy, TorchCuda)}
