"""What the public suite array-api-tests found in the namespaces of traced arrays."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portensor as pt


def test_a_repaired_function_shows_the_signature_of_the_standard():
    def check(x):
        xp = pt.array_namespace(x)
        assert {"n", "axis", "norm"} <= inspect.signature(xp.fft.rfft).parameters.keys()
        assert "dtype" in inspect.signature(xp.full).parameters
        return x

    check(np.ones(()))
    pt.grad(check)(1.0)


@pytest.mark.parametrize("batch", [0, 1, 2])
def test_pinv_takes_an_array_of_tolerances(batch):
    def total(x, rtol):
        return pt.array_namespace(x).linalg.pinv(x, rtol=rtol).sum()

    of_x, of_rtol = pt.grad(total, argnums=(0, 1))(np.full((batch, 1, 1), 2.0), np.full(batch, 1e-6))
    assert_allclose(of_x, np.full((batch, 1, 1), -0.25), strict=True)
    assert_allclose(of_rtol, np.zeros(batch), strict=True)
