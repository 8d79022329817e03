"""Fused results against plain ones and against float64, on seeded random programs."""

import os

import dask.array as da
import numpy as np
import pytest
from random_graphs import Program

import portensor as pt
from portensor.transforms import forced

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", "300")))


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def fused(program, inputs):
    before = [x.copy() for x in program.inputs]
    with forced():
        results = pt.fuse(program)(*inputs)
    for x, original in zip(program.inputs, before, strict=True):
        np.testing.assert_array_equal(x, original)
    return results


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        np.testing.assert_array_equal(
            np.signbit(actual) | np.isnan(actual), np.signbit(expected) | np.isnan(expected)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_operations_give_the_same_bits(seed):
    program = Program(seed, exact=True)
    for actual, expected in zip(fused(program, program.inputs), program(*program.inputs), strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_exact_operations_give_the_same_bits_in_any_chunks(seed):
    program = Program(seed, exact=True)
    rng = np.random.default_rng(seed)
    lazy = [
        da.from_array(x, chunks=tuple(int(rng.integers(n // 3, n)) + 1 for n in x.shape))
        for x in program.inputs
    ]
    results = da.compute(*fused(program, lazy), scheduler="synchronous")
    for actual, expected in zip(results, program(*program.inputs), strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_rounded_operations_stay_within_their_error_bound(seed):
    program = Program(seed, exact=False)
    both = zip(fused(program, program.inputs), program(*program.inputs), strict=True)
    for (actual, plain), (value, bound) in zip(both, program.in_float64(), strict=True):
        assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype)
        for result in (actual, plain):
            same = (result == value) | (np.isnan(result) & np.isnan(value))
            assert np.all(same | np.isinf(bound) | (abs(result - value) <= bound))


def test_most_error_bounds_are_tight():
    pairs = [pair for seed in range(1, 100, 2) for pair in Program(seed, exact=False).in_float64()]
    assert np.mean([np.mean((bound <= 1e-3 * abs(value)) | (bound == 0)) for value, bound in pairs]) > 0.7
