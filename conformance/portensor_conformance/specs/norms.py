"""Specs of the normalisation layers other than ``layer_norm``.

torch's squares overflow and its variance cancels, so it is given slices that have been moved and scaled to
about 1, which changes nothing but ``eps``.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st

import portensor as pt

from .. import strategies as some
from ..spec import Call, Edge, Expected, Refusal, Spec
from .building import (
    BAD_SLICES,
    INF,
    NAN,
    Pairs,
    axes_in,
    by_slice,
    by_torch,
    f32,
    moderate,
    ones,
    put,
    sample,
    shifted,
)

_EPSILONS = st.sampled_from([1e-5, 0.1, 0])


def _tamed(values: Any, eps: float) -> tuple[Any, float]:
    """Scale a slice and ``eps`` by a power of two, which is exact."""
    _, exponent = math.frexp(max(float(np.max(abs(values), initial=0, where=np.isfinite(values))), eps**0.5))
    return np.ldexp(values, -exponent), math.ldexp(eps, -2 * exponent)


def _laid(parameter: Any, default: float, x: Any, axes: list[int]) -> Any:
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    return default if parameter is None else parameter.reshape(shape)


def _rms_norm(x: Any, weight: Any = None, axis: Any = -1, *, eps: float) -> Expected:
    def one(values: list[float], weights: list[float]) -> Pairs:
        row, floor = _tamed(np.asarray(values), eps)
        return [(y, abs(y)) for y in by_torch("rms_norm", row, row.shape, np.asarray(weights), floor)]

    return by_slice(one, axis, x, _laid(weight, 1.0, x, axes_in(x, axis)))


def _group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Expected:
    def one(values: list[float]) -> Pairs:
        if not values:
            return []
        halves = np.asarray(values) / 2
        row, floor = _tamed(halves - halves[0], eps / 4)
        found = by_torch("group_norm", np.stack([row, row])[:, None], 1, eps=floor)[0, 0]
        return [(y, np.ptp(found)) for y in found]  # Errors scale with the range of the slice.

    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    value, reach = (each.reshape(x.shape) for each in by_slice(one, -1, grouped))
    weight, bias = _laid(weight, 1, x, [1]), _laid(bias, 0, x, [1])
    return Expected(value * weight + bias, reach * abs(weight) + abs(bias))


def _instance_norm(x: Any, **options: Any) -> Expected:
    return _group_norm(x, x.shape[1], **options) if x.size else Expected(x, 0)


def _batch_norm(
    x: Any,
    mean: Any = None,
    var: Any = None,
    weight: Any = None,
    bias: Any = None,
    axis: int = 1,
    eps: float = 1e-5,
) -> Expected:
    if not x.size:
        return Expected(x, 0)
    if mean is None:  # The whole batch is one sample, with a group for each channel.
        found = _group_norm(np.moveaxis(x, axis, 0)[None], x.shape[axis], weight, bias, eps)
        return Expected(*(np.moveaxis(each[0], 0, axis) for each in found))
    # torch scales x and the mean before it subtracts them, which cancels. It also refuses an eps of 0.
    centred = np.moveaxis(x - _laid(mean, 0, x, [axis % x.ndim]), axis, 0)[None]
    found = by_torch(
        "batch_norm", centred, np.zeros_like(mean), var + (eps - 1e-300), weight, bias, eps=1e-300
    )
    value = np.moveaxis(found[0], 0, axis)
    return Expected(value, abs(value) + 2 * abs(_laid(bias, 0, x, [axis % x.ndim])))


@st.composite
def _parameters(draw: st.DrawFn, dtypes: st.SearchStrategy[str], shape: Any, *names: str) -> dict[str, Any]:
    return {name: draw(moderate(dtypes, shape, finite=True)) for name in names if draw(st.booleans())}


@st.composite
def _slices(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes())
    x, axis = draw(some.arrays(dtypes, shape, extreme=True)), draw(some.axes_of(shape))
    weight = draw(_parameters(dtypes, tuple(shape[each] for each in axes_in(x, axis)), "weight"))
    return Call(x, **weight, axis=axis, eps=draw(_EPSILONS))


@st.composite
def _groups(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape, groups = draw(some.shapes(2, 4)), draw(st.integers(1, 3))
    shape = put(shape, 1, shape[1] * groups)
    x = draw(some.arrays(dtypes, shape, extreme=True))
    return Call(x, groups, **draw(_parameters(dtypes, shape[1:2], "weight", "bias")), eps=draw(_EPSILONS))


@st.composite
def _instances(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(3, 4))
    x = draw(some.arrays(dtypes, shape, extreme=True))
    return Call(x, **draw(_parameters(dtypes, shape[1:2], "weight", "bias")), eps=draw(_EPSILONS))


@st.composite
def _channels(draw: st.DrawFn, dtypes: st.SearchStrategy[str]) -> Call:
    shape = draw(some.shapes(1, 4))
    axis = draw(some.axis_of(shape))
    if draw(st.booleans()):
        parameters = draw(_parameters(dtypes, (shape[axis],), "weight", "bias"))
        return Call(
            draw(some.arrays(dtypes, shape, extreme=True)), **parameters, axis=axis, eps=draw(_EPSILONS)
        )
    mean, var = (draw(moderate(dtypes, (shape[axis],), finite=True)) for _ in range(2))
    return Call(
        draw(moderate(dtypes, shape)),
        mean,
        np.where(var == 0, var.dtype.type(1), abs(var).astype(var.dtype)),
        **draw(_parameters(dtypes, (shape[axis],), "weight", "bias")),
        axis=axis,
        # The checks of derivatives make variances negative. With 4 that works, and otherwise the NaN that
        # tells them to move on needs an element to show in.
        eps=draw(st.sampled_from([4] if 0 in shape else [4, 1e-5, 0])),
    )


def _scale_changes_only_eps(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    options = call.kwargs | {"eps": call.kwargs["eps"] * 16}
    return run(pt.nn.rms_norm, np.asarray(call.args[0] * 4), **options), run(
        pt.nn.rms_norm, *call.args, **call.kwargs
    )


def _one_group_is_layer_norm(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x = call.args[0]
    return run(pt.nn.group_norm, x, 1), run(pt.nn.layer_norm, x, axis=tuple(range(1, x.ndim)))


def _is_a_group_for_each_channel(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    x = call.args[0]
    return run(pt.nn.instance_norm, x, **call.kwargs), run(
        pt.nn.group_norm, x, x.shape[1] or 1, **call.kwargs
    )


def _mean_takes_a_shift_off(run: Callable[..., Any], call: Call) -> tuple[Any, Any]:
    """With the batch's own statistics, it is a layer norm over the other axes."""
    if len(call.args) == 1:
        x, axis = call.args[0], call.kwargs["axis"]
        others = tuple(each for each in range(x.ndim) if each != axis % x.ndim)
        return run(pt.nn.batch_norm, x, axis=axis), run(pt.nn.layer_norm, x, axis=others)
    x, mean, var = call.args
    return run(pt.nn.batch_norm, shifted(x), shifted(mean), var, **call.kwargs), run(
        pt.nn.batch_norm, *call.args, **call.kwargs
    )


