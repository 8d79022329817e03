"""Times the jobs."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import array_api_compat as compat
import dask
import dask.array as da
import numpy as np
import optree
import torch

import portensor as pt

from ..timing import Run, check_agreement, medians
from . import core, nn
from .job import Data, Function, Job

FAMILIES = core.FAMILIES | nn.FAMILIES
INPUTS = {
    "small": Data((7, 13), 1, (2, 3, 3, 4, 5), "float64"),
    "medium": Data((311, 257), 0, (3, 6, 5, 13, 47), "float32"),
    "large": Data((1531, 1913), 1, (5, 12, 11, 23, 83), "float32"),
    "strided": Data((37, 409, 113), 1, (4, 9, 13, 19, 71), "float64", "last"),
}
#: A direct call on each backend, and a call on NumPy inside each of the transforms that compile.
FORMS = ("NumPy", "fuse", "jit", "torch", "Dask")
_TRANSFORMS: dict[str, Function] = {"fuse": pt.fuse, "jit": pt.jit}


class Timing(NamedTuple):
    family: str
    op: str
    form: str
    backwards: bool
    inputs: str
    ours: float
    by_hand: float

    @property
    def ratio(self) -> float:
        return self.by_hand / self.ours


def _on(backend: str, x: Any, first: bool) -> Any:
    """Dask's first operand, and any other large one, is in up to four chunks along its first axis."""
    if backend != "Dask":
        return torch.from_numpy(x) if backend == "torch" else x
    rows = -(-len(x) // 4) if first or x.nbytes > 1 << 20 else -1
    return da.from_array(x, (rows, *[-1] * (x.ndim - 1))).persist()


def _by_hand(job: Job, *arrays: Any) -> Any:
    return job.by_hand(compat.array_namespace(arrays[0]), *arrays)


def _backwards(function: Function, places: list[int], cotangent: Any, *arrays: Any) -> Any:
    """Return the gradients of the arrays at some places, by torch's autograd or else by ours."""

    def last(*learnt: Any) -> Any:
        given = dict(enumerate(arrays)) | dict(zip(places, learnt, strict=True))
        return optree.tree_leaves(function(*given.values()))[-1]

    if isinstance(cotangent, torch.Tensor):
        leaves = [arrays[place].detach().requires_grad_() for place in places]
        return torch.autograd.grad(last(*leaves), leaves, cotangent)
    return pt.vjp(last, *[arrays[place] for place in places])[1](cotangent)


def _plainly(run: Run) -> Any:
    with pt.plain():
        return run()


def _last(run: Run) -> Any:
    result = run()
    return result[-1] if isinstance(result, (tuple, list)) else result


def _computed(run: Run) -> Any:
    return dask.persist(*optree.tree_leaves(run()))[-1]


def _pairs(job: Job, form: str) -> Iterator[tuple[bool, dict[str, Run]]]:
    """Yield the two ways to do a job forwards, and then backwards."""
    arrays = [_on(form, x, not place) for place, x in enumerate(job.arrays)]
    by_hand, transform = partial(_by_hand, job), _TRANSFORMS.get(form, lambda function: function)
    yield False, {"ours": partial(transform(job.ours), *arrays), "by hand": partial(by_hand, *arrays)}
    if places := [place for place, x in enumerate(job.arrays) if x.dtype.kind == "f"]:
        result = optree.tree_leaves(job.ours(*arrays))[-1]
        cotangent = np.random.default_rng(0).standard_normal(result.shape).astype(job.arrays[0].dtype)
        cotangent = _on(form, cotangent, True) if result.ndim else pt.convert(cotangent, like=arrays[0])
        ours = partial(transform(partial(_backwards, job.ours, places)), cotangent, *arrays)
        theirs = partial(_backwards, by_hand, places, cotangent, *arrays)
        yield True, {"ours": ours, "by hand": partial(_plainly, theirs)}


def _times(label: str, runs: dict[str, Run], lazy: bool) -> list[float] | None:
    runs = {way: partial(_computed if lazy else _last, run) for way, run in runs.items()}
    try:
        check_agreement(label, runs, loose=True)
    except NotImplementedError:  # The library has no short formula.
        return None
    return list(medians(runs, 2, 0.004, rest=0).values())


def timings(
    ops: Sequence[str], forms: Sequence[str] = FORMS, sizes: Sequence[str] = tuple(INPUTS)
) -> Iterator[Timing]:
    """Time some ops or families, or all. One backend goes at a time, as each leaves threads spinning."""
    for form, inputs, (family, jobs) in itertools.product(forms, sizes, FAMILIES.items()):
        if (form, inputs) == ("Dask", "medium") or (ops and family not in ops and not _has_any(family, ops)):
            continue
        for op, job in jobs(INPUTS[inputs]):
            if ops and op not in ops and family not in ops:
                continue
            for backwards, runs in _pairs(job, form):
                if times := _times(f"{op}, {form}, {inputs}", runs, form == "Dask"):
                    yield Timing(family, op, form, backwards, inputs, *times)


def _has_any(family: str, ops: Sequence[str]) -> bool:
    return any(op in ops for op, _ in FAMILIES[family](INPUTS["small"]))
