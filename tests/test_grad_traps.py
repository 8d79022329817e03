"""Ways in which a gradient could be lost, or a function could mean something else under a transform."""

import array_api_strict
import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt

X = np.asarray([1.0, 2.0, 3.0])
DATA = da.from_array(np.arange(12.0).reshape(4, 3), chunks=(2, 3))


@pytest.mark.parametrize(
    "f",
    [
        lambda w: DATA.dot(w),
        lambda w: da.tensordot(DATA, w, 1),
        lambda w: da.full_like(DATA, w[0]),
        lambda w: da.map_blocks(np.multiply, DATA, w),
        lambda w: DATA.map_blocks(lambda block: block * w),
        da.from_array,
    ],
)
def test_dask_cannot_swallow_a_differentiated_value(f):
    with pytest.raises(pt.GradientError, match="would lose"):
        pt.grad(lambda w: f(w).sum())(X)


@pytest.mark.parametrize("move", [np.asarray, torch.asarray])
def test_a_traced_integer_index_gives_a_view(move):
    def f(x, rows):
        y = pt.array_namespace(x).zeros_like(x)
        for i in rows:
            y[i][0] = x[i, 1]
        return y.sum()

    value, gradient = pt.value_and_grad(f)(move([[1.0, 2.0], [4.0, 3.0]]), move([0, 1]))
    assert value == 5
    assert_array_equal(gradient, [[0, 1], [0, 1]])


def test_traced_scalars_hash_as_their_values():
    ids = np.asarray([0, 1, 1, 1])
    assert pt.value_and_grad(lambda x, ids: x.sum() / len(set(ids)))(X, ids)[0] == 3
    assert pt.fuse(lambda ids: sum({0: 1.0, 1: 2.0}[i] for i in ids))(ids) == 7


@pytest.mark.parametrize("name", ["mean", "max"])
def test_a_count_does_not_overflow_float16(name):
    gradient = pt.grad(lambda x: getattr(x, name)() * 1024)(np.ones(70_000, np.float16))
    assert_array_equal(gradient, np.float16(1024 / 70_000))


def test_torch_runs_a_custom_forward_once():
    def forward(x):
        mask = (torch.rand(x.shape) < 0.5).float()
        return x * mask, mask

    dropout = pt.custom_vjp(lambda x: forward(x)[0])
    dropout.defvjp(forward, lambda mask, g: (g * mask,))
    x = torch.ones(64, requires_grad=True)
    y = dropout(x)
    assert_array_equal(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y.detach())
    with pytest.raises(pt.GradientError, match="another output"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_custom_function_may_not_capture_a_tensor_that_needs_a_gradient():
    w = torch.ones(2, requires_grad=True)
    scaled = pt.custom_vjp(lambda x: x * w)
    scaled.defvjp(lambda x: (x * w, None), lambda _, g: (g * w,))
    with pytest.raises(pt.GradientError, match="not an argument"):
        scaled(torch.ones(2, requires_grad=True))


def test_torchs_no_grad_counts_inside_the_function_only():
    def f(x):
        with torch.no_grad():
            fixed = pt.add_dim(x, x * 1, 0)
        return (fixed * x).sum()

    assert_array_equal(pt.grad(f)(torch.ones(2)), [2, 2])
    with torch.no_grad():
        assert_array_equal(pt.grad(lambda x: (x * x).sum())(torch.ones(2)), [2, 2])


def test_checkpoint_keeps_aliases():
    def doubled(a, b):
        a *= 2
        return a * b

    def through_a_view(x):
        y = x * 1
        part = pt.checkpoint(lambda a: a[:2])(y)
        part *= 2
        return y.sum()

    assert pt.value_and_grad(lambda x: pt.checkpoint(doubled)(y := x * 1, y).sum())(X)[0] == 56
    assert_array_equal(pt.grad(through_a_view)(X), [2, 2, 1])


def test_writes_that_tracers_cannot_see_are_errors():
    def through_asarray(x):
        np.asarray(np.zeros_like(x))[0] = 1
        return x.sum()

    def into_a_plain_array(x):
        np.zeros(3)[0] = x[0]

    for f in (through_asarray, into_a_plain_array):
        with pytest.raises(pt.GradientError):
            pt.grad(f)(X)


def test_second_derivatives_where_operators_refuse_tracers():
    x = array_api_strict.asarray(X)
    assert_allclose(pt.to_numpy(pt.hvp(lambda x: pt.array_namespace(x).sum(x**3), x, x)), 6 * X * X)


def test_scalars_and_lists_beside_tracers():
    for ones in (torch.ones(2), jnp.ones(2)):
        assert_allclose(pt.grad(lambda x: (np.sqrt(4.0) / x).sum())(ones), [-2, -2])
    assert_array_equal(pt.grad(lambda x: pt.multiply_dim(x, [1, 2, 3], 1).sum())(DATA), [X] * 4)
    assert_array_equal(pt.fuse(lambda x: pt.add_dim(x, x, 0, beta=x[1]))(X), 3 * X)
