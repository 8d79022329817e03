"""Random programs of overlapping slices, shared values and reductions, which test the scheduling of jit."""

import os
import random

import numpy
import pytest
from numpy.testing import assert_allclose

import portensor as pt
import portensor.numpy as np
from portensor.replay import schedule, table, trace

START, COUNT = int(os.environ.get("PROGRAMS_FROM", 0)), int(os.environ.get("PROGRAMS", 40))
SIDE = 6
_COMBINED = (
    "{a} + {b}; {a} * {b}; {a} - 0.5 * {b}; np.tanh({a}); t * {a}; np.where({a} > 0.1, {b}, 0.25); "
    "{a} - {b}.mean(0); {a} * {b}.max(1, keepdims=True); {a} + {b}.sum() / 36; np.zeros_like({a}); "
    "{a}.copy(); np.roll({a}, 1, 0); {a} @ ({b}.T @ {b}) / 36"
).split("; ")


def source_of(seed):
    choose, names = random.Random(seed), ["x", "y"]

    def span(size):
        step = choose.choice([1, 1, 1, -1, 2 if size <= SIDE // 2 else 1])
        taken = range(SIDE)[::step][choose.randint(0, SIDE // abs(step) - size) :][:size]
        return f"{taken.start}:{taken.stop if taken.stop >= 0 else ''}:{step}"

    def piece(shape):
        return f"{choose.choice(names)}{choose.choice(['', '', '.T'])}[{span(shape[0])}, {span(shape[1])}]"

    def value(shape, depth):
        if not depth:
            return piece(shape)
        parts = {name: value(shape, choose.randrange(depth)) for name in "ab"}
        return f"({choose.choice(_COMBINED).format(**parts)})"

    lines, target = [], None
    for _ in range(choose.randint(4, 16)):
        if choose.random() < 0.45:
            lines.append(f"v{len(names)} = {value((SIDE, SIDE), choose.randint(0, 3))}")
            names.append(f"v{len(names)}")
            continue
        if target is None or choose.random() < 0.6:  # Otherwise the last target is written again.
            shape = choose.choice([1, 3, 5, 6]), choose.choice([1, 3, 5, 6])
            target = piece(shape)
        new = choose.choice([value(shape, choose.randint(0, 2))] * 3 + ["0.5"])
        lines.append(f"{target} {choose.choice(['=', '=', '+=', '*='])} {new}")
    lines.append(f"return {', '.join(choose.sample(names, 2))}, {choose.choice(names)}.sum(0)")
    return "def function(x, y, t):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("seed", range(START, START + COUNT))
def test_values_and_gradients(seed, monkeypatch):
    for module in (schedule, table, trace) if seed % 2 else ():
        monkeypatch.setattr(module, "LARGE", 2)
    exec(source := source_of(seed), scope := {"np": np})
    function = scope["function"]

    def slopes(x, y, t):
        return pt.grad(lambda *args: sum(np.sin(z).sum() for z in function(*args)), (0, 1, 2))(x, y, t)

    for plain in (function, slopes):
        jitted = pt.jit(plain)
        for turn in range(2):
            given = numpy.random.default_rng([seed, turn]).uniform(-1, 1, (2, SIDE, SIDE))
            outcomes = []
            for run in (jitted, plain):
                x, y = given[0].copy(), given[1].copy("F")
                outcomes.append([*run(x, y, 0.5 + turn), x, y])
            for actual, expected in zip(*outcomes, strict=True):
                assert_allclose(actual, expected, rtol=1e-8, atol=1e-9, err_msg=source)
