"""Activations, norms and losses at 64 MiB, beside torch, torch.compile and jax.jit."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import portensor as pt

from .against_peers import PEERS
from .timing import Run, check_agreement, medians, table

Function = Callable[..., Any]
_ROWS, _COLUMNS, _GROUPS = 16384, 1024, 32


class Case(NamedTuple):
    """One job in three forms. Gradients are taken for the first ``learnt`` arrays."""

    name: str
    arrays: list[Any]
    eager: Function
    pure: Function
    options: dict[str, Any]
    learnt: int

    def ours(self, *arrays: Any) -> Any:
        first, *others = arrays
        groups = [_GROUPS] if self.name == "group_norm" else []
        return getattr(pt.nn, self.name)(first, *groups, *others, **self.options)


def _case(
    name: str,
    arrays: list[Any],
    pure: Function,
    eager: Function | None = None,
    learnt: int = 1,
    **options: Any,
) -> Case:
    return Case(name, arrays, eager or partial(getattr(F, name), **options), pure, options, learnt)


def _quiet_softmax(xp: Any, x: Any) -> Any:
    top = xp.clip(xp.amax(x, axis=-1, keepdims=True), min=0)
    terms = xp.exp(x - top)
    return terms / (terms.sum(axis=-1, keepdims=True) + xp.exp(-top))


def _activations(x: Any, slopes: Any) -> Iterator[Case]:
    pure: dict[str, Function] = {
        **{
            name: getattr(jax.nn, name)
            for name in "relu relu6 leaky_relu elu celu selu sigmoid silu mish softplus glu".split()
        },
        "gelu": partial(jax.nn.gelu, approximate=False),
        "logsigmoid": jax.nn.log_sigmoid,
        "softsign": jax.nn.soft_sign,
        "hardtanh": jax.nn.hard_tanh,
        "hardsigmoid": jax.nn.hard_sigmoid,
        "hardswish": jax.nn.hard_swish,
        "tanhshrink": lambda x: x - jnp.tanh(x),
        "hardshrink": lambda x: jnp.where(abs(x) <= 0.5, 0, x),
        "softshrink": lambda x: x - jnp.clip(x, -0.5, 0.5),
    }
    for name, function in pure.items():
        yield _case(name, [x], function)
    yield _case("threshold", [x], lambda x: jnp.where(x <= 0.5, 2.0, x), threshold=0.5, value=2.0)
    yield _case("prelu", [x, slopes], lambda x, w: jnp.where(x > 0, x, w * x), learnt=2)
    yield _case("softmax", [x], jax.nn.softmax, partial(F.softmax, dim=-1))
    yield _case("log_softmax", [x], jax.nn.log_softmax, partial(F.log_softmax, dim=-1))
    yield _case("softmin", [x], lambda x: jax.nn.softmax(-x), partial(F.softmin, dim=-1))
    yield _case("quiet_softmax", [x], partial(_quiet_softmax, jnp), partial(_quiet_softmax, torch))


def _group_norm(x: Any, weight: Any, bias: Any) -> Any:
    groups = jax.nn.standardize(x.reshape(len(x), _GROUPS, -1))
    return groups.reshape(x.shape) * weight[:, None, None] + bias[:, None, None]


def _batch_norm(x: Any, *per_channel: Any) -> Any:
    mean, var, weight, bias = (each[:, None, None] for each in per_channel)
    return (x - mean) * (weight * jax.lax.rsqrt(var + 1e-5)) + bias


def _norms(x: Any, weight: Any, bias: Any) -> Iterator[Case]:
    yield _case(
        "layer_norm", [x, weight, bias], lambda x, w, b: jax.nn.standardize(x) * w + b,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b), learnt=3,
    )  # fmt: skip
    yield _case(
        "rms_norm", [x, weight], lambda x, w: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w,
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), learnt=2, eps=1e-6,
    )  # fmt: skip
    images, weight, bias = x.reshape(-1, 256, 32, 32), weight[:256], bias[:256]
    yield _case(
        "group_norm", [images, weight, bias], _group_norm,
        lambda x, w, b: F.group_norm(x, _GROUPS, w, b), learnt=3,
    )  # fmt: skip
    yield _case("batch_norm", [images, bias, abs(weight) + 1, weight, bias], _batch_norm)


def _picked(x: Any, ids: Any) -> Any:
    return -jnp.take_along_axis(x, ids[:, None], 1).mean()


def _huber(x: Any, y: Any) -> Any:
    return jnp.where(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y) - 0.5).mean()


def _losses(x: Any, chances: Any, ids: Any) -> Iterator[Case]:
    yield _case("cross_entropy", [x, ids], lambda x, ids: _picked(jax.nn.log_softmax(x), ids))
    yield _case("nll_loss", [x, ids], _picked)
    yield _case(
        "binary_cross_entropy_with_logits", [x, chances], lambda x, y: (jax.nn.softplus(x) - x * y).mean()
    )
    yield _case("mse_loss", [x, chances], lambda x, y: ((x - y) ** 2).mean())
    yield _case("l1_loss", [x, chances], lambda x, y: abs(x - y).mean())
    yield _case("huber_loss", [x, chances], _huber)
    yield _case(
        "kl_div", [x, chances], lambda x, y: (jax.scipy.special.xlogy(y, y) - y * x).sum() / len(x),
        reduction="batchmean",
    )  # fmt: skip


def cases(rows: int = _ROWS) -> Iterator[Case]:
    """Yield the jobs. ``rows`` is a multiple of 256."""
    rng = np.random.default_rng(0)
    x, (weight, bias) = (rng.standard_normal((count, _COLUMNS), np.float32) for count in (rows, 2))
    yield from _activations(x, weight)
    yield from _norms(x, weight, bias)
    yield from _losses(x, rng.random(x.shape, np.float32), rng.integers(0, _COLUMNS, rows))


def _chosen(ops: list[str]) -> Iterator[Case]:
    return (case for case in cases() if not ops or case.name in ops)


def large(ops: list[str]) -> None:
    rows: list[list[Any]] = []
    for case in _chosen(ops):
        tensors = [torch.from_numpy(x) for x in case.arrays]
        torch.compiler.reset()
        jitted = partial(jax.jit(case.pure), *map(jnp.asarray, case.arrays))
        runs: dict[str, Run] = {
            "ours": partial(case.ours, *case.arrays),
            "torch": partial(case.eager, *tensors),
            "torch.compile": partial(torch.compile(case.eager, dynamic=False), *tensors),
            "jax.jit": lambda jitted=jitted: jitted().block_until_ready(),  # type: ignore[misc]
        }
        check_agreement(case.name, runs)
        times = medians(runs, rounds=3)
        lead = min(times[peer] for peer in PEERS) / times["ours"]
        rows.append([case.name, *(1e3 * each for each in times.values()), lead])
    if rows:
        rows.append(["geometric mean", *[""] * len(runs), statistics.geometric_mean(row[-1] for row in rows)])
        table("64 MiB of float32 from NumPy, in ms (target: 2x)", ["op", *runs, "x fastest peer"], rows)


def _both_ways(function: Function, tensors: list[Any], cotangent: Any) -> Any:
    return torch.autograd.grad(function(*tensors), [x for x in tensors if x.requires_grad], cotangent)[0]


def through_torch(ops: list[str]) -> None:
    rows = []
    for case in _chosen(ops):
        plain = [torch.from_numpy(x) for x in case.arrays]
        followed = [x.detach().requires_grad_(place < case.learnt) for place, x in enumerate(plain)]
        cotangent = torch.rand_like(case.eager(*plain))
        row: list[Any] = [case.name]
        for way in (
            lambda f, xs=plain: f(*xs),
            lambda f, xs=followed: f(*xs).detach(),
            partial(_both_ways, tensors=followed, cotangent=cotangent),
        ):
            runs: dict[str, Run] = {"ours": partial(way, case.ours), "torch": partial(way, case.eager)}
            check_agreement(case.name, runs)
            ours, theirs = medians(runs, rounds=3).values()
            row += [1e3 * ours, ours / theirs]
        rows.append(row)
    if rows:
        heads = [head for way in ("plain", "requires_grad", "with backward") for head in (way, "/ torch")]
        table("64 MiB of float32 in torch tensors, in ms (target: 1.25 at most)", ["op", *heads], rows)
