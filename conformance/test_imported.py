"""Libraries that have no target of their own."""

import dataclasses

import numpy as np
import pytest

import portensor as pt
from portensor_conformance import SPECS, check, find_target


@pytest.fixture(params=["made_up.minimal", "mlx.core"])
def other(request):
    pytest.importorskip(request.param)
    return find_target(request.param)


@pytest.mark.parametrize("op", ["cdist", "einsum", "lu", "take_along_axis"])
def test_ops_do_without_the_optional_parts_of_the_standard(other, op):
    check(dataclasses.replace(SPECS[op], dtypes=["float32"]), backends=other, examples=8)


def test_the_portable_linalg():
    target, rng = find_target("made_up.minimal"), np.random.default_rng(0)
    a, b = rng.standard_normal((2, 4, 4)), rng.standard_normal((3, 1, 4, 5))
    a[:, 0, 0] = 0
    linalg = pt.array_namespace(target.array(a)).linalg
    for right in (b, b[0, 0, :, 0]):
        found = linalg.solve(target.array(a), target.array(right))
        np.testing.assert_allclose(target.numpy(found), np.linalg.solve(a, right), rtol=1e-11)
    for offset in (-9, -1, 0, 2, 5):
        found = linalg.diagonal(target.array(b), offset=offset)
        np.testing.assert_array_equal(target.numpy(found), np.linalg.diagonal(b, offset=offset))


def test_a_dtype_that_a_library_lacks_is_named(other):
    with pytest.raises(TypeError, match=r"^concatenate: the result needs complex128, which .* lacks"):
        pt.concatenate([other.array(np.ones(1)), other.array(np.ones(1, np.complex64))])
