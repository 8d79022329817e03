"""The work that is timed: each op, and what a user of NumPy, torch or JAX would write for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import torch
import torch.nn.functional as F

import portensor as pt

Function = Callable[..., Any]


@dataclass
class Case:
    arrays: list[Any]
    ours: Function
    numpy: Function
    torch: Function
    jax: Function


def _softmax(x: Any, axis: int) -> Any:
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: int) -> Any:
    d = x - x.max(axis, keepdims=True)
    return d - np.log(np.exp(d).sum(axis, keepdims=True))


def _logsumexp(x: Any, axis: int) -> Any:
    m = x.max(axis, keepdims=True)
    return np.log(np.exp(x - m).sum(axis)) + m.squeeze(axis)


def _layer_norm(xp: Any, x: Any, w: Any, b: Any, axis: int) -> Any:
    d = x - x.mean(axis, keepdims=True)
    return d / xp.sqrt((d * d).mean(axis, keepdims=True) + 1e-5) * w + b


def _gelu_tanh(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def make_cases(
    shape: tuple[int, ...], axis: int = -1, dtype: Any = np.float32, arrange: Function = np.asarray
) -> dict[str, Case]:
    """Return the cases on arrays of one shape. ``arrange`` gives the large ones their layout."""
    rng = np.random.default_rng(0)

    def draw(*sizes: int) -> Any:
        values = rng.standard_normal(sizes, np.float32)
        return (values if np.dtype(dtype).kind == "f" else values * 3).astype(dtype)

    x, c = arrange(draw(*shape)), arrange(draw(*shape))
    w, b = np.abs(draw(shape[axis])) + 1, draw(shape[axis])
    laid = (-1,) + (1,) * (len(shape) - 1 - axis % len(shape))
    alpha = 0.5 if np.dtype(dtype).kind == "f" else 2
    rows, columns = math.prod(shape[:-1]), shape[-1]

    def same(arrays: list[Any], ours: Function, formula: Function) -> Case:
        return Case(arrays, ours, formula, formula, formula)

    return {
        "multiply_dim": Case(
            [x, w, c],
            lambda a, b, c, **out: pt.multiply_dim(a, b, axis, c=c, alpha=alpha, **out),
            lambda a, b, c: a * b.reshape(laid) + alpha * c,
            lambda a, b, c: (a * b.reshape(laid)).add_(c, alpha=alpha),
            lambda a, b, c: a * b.reshape(laid) + alpha * c,
        ),
        "div_dim": Case(
            [x, w, c],
            lambda a, b, c, **out: pt.div_dim(a, b, axis, c=c, alpha=alpha, **out),
            lambda a, b, c: a / b.reshape(laid) + alpha * c,
            lambda a, b, c: (a / b.reshape(laid)).add_(c, alpha=alpha),
            lambda a, b, c: a / b.reshape(laid) + alpha * c,
        ),
        "add_dim": same(
            [x, w], lambda a, b, **out: pt.add_dim(a, b, axis, **out), lambda a, b: a + b.reshape(laid)
        ),
        "multiply_broadcast": same(
            [x, w.reshape(laid), c],
            lambda a, b, c, **out: pt.multiply_broadcast(a, b, c=c, **out),
            lambda a, b, c: a * b + c,
        ),
        "outer": Case(
            [draw(rows), draw(columns)], pt.outer, lambda a, b: a[:, None] * b, torch.outer, jnp.outer
        ),
        "softmax": Case(
            [x],
            lambda x: pt.nn.softmax(x, axis),
            lambda x: _softmax(x, axis),
            lambda x: torch.softmax(x, axis),
            lambda x: jax.nn.softmax(x, axis),
        ),
        "log_softmax": Case(
            [x],
            lambda x: pt.nn.log_softmax(x, axis),
            lambda x: _log_softmax(x, axis),
            lambda x: torch.log_softmax(x, axis),
            lambda x: jax.nn.log_softmax(x, axis),
        ),
        "logsumexp": Case(
            [x],
            lambda x: pt.logsumexp(x, axis),
            lambda x: _logsumexp(x, axis),
            lambda x: torch.logsumexp(x, axis),
            lambda x: jax.nn.logsumexp(x, axis),
        ),
        "layer_norm": Case(
            [x, w, b],
            lambda x, w, b: pt.nn.layer_norm(x, w, b, axis),
            lambda x, w, b: _layer_norm(np, x, w.reshape(laid), b.reshape(laid), axis),
            lambda x, w, b: F.layer_norm(x.movedim(axis, -1), w.shape, w, b).movedim(-1, axis),
            lambda x, w, b: _layer_norm(jnp, x, w.reshape(laid), b.reshape(laid), axis),
        ),
        "gelu": Case(
            [x],
            pt.nn.gelu,
            lambda x: 0.5 * x * (1 + scipy.special.erf(x * math.sqrt(0.5))),
            F.gelu,
            lambda x: jax.nn.gelu(x, approximate=False),
        ),
        "gelu_tanh": Case(
            [x],
            lambda x: pt.nn.gelu(x, "tanh"),
            _gelu_tanh,
            lambda x: F.gelu(x, approximate="tanh"),
            jax.nn.gelu,
        ),
        "erf": Case([x], pt.erf, scipy.special.erf, torch.erf, jax.lax.erf),
        "concatenate": Case(
            [x, c],
            lambda *xs: pt.concatenate(xs, axis),
            lambda *xs: np.concatenate(xs, axis),
            lambda *xs: torch.cat(xs, axis),
            lambda *xs: jnp.concatenate(xs, axis),
        ),
    }


def product_case(rows: int, inner: int, columns: int) -> Case:
    """Return ``mul_and_shift`` on matrices."""
    rng = np.random.default_rng(0)
    arrays = [
        rng.standard_normal(shape, np.float32) for shape in [(rows, inner), (inner, columns), (columns,)]
    ]
    return Case(
        arrays,
        pt.mul_and_shift,
        lambda x, w, b: x @ w + b,
        lambda x, w, b: torch.addmm(b, x, w),
        lambda x, w, b: x @ w + b,
    )
