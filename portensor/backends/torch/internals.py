"""The private names of torch that we use. If a release drops one, a safe answer takes its place."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad


def _probed(find: Callable[[], Any], safe: Any, *sample: Any) -> Callable[..., Any]:
    """Return the function that ``find`` gives, if it takes the sample, or else one that returns ``safe``."""
    try:
        function: Callable[..., Any] = find()
        function(*sample)
    except (AttributeError, TypeError):
        return lambda *args: safe
    return function


_SAMPLE = torch.empty(0, device="cpu")

# Without one of these, no kernel runs on tensors, and ops run as written.
in_forward_mode = _probed(lambda: lambda: forward_ad._current_level >= 0, True)
in_functorch = _probed(lambda: torch._C._are_functorch_transforms_active, True)
in_dispatch_mode = _probed(lambda: torch._C._len_torch_dispatch_stack, True)
is_zero_tensor = _probed(lambda: torch.Tensor._is_zerotensor, True, _SAMPLE)
has_storage = _probed(lambda: torch._C._has_storage, False, _SAMPLE)

#: Off inside ``autograd.Function.forward`` and in inference mode. Without this, ``no_grad`` looks the same.
forward_grad_enabled = _probed(lambda: torch._C._is_fwd_grad_enabled, False)
#: The number of writes to a tensor's memory. Without this, none is noticed.
version_of = _probed(lambda: operator.attrgetter("_version"), 0, _SAMPLE)
#: Without this, reading the values of a tensor under ``torch.vmap`` raises torch's own error.
is_batched = _probed(lambda: torch._C._functorch.is_batchedtensor, False, _SAMPLE)
#: The tensor that one is a view of, or None. Without this, every tensor counts as a view.
base_of = _probed(lambda: operator.attrgetter("_base"), _SAMPLE, _SAMPLE)
#: How many tensors and storage objects share a storage. Without this, no storage is reused.
storage_use_count = _probed(
    lambda: lambda storage: torch._C._storage_Use_Count(storage._cdata),
    0,
    torch.UntypedStorage(0),  # type: ignore[no-untyped-call]
)
#: What torch's own compiler calls. The public way builds an object, which takes some microseconds.
raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
#: A shared object that is linked to torch's OpenMP runtime, or None.
EXTENSION_PATH: str | None = getattr(getattr(torch, "_C", None), "__file__", None)
