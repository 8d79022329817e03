"""Short-time Fourier transforms, sampling between pixels and CTC, beside torch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import portensor as pt

from .timing import Run, check_agreement, medians, table

_rng = np.random.default_rng(0)


class Case(NamedTuple):
    """Two functions of the same arrays, and how many of the arrays, from the first, get a gradient."""

    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    arrays: list[Any]
    leaves: int = 1


def _normal(*shape: int) -> Any:
    return _rng.standard_normal(shape, np.float32)


def _stft(shape: tuple[int, ...], size: int, hop: int, inverse: bool = False) -> Case:
    def framed(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return lambda x, window: function(x, size, hop, window=window, **options)

    arrays = [_normal(*shape), pt.signal.hann_window(size, dtype="float32")]
    if inverse:
        return Case(
            framed(pt.signal.istft), framed(torch.istft), [framed(pt.signal.stft)(*arrays), arrays[1]]
        )
    return Case(framed(pt.signal.stft), framed(torch.stft, return_complex=True), arrays)


def _named(name: str, arrays: list[Any], leaves: int = 1, **options: Any) -> Case:
    ours, theirs = (partial(getattr(each, name), **options) for each in (pt.nn, functional))
    return Case(ours, theirs, arrays, leaves)


def _maps(count: int, rank: int) -> Any:
    return np.eye(rank, rank + 1, dtype=np.float32) + _normal(count, rank, rank + 1) / 8


def _warp(*shape: int, scattered: bool = False, **options: Any) -> Case:
    grid = pt.nn.affine_grid(_maps(shape[0], len(shape) - 2), shape)
    grid = _rng.uniform(-1, 1, grid.shape).astype(np.float32) if scattered else np.ascontiguousarray(grid)
    return _named("grid_sample", [_normal(*shape), grid], 2, align_corners=False, **options)


def _ctc(frames: int, batch: int, classes: int, labels: int) -> Case:
    lengths = [_rng.integers(most * 3 // 4, most + 1, batch) for most in (frames, labels)]
    arrays = [_normal(frames, batch, classes), _rng.integers(1, classes, (batch, labels)), *lengths]
    return _named("ctc_loss", [pt.nn.log_softmax(arrays[0]), *arrays[1:]])


def _deformed_by_torch(x: Any, offset: Any, weight: Any) -> Any:
    """torch has no deformable convolution. This one, for 3 x 3 taps, is its `grid_sample` and a product."""
    batch, channels, size, _ = x.shape
    near, far = torch.arange(-1, 2), torch.arange(size)
    starts = torch.stack(torch.meshgrid(near, near, far, far, indexing="ij"), -1)
    places = offset.unflatten(1, (3, 3, 2)).movedim(3, -1) + (starts[..., :2] + starts[..., 2:])
    grid = places.flip(-1).reshape(batch, 9, -1, 2) * (2 / (size - 1)) - 1
    columns = functional.grid_sample(x, grid, align_corners=True).reshape(batch, channels * 9, -1)
    return (weight.flatten(1) @ columns).unflatten(-1, (size, size))


def _deformed() -> Case:
    arrays = [_normal(4, 64, 56, 56), _normal(4, 18, 56, 56), _normal(64, 64, 3, 3)]
    return Case(partial(pt.nn.deform_conv2d, padding=1), _deformed_by_torch, arrays, 3)


CASES: dict[str, Callable[[], Case]] = {
    "stft, 16 x 160,000, frames of 400": partial(_stft, (16, 160_000), 400, 160),
    "stft, 2,646,000, frames of 2048": partial(_stft, (2_646_000,), 2048, 512),
    "stft, 16 x 160,000, frames of 509": partial(_stft, (16, 160_000), 509, 128),
    "stft, 16,000, frames of 512": partial(_stft, (16_000,), 512, 128),
    "istft, 16 x 160,000, frames of 400": partial(_stft, (16, 160_000), 400, 160, True),
    "istft, 2,646,000, frames of 2048": partial(_stft, (2_646_000,), 2048, 512, True),
    "grid_sample, 16 x 3 x 224 x 224": partial(_warp, 16, 3, 224, 224),
    "grid_sample, 16 x 64 x 56 x 56": partial(_warp, 16, 64, 56, 56),
    "grid_sample, the same at random points": partial(_warp, 16, 64, 56, 56, scattered=True),
    "grid_sample, 1 x 3 x 1024 x 1024": partial(_warp, 1, 3, 1024, 1024),
    "grid_sample, 64 x 1 x 28 x 28": partial(_warp, 64, 1, 28, 28),
    "grid_sample, nearest": partial(_warp, 16, 3, 224, 224, mode="nearest"),
    "grid_sample, bicubic": partial(_warp, 16, 3, 224, 224, mode="bicubic"),
    "grid_sample, reflection": partial(_warp, 16, 3, 224, 224, padding_mode="reflection"),
    "grid_sample, 2 x 4 x 64 x 64 x 64": partial(_warp, 2, 4, 64, 64, 64),
    "affine_grid, 16 x 224 x 224": lambda: _named(
        "affine_grid", [_maps(16, 2)], size=(16, 3, 224, 224), align_corners=False
    ),
    "deform_conv2d, 4 x 64 x 56 x 56": _deformed,
    "ctc_loss, 500 x 32 x 32, 100 labels": partial(_ctc, 500, 32, 32, 100),
    "ctc_loss, 200 x 16 x 1024, 40 labels": partial(_ctc, 200, 16, 1024, 40),
    "ctc_loss, 50 x 16 x 20, 10 labels": partial(_ctc, 50, 16, 20, 10),
}
OPS = {name.partition(",")[0] for name in CASES}


def _both_ways(case: Case, tensors: list[Any], cotangent: Any) -> dict[str, Run]:
    def ours() -> Any:
        pull = pt.vjp(lambda *xs: case.ours(*xs, *case.arrays[case.leaves :]), *case.arrays[: case.leaves])[1]
        return pull(cotangent.numpy())[0]

    leaves = [x.detach().requires_grad_() for x in tensors[: case.leaves]]
    return {
        "ours, both ways": ours,
        "torch, both ways": lambda: torch.autograd.grad(
            case.theirs(*leaves, *tensors[case.leaves :]), leaves, cotangent
        )[0],
    }


def _in_float64(x: Any) -> Any:
    """The reference is in float64, since torch's own rounding in float32 can be larger than ours."""
    return x.to(torch.promote_types(x.dtype, torch.float64)) if x.is_floating_point() or x.is_complex() else x


