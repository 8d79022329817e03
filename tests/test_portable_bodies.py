"""The functions that have no spec, on libraries and devices that give little, and ops on negative axes."""

import inspect

import array_api_strict as strict
import minimal
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor_conformance import SPECS

X = np.asarray([[0, 2, 0, -1], [3, 0, 0, 5]], "float32")


def draws(x):
    rng = pt.random.default_rng(0, like=x).fold_in(3)
    found = [rng.normal(x, 2), rng.uniform(x, x + 1), rng.bernoulli(x * 0 + 0.5), rng.integers(9, size=3)]
    found += [rng.categorical(x), rng.permutation(x, -1), rng.permutation([4, 5, 6])]
    return [*found, pt.random.xavier_normal(rng, (2, 3)), pt.nn.dropout(x, rng=rng)]


def steps(x):
    optimizer, params = pt.optim.adamw(0.1), [x, x + 1, 0.5]
    gradients, norm = pt.optim.clip_by_global_norm(params, 1)
    return [*optimizer.update(gradients, optimizer.init(params), params)[0], norm]


def sparse(x):
    a = pt.sparse.from_dense(x)
    joined = pt.sparse.sum_duplicates(pt.multiply_dim(a, [1, 2], 0, c=a))
    empty = pt.sparse.from_dense(x * 0)
    return [joined.values, pt.sparse.to_dense(pt.concatenate([a, empty], -1)), pt.sparse.matmul(a.T, x)]


def quantized(x):
    q = pt.quantize.quantize(x, 4, block=3)
    return [q.codes, pt.quantize.dequantize(q), pt.nn.linear(x, q)]


def booleans(x):
    return [*pt.nn.max_pool1d(x > 0, 2, padding=1, return_indices=True), pt.cumulative_max(x > 0, 1)]


def options_in_arrays(x):
    widths = pt.convert(np.asarray([[0, 1], [1, 3]], "int32"), like=x)
    return [pt.pad(x, widths), *pt.split(x, widths[1, :], -1), pt.einsum("ii", x[:, :2])]


@pytest.mark.parametrize(
    "like",
    [minimal.xp.zeros((1,)), strict.zeros(1, dtype=strict.float32, device=strict.Device("no_float64"))],
    ids=["minimal", "no float64"],
)
@pytest.mark.parametrize("function", [draws, steps, sparse, quantized, booleans, options_in_arrays])
def test_the_least_that_the_standard_allows(function, like):
    found = function(pt.convert(X, like=like))
    assert all(y.device == like.device for y in found)
    for actual, expected in zip(pt.to_numpy(found), function(X), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def axes_of(spec):
    """Return the bound arguments of a spec's example, and the names of those that are axes."""
    bound = inspect.signature(spec.op).bind(*spec.example.args, **spec.example.kwargs)
    bound.apply_defaults()
    return bound, [name for name, value in bound.arguments.items() if "axis" in name and value is not None]


@pytest.mark.parametrize("name", [name for name, spec in SPECS.items() if axes_of(spec)[1]])
def test_an_axis_may_count_from_either_end(name):
    spec, arrays = SPECS[name], SPECS[name].example.arrays()
    rank, names = arrays[0].ndim + (name == "one_hot"), axes_of(spec)[1]

    def results(x, shift):
        def call(*args, **kwargs):
            bound = inspect.signature(spec.op).bind(*args, **kwargs)
            bound.apply_defaults()
            for each in names:
                axis = (np.asarray(bound.arguments[each]) % rank - shift).tolist()
                bound.arguments[each] = tuple(axis) if isinstance(axis, list) else axis
            return spec.op(*bound.args, **bound.kwargs)

        found = spec.example.on(call, [x, *arrays[1:]])
        return found if isinstance(found, tuple) else (found,)

    def with_gradient(shift):
        if arrays[0].dtype.kind != "f":
            return results(arrays[0], shift)
        return *results(arrays[0], shift), pt.grad(lambda x: np.sin(results(x, shift)[0]).sum())(arrays[0])

    for negative, positive in zip(with_gradient(rank), with_gradient(0), strict=True):
        assert_array_equal(negative, positive, strict=True)
