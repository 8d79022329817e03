"""The formulas of the core ops."""

import math
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import portensor as pt

from .beyond import along, folded, library, median, own, padded, put, running, special, top
from .job import Data, Function, Job

Jobs = Iterator[tuple[str, Job]]


def arithmetic(d: Data) -> Jobs:
    axis, x, y, v = d.axis, d.x, d.y, d.vector

    def laid(xp: Any, v: Any) -> Any:
        return xp.reshape(v, d.laid)

    scaled = {"axis": axis, "alpha": 0.5}
    yield "add_dim", Job([x, v], partial(pt.add_dim, axis=axis), lambda xp, x, v: x + laid(xp, v))
    yield (
        "multiply_dim",
        Job(
            [x, v, y],
            lambda x, v, c: pt.multiply_dim(x, v, c=c, **scaled),
            lambda xp, x, v, c: x * laid(xp, v) + 0.5 * c,
        ),
    )
    yield (
        "div_dim",
        Job(
            [x, v, y],
            lambda x, v, c: pt.div_dim(x, v, c=c, **scaled),
            lambda xp, x, v, c: x / laid(xp, v) + 0.5 * c,
        ),
    )
    yield (
        "multiply_broadcast",
        Job(
            [x, v.reshape(d.laid), y],
            lambda x, v, c: pt.multiply_broadcast(x, v, c=c),
            lambda xp, x, v, c: x * v + c,
        ),
    )
    rest = d.draw(x.size // d.size)
    yield "outer", Job([rest, v], pt.outer, lambda xp, a, b: a[:, None] * b)
    yield "outer_dim", Job([rest, v], partial(pt.outer_dim, axis=0), lambda xp, a, b: a[:, None] * b)
    yield "fmod", Job([x, v.reshape(d.laid)], pt.fmod, lambda xp, x, v: own("fmod", x, v))
    for name in ("erf", "erfc"):
        yield name, Job([x], getattr(pt, name), lambda xp, x, name=name: special(name, x))


def products(d: Data) -> Jobs:
    m, width = d.matrix, d.shape[-1]
    w, b = d.draw(width, 37), d.draw(37)
    yield "matrix_mul", Job([m, w], partial(pt.matrix_mul, alpha=0.5), lambda xp, a, b: 0.5 * (a @ b))
    yield "mul_and_shift", Job([m, w, b], pt.mul_and_shift, lambda xp, x, w, b: x @ w + b)
    yield "linear", Job([m, w.T.copy(), b], pt.nn.linear, lambda xp, x, w, b: x @ w.T + b)
    yield "einsum", Job([m, w, b], partial(pt.einsum, "ij,jk,k->i"), lambda xp, x, w, b: x @ (w @ b))

    def distances(xp: Any, a: Any, b: Any) -> Any:
        return xp.sqrt(xp.abs(xp.sum(a * a, axis=1)[:, None] + xp.sum(b * b, axis=1) - 2 * (a @ b.T)))

    yield "cdist", Job([m, w.T.copy()], pt.cdist, distances)

    def upper(xp: Any, x: Any) -> Any:
        if library(x) not in ("numpy", "torch"):
            raise NotImplementedError
        return (xp.linalg.lu if library(x) == "torch" else import_module("scipy.linalg").lu)(x)[2]

    side = math.isqrt(m.size) // 8 + 2
    yield "lu", Job([d.draw(side, side)], lambda x: pt.lu(x)[2], upper)


def statistics(d: Data) -> Jobs:
    axis, kept = d.axis, {"axis": d.axis, "keepdims": True}

    def job(op: Function, by_hand: Function, count: int = 1) -> Job:
        return Job([d.x, d.y][:count], partial(op, axis=axis), by_hand)

    def norm(xp: Any, x: Any, **where: Any) -> Any:
        return xp.sqrt(xp.sum(x * x, **where))

    def logsumexp(xp: Any, x: Any) -> Any:
        top = xp.max(x, **kept)
        return xp.log(xp.sum(xp.exp(x - top), axis=axis)) + xp.squeeze(top, axis=axis)

    yield (
        "average",
        Job(
            [d.x, d.vector],
            lambda x, w: pt.average(x, axis, w),
            lambda xp, x, w: xp.sum(x * xp.reshape(w, d.laid), axis=axis) / xp.sum(w),
        ),
    )
    yield "moments", job(pt.moments, lambda xp, x: (xp.mean(x, axis=axis), xp.var(x, axis=axis)))
    yield "standardize", job(pt.standardize, lambda xp, x: (x - xp.mean(x, **kept)) / xp.std(x, **kept))
    yield "normalize", job(pt.normalize, lambda xp, x: x / norm(xp, x, **kept))
    yield (
        "cosine_similarity",
        job(
            pt.cosine_similarity,
            lambda xp, a, b: xp.sum(a * b, axis=axis) / (norm(xp, a, axis=axis) * norm(xp, b, axis=axis)),
            2,
        ),
    )
    yield "logsumexp", job(pt.logsumexp, logsumexp)
    yield "median", job(pt.median, lambda xp, x: median(x, axis))
    yield "top_k", Job([d.x], lambda x: pt.top_k(x, 3, axis)[0], lambda xp, x: top(x, 3, axis))
    for name in ("max", "min"):
        op = f"cumulative_{name}"
        yield op, job(getattr(pt, op), lambda xp, x, name=name: running(name, x, axis))


def shapes(d: Data) -> Jobs:
    axis, x, half = d.axis, d.x, (d.size + 1) // 2

    def halves(xp: Any, x: Any) -> Any:
        return [x[(*[slice(None)] * axis, part, ...)] for part in (slice(half), slice(half, None))]

    def merged(xp: Any, x: Any) -> Any:
        return xp.reshape(xp.moveaxis(x, 0, -2), (*x.shape[1:-1], -1))

    def windows(xp: Any, x: Any) -> Any:
        if library(x) == "portensor":
            raise NotImplementedError
        return (
            x.unfold(axis, 3, 1)
            if library(x) == "torch"
            else np.lib.stride_tricks.sliding_window_view(x, 3, axis)
        )

    yield (
        "concatenate",
        Job([x, d.y], lambda *xs: pt.concatenate(xs, axis), lambda xp, *xs: xp.concat(xs, axis=axis)),
    )
    yield "split", Job([x], lambda x: pt.split(x, [half], axis), halves)
    yield "chunk", Job([x], lambda x: pt.chunk(x, 2, axis), halves)
    yield "flatten", Job([x], pt.flatten, lambda xp, x: xp.reshape(x, (-1,)))
    yield "merge", Job([x], lambda x: pt.merge(x, x.ndim - 1), merged)
    yield "swapaxes", Job([x], lambda x: pt.swapaxes(x, -2, -1), lambda xp, x: xp.matrix_transpose(x))
    yield "pad", Job([x], lambda x: pt.pad(x, 1), lambda xp, x: padded(xp, x, x.ndim))
    yield "sliding_window", Job([x], lambda x: pt.sliding_window(x, 3, axis), windows)


def indexing(d: Data) -> Jobs:
    axis, x, m = d.axis, d.x, d.matrix
    some, rows = d.rng.integers(d.size, size=d.size // 2), d.rng.integers(len(m), size=len(m))
    distinct = np.take(np.argsort(d.y, axis), range(d.size // 2), axis)
    count = len(m) // 3
    segments = d.rng.permutation(len(m)) % count

    def segment(name: str, start: float, xp: Any, x: Any, ids: Any) -> Any:
        return folded(name, xp.full((count, x.shape[1]), start, dtype=x.dtype), ids, x)

    def mean(xp: Any, x: Any, ids: Any) -> Any:
        return segment("add", 0, xp, x, ids) / xp.astype(own("bincount", ids), x.dtype)[:, None]

    yield "take", Job([x, some], partial(pt.take, axis=axis), lambda xp, x, ids: xp.take(x, ids, axis=axis))
    yield (
        "embedding",
        Job([m, rows], lambda x, ids: pt.nn.embedding(ids, x), lambda xp, x, ids: xp.take(x, ids, axis=0)),
    )

    def bags(xp: Any, x: Any, ids: Any) -> Any:
        return xp.mean(xp.reshape(xp.take(x, xp.reshape(ids, (-1,)), axis=0), (*ids.shape, -1)), axis=1)

    in_bags = d.rng.integers(len(m), size=(len(m) // 5, 5))
    yield "embedding_bag", Job([m, in_bags], lambda x, ids: pt.nn.embedding_bag(ids, x), bags)
    yield "gather_nd", Job([m, rows[:, None]], pt.gather_nd, lambda xp, x, ids: xp.take(x, ids[:, 0], axis=0))
    yield (
        "take_along_axis",
        Job([x, distinct], partial(pt.take_along_axis, axis=axis), partial(along, axis=axis)),
    )
    yield (
        "scatter_along_axis",
        Job(
            [x, distinct, d.draw(*distinct.shape)],
            partial(pt.scatter_along_axis, axis=axis),
            lambda xp, *xs: put(*xs, axis),
        ),
    )
    yield "scatter", Job([m, rows, m], partial(pt.scatter, reduce="add"), lambda xp, *xs: folded("add", *xs))
    yield (
        "scatter_nd",
        Job(
            [m, rows[:, None], m],
            partial(pt.scatter_nd, reduce="add"),
            lambda xp, into, ids, x: folded("add", into, ids[:, 0], x),
        ),
    )
    for name, by_hand in {
        "sum": partial(segment, "add", 0),
        "max": partial(segment, "maximum", -math.inf),
        "min": partial(segment, "minimum", math.inf),
        "mean": mean,
    }.items():
        op = f"segment_{name}"
        yield op, Job([m, segments], partial(getattr(pt, op), num_segments=count), by_hand)
    width = m.shape[1]
    yield (
        "one_hot",
        Job(
            [rows % width],
            lambda ids: pt.one_hot(ids, width, dtype=ids.dtype),
            lambda xp, ids: xp.astype(ids[:, None] == xp.arange(width), ids.dtype),
        ),
    )


FAMILIES = {
    "arithmetic": arithmetic,
    "products": products,
    "statistics": statistics,
    "shapes": shapes,
    "indexing": indexing,
}
