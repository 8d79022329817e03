"""Under each transform, a random program means what it means untraced, or is refused by name."""

import contextlib
import functools
import itertools
import os

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from random_programs import Program, Stop

import portensor as pt
from portensor.backends.layout import axis_order
from portensor.transforms import forced

START, COUNT = int(os.environ.get("PROGRAMS_FROM", 0)), int(os.environ.get("PROGRAMS", 40))
pytestmark = pytest.mark.filterwarnings("ignore:torch.asarray")
LARGE = 514  # Its square is over the size from which fuse records.
CASES = [
    pytest.param(seed, lib, LARGE if seed % 20 == 0 else 4, id=f"{lib.__name__}-{seed}")
    for seed in range(START, START + COUNT)
    for lib in (np, torch)
]
programs = pytest.mark.parametrize(("seed", "lib", "size"), CASES)


def values(x):
    return x.detach().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)


def assert_same(actual, expected, program):
    for place, pair in enumerate(zip(actual, expected, strict=True)):
        assert_allclose(*map(values, pair), atol=1e-9, strict=True, err_msg=f"value {place} of {program}")


def total(results):
    return sum((y * (1 + 0.1 * place)).mean() + (y * y).mean() for place, y in enumerate(results))


def contexts(size):
    return [contextlib.nullcontext, forced] if size < LARGE else [contextlib.nullcontext]


def sharing(arrays):
    return [np.shares_memory(*pair) for pair in itertools.combinations(map(values, arrays), 2)]


@programs
def test_fuse(seed, lib, size):
    program = Program(seed, lib, size)
    for context in contexts(size):
        (plain, before, given), (function, after, arguments) = program.fresh(), program.fresh()
        expected = plain(*given)
        with context():
            actual = pt.fuse(function)(*arguments)
        assert_same([*actual, *arguments, after["c"]], [*expected, *given, before["c"]], program)
        assert sharing([*actual, *arguments]) == sharing([*expected, *given]), program
        for y, z in zip(actual, expected, strict=True):
            assert type(y) is type(z), program
            assert axis_order(y.shape, values(y).strides) == axis_order(z.shape, values(z).strides), program
        if program.learns and total(expected).requires_grad:
            with contextlib.suppress(RuntimeError):  # torch refuses a write to a tensor that it saved.
                total(expected).backward()
            if before["p"].grad is not None:
                assert_same(torch.autograd.grad(total(actual), after["p"]), [before["p"].grad], program)


@programs
def test_jit(seed, lib, size):
    # A write to a captured array is refused.
    candidates = (Program(each, lib, size, 14) for each in itertools.count(seed, 1 << 20))
    program = next(each for each in candidates if "c[0] += 0.25" not in each.lines and not each.learns)
    (plain, before, _), (function, after, _) = program.fresh(), program.fresh()
    jitted = pt.jit(function)
    for scale in (1, 0.5):  # The second call is a replay, on other values.
        given, arguments = program.fresh()[2], program.fresh()[2]
        for x in (given[0], arguments[0], before["c"], after["c"]):
            x *= scale
        expected, actual = plain(*given), jitted(*arguments)
        assert_same([*actual, *arguments], [*expected, *given], program)
        assert sharing([*actual, *arguments]) == sharing([*expected, *given]), program
        for y, z in zip(actual, expected, strict=True):
            assert type(y) is type(z), program
            assert axis_order(y.shape, values(y).strides) == axis_order(z.shape, values(z).strides), program


@programs
def test_fuse_with_an_exception_midway(seed, lib, size):
    program, outcomes = Program(seed, lib, size), []
    for transform in (lambda f: f, pt.fuse):
        function, scope, arguments = program.fresh(stop=True)
        with pytest.raises(Stop), contexts(size)[-1]():
            transform(function)(*arguments)
        outcomes.append([*[y + 0 for y in scope["kept"]], *arguments, scope["c"]])
    assert_same(*outcomes, program)


@contextlib.contextmanager
def refusals(program):
    """Allow the errors for what a functional transform cannot follow."""
    try:
        yield
    except pt.GradientError as error:
        overlaps = program.aliased and "shares memory with another" in str(error)
        refilled = program.size == LARGE and "c[0] += 0.25" in program.lines and "one name" in str(error)
        refilled |= isinstance(error, pt.JitError) and "c[0] += 0.25" in program.lines
        if not overlaps and not refilled:
            error.add_note(repr(program))
            raise


def slope_of(program, directions):
    """Return the derivative of the total along some directions, or None if no reference can give it."""
    if not program.untracked:
        ends = []
        for step in (1e-6, -1e-6):
            function, _, arguments = program.fresh()
            for x, direction in zip(arguments[: 2 - program.aliased], directions, strict=False):
                x += step * direction
            ends.append(float(values(total(function(*arguments)))))
        return (ends[0] - ends[1]) / 2e-6
    with contextlib.suppress(RuntimeError):  # torch has no gradient for some writes.
        function, _, arguments = program.fresh()
        leaves = [x.clone().requires_grad_() for x in arguments]
        gradients = torch.autograd.grad(total(function(*[x.clone() for x in leaves])), leaves)
        return (
            None
            if program.aliased
            else float(sum((g * d).sum() for g, d in zip(gradients, directions, strict=True)))
        )
    return None


def reverse(outer=lambda f: f, inner=lambda f: f):
    def run(loss, arguments, directions):
        value, gradients = outer(pt.value_and_grad(inner(loss), (0, 1)))(*arguments)
        return value, sum((g * direction).sum() for g, direction in zip(gradients, directions, strict=True))

    return run


DERIVATIVES = [
    reverse(),
    reverse(outer=pt.fuse),
    reverse(inner=pt.fuse),
    reverse(outer=pt.jit),
    lambda loss, *given: pt.jit(functools.partial(pt.jvp, loss))(*given),
    reverse(inner=pt.checkpoint),
    pt.jvp,
]


@programs
def test_derivatives(seed, lib, size):
    program = Program(seed, lib, size)
    directions = program.array(4), program.array(4 if program.aliased else 5)
    plain, _, given = program.fresh()
    expected, slope = total(plain(*given)), slope_of(program, directions)
    for way, context in itertools.product(DERIVATIVES, contexts(size)):
        function, _, arguments = program.fresh()
        with refusals(program), context():
            value, found = way(lambda *args, f=function: total(f(*args)), arguments, directions)
            assert_same([value, *arguments], [expected, *program.fresh()[2]], program)
            if slope is not None:
                assert float(values(found)) == pytest.approx(slope, rel=1e-5, abs=1e-7), program


@programs
def test_vmap(seed, lib, size):
    # A loop would write to a captured array once for each example.
    candidates = (Program(each, lib, size) for each in itertools.count(seed, 1 << 20))
    program = next(each for each in candidates if "c[0] += 0.25" not in each.lines and not each.learns)
    function = program.fresh()[0]
    batches = [[lib.stack([program.array(k), program.array(k + 4)]) for k in (6, 7)] for _ in range(4)]
    loop = [function(*[x[index] for x in batches[0]]) for index in range(2)]
    expected = [lib.stack(column) for column in zip(*loop, strict=True)]
    for transform, arguments in zip((lambda f: f, pt.fuse, pt.jit), batches[1:], strict=True):
        with contexts(size)[-1 if transform is pt.fuse else 0]():
            assert_same(
                [*transform(pt.vmap(function))(*arguments), *arguments], [*expected, *batches[0]], program
            )
