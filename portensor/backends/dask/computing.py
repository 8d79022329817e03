"""Computing Dask arrays together, with a progress bar when someone is watching and the work is long."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import dask
import dask.array as da
from dask.callbacks import Callback

from ...base.settings import SETTINGS, NeedsValues
from .memory import cluster, held_bytes

# How many seconds pass before a bar appears, and between its updates.
_PATIENCE, _INTERVAL = 2.0, 0.2
_WIDTH = 30


class _Bar(Callback):  # type: ignore[misc]
    """Dask's own bar has a thread, and waiting for that would slow every short computation."""

    def _start(self, graph: Any) -> None:
        self.began, self.shown = time.monotonic(), False
        self.due = self.began + _PATIENCE

    def _show(self, state: Any) -> None:
        done = len(state["finished"])
        share = done / (done + sum(len(state[kind]) for kind in ("ready", "waiting", "running")))
        bar, now = "#" * int(share * _WIDTH), time.monotonic()
        print(
            f"\r[{bar:{_WIDTH}}] {share:4.0%}, {now - self.began:.0f} s", end="", file=sys.stderr, flush=True
        )
        self.due, self.shown = now + _INTERVAL, True

    def _posttask(self, key: Any, result: Any, graph: Any, state: Any, worker: Any) -> None:
        if time.monotonic() >= self.due:
            self._show(state)

    def _finish(self, graph: Any, state: Any, errored: bool) -> None:
        if self.shown:
            self._show(state)
            print(file=sys.stderr)


def without_computing(name: str, function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """Call a function that must not compute a large one of some arrays, nor any of them for ``explain``."""
    explaining, thread = SETTINGS.get().log is not None, threading.get_ident()

    def refuse(x: Any) -> Any:
        if threading.get_ident() != thread:
            return type(x).__dask_postcompute__(x)
        if explaining:
            raise NeedsValues(name)
        raise MemoryError(
            f"{name} would load a Dask array of shape {x.shape} into memory whole, inside a transform. Use "
            "functions that stay lazy, or compute the array before the call"
        )

    lazy = [x for x in arrays if isinstance(x, da.Array) and (explaining or not x.nbytes <= held_bytes())]
    for x in lazy:  # Dask asks for this before it computes a collection, and not otherwise.
        vars(x)["__dask_postcompute__"] = functools.partial(refuse, x)
    try:
        return function()
    finally:
        for x in lazy:
            vars(x).pop("__dask_postcompute__", None)


def compute(arrays: Sequence[Any]) -> Sequence[Any]:
    """Return the values of some arrays."""
    watched, client = (
        "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()),
        cluster(),
    )
    if client is None:
        with _Bar() if watched else nullcontext():
            return list(dask.compute(*arrays))
    if not watched:
        return list(dask.compute(*arrays))
    import distributed

    futures = client.compute(list(arrays))
    try:
        distributed.wait(futures, timeout=_PATIENCE)
    except TimeoutError:
        distributed.progress(futures)
    return list(client.gather(futures))
