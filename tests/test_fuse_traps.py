"""Code that looks at memory, or that writes to it, while `fuse` has work pending."""

import numpy as np
import pytest
import torch

import portensor as pt

LIBRARIES = pytest.mark.parametrize("array", [np.array, torch.tensor], ids=["numpy", "torch"])


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@LIBRARIES
def test_a_write_through_another_name_cannot_change_a_value_that_was_stored(array):
    u = array(np.zeros((600, 600)))
    other = u[:]

    def f(u, b):
        x = b * 2
        u[:] = x
        other[...] = 5
        return x

    with pytest.raises(TypeError, match="fuse"):
        pt.fuse(f)(u, array(np.ones((600, 600))))


@LIBRARIES
@pytest.mark.parametrize("transform", [pt.fuse, pt.jit])
def test_a_slice_of_a_pending_value_has_the_librarys_strides(array, transform):
    def f(a):
        x = (a * 2)[1:-1, 1::3].T
        return x.strides if array is np.array else (x.stride(), x.stride(1), x.stride(dim=-2))

    a = array(normal(600, 600))
    assert transform(f)(a) == f(a)


@LIBRARIES
def test_the_closure_of_a_transform_may_index_an_argument(array):
    def descend(x, w):
        for i in range(2):
            w = w - 0.01 * pt.grad(lambda w, i=i: ((x[i : i + 8] @ w) ** 2).mean())(w)
        return w

    x, w = array(normal(20, 4)), array(normal(4))
    np.testing.assert_allclose(pt.fuse(descend)(x, w), descend(x, w))


def test_a_power_has_the_same_bits_on_every_call():
    @pt.fuse
    def f(a):
        y = (a * 2) ** 3
        for _ in range(1500):
            a[0] * 2
        return y

    a = normal(512, 512).astype(np.float32)
    np.testing.assert_array_equal(f(a), f(a))


def test_torch_notices_a_write_to_a_tensor_that_it_saved():
    def f(a):
        x = a * 2
        loss = (torch.ones_like(a).requires_grad_() * x).sum()
        x += a * 2
        loss.backward()

    with pytest.raises(RuntimeError, match="inplace"):
        pt.fuse(f)(torch.ones(600, 600))


def test_an_array_that_was_made_read_only_cannot_be_updated():
    def f(a):
        x = a * 2
        x.setflags(write=False)
        x += 1

    with pytest.raises(ValueError, match="read-only"):
        pt.fuse(f)(np.ones((600, 600)))


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("pending", [False, True])
def test_a_pullback_does_not_see_a_later_write_to_a_captured_array(size, pending):
    def f(x, w):
        w = w + 0 if pending else w
        y, pullback = pt.vjp(lambda x: x * w, x)
        w *= 2
        return pullback(y * 0 + 1)[0], w

    gradient, w = pt.fuse(f)(np.ones(size), np.ones(size))
    assert (set(gradient), set(w)) == ({1}, {2})
