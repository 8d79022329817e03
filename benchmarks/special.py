"""The special functions beside SciPy's, torch's and JAX's under ``jax.jit``."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
import torch

import portensor as pt

from .timing import Run, check_agreement, medians, table

#: The range of each operand.
OPS = {
    **dict.fromkeys(("gammaln", "gamma", "digamma", "polygamma"), ((0.01, 20),)),
    "betaln": ((0.01, 20), (0.01, 20)),
    **dict.fromkeys(("ndtr", "log_ndtr", "i0"), ((-12, 12),)),
    **dict.fromkeys(("ndtri", "logit", "entr"), ((1e-6, 1 - 1e-6),)),
    "erfinv": ((-1 + 1e-6, 1 - 1e-6),),
    **dict.fromkeys(("xlogy", "xlog1py"), ((0, 5), (0.01, 1))),
}
_MODULES = {"ours": pt.special, "SciPy": scipy.special, "torch": torch.special, "jax.jit": jax.scipy.special}


def _runs(name: str, size: int, dtype: str) -> dict[str, Run]:
    """Return a call in each library that has the function. That of polygamma has order 1."""
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(low, high, size).astype(dtype) for low, high in OPS[name]]
    runs: dict[str, Run] = {}
    for library, module in _MODULES.items():
        if function := getattr(module, name, None):
            function = partial(function, 1) if name == "polygamma" else function
            if library == "jax.jit":
                jitted = partial(jax.jit(function), *map(jnp.asarray, arrays))
                runs[library] = lambda jitted=jitted: jitted().block_until_ready()  # type: ignore[misc]
            else:
                runs[library] = partial(
                    function, *map(torch.from_numpy, arrays) if library == "torch" else arrays
                )
    return runs


def _rows(ops: list[str], size: int, dtype: str, unit: float) -> Iterator[list[Any]]:
    for name in OPS:
        if not ops or name in ops:
            with jax.enable_x64(dtype == "float64"):
                check_agreement(name, _runs(name, 1000, dtype))
                times = medians(_runs(name, size, dtype), *(1, 0.25) if size > 1 << 20 else (3, 0.04))
            ours = times.pop("ours")
            others = [times[each] / unit if each in times else "" for each in list(_MODULES)[1:]]
            yield [name, ours / unit, *others, min(times.values()) / ours]


def large(dtype: str, ops: list[str]) -> None:
    rows = list(_rows(ops, (64 << 20) // np.dtype(dtype).itemsize, dtype, 1e-3))
    table(f"Special functions of 64 MiB of {dtype}, ms", ["function", *_MODULES, "lead"], rows)


def small(ops: list[str]) -> None:
    for size in (10, 1000):
        rows = list(_rows(ops, size, "float64", 1e-6))
        table(f"Special functions of {size} float64, µs", ["function", *_MODULES, "lead"], rows)
