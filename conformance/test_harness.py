"""The checks fail when an op is wrong."""

import dataclasses
import functools

import numpy as np
import pytest

import portensor as pt
from portensor.base.types import Array, Weight
from portensor.dispatch import op as make_op
from portensor_conformance import CHECKS, SPECS, TARGETS, Effort
from portensor_conformance.applicability import NotApplicable
from portensor_conformance.fusing import UNFUSED, assert_fuses


def test_a_numpy_scalar_is_caught():
    @functools.wraps(pt.erf)
    def faulty(x):
        return pt.erf(x)[()]

    with pytest.raises(AssertionError, match="not an array"):
        CHECKS["values"](dataclasses.replace(SPECS["erf"], op=faulty), TARGETS["numpy"](), Effort())


def test_a_value_that_a_recording_keeps_is_caught(monkeypatch):
    def stale(function):
        results = []

        def jitted(*arrays):
            results.extend([] if results else [function(*arrays)])
            return results[0]

        return jitted

    monkeypatch.setattr(pt, "jit", stale)
    with pytest.raises(AssertionError, match="was expected"):
        CHECKS["jit"](SPECS["erf"], TARGETS["numpy"](), Effort())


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


@pytest.mark.parametrize(
    ("check", "changes", "words"),
    [
        ("kinks", {"kinks": ()}, "no kinks"),
        ("machinery", {}, "no compiler"),
        ("values", {"dtypes": []}, "no case"),
    ],
)
def test_a_check_with_nothing_to_ask_is_skipped(check, changes, words):
    with pytest.raises(pytest.skip.Exception, match=words) as caught:
        CHECKS[check](dataclasses.replace(SPECS["erf"], **changes), TARGETS["numpy"](), Effort())
    assert caught.type is NotApplicable


@make_op("real")
def untraceable(x: "Array") -> "Array":
    return pt.erf(x) if x.ndim > 1 or float(pt.array_namespace(x).sum(x)) else x


def uncached(x):
    def body(x: "Array") -> "Array":
        return x * 2

    return make_op("real")(body)(x)


def reweighted(x, alpha: "Weight" = 1):
    return pt.erf(x) if alpha == 1 else uncached(x)


@pytest.mark.parametrize(
    ("op", "words"),
    [
        (untraceable, "not fused: on numpy: untraceable, as written"),
        (uncached, "the same call was traced again"),
        (reweighted, "traced again for a new alpha"),
    ],
)
@pytest.mark.usefixtures("unshrunk")
def test_an_op_that_stops_fusing_is_caught(op, words):
    with pytest.raises(AssertionError, match=words):
        CHECKS["fusion"](dataclasses.replace(SPECS["erf"], op=op), TARGETS["numpy"](), Effort())


@pytest.mark.parametrize("op", UNFUSED)
def test_an_op_that_is_declared_not_to_fuse_does_not(op):
    call = SPECS[op].example
    with pytest.raises(AssertionError, match="not fused"):
        assert_fuses(SPECS[op], call, [np.array(x) for x in call.arrays()])
