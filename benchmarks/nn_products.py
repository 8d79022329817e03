"""Attention, convolution and pooling, beside torch, torch.compile, jax.jit and NumPy by hand."""

import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import portensor as pt

from .timing import Run, check_agreement, medians, table

_IMAGES, _HEADS, _ATTENTION = (16, 64, 56, 56), (1, 12, 2048, 64), "scaled_dot_product_attention"
_rng = np.random.default_rng(0)


class Case(NamedTuple):
    """An op that has the same name and options in ``pt.nn`` and in ``torch.nn.functional``."""

    op: str
    shapes: list[tuple[int, ...]]
    options: dict[str, Any]
    numpy: Callable[..., Any] | None = None
    jax: Callable[..., Any] | None = None


def _attention(xp: Any, causal: bool, q: Any, k: Any, v: Any) -> Any:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    scores = xp.where(xp.tri(q.shape[-2], dtype=bool), scores, -np.inf) if causal else scores
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)) @ v


def _windows(x: Any, fill: float = 0) -> Any:
    return sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=fill), (3, 3), (2, 3))


def _convolution(x: Any, w: Any) -> Any:
    columns = _windows(x).transpose(0, 1, 4, 5, 2, 3).reshape(len(x), w[0].size, -1)
    return (w.reshape(len(w), -1) @ columns).reshape(len(x), len(w), *x.shape[2:])


def _depthwise(x: Any, w: Any) -> Any:
    windows = _windows(x)
    return sum(windows[..., i, j] * w[:, :, i, j, None] for i, j in np.ndindex(3, 3))


def _pooling(x: Any) -> Any:
    windows = _windows(x, -np.inf)[:, :, ::2, ::2]
    result = windows[..., 0, 0].copy()
    for i, j in list(np.ndindex(3, 3))[1:]:
        np.maximum(result, windows[..., i, j], out=result)
    return result


def _jax_convolution(x: Any, w: Any) -> Any:
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=x.shape[1] // w.shape[1])


def _jax_pooling(x: Any) -> Any:
    return jax.lax.reduce_window(
        x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2
    )


_PADDED = {"padding": 1}
CASES = {
    "attention": Case(
        _ATTENTION, [_HEADS] * 3, {}, partial(_attention, np, False), partial(_attention, jnp, False)
    ),
    "causal attention": Case(
        _ATTENTION,
        [_HEADS] * 3,
        {"is_causal": True},
        partial(_attention, np, True),
        partial(_attention, jnp, True),
    ),
    "convolution": Case("conv2d", [_IMAGES, (64, 64, 3, 3)], _PADDED, _convolution, _jax_convolution),
    "depthwise": Case(
        "conv2d", [_IMAGES, (64, 1, 3, 3)], _PADDED | {"groups": 64}, _depthwise, _jax_convolution
    ),
    "max pooling": Case(
        "max_pool2d", [_IMAGES], _PADDED | {"kernel_size": 3, "stride": 2}, _pooling, _jax_pooling
    ),
    "average pooling": Case("avg_pool2d", [_IMAGES], {"kernel_size": 2}),
    "7 x 7, stride 2": Case("conv2d", [(16, 3, 224, 224), (64, 3, 7, 7)], {"padding": 3, "stride": 2}),
    "512 channels of 7 x 7": Case("conv2d", [(16, 512, 7, 7), (512, 512, 3, 3)], _PADDED),
    "1 x 1": Case("conv2d", [_IMAGES, (128, 64, 1, 1)], {}),
    "conv1d": Case("conv1d", [(8, 80, 3000), (256, 80, 3)], _PADDED),
    "conv3d": Case("conv3d", [(2, 16, 32, 32, 32), (32, 16, 3, 3, 3)], _PADDED),
    "conv_transpose2d": Case("conv_transpose2d", [_IMAGES, (64, 32, 4, 4)], _PADDED | {"stride": 2}),
    "unfold": Case("unfold", [(4, 64, 56, 56)], _PADDED | {"kernel_size": 3}),
    "fold": Case("fold", [(4, 576, 3136)], _PADDED | {"kernel_size": 3, "output_size": 56}),
    "interpolate": Case("interpolate", [_IMAGES], {"scale_factor": 2, "mode": "bilinear"}),
    "adaptive pooling": Case("adaptive_avg_pool2d", [_IMAGES], {"output_size": 7}),
}


def _with_backward(function: Callable[..., Any], tensors: list[Any], cotangent: Any) -> Run:
    leaves = [x.detach().requires_grad_() for x in tensors]
    return lambda: torch.autograd.grad(function(*leaves), leaves, cotangent)[0]


def compare(ops: list[str]) -> None:
    rows, through_torch = [], []
    for name, case in CASES.items():
        if ops and name not in ops:
            continue
        arrays = [_rng.standard_normal(shape, np.float32) for shape in case.shapes]
        tensors = list(map(torch.from_numpy, arrays))
        ours, theirs = (
            partial(getattr(each, case.op), **case.options) for each in (pt.nn, torch.nn.functional)
        )
        runs: dict[str, Run] = {"ours": partial(ours, *arrays), "torch": partial(theirs, *tensors)}
        runs["tensors"] = partial(ours, *tensors)
        if case.numpy and case.jax:
            torch.compiler.reset()
            jitted = partial(jax.jit(case.jax), *map(jnp.asarray, arrays))
            runs["torch.compile"] = partial(torch.compile(theirs, dynamic=False), *tensors)
            runs["jax.jit"] = lambda jitted=jitted: jitted().block_until_ready()  # type: ignore[misc]
            runs["NumPy"] = partial(case.numpy, *arrays)
        check_agreement(name, runs)
        cotangent = torch.randn_like(runs["torch"]())
        both = {
            f"{key}, both ways": _with_backward(f, tensors, cotangent)
            for key, f in (("ours", ours), ("torch", theirs))
        }
        check_agreement(name, both)
        times = {key: 1e3 * seconds for key, seconds in medians(runs | both, rest=0.15).items()}
        peers = [times.get(key, "") for key in ("ours", "torch", "torch.compile", "jax.jit", "NumPy")]
        by_hand = times["NumPy"] / times["ours"] if "NumPy" in times else ""
        rows.append([name, *peers, times["torch"] / times["ours"], by_hand])
        forth_and_back = [times[key] for key in both]
        through_torch.append(
            [name, times["torch"] / times["tensors"], *forth_and_back, forth_and_back[1] / forth_and_back[0]]
        )
    heads = ["work", "ours", "torch", "torch.compile", "jax.jit", "NumPy", "x torch", "x NumPy"]
    table("Attention, convolution and pooling on NumPy arrays, in ms", heads, rows)
    heads = ["work", "forwards, x torch", "both ways, ours", "both ways, torch", "x torch"]
    table("The same on torch tensors, without and with requires_grad", heads, through_torch)


def _peak(run: Run) -> float:
    run()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def memory(ops: list[str]) -> None:
    rows = []
    for length in (1024, 2048, 4096, 8192):
        arrays = _rng.standard_normal((3, 12, length, 64), np.float32)
        pull = pt.vjp(pt.nn.scaled_dot_product_attention, *arrays)[1]
        peaks = _peak(partial(pt.nn.scaled_dot_product_attention, *arrays)), _peak(partial(pull, arrays[0]))
        rows.append([length, *peaks, 12 * length**2 * 4 >> 20])
    table(
        "Attention with 12 heads of 64: MiB allocated at the peak",
        ["length", "forwards", "backwards", "all scores"],
        rows,
    )