def compare(ops: list[str]) -> None:
    rows = []
    for name, make in CASES.items():
        if ops and name.partition(",")[0] not in ops:
            continue
        case = make()
        tensors = list(map(torch.from_numpy, case.arrays))
        runs: dict[str, Run] = {"ours": partial(case.ours, *case.arrays)}
        runs["torch"] = partial(case.theirs, *tensors)
        if "nearest" in name:  # A point that is all but halfway between two pixels may round to either.
            assert np.mean(runs["ours"]() != runs["torch"]().numpy()) < 1e-4
        else:
            # A float32 coordinate is good to 1e-4 of a pixel on an axis of 1024.
            exact = {"torch in float64": partial(case.theirs, *map(_in_float64, tensors))}
            check_agreement(name, exact | {"ours": runs["ours"]}, loose="1024 x 1024" in name)
        runs |= _both_ways(case, tensors, torch.randn_like(runs["torch"]()))
        ours, theirs, ours_back, theirs_back = (1e3 * each for each in medians(runs).values())
        rows.append([name, ours, theirs, theirs / ours, ours_back, theirs_back, theirs_back / ours_back])
    heads = ["work", "ours", "torch", "x torch", "both ways, ours", "both ways, torch", "x torch"]
    table("Signals, sampling and CTC on float32 NumPy arrays, in ms", heads, rows)
