"""The formulas of the neural-network ops."""

import itertools
import math
import operator
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

import portensor as pt

from .beyond import along, padded, special
from .core import Jobs
from .job import Data, Function, Job


def _sigmoid(xp: Any, x: Any) -> Any:
    return 1 / (1 + xp.exp(-x))


def _softplus(xp: Any, x: Any) -> Any:
    return xp.log1p(xp.exp(x))


def _elu(xp: Any, x: Any, alpha: float = 1.0) -> Any:
    return xp.where(x > 0, x, xp.expm1(x) if alpha == 1 else alpha * xp.expm1(x))


# These use the arrays' own clip, as array-api-compat's is several times as slow.
_ACTIVATIONS: dict[str, Function] = {
    "relu": lambda xp, x: x.clip(0),
    "relu6": lambda xp, x: x.clip(0, 6),
    "hardtanh": lambda xp, x: x.clip(-1, 1),
    "hardsigmoid": lambda xp, x: (x / 6 + 0.5).clip(0, 1),
    "hardswish": lambda xp, x: x * (x / 6 + 0.5).clip(0, 1),
    "softshrink": lambda xp, x: x - x.clip(-0.5, 0.5),
    "hardshrink": lambda xp, x: xp.where(abs(x) <= 0.5, 0.0, x),
    "leaky_relu": lambda xp, x: xp.where(x > 0, x, 0.01 * x),
    "elu": _elu,
    "celu": _elu,
    "selu": lambda xp, x: 1.0507009873554805 * _elu(xp, x, 1.6732632423543772),
    "sigmoid": _sigmoid,
    "silu": lambda xp, x: x / (1 + xp.exp(-x)),
    "logsigmoid": lambda xp, x: -_softplus(xp, -x),
    "softplus": _softplus,
    "mish": lambda xp, x: x * xp.tanh(_softplus(xp, x)),
    "softsign": lambda xp, x: x / (1 + abs(x)),
    "tanhshrink": lambda xp, x: x - xp.tanh(x),
    "gelu": lambda xp, x: 0.5 * x * (1 + special("erf", x * math.sqrt(0.5))),
}


def _softmax(xp: Any, x: Any, axis: int, quiet: bool = False) -> Any:
    top = xp.max(x, axis=axis, keepdims=True)
    terms = xp.exp(x - top)
    total = xp.sum(terms, axis=axis, keepdims=True)
    return terms / (total + xp.exp(-top) if quiet else total)


def _log_softmax(xp: Any, x: Any, axis: int) -> Any:
    x = x - xp.max(x, axis=axis, keepdims=True)
    return x - xp.log(xp.sum(xp.exp(x), axis=axis, keepdims=True))


def activations(d: Data) -> Jobs:
    for name, by_hand in _ACTIVATIONS.items():
        yield name, Job([d.x], getattr(pt.nn, name), by_hand)
    yield (
        "threshold",
        Job([d.x], lambda x: pt.nn.threshold(x, 0.5, 2.0), lambda xp, x: xp.where(x <= 0.5, 2.0, x)),
    )
    m, half = d.matrix, d.shape[-1] // 2
    yield "prelu", Job([m, d.draw(m.shape[1])], pt.nn.prelu, lambda xp, x, w: xp.where(x > 0, x, w * x))
    yield "glu", Job([m[:, : 2 * half]], pt.nn.glu, lambda xp, x: x[:, :half] / (1 + xp.exp(-x[:, half:])))
    for name, by_hand in {
        "softmax": _softmax,
        "softmin": lambda xp, x, axis: _softmax(xp, -x, axis),
        "quiet_softmax": partial(_softmax, quiet=True),
        "log_softmax": _log_softmax,
    }.items():
        yield name, Job([d.x], partial(getattr(pt.nn, name), axis=d.axis), partial(by_hand, axis=d.axis))


