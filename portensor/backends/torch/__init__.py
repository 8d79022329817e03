"""PyTorch, on any device."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, ClassVar

import array_api_compat.torch as compat
import torch
from torch.utils.dlpack import from_dlpack

from ...base import indices as indexing
from ...base import system
from ...base.dtypes import BITS
from ...base.shapes import resized
from ...base.types import Shape
from ...base.windows import reach
from ..base import Backend, Executor, MemoryBackend, check_distinct_elements
from ..gpu import KERNELS, Gpu
from ..numpy_dtypes import ml_dtype
from ..numpy_internals import array_at
from ..openmp import OpenMp
from ..summation import BLOCK, piles_up
from . import internals, linalg
from .autograd import TorchAutograd
from .repairs import REPAIRS, WIDE_UNSIGNED, gather, signed_view
from .storages import pooled

# The allocator mostly reuses smaller blocks, whose pages are already there.
_FRESH_BYTES = 4 << 20
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_ACCELERATOR = torch.accelerator.current_accelerator()
_AUTOCAST_DEVICES = [
    each
    for each in ("cpu", getattr(_ACCELERATOR, "type", None))
    if each and torch.amp.is_autocast_available(each)
]


def _ask_for_huge_pages(x: torch.Tensor) -> None:
    # Faulting in a fresh result 4 KiB at a time takes several times longer than computing it. NumPy
    # gives the same advice for its own arrays.
    if x.nbytes >= _FRESH_BYTES:
        system.ask_for_huge_pages(x.data_ptr(), x.nbytes)


def _watched() -> bool:
    """Whether some part of torch must see each operation, and so would miss a kernel of ours."""
    return bool(
        internals.in_forward_mode()
        or internals.in_functorch()
        or internals.in_dispatch_mode()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.is_autocast_enabled("cpu")
    )


def _without_autocast(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function outside autocast, which would round its products to half precision."""
    for device_type in _AUTOCAST_DEVICES:
        if torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):
                return _without_autocast(function, *args)
    return function(*args)


def _moving(general: Callable[..., Any]) -> Callable[..., Any]:
    """torch cannot flip wide unsigned integers, but it can their bits."""

    def function(x: Any, /, *args: Any, **options: Any) -> Any:
        if x.dtype in WIDE_UNSIGNED:
            return general(signed_view(x), *args, **options).view(x.dtype)
        return general(x, *args, **options)

    return function


def _cumulative_extreme(x: Any, name: str, axis: int, /) -> Any:
    if x.dtype in WIDE_UNSIGNED:
        return BACKEND.portable("cumulative_extreme")(x, name, axis)
    return (torch.cummax if name == "maximum" else torch.cummin)(x, axis).values


def _windows(x: Any, size: int, axis: int, step: int, dilation: int = 1, /) -> Any:
    windows = x.unfold(axis, reach(size, dilation), step)
    return windows if dilation == 1 else windows[..., ::dilation]


def _primitive_or_own(name: str) -> Callable[..., Any]:
    """Where a primitive has the name of a function of torch's, torch keeps the calls that only it takes."""

    def function(*args: Any, **options: Any) -> Any:
        usual = len(args) == 1 and not options and args[0].is_floating_point()
        return BACKEND.portable(name)(*args) if usual else getattr(torch, name)(*args, **options)

    return function


