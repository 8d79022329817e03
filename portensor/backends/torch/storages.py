"""Large tensors over storages from the buffer pool."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..buffer_pool import POOL
from . import internals


class _Storage:
    """One of torch's own storages, so tensors over it can be resized, shared and saved as usual."""

    def __init__(self, x: torch.Tensor) -> None:
        self.storage, self.size = x.untyped_storage(), x.nbytes

    def users(self) -> tuple[int, int]:
        """Count the references to it from C++ and from Python."""
        return internals.storage_use_count(self.storage), sys.getrefcount(self.storage)

    def is_free(self) -> bool:
        """Whether nothing else can reach its memory, and it is as it was made."""
        return (
            self.users() == _unused()
            and self.storage.resizable()  # Lending it to NumPy ends that for good.
            and self.storage.nbytes() == self.size
            and not self.storage.is_shared()
        )


@functools.cache  # on first use, as the import may come inside one of torch's transforms
def _unused() -> tuple[int, int] | None:
    """Return the counts of a storage that only the pool has, if each kind of user changes them."""
    x = torch.empty(1, device="cpu")
    held = _Storage(x)
    with_tensor, storage = held.users(), x.untyped_storage()
    del x
    with_storage = held.users()
    del storage
    unused = held.users()
    return unused if unused[0] == 1 and with_tensor[0] > 1 and with_storage != unused else None


def pooled(size: int, fresh: Callable[[], Any], dtype: torch.dtype, shape: Any, steps: Any) -> Any:
    """Return a dense tensor of ``size`` bytes. Sizes must match, as ``torch.save`` writes a whole storage."""
    if _unused() is None or not POOL.is_open():
        return fresh()
    if (held := POOL.reuse(size)) is None:
        held = _Storage(x := fresh())
    else:
        x = torch.empty(0, dtype=dtype, device="cpu").set_(held.storage, 0, shape, steps)
    POOL.hold(held, size)
    return x
