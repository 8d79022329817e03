"""The checks fail when an op is wrong."""

import dataclasses
import functools

import pytest

import portensor as pt
from portensor_conformance import CHECKS, SPECS, TARGETS, Effort


def test_a_numpy_scalar_is_caught():
    @functools.wraps(pt.erf)
    def faulty(x):
        return pt.erf(x)[()]

    with pytest.raises(AssertionError, match="not an array"):
        CHECKS["values"](dataclasses.replace(SPECS["erf"], op=faulty), TARGETS["numpy"](), Effort())


@pytest.mark.parametrize("op", ["erf", "conv2d", "top_k"])
def test_a_few_seeds_or_a_full_run_leave_nothing_out(op, target):
    for check in CHECKS:
        assert Effort(full=1).runs(check, SPECS[op], target)
        assert any(Effort(seed=seed).runs(check, SPECS[op], target) for seed in range(5))
    assert all(Effort().runs(check, SPECS[op], target) for check in ("values", "out", "refusals"))


def test_a_wrong_value_is_caught_on_every_target(target):
    @functools.wraps(pt.erf)
    def faulty(x):
        return pt.erfc(x)

    with pytest.raises(AssertionError, match="was expected"):
        CHECKS["values"](dataclasses.replace(SPECS["erf"], op=faulty), target, Effort())