def _standardized(xp: Any, x: Any, axis: int) -> Any:
    x = x - xp.mean(x, axis=axis, keepdims=True)
    return x / xp.sqrt(xp.mean(x * x, axis=axis, keepdims=True) + 1e-5)


def norms(d: Data) -> Jobs:
    x, v, axis, image = d.x, d.vector, d.axis, d.image(2)

    def layer(xp: Any, x: Any, w: Any, b: Any) -> Any:
        return _standardized(xp, x, axis) * xp.reshape(w, d.laid) + xp.reshape(b, d.laid)

    def rms(xp: Any, x: Any, w: Any) -> Any:
        return x / xp.sqrt(xp.mean(x * x, axis=axis, keepdims=True) + 1e-5) * xp.reshape(w, d.laid)

    def group(xp: Any, x: Any) -> Any:
        return xp.reshape(_standardized(xp, xp.reshape(x, (x.shape[0], 3, -1)), -1), x.shape)

    yield "layer_norm", Job([x, v, v], partial(pt.nn.layer_norm, axis=axis), layer)
    yield "rms_norm", Job([x, v], partial(pt.nn.rms_norm, axis=axis, eps=1e-5), rms)

    def instance(xp: Any, x: Any) -> Any:
        return xp.reshape(_standardized(xp, xp.reshape(x, (*x.shape[:2], -1)), -1), x.shape)

    yield "instance_norm", Job([image], pt.nn.instance_norm, instance)
    yield "group_norm", Job([image], lambda x: pt.nn.group_norm(x, 3), group)
    yield (
        "batch_norm",
        Job(
            [x, v, v],
            partial(pt.nn.batch_norm, axis=axis),
            lambda xp, x, mean, var: (x - xp.reshape(mean, d.laid)) / xp.reshape(xp.sqrt(var + 1e-5), d.laid),
        ),
    )


def losses(d: Data) -> Jobs:
    terms: dict[str, Function] = {
        "mse_loss": lambda xp, x, y: (x - y) ** 2,
        "l1_loss": lambda xp, x, y: abs(x - y),
        "huber_loss": lambda xp, x, y: xp.where((gap := abs(x - y)) < 1, gap * gap / 2, gap - 0.5),
        "smooth_l1_loss": lambda xp, x, y: xp.where((gap := abs(x - y)) < 1, gap * gap / 2, gap - 0.5),
        "binary_cross_entropy_with_logits": lambda xp, x, y: _softplus(xp, x) - x * y,
        "kl_div": lambda xp, x, y: y * (xp.log(y) - x),
    }
    chances = _sigmoid(np, d.y)
    for name, term in terms.items():
        yield (
            name,
            Job([d.x, chances], getattr(pt.nn, name), lambda xp, *xs, term=term: xp.mean(term(xp, *xs))),
        )

    def binary(xp: Any, x: Any, y: Any) -> Any:
        return -xp.mean(y * xp.log(x) + (1 - y) * xp.log1p(-x))

    yield "binary_cross_entropy", Job([_sigmoid(np, d.x), chances], pt.nn.binary_cross_entropy, binary)

    def picked(xp: Any, x: Any, ids: Any) -> Any:
        return -xp.mean(along(xp, x, ids[:, None], 1))

    arrays = [d.matrix, d.rng.integers(d.shape[-1], size=len(d.matrix))]
    yield "nll_loss", Job(arrays, pt.nn.nll_loss, picked)
    yield (
        "cross_entropy",
        Job(arrays, pt.nn.cross_entropy, lambda xp, x, ids: picked(xp, _log_softmax(xp, x, 1), ids)),
    )


