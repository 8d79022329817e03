"""The spec of the CTC loss. Lengths are tuples here, since a spec has one array of indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import INF, NAN, by_torch, f32, i32, moderate, ones, sample


@st.composite
def _sequences(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    times, width = draw(st.sampled_from([(6, 3), (4, 3), (1, 1), (3, 0), (0, 2), (24, 9), (2, 4)]))
    count, classes = draw(st.sampled_from([3, 1, 2, 0])), draw(st.sampled_from([3, 2, 6]))
    blank = draw(st.sampled_from([0, classes - 1]))
    scores = draw(moderate(dtypes, (times, count, classes), finite=True))
    if scores.dtype.kind == "f" and draw(st.booleans()):
        scores.flat[::7] = -INF
    labels = draw(some.indices((count, width), classes - 1, negative=False))
    labels += labels >= blank
    frames, lengths = (
        tuple(most - draw(st.integers(0, most)) for _ in range(count)) for most in (times, width)
    )
    form = draw(st.sampled_from(["padded", "joined", "single"]))
    if form == "single" and count:
        scores, labels, frames, lengths = scores[:, 0], labels[0], frames[:1], lengths[:1]
    elif form == "joined":
        labels = labels[np.arange(width) < np.reshape(lengths, (count, 1))]
    reduction = draw(st.sampled_from(["none", "mean", "sum"]))
    return Call(scores, labels, frames, lengths, blank, reduction, draw(st.booleans()))


def _losses(
    scores: Any,
    targets: Any,
    frames: Sequence[int],
    lengths: Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Expected:
    batch = scores if scores.ndim == 3 else scores[:, None]
    rows = np.split(targets, np.cumsum(lengths, dtype=int)) if targets.ndim == 1 else targets
    pairs = np.zeros((2, len(frames)))
    for n, (times, length) in enumerate(zip(frames, lengths, strict=True)):
        own, loss = batch[:times, n : n + 1], INF if length else 0  # torch refuses to have no frames.
        if times:
            loss = by_torch("ctc_loss", own, rows[n][None, :length], (times,), (length,), blank, "sum")
        # Each frame rounds a partial sum, and those errors add up as a random walk.
        size = (np.nan_to_num(abs(own), posinf=0).max(axis=-1) + 1).sum() * math.sqrt(times)
        pairs[:, n] = 0 if zero_infinity and loss == INF else loss, size
    if reduction == "mean":
        return Expected(*(pairs / np.maximum(lengths, 1)).sum(axis=1) / len(frames))
    return Expected(*(pairs.reshape(2, *scores.shape[1:-1]) if reduction == "none" else pairs.sum(axis=1)))


def _a_shift_counts_once_a_frame(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    scores, *rest = call.args[:5]
    before, after = (run(pt.nn.ctc_loss, x, *rest, "none") for x in (scores, scores - 8))
    return after, before + 8 * np.reshape(rest[1], before.shape)


_LN2 = math.log(2)
_EVEN = f32(np.full((3, 1, 2), -_LN2))
_PADDED = f32([[[-_LN2, -_LN2]], [[-_LN2, -_LN2]], [[NAN, INF]]])
_ONE, _TWICE = i32([[1]]), i32([[1, 1]])

SPECS = [
    Spec(
        pt.nn.ctc_loss,
        "real",
        _sequences,
        _losses,
        ulps=1,
        pace=0.2,
        indices=1,
        example=Call(
            sample(5, 4, 4), i32([[1, 2], [2, 2], [1, 0], [2, 1]]), (5, 4, 3, 5), (2, 2, 1, 0), 0, "none"
        ),
        laws=[_a_shift_counts_once_a_frame],
        edges=[
            # A repeated label needs a blank between, so three frames spell it in one way, and two in none.
            Edge(Call(_EVEN, _TWICE, (3,), (2,), reduction="sum"), f32(3 * _LN2)),
            Edge(Call(_EVEN, _TWICE, (2,), (2,)), f32(INF)),
            Edge(Call(_EVEN, _TWICE, (2,), (2,), zero_infinity=True), f32(0)),
            Edge(Call(_PADDED, i32([[1, -100]]), (2,), (1,)), f32(math.log(4 / 3))),
            Edge(Call(_PADDED, _ONE, (3,), (1,)), f32(NAN)),
        ],
        refusals=[
            Refusal(Call(ones(3), _ONE, (3,), (1,)), ValueError, r"log_probs must be .*\(3,\)"),
            Refusal(Call(_EVEN, _ONE, (3,), (1,), 2), ValueError, "blank must be one of the 2 classes"),
            Refusal(Call(_EVEN, _TWICE.T, (3,), (1,)), ValueError, r"targets is \(2, 1\)"),
            Refusal(Call(_EVEN, _ONE, (3, 3), (1,)), ValueError, r"input_lengths is \(2,\)"),
            Refusal(Call(_EVEN, _ONE, (3,), (1.0,)), TypeError, "target_lengths must hold integers"),
            Refusal(Call(_EVEN, ones(1, 1), (3,), (1,)), TypeError, "targets must hold integers"),
            Refusal(Call(_EVEN, _ONE + 1, (3,), (1,)), IndexError, "out of range"),
            Refusal(Call(_EVEN, _ONE, (3,), (1,), 0, "max"), ValueError, "reduction must be"),
        ],
        kinks=[
            Edge(Call(_PADDED, _ONE, (2,), (1,)), [[[-1 / 3, -2 / 3]], [[-1 / 3, -2 / 3]], [[0, 0]]]),
            Edge(Call(_EVEN, _TWICE, (2,), (2,), zero_infinity=True), np.zeros((3, 1, 2))),
            Edge(Call(f32([[[-INF, 0]], [[0, -INF]]]), _ONE, (2,), (1,)), [[[0, -1]], [[-1, 0]]]),
        ],
    )
]
