"""The checks fail when an op is wrong."""

import dataclasses
import functools

import numpy as np
import pytest

import portensor as pt
from portensor_conformance import CHECKS, SPECS, TARGETS, Effort


def slightly_off(result, a):
    return np.asarray(result * 1.0001, result.dtype)


def widened(result, a):
    return result.astype(np.promote_types(result.dtype, np.float64))


def scalar(result, a):
    return result[()]


def mutating(result, a):
    if isinstance(a, np.ndarray) and a.flags.writeable:
        a[...] = 0
    return result


def computing(result, a):
    a.compute()
    return result


@pytest.mark.parametrize("order", [1, 2])
def test_a_wrong_derivative_is_caught(order):
    @functools.wraps(pt.erf)
    def faulty(x):
        return pt.erf(x) + 0.01 * (x - pt.stop_gradient(x)) ** order

    with pytest.raises(AssertionError, match="finite differences"):
        CHECKS["derivatives"](dataclasses.replace(SPECS["erf"], op=faulty), TARGETS["numpy"](), Effort())


@pytest.mark.parametrize("fault", [slightly_off, widened, scalar, mutating, computing])
def test_a_faulty_op_is_caught(fault):
    @functools.wraps(pt.erf)
    def faulty(x):
        return fault(pt.erf(x), x)

    target = TARGETS["dask" if fault is computing else "numpy"]()
    with pytest.raises(AssertionError):
        CHECKS["values"](dataclasses.replace(SPECS["erf"], op=faulty), target, Effort())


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