class Torch(MemoryBackend):
    """torch tensors. Only ordinary tensors outside autograd reach our kernels."""

    autograd = TorchAutograd()
    element_views = slow_gemv = sorts_nan = True
    without_warnings = staticmethod(_without_autocast)
    checked_integer_ops = ("floor_divide", "remainder")
    natives: ClassVar[dict[str, Any]] = {"erf": torch.erf, "erfc": torch.erfc}

    def repairs(self) -> dict[str, Any]:
        return REPAIRS | {
            "flip": _moving(compat.flip),
            "getitem": _moving(REPAIRS["getitem"]),
            "gather": gather,
            "moveaxis": torch.movedim,  # torch.vmap has no rule for the other name
            "cumulative_extreme": _cumulative_extreme,
            "unstack": lambda x, /, *, axis=0: x.unbind(axis),  # compat's goes through moveaxis
            "windows": _windows,
            **{name: _primitive_or_own(name) for name in ("digamma", "erfinv", "logit")},
            **self.or_portable(linalg.REPAIRS),
        }

    def scatter(self, start: Any, values: Any, indices: Any, size: int, axis: int, reduce: str) -> Any:
        dtype = values.dtype
        # On a GPU, torch adds duplicates in any order.
        native = reduce in ("min", "max") or (reduce == "add" and values.is_cpu)
        if not native or dtype in WIDE_UNSIGNED or internals.in_functorch():
            return None
        if fresh := start is None:
            nothing = indexing.identity(compat, reduce, dtype)
            start = values.new_full(resized(values.shape, axis, size), nothing)
        if reduce != "add":
            places = indexing.laid_along(compat, indices, axis, values.ndim).expand(values.shape)
            return start.scatter_reduce(axis, places, values, f"a{reduce}")
        narrow = (
            dtype in (torch.float32, torch.complex64) and len(indices) > BLOCK
        )  # They are added one by one.
        if narrow and (self.executor([indices]) is None or piles_up(indices.numpy(), size)):
            wide = torch.promote_types(dtype, torch.float64)
            return start.to(wide).index_add(axis, indices, values.to(wide)).to(dtype)
        return (start.index_add_ if fresh else start.index_add)(axis, indices, values)

    def readable(self, x: Any) -> bool:
        return not (self.compiling() or x.is_meta or internals.is_batched(x))

    def index_range(self, indices: Any) -> tuple[int, int]:
        low, high = map(int, torch.aminmax(indices.long()))
        return (0, low + (1 << 64)) if low < 0 and indices.dtype == torch.uint64 else (low, high)

    def has_float64(self, x: Any) -> bool:
        return x.device.type in ("cpu", "cuda", "meta")

    def size(self, x: Any) -> float:
        size: int = x.numel()
        return size

    def default_dtype(self, kind: str, like: Any) -> str:
        return "int64" if kind == "i" else self.names[torch.get_default_dtype()]

    def arithmetic_dtype(self, name: str) -> str:
        # torch cannot add wide unsigned integers. int64 wraps to the same low bits.
        return "int64" if name in ("uint16", "uint32", "uint64") else super().arithmetic_dtype(name)

    def asarray(self, value: Any, dtype: str, like: Any) -> Any:
        if like.device.type == "cuda" and not isinstance(
            value, list
        ):  # A copy to the device would wait for it.
            return torch.full((), value, dtype=self.dtypes[dtype], device=like.device)
        return super().asarray(value, dtype, like)

    def astype(self, x: Any, dtype: str) -> Any:
        return x.to(self.dtypes[dtype])

    def to_host(self, x: Any) -> Any:
        if x.dtype != torch.bfloat16:
            return x.numpy(force=True)
        return x.detach().view(torch.int16).numpy(force=True).view(ml_dtype("bfloat16"))

    def receive(self, x: Any, source: Backend, like: Any) -> Any:
        if source.name == "cupy":
            x = from_dlpack(x.copy() if min(x.strides, default=0) < 0 else x)
        elif source is not self:
            x = source.to_host(x)
            # torch has no read-only tensors, and its strides are whole elements, forwards.
            if not (x.flags.writeable and x.flags.aligned) or any(s < 0 or s % x.itemsize for s in x.strides):
                x = x.copy()
            half = x.dtype.name == "bfloat16"
            x = torch.from_numpy(x.view("int16")).view(torch.bfloat16) if half else torch.from_numpy(x)
        return x.to(like.device)

    def receive_bits(self, bits: Any, dtype: str, like: Any) -> Any:
        return torch.from_numpy(bits).view(getattr(torch, dtype)).to(like.device)

    def check_out(self, out: Any) -> None:
        if out.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                "out requires a gradient, so it cannot be written; use the returned tensor instead"
            )
        check_distinct_elements(out.shape, out.stride())

    def write(self, out: Any, value: Any) -> None:
        if value.requires_grad:
            raise TypeError("out cannot be used when an operand requires a gradient; use the returned tensor")
        out.copy_(value)

    def compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def executor(self, arrays: Sequence[Any]) -> Executor:
        """Allow kernels only where the raw memory is all there is to a tensor."""
        if self.compiling() or _watched():
            return None
        if any(type(x) not in _PLAIN_TYPES for x in arrays):
            return None
        on_gpu = self.gpu is not None and self.gpu.holds(arrays[0])
        if on_gpu and torch.is_autocast_enabled("cuda"):
            return None
        for x in arrays:
            if (
                (x.device != arrays[0].device if on_gpu else not x.is_cpu)
                or x.layout is not torch.strided
                or x.is_nested
                or x.dtype not in self.names
                or (x.requires_grad and torch.is_grad_enabled())
                or x.is_neg()
                or x.is_conj()
                or internals.is_zero_tensor(x)
                or not internals.has_storage(x)
            ):
                return None
        return "gpu" if on_gpu else "cpu"

    def snapshot(self, x: Any) -> Any:
        return x.clone()

    def is_view(self, x: Any) -> bool:
        return internals.base_of(x) is not None

    def memory(self, x: Any) -> tuple[int, Shape] | None:
        plain = not self.compiling() and type(x) in _PLAIN_TYPES and x.layout is torch.strided
        return super().memory(x) if plain and internals.has_storage(x) and not x.is_meta else None

    def autocasting(self) -> bool:
        return any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))

    def strides(self, x: Any) -> Shape:
        size = x.element_size()
        return tuple([stride * size for stride in x.stride()])

    def address(self, x: Any) -> int:
        address: int = x.data_ptr()
        if not address and x.numel():
            raise ValueError("a tensor's storage has been freed")
        return address

    def allocate(self, shape: Shape, dtype: str, strides: Shape, device: str) -> Any:
        size = BITS[dtype] // 8
        steps = [stride // size for stride in strides]
        return torch.empty_strided(shape, steps, dtype=self.dtypes[dtype], device=device)

    def empty(self, shape: Shape, dtype: str, strides: Shape) -> Any:
        item = BITS[dtype] // 8
        if (size := prod(shape) * item) < _FRESH_BYTES:
            return self.allocate(shape, dtype, strides, "cpu")

        def fresh() -> Any:
            _ask_for_huge_pages(x := self.allocate(shape, dtype, strides, "cpu"))
            return x

        return pooled(size, fresh, self.dtypes[dtype], shape, [stride // item for stride in strides])

    def at(self, address: int, shape: Shape, strides: Shape, dtype: str, owner: Any = None) -> Any:
        if isinstance(owner, torch.Tensor) and owner.dtype == self.dtypes[dtype]:  # so that it is a true view
            size = owner.element_size()
            start = owner.storage_offset() + (address - owner.data_ptr()) // size
            return owner.detach().as_strided(shape, [stride // size for stride in strides], start)
        raw = "int16" if dtype == "bfloat16" else dtype
        return torch.from_numpy(array_at(address, shape, strides, raw, owner)).view(self.dtypes[dtype])

    def layout_key(self, x: Any) -> Any:
        return super().layout_key(x), x.requires_grad, torch.is_grad_enabled(), torch.get_default_dtype()

    def product(self, a: Any, b: Any, shape: Shape) -> Any:
        result = torch.empty(shape, dtype=a.dtype, device="cpu")
        _ask_for_huge_pages(result)
        return torch.matmul(a.detach(), b.detach(), out=result)

    def written(self, x: Any) -> None:
        # Without this, a backward pass that saved x would silently use the new values.
        torch.autograd.graph.increment_version(x)


class TorchGpu(Gpu):
    def holds(self, x: Any) -> bool:
        return bool(x.is_cuda and torch.version.hip is None)

    def device_of(self, x: Any) -> int:
        return int(x.get_device())

    def current(self) -> int:
        return torch.cuda.current_device()

    def using(self, device: int) -> Any:
        return torch.cuda.device(device)

    def stream(self, device: int) -> int:
        return internals.raw_stream(device)

    def strides(self, x: Any) -> Shape:
        return BACKEND.strides(x)

    def address(self, x: Any) -> int:
        return BACKEND.address(x)

    def empty(self, shape: Shape, dtype: str, strides: Shape) -> Any:
        return BACKEND.allocate(shape, dtype, strides, "cuda")


BACKEND = Torch("torch", compat)
BACKEND.openmp = OpenMp(internals.EXTENSION_PATH, torch.get_num_threads) if internals.EXTENSION_PATH else None
BACKEND.gpu = TorchGpu() if KERNELS else None