def _shifts(x: Any, rank: int, step: int = 1) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yield each tap of a window of 3, and the elements that it meets."""
    for tap in itertools.product(range(3), repeat=rank):
        parts = [slice(start, size - 2 + start, step) for start, size in zip(tap, x.shape[2:], strict=True)]
        yield tap, x[(..., *parts)]


def _columns(xp: Any, x: Any, rank: int) -> Any:
    taps = xp.stack([each for _, each in _shifts(padded(xp, x, rank), rank)], axis=2)
    return xp.reshape(taps, (x.shape[0], x.shape[1] * 3**rank, -1))


def _convolved(rank: int, xp: Any, x: Any, w: Any) -> Any:
    flat = xp.reshape(w, (w.shape[0], -1)) @ _columns(xp, x, rank)
    return xp.reshape(flat, (x.shape[0], w.shape[0], *x.shape[2:]))


def _transposed(rank: int, xp: Any, x: Any, w: Any) -> Any:
    return _convolved(rank, xp, x, xp.flip(xp.moveaxis(w, 0, 1), axis=tuple(range(2, w.ndim))))


def _pooled(rank: int, name: str, xp: Any, x: Any) -> Any:
    taps = [each for _, each in _shifts(x, rank, 2)]
    return reduce(xp.maximum, taps) if name == "max" else reduce(operator.add, taps) / len(taps)


def convolutions(d: Data) -> Jobs:
    for rank in (1, 2, 3):
        x = d.image(rank)
        w = d.draw(x.shape[1], x.shape[1], *[3] * rank)
        for name, by_hand in {"conv": _convolved, "conv_transpose": _transposed}.items():
            op = f"{name}{rank}d"
            yield op, Job([x, w], partial(getattr(pt.nn, op), padding=1), partial(by_hand, rank))


def spatial(d: Data) -> Jobs:
    for rank in (1, 2, 3):
        x = d.image(rank)
        # The formula would share the gradient of a maximum between ties, so there are none.
        x[...] = d.rng.permutation(x.size).reshape(x.shape) / 2**20
        for name in ("max", "avg"):
            op = f"{name}_pool{rank}d"
            yield (
                op,
                Job([x], partial(getattr(pt.nn, op), kernel_size=3, stride=2), partial(_pooled, rank, name)),
            )
        op, axes = f"adaptive_avg_pool{rank}d", tuple(range(2, x.ndim))
        yield (
            op,
            Job(
                [x],
                partial(getattr(pt.nn, op), output_size=1),
                lambda xp, x, axes=axes: xp.mean(x, axis=axes, keepdims=True),
            ),
        )
    x = d.image(2)
    batch, channels, height, width = x.shape

    def fold(xp: Any, x: Any) -> Any:
        taps = xp.reshape(x, (x.shape[0], -1, 3, 3, height, width))
        moved = [
            padded(xp, taps[:, :, i, j, ...], 2)[..., 2 - i : 2 - i + height, 2 - j : 2 - j + width]
            for i, j in np.ndindex(3, 3)
        ]
        return reduce(operator.add, moved)

    def attention(xp: Any, q: Any, k: Any, v: Any) -> Any:
        return _softmax(xp, (q * q.shape[-1] ** -0.5) @ xp.matrix_transpose(k), -1) @ v

    def grid(xp: Any, maps: Any) -> Any:
        rows, columns = (xp.linspace(-1, 1, size, dtype=maps.dtype) for size in (height, width))
        maps = maps[:, None, None, :, :]
        return maps[..., 0] * columns[:, None] + maps[..., 1] * rows[:, None, None] + maps[..., 2]

    yield "affine_grid", Job([d.draw(batch, 2, 3)], lambda maps: pt.nn.affine_grid(maps, x.shape, True), grid)
    window = {"kernel_size": 3, "padding": 1}
    yield "unfold", Job([x[:, :3]], partial(pt.nn.unfold, **window), partial(_columns, rank=2))
    yield (
        "fold",
        Job(
            [d.draw(batch, 27, height * width)],
            partial(pt.nn.fold, output_size=(height, width), **window),
            fold,
        ),
    )
    heads = [d.draw(batch, channels // 3, height, width) for _ in "qkv"]
    yield "scaled_dot_product_attention", Job(heads, pt.nn.scaled_dot_product_attention, attention)


def _doubled(xp: Any, x: Any) -> Any:
    return xp.repeat(xp.repeat(x, 2, axis=3), 2, axis=2)


def _resized(sizes: tuple[int, int], xp: Any, x: Any) -> Any:
    for axis, count in zip((3, 2), reversed(sizes), strict=True):
        size = x.shape[axis]
        places = ((xp.arange(count, dtype=x.dtype) + 0.5) * (size / count) - 0.5).clip(0, size - 1)
        below = xp.astype(places, xp.int64)
        part = xp.reshape(places - xp.astype(below, x.dtype), (-1,) + (1,) * (3 - axis))
        low, high = (xp.take(x, each, axis=axis) for each in (below, (below + 1).clip(0, size - 1)))
        x = low + (high - low) * part
    return x


def _sampled(xp: Any, x: Any, grid: Any) -> Any:
    """Read four pixels for each point. The points lie inside the image, so nothing is masked."""
    batch, channels, height, width = x.shape
    flat, points = xp.reshape(x, (batch, channels, -1)), xp.reshape(grid, (batch, 1, -1, 2))
    column, row = (points[..., 0] + 1) * ((width - 1) / 2), (points[..., 1] + 1) * ((height - 1) / 2)
    left, top = xp.floor(column), xp.floor(row)
    corner, across, down = xp.astype(top * width + left, xp.int64), column - left, row - top
    a, b, c, d = (along(xp, flat, corner + step, 2) for step in (0, 1, width, width + 1))
    upper, lower = a + (b - a) * across, c + (d - c) * across
    return xp.reshape(upper + (lower - upper) * down, (batch, channels, *grid.shape[1:3]))


def resampling(d: Data) -> Jobs:
    x = d.image(2)
    batch, _, height, width = x.shape
    yield "interpolate", Job([x[:, :6]], partial(pt.nn.interpolate, scale_factor=2), _doubled)
    sizes = (3 * height // 2, 3 * width // 2)
    yield (
        "interpolate_bilinear",
        Job([x[:, :6]], partial(pt.nn.interpolate, size=sizes, mode="bilinear"), partial(_resized, sizes)),
    )

    def shuffled(xp: Any, x: Any) -> Any:
        blocks = xp.permute_dims(xp.reshape(x, (batch, -1, 2, 2, height, width)), (0, 1, 4, 2, 5, 3))
        return xp.reshape(blocks, (batch, -1, 2 * height, 2 * width))

    def unshuffled(xp: Any, x: Any) -> Any:
        blocks = xp.permute_dims(xp.reshape(x, (batch, -1, height, 2, width, 2)), (0, 1, 3, 5, 2, 4))
        return xp.reshape(blocks, (batch, -1, height, width))

    channels = x.shape[1] // 3
    packed, spread = (
        d.draw(batch, 4 * channels, height, width),
        d.draw(batch, channels, 2 * height, 2 * width),
    )
    yield "pixel_shuffle", Job([packed], lambda x: pt.nn.pixel_shuffle(x, 2), shuffled)
    yield "pixel_unshuffle", Job([spread], lambda x: pt.nn.pixel_unshuffle(x, 2), unshuffled)
    # Points between pixels, where the slope does not depend on how a coordinate is rounded.
    pixels = d.rng.integers([width - 1, height - 1], size=(batch, height, width, 2))
    pixels = pixels + d.rng.uniform(0.1, 0.9, pixels.shape)
    grid = (pixels * 2 / [width - 1, height - 1] - 1).astype(x.dtype)
    yield "grid_sample", Job([x, grid], partial(pt.nn.grid_sample, align_corners=True), _sampled)


FAMILIES = {
    "activations": activations,
    "norms": norms,
    "losses": losses,
    "convolutions": convolutions,
    "spatial": spatial,
    "resampling": resampling,
}
