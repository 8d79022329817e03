"""Broken backends and ops fail the command at its default settings, and so do their snippets."""

import dataclasses
import functools

import numpy as np
import pytest

import portensor as pt
from portensor_conformance import SPECS, TARGETS, load_specs

pytestmark = pytest.mark.usefixtures("unshrunk")


def assert_caught(done, check, words):
    assert done.status == 1
    failure = done.having("failed")[check]["failure"]
    assert words in failure["error"]
    with pytest.raises(Exception, match=words):
        exec(failure["snippet"], {})


@pytest.mark.parametrize("op", ["erfc", "segment_sum"])
def test_a_sound_library_passes(conform, op):
    done = conform(f"--backend made_up.sound --op {op}")
    assert done.status == 0
    assert {"values", "refusals", "derivatives"} <= set(done.having("passed"))
    assert not done.having("not run")


@pytest.mark.parametrize(
    ("library", "op", "words"),
    [
        ("inexact", "erfc", "was expected"),
        ("widening", "erfc", "the dtype is float64, not float32"),
        ("mutating", "hardshrink", "an input was changed"),
        ("forgetful", "segment_sum", "was expected"),
        ("misplacing", "segment_sum", "device"),
    ],
)
def test_a_broken_backend_is_caught(conform, library, op, words):
    assert_caught(conform(f"--backend made_up.{library} --op {op}"), "values", words)


def replace(monkeypatch, xp, name, faulty):
    """Replace a function for one test, even in the tracers' namespace, which keeps what it first finds."""
    chosen = {name: getattr(xp, name)}
    monkeypatch.setitem(chosen, name, faulty)
    monkeypatch.setattr(xp, name, lambda *args: chosen[name](*args))


def test_a_backend_that_computes_is_caught(conform, monkeypatch):
    xp = pt.backends.array_namespace(TARGETS["dask"]().array(np.ones(1)))
    replace(monkeypatch, xp, "where", lambda c, *others, where=xp.where: where(c.persist(), *others))
    assert_caught(conform("--backend dask --op hardshrink"), "values", "computed during the call")


def test_a_backend_with_a_wrong_gradient_is_caught(conform, monkeypatch):
    pytest.importorskip("torch")
    target = TARGETS["torch"]()
    xp = pt.backends.array_namespace(target.array(np.ones(1)))
    replace(
        monkeypatch, xp, "abs", lambda x: x.abs() + 0.01 * (x - x.detach()) if x.requires_grad else x.abs()
    )
    monkeypatch.setattr(target, "machinery", dict)  # The compiler has no part in this, and is slow to start.
    assert_caught(conform("--backend torch --op softsign"), "machinery", "finite differences")


def slightly_off(op, x):
    return op(x) * 1.0001


def widened(op, x):
    xp = pt.array_namespace(x)
    return xp.astype(op(x), xp.float64)


def mutating(op, x):
    result = op(x)
    x[...] = pt.array_namespace(x).zeros_like(x)
    return result


def computing(op, x):
    x.compute()
    return op(x)


def misplaced(op, x):
    return op(x).to_device(TARGETS["strict"]().xp.Device("CPU_DEVICE"))


def wrong_slope(op, x):
    return op(x) + 0.01 * (x - pt.stop_gradient(x))


def wrong_curvature(op, x):
    return op(x) + 0.01 * (x - pt.stop_gradient(x)) ** 2


def losing_duplicates(op, values, ids, *args, **kwargs):
    xp = pt.array_namespace(values, ids)
    if ids.ndim == values.ndim == 1 and ids.shape == values.shape:
        order = xp.arange(ids.shape[0], device=ids.device)
        again = xp.any((ids[:, None] == ids[None, :]) & (order[:, None] < order[None, :]), axis=1)
        values = xp.where(again, xp.zeros_like(values), values)
    return op(values, ids, *args, **kwargs)


@pytest.mark.parametrize(
    ("fault", "op", "backend", "check", "words"),
    [
        (slightly_off, "softsign", "strict", "values", "was expected"),
        (widened, "softsign", "strict", "values", "the dtype is float64, not float32"),
        (mutating, "softsign", "strict", "values", "an input was changed"),
        (computing, "softsign", "dask", "values", "computed during the call"),
        (losing_duplicates, "segment_sum", "strict", "values", "was expected"),
        (misplaced, "softsign", "strict", "values", "CPU_DEVICE"),
        (wrong_slope, "softsign", "strict", "derivatives", "finite differences"),
        (wrong_curvature, "softsign", "strict", "derivatives", "finite differences"),
    ],
)
def test_a_broken_op_is_caught(conform, monkeypatch, fault, op, backend, check, words):
    spec = SPECS[op]
    broken = dataclasses.replace(spec, op=functools.wraps(spec.op)(functools.partial(fault, spec.op)))
    for specs in (SPECS, load_specs(None)):
        monkeypatch.setitem(specs, op, broken)
    assert_caught(conform(f"--backend {backend} --op {op}"), check, words)
