"""Where recording cannot pay, ``fuse`` gets out of the way, and every call gives the same bits."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from random_programs import Program

import portensor as pt
from portensor.compiler import payoff
from portensor.frontend import in_memory
from portensor.frontend.array import TracedArray


def traced(x):
    return type(x) is TracedArray


def traced_calls(function, *args):
    """Say of each of three calls whether its argument was a stand-in, and check that their bits agree."""
    seen, results = [], []

    def watched(*args):
        seen.append(traced(args[0]))
        return function(*args)

    fused = pt.fuse(watched)
    for _ in range(3):
        results.append(np.asarray(fused(*[x.copy() for x in args])))
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    assert_allclose(results[0], function(*args), rtol=1e-9, atol=1e-9)
    return seen


@pytest.fixture
def large():
    return np.random.default_rng(0).uniform(1, 2, (600, 500))


def over_rows(x):
    for i in range(1, len(x)):
        x[i] = x[i] - x[i - 1] * 0.5
    return x


def over_elements(x):
    return sum(x[i, i] if x[i, 0] > 1.5 else 0.0 for i in range(500))


def into_a_plain_array(x):
    result = np.zeros(len(x))
    for i in range(len(x)):
        result[i] = x[i].sum()
    return result


def after_exact_work(x):
    return over_rows(x * 2 + 1)


def after_a_sum(x):
    return over_rows(x - x.mean(0))


@pytest.mark.parametrize(
    "function",
    [
        over_rows,
        over_elements,
        into_a_plain_array,
        after_exact_work,
        lambda x: (x @ x[0]) @ x,
        lambda x: x @ x.T,
        lambda x: np.sort(x),
    ],
)
def test_later_calls_run_as_written(function, large):
    assert traced_calls(function, large) == [True, False, False]


def test_a_small_function_that_reads_values_runs_as_written():
    assert traced_calls(lambda x: x * 2 if x[0] > 0 else x, np.ones(5)) == [True, False, False]


@pytest.mark.parametrize(
    "function",
    [
        after_a_sum,
        lambda x: (x * 2 + 1) * x - x / 3 + x * x,
        lambda x: np.exp(x).sum(0) if x[0, 0] < 0 else x[0],
        lambda x: over_rows(x) + pt.fuse(lambda y: y.sum(0))(x) if x[0, 0] > 0 else x,
    ],
)
def test_what_pays_or_might_round_otherwise_is_always_recorded(function, large):
    assert traced_calls(function, large) == [True, True, True]


def test_the_first_call_stops_recording(large):
    rows = []

    def function(x):
        y = x - x.mean(0)
        rows.extend(traced(y[i % 600] * 2) for i in range(5000))

    assert "does not pay" in pt.explain(function, large)
    assert rows[0]
    assert sum(rows) < 1000


def test_a_loop_over_medium_arrays_is_fused():
    def relax(a, steps):
        for _ in range(steps):
            a = (a + a * a) / 2 - a / 4
        return a

    x = np.full((300, 300), 0.5)
    assert pt.explain(relax, x, 2).startswith("0 kernel(s)")
    assert pt.explain(relax, x, 10).startswith("1 kernel(s)")


def test_other_dtypes_options_and_error_states_are_decided_afresh(large):
    seen = []

    @pt.fuse
    def function(x, power):
        seen.append(traced(x))
        return x**power

    for _ in range(2):
        function(large.astype(complex), 2.0)
    with np.errstate(all="raise"):
        function(large, 3.0)
    function(large, 3.0)
    assert seen == [True, False, True, True]


def test_stand_ins_go_on_working(large):
    def function(x):
        y, total = x * 2, x.sum()
        row = y[0]
        over_rows(x)
        row += 1
        y *= total > 0
        gradient = pt.grad(lambda w: (w * y[1]).sum())(row)
        with pytest.raises(TypeError):
            pt.grad(lambda w: y.__setitem__(0, w) or w.sum())(row)
        return y.T[:, 0], 1 - y, np.add(y, x), np.dot(row, x[0]), y.max(), gradient, pt.nn.softmax(y), x

    given = large.copy()
    actual = pt.fuse(function)(given)
    assert actual[-1] is given
    for got, wanted in zip(actual, function(large), strict=True):
        assert type(got) is type(wanted)
        assert_array_equal(got, wanted)


@pytest.mark.filterwarnings("ignore:torch.asarray")
@pytest.mark.parametrize("lib", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_survives_stepping_aside_anywhere(seed, lib, monkeypatch):
    program, records = Program(1000 + seed, lib, 4), in_memory.MemoryScope._records
    monkeypatch.setattr(payoff, "LARGE_TRACED", 1)
    for limit in range(0, 12, 2):
        left = iter(range(limit))

        def counted(scope, left=left):
            scope.lazy.ledger.balance = -1 if next(left, None) is None else 1e12
            return records(scope)

        monkeypatch.setattr(in_memory.MemoryScope, "_records", counted)
        (plain, before, given), (function, after, arguments) = program.fresh(), program.fresh()
        expected, actual = plain(*given), pt.fuse(function)(*arguments)
        for y, z in zip([*actual, *arguments, after["c"]], [*expected, *given, before["c"]], strict=True):
            assert type(y) is type(z), program
            assert_allclose(
                *[x.detach() if lib is torch else x for x in (y, z)], atol=1e-9, err_msg=repr(program)
            )


def test_square_products_are_left_whole():
    a, b = np.ones((1024, 1100), np.float32), np.ones((1100, 1100), np.float32)
    assert "tile" not in pt.explain(lambda a, b: a @ b @ a.T, a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: pt.nn.nll_loss(x, ids),
        lambda x, ids: pt.nn.embedding(ids, x),
        lambda x, ids: pt.einsum("ij,j->i", x, x[0]),
    ],
)
def test_an_op_with_nothing_to_fuse_runs_as_a_direct_call(function, large):
    assert traced_calls(function, large, np.arange(600) % 500) == [True, False, False]
    assert pt.explain(lambda x: function(x + 1, np.arange(600) % 500), large).count("kernel: add") == 1