def _bad_eps(*args: Any) -> Refusal:
    return Refusal(Call(*args, eps=-1), ValueError, "eps must be finite and not negative")


SPECS = [
    Spec(
        pt.nn.rms_norm,
        "real",
        _slices,
        _rms_norm,
        ulps=6,
        example=Call(sample(4, 5), sample(5), eps=1e-6),
        laws=[_scale_changes_only_eps],
        edges=[
            Edge(Call(f32([[3e38, -3e38], [0, 0], [INF, 1]])), f32([[1, -1], [0, 0], [NAN, 0]])),
            Edge(Call(f32([1e-30, -1e-30]), eps=0), f32([1, -1])),
            Edge(Call(f32([2.0**-60])), f32([2.0**-48.5])),
            Edge(Call(np.array([2.0**-900])), np.array([2.0**-874])),
            Edge(Call(np.array([300, -300], "float16")), np.array([1, -1], "float16")),
        ],
        refusals=[
            *BAD_SLICES,
            _bad_eps(ones(3)),
            Refusal(Call(ones(3, 2), ones(3)), ValueError, r"weight is \(3,\), but the normalised axes"),
        ],
        kinks=[Edge(Call(f32([[0, 0], [3e38, -3e38]]), eps=0.25), [[2, 4], [0, 0]])],
    ),
    Spec(
        pt.nn.group_norm,
        "real",
        _groups,
        _group_norm,
        ulps=6,
        example=Call(sample(4, 6, 3), 2, sample(6), sample(1, 6)[0]),
        laws=[_one_group_is_layer_norm],
        edges=[
            Edge(Call(f32([[3e38, -3e38, 3e38, 3e38, 1e8, 1e8 + 1024]]), 3), f32([[1, -1, 0, 0, -1, 1]])),
            Edge(Call(f32([[NAN, 1, 5, 5]]), 2, bias=f32([1, 2, 3, 4])), f32([[NAN, NAN, 3, 4]])),
        ],
        refusals=[
            _bad_eps(ones(2, 2), 1),
            Refusal(Call(ones(4), 2), ValueError, "x must have a batch axis and a channel axis"),
            Refusal(Call(ones(2, 4), 3), ValueError, "num_groups must be positive and divide the 4 channels"),
            Refusal(Call(ones(2, 4), 0), ValueError, "num_groups must be positive"),
            Refusal(Call(ones(2, 4), 2.0), TypeError, "num_groups must be an integer"),
            Refusal(Call(ones(2, 4), 2, ones(2)), ValueError, r"weight is \(2,\), but the channels of x"),
        ],
        kinks=[Edge(Call(f32([[5, 5, 3e38, -3e38]]), 2, eps=0.25), [[-1, 1, 0, 0]])],
    ),
    Spec(
        pt.nn.instance_norm,
        "real",
        _instances,
        _instance_norm,
        ulps=6,
        example=Call(sample(4, 3, 5), weight=sample(3), bias=sample(1, 3)[0]),
        laws=[_is_a_group_for_each_channel],
        edges=[
            Edge(Call(f32([[[3e38, -3e38], [1e8, 1e8 + 1024]]])), f32([[[1, -1], [-1, 1]]])),
            Edge(Call(f32([[[NAN, 1], [5, 5]]]), bias=f32([1, 2])), f32([[[NAN, NAN], [2, 2]]])),
        ],
        refusals=[
            _bad_eps(ones(2, 2, 2)),
            Refusal(Call(ones(2, 4)), ValueError, "x must have a batch, channels and a spatial axis"),
            Refusal(
                Call(ones(2, 4, 3), weight=ones(3)), ValueError, r"weight is \(3,\), but the channels of x"
            ),
        ],
        kinks=[Edge(Call(f32([[[5, 5], [3e38, -3e38]]]), eps=0.25), [[[-1, 1], [0, 0]]])],
        pace=0.3,
    ),
    Spec(
        pt.nn.batch_norm,
        "real",
        _channels,
        _batch_norm,
        ulps=4,
        example=Call(sample(4, 5, 3), sample(5), abs(sample(1, 5)[0]), sample(2, 5)[0], sample(3, 5)[0]),
        laws=[_mean_takes_a_shift_off],
        edges=[
            Edge(
                Call(f32([[1e8 + 8, INF, NAN]]), f32([1e8, 0, 0]), f32([9, 1, 1]), eps=0),
                f32([[8 / 3, INF, NAN]]),
            ),
            Edge(Call(f32([[3, 4]]), f32([3, 3]), f32([0, 0]), eps=0.25), f32([[0, 2]])),
            Edge(Call(np.array([[300], [-300]], "float16")), np.array([[1], [-1]], "float16")),
            Edge(
                Call(f32([[3e38, 1e8, 5, NAN], [-3e38, 1e8 + 1024, 5, 1]])),
                f32([[1, -1, 0, NAN], [-1, 1, 0, NAN]]),
            ),
            Edge(Call(f32([[7, 8]]), bias=f32([1, 2])), f32([[1, 2]])),
        ],
        refusals=[
            _bad_eps(ones(2, 3), ones(3), ones(3)),
            Refusal(Call(ones(3), ones(3), ones(3)), ValueError, "axis 1 is out of range"),
            Refusal(Call(ones(2, 3), ones(3), ones(2)), ValueError, r"var is \(2,\), but the channels of x"),
            Refusal(
                Call(ones(2, 3), ones(3)), TypeError, "give both mean and var, or neither; got only mean"
            ),
            Refusal(Call(ones(2, 3), var=ones(3)), TypeError, "got only var"),
        ],
        kinks=[Edge(Call(f32([[5, 3e38], [5, -3e38]]), eps=0.25), [[-2, 0], [2, 0]])],
    ),
]
