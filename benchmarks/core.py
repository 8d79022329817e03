"""Gathering, selecting, statistics and random numbers, beside NumPy by hand, SciPy, torch and jax.jit."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import scipy.spatial.distance
import scipy.special
import torch
import torch.nn.functional as F

import portensor as pt

from .timing import Run, check_agreement, medians, table

Function = Callable[..., Any]


class Case(NamedTuple):
    """One job in four forms. The second takes NumPy, or for the table of backends ``dask.array``."""

    name: str
    arrays: list[Any]
    ours: Function
    by_hand: Function
    eager: Function
    pure: Function


def _top(xp: Any, x: Any) -> Any:
    if xp is da:
        return da.topk(x, 10)
    return -np.sort(-np.take_along_axis(x, np.argpartition(x, -10)[:, -10:], 1))


def _segments(count: int, xp: Any, x: Any, ids: Any) -> Any:
    if xp is da:
        parts = da.blockwise(
            lambda x, ids: _segments(count, np, x, ids)[None], "isj", x, "ij", ids, "i",
            new_axes={"s": count}, adjust_chunks={"i": 1}, dtype=x.dtype,
        )  # fmt: skip
        return parts.sum(0)
    total = np.zeros((count, x.shape[1]), x.dtype)
    np.add.at(total, ids, x)
    return total


def _norm(xp: Any, x: Any, axis: int, keepdims: bool = False) -> Any:
    return xp.sqrt((x * x).sum(axis, keepdims=keepdims))


def _cosine(axis: int, xp: Any, a: Any, b: Any) -> Any:
    return (a * b).sum(axis) / (_norm(xp, a, axis) * _norm(xp, b, axis))


def _distances(xp: Any, a: Any, b: Any) -> Any:
    return xp.sqrt(xp.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * (a @ b.T), 0))


def _statistics(x: Any, y: Any, axis: int) -> Iterator[Case]:
    def standardized(xp: Any, x: Any) -> Any:
        return (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)

    def by_torch(x: Any) -> Any:
        deviation, mean = torch.std_mean(x, axis, correction=0, keepdim=True)
        return (x - mean) / deviation

    def moments(xp: Any, x: Any) -> Any:
        return x.mean(axis), x.var(axis)

    def normalized(xp: Any, x: Any) -> Any:
        return x / _norm(xp, x, axis, True)

    for name, arrays, ours, by_hand, eager in [
        ("standardize", [x], pt.standardize, standardized, by_torch),
        ("moments", [x], pt.moments, moments, lambda x: torch.var_mean(x, axis, correction=0)[::-1]),
        ("normalize", [x], pt.normalize, normalized, partial(F.normalize, dim=axis)),
        (
            "cosine_similarity",
            [x, y],
            pt.cosine_similarity,
            partial(_cosine, axis),
            partial(F.cosine_similarity, dim=axis),
        ),
    ]:
        yield Case(
            f"{name}, axis {axis}", arrays, partial(ours, axis=axis), by_hand, eager, partial(by_hand, jnp)
        )


def cases(tiny: bool = False) -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return rng.standard_normal([min(size, 10) for size in shape] if tiny else shape, np.float32)

    yield Case(
        "top_k, 10 of 256 x 50,257", [normal(256, 50_257)], lambda x: pt.top_k(x, 10)[0], _top,
        lambda x: torch.topk(x, 10).values, lambda x: jax.lax.top_k(x, 10)[0],
    )  # fmt: skip
    data, count = normal(200_000, 64), 4 if tiny else 1000
    yield Case(
        "segment_sum, 200,000 x 64 into 1,000", [data, rng.integers(0, count, len(data))],
        lambda x, ids: pt.segment_sum(x, ids, count), partial(_segments, count),
        lambda x, ids: x.new_zeros(count, x.shape[1]).index_add_(0, ids, x),
        lambda x, ids: jax.ops.segment_sum(x, ids, count),
    )  # fmt: skip
    x, y = normal(16384, 1024), normal(16384, 1024)
    for axis in (0, -1):
        yield from _statistics(x, y, axis)
    yield Case("erf", [x], pt.erf, lambda xp, x: scipy.special.erf(x), torch.erf, jax.lax.erf)
    for name, source, size, axis in [("rows", data, 200_000, 0), ("rows", x, 512, 0), ("columns", x, 512, 1)]:
        yield Case(
            f"take, {size:,} {name} of {source.shape[0]:,} x {source.shape[1]:,}",
            [source, rng.integers(0, source.shape[axis], 10 if tiny else size)], partial(pt.take, axis=axis),
            lambda xp, x, i, axis=axis: xp.take(x, i, axis), lambda x, i, axis=axis: x.index_select(axis, i),
            partial(jnp.take, axis=axis),
        )  # fmt: skip
    for mode in ("constant", "reflect"):
        widths = ((0, 0), (0, 0), (3, 3), (3, 3))
        yield Case(
            f"pad, {mode}, 16 x 64 x 112 x 112", [normal(*((1, 1) if tiny else (16, 64)), 112, 112)],
            partial(pt.pad, pad_width=widths, mode=mode), lambda xp, x, m=mode, w=widths: xp.pad(x, w, m),
            partial(F.pad, pad=(3,) * 4, mode=mode), partial(jnp.pad, pad_width=widths, mode=mode),
        )  # fmt: skip
    for subscripts, shapes in [
        ("bhqd,bhkd->bhqk", [(8, 12, 256, 64)] * 2),
        ("ij,jk,kl->il", [(1024, 1024), (1024, 1024), (1024, 64)]),
        ("abcd,cebf->adef", [(32, 32, 32, 32)] * 2),
    ]:
        yield Case(
            f"einsum, {subscripts}", [normal(*shape) for shape in shapes], partial(pt.einsum, subscripts),
            lambda xp, *xs, s=subscripts: xp.einsum(s, *xs, optimize=not tiny),
            partial(torch.einsum, subscripts),            partial(jnp.einsum, subscripts),
        )  # fmt: skip
    for columns in (3, 128):
        arrays = [normal(3000, columns), normal(2000, columns)]
        yield Case(
            f"cdist, 3,000 x 2,000 x {columns}",
            arrays,
            pt.cdist,
            _distances,
            torch.cdist,
            partial(_distances, jnp),
        )


def _chosen(ops: list[str], tiny: bool = False) -> Iterator[Case]:
    return (case for case in cases(tiny) if not ops or case.name.partition(",")[0] in ops)


def _jitted(case: Case) -> Run:
    function, arrays = jax.jit(case.pure), [jnp.asarray(x) for x in case.arrays]
    return lambda: jax.block_until_ready(function(*arrays))


def large(ops: list[str]) -> None:
    rows = []
    for case in _chosen(ops):
        tensors = [torch.from_numpy(x) for x in case.arrays]
        runs: dict[str, Run] = {
            "ours": partial(case.ours, *case.arrays),
            "ours, torch": partial(case.ours, *tensors),
            "NumPy or SciPy": partial(case.by_hand, np, *case.arrays),
            "torch": partial(case.eager, *tensors),
            "jax.jit": _jitted(case),
        }
        check_agreement(case.name, runs, loose=case.name.startswith("cdist"))
        ours, _, *peers = times = list(medians(runs, rounds=3).values())
        rows.append([case.name, *(1e3 * each for each in times), peers[0] / ours, min(peers) / ours])
    if rows:
        table("float32, in ms", ["work", *runs, "x NumPy", "x fastest"], rows)
    if not ops or "normal" in ops:
        size, key = 16_000_000, jax.random.key(0)
        draw = jax.jit(partial(jax.random.normal, shape=(size,)))
        runs = {
            "ours": partial(pt.random.default_rng(0).normal, size=size, dtype=np.float32),
            "NumPy": partial(np.random.default_rng(0).standard_normal, size, np.float32),
            "torch": partial(torch.randn, size),
            "jax.jit": lambda: draw(key).block_until_ready(),
        }
        ours, *peers = times = list(medians(runs, rounds=3).values())
        row = [*(1e3 * each for each in times), peers[0] / ours, min(peers) / ours]
        table("16 million float32 normals, in ms", [*runs, "x NumPy", "x fastest"], [row])


def small(ops: list[str]) -> None:
    rows = []
    for case in _chosen(ops, tiny=True):
        tensors = [torch.from_numpy(x) for x in case.arrays]
        runs: dict[str, Run] = {
            "ours": partial(case.ours, *case.arrays),
            "NumPy by hand": partial(case.by_hand, np, *case.arrays),
            "ours, torch": partial(case.ours, *tensors),
            "torch": partial(case.eager, *tensors),
        }
        rows.append([case.name, *(1e6 * each for each in medians(runs, 3, 0.02, 0).values())])
    table("With no axis longer than 10, in µs", ["work", *runs], rows)


def on_dask(ops: list[str]) -> None:
    rows = []
    for case in _chosen(ops):
        first, *others = case.arrays
        size = -(-len(first) // 4)
        lazy = [
            da.from_array(x, {0: size} | dict.fromkeys(range(1, x.ndim), -1)).persist() for x in case.arrays
        ]
        lazy = [lazy[0], *others] if case.name.startswith(("take", "cdist", "einsum, ij")) else lazy
        runs: dict[str, Run] = {
            "ours": lambda case=case, lazy=lazy: pt.compute(case.ours(*lazy)),  # type: ignore[misc]
            "Dask by hand": lambda case=case, lazy=lazy: dask.compute(case.by_hand(da, *lazy))[0],  # type: ignore[misc]
        }
        check_agreement(case.name, runs, loose=case.name.startswith("cdist"))
        ours, by_hand = medians(runs, rounds=2).values()
        rows.append([case.name, 1e3 * ours, 1e3 * by_hand, by_hand / ours])
    table("On Dask, in four persisted chunks, in ms", ["work", *runs, "x Dask"], rows)
