"""What Dask keeps alive does not grow with the data: for every op, every function, and random programs.

A default run takes a sample, which CONFORMANCE_SEED chooses. CONFORMANCE_FULL=1 runs it all.
"""

import functools
import os
import re
import warnings
import zlib
from typing import NamedTuple

import dask
import numpy as np
import pytest
from growing import Growth, arrays_in, growths
from live_bytes import counting, drain, stored
from spilling_cases import SPILLING
from standard_calls import CASES

import portensor as pt
from portensor_conformance.specs import SPECS

FULL, SEED = (int(os.environ.get(f"CONFORMANCE_{name}") or 0) for name in ("FULL", "SEED"))
#: A default run takes one call in this many, and one program in this many.
CALLS_IN_TURN, PROGRAMS_IN_TURN = 60, 24
#: The two sizes of the data, in chunks, and how many times a chunk repeats a call's example.
FEW, MANY, REPEATS = 16, 48, 16
#: Trees of partial results deepen with the data. So the peak may grow by this share of what the data does.
SLACK = 1 / 4
WAYS = ("forwards", "backwards", "centred-forwards", "centred-backwards")


class Subject(NamedTuple):
    function: object
    arrays: list


def _of_standard(case):
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.uniform(case.low, case.high, shape)) for shape in case.shapes]
    arrays = arrays if "r" in case.kinds else [x + 1j * x**2 for x in arrays]

    def function(*arrays):
        return case.function(pt.array_namespace(*arrays), *arrays)

    # The other cases use operators, which on Dask's own arrays would never reach us.
    return Subject(
        function if case.function.__qualname__.startswith("calling") else pt.fuse(function), arrays
    )


def _of_spec(spec):
    return Subject(lambda *xs: spec.example.on(spec.op, xs), spec.example.arrays())


SUBJECTS = {f"pt.{spec.name}": _of_spec(spec) for spec in SPECS.values()} | {
    "xp." + re.sub(r"[^\w.=-]+", "_", case.name).strip("_"): _of_standard(case) for case in CASES
}


def is_floating(x):
    return x.dtype.kind in "fc"


def in_way(way, function, growth):
    """Return the function of some arrays that one of the `WAYS` makes of another."""

    def centred(*arrays):
        # A share of the mean, so that the values stay in the function's domain.
        pairs = [(x, growth.axes_of(place)) for place, x in enumerate(arrays)]
        return function(
            *[x - x.mean(axes, keepdims=True) / 64 if axes and is_floating(x) else x for x, axes in pairs]
        )

    inner = centred if way.startswith("centred") else function

    def backwards(*arrays):
        def loss(floats, others):
            results = arrays_in(inner(*[(floats | others)[place] for place in range(len(arrays))]))
            return sum((y * y.conj()).real.sum() for y in results if is_floating(y))

        floats = {place: x for place, x in enumerate(arrays) if is_floating(x)}
        return pt.grad(loss)(floats, {place: x for place, x in enumerate(arrays) if place not in floats})

    return backwards if way.endswith("backwards") else function if way == "forwards" else pt.fuse(centred)


class Run(NamedTuple):
    peak: int
    #: The bytes of the largest operand or result.
    data: int
    results: list


def run(function, arrays, chunks, chunk_bytes, folder, spills=False):
    """Drain a function's results, with the limits scaled to the chunks. Return None if it is refused."""
    limits = {"hold": 2 * chunk_bytes, "chunk-size": chunk_bytes, "memory": 2 * FEW * chunk_bytes}
    with (
        dask.config.set(
            {"portensor": limits, "array.chunk-size": chunk_bytes, "temporary-directory": folder}
        ),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        counting(spills) as live,
    ):
        try:
            results = arrays_in(function(*map(stored, arrays, chunks)))
        except (MemoryError, ValueError) as error:
            if live.tasks or not re.search("memory|compute_chunk_sizes", str(error)):
                raise
            return None
        results = drain(results)
    return Run(live.peak, max(x.nbytes for x in (*arrays, *results)), results)


def share_held(few, many):
    """Return by what share of the data's growth the peak grows. A refusal holds nothing."""
    return 0 if few is None or many is None else (many.peak - few.peak) / (many.data - few.data)


def check_bounded(few, many, more):
    """A deep graph may not reach its peak on few chunks, so one that grows gets another try on ``more()``."""
    if share_held(few, many) > SLACK:
        share = share_held(many, most := more())
        assert share <= SLACK, (
            f"the peak grows by {share:.0%} of the data: {few.peak}, {many.peak}, {most.peak} bytes"
        )


def check_call(name, way, growth, folder, spills):
    function, example = in_way(way, SUBJECTS[name].function, growth), SUBJECTS[name].arrays
    one = growth.grown(example, REPEATS)
    chunks, chunk_bytes = [x.shape for x in one], max(x.nbytes for x in one)

    def on(count):
        return run(function, growth.grown(example, REPEATS * count), chunks, chunk_bytes, folder, spills)

    if (few := on(FEW)) is not None:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            expected = arrays_in(function(*growth.grown(example, REPEATS * FEW)))
        for actual, wanted in zip(few.results, expected, strict=True):
            scale = np.abs(wanted[np.isfinite(wanted)].astype(complex)).max(initial=1)
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-7 * scale)
    check_bounded(few, on(MANY), lambda: on(2 * MANY))


def has_turn(label, one_in):
    return FULL or (zlib.crc32(label.encode()) + SEED) % one_in == 0


def param(*values):
    label = "-".join(map(str, values))
    return pytest.param(*values, any(label in labels.split() for labels in SPILLING.values()), id=label)


@functools.cache
def growths_of(name):
    return growths(*SUBJECTS[name])


def calls():
    for name, (_, arrays) in SUBJECTS.items():
        for way in WAYS if any(map(is_floating, arrays)) else WAYS[:1]:
            if has_turn(f"{name}-{way}", CALLS_IN_TURN):
                yield from [(name, way, growth) for growth in growths_of(name)]


@pytest.mark.parametrize(("name", "way", "growth", "spills"), [param(*call) for call in calls()])
def test_a_call_is_bounded(name, way, growth, spills, tmp_path):
    check_call(name, way, growth, tmp_path, spills)


def check_program(seed, way, folder, spills):
    from random_programs import Program

    class OnDask(Program):
        """It has only the lines that Dask's own arrays take, and ``c`` is an argument."""

        def of_three(self, size):
            function, scope, _ = self.fresh(size)

            def with_c(a, b, c):
                scope["c"] = c * 1
                return function(a * 1, b * 1)

            return with_c

        def _is_valid(self):
            if not super()._is_valid():
                return False
            try:
                with warnings.catch_warnings(action="error"), counting() as live:
                    self.of_three(4)(*[stored(self.array(number, 4), 2) for number in range(3)])
            except Exception:
                return False
            return not live.tasks

    program, side = OnDask(seed, np, 4, length=5), 16
    print(program)

    def on(count):
        function = in_way(way, program.of_three(count * side), Growth(((0, 0),)))
        arrays = [program.array(number, count * side) for number in range(3)]
        return run(pt.fuse(function), arrays, [side] * 3, 8 * side**2, folder, spills)

    check_bounded(on(4), on(7), lambda: on(10))


PROGRAMS = [("program", seed, WAYS[seed % len(WAYS)]) for seed in range(60)]


@pytest.mark.parametrize(
    ("kind", "seed", "way", "spills"),
    [param(*each) for each in PROGRAMS if has_turn(str(each), PROGRAMS_IN_TURN)],
)
def test_a_random_program_is_bounded(kind, seed, way, spills, tmp_path):
    check_program(seed, way, tmp_path, spills)


def test_the_pieces_of_a_transpose_do_not_keep_spilled_chunks_alive(tmp_path):
    x = np.random.default_rng(0).standard_normal((256, 256))
    found = run(pt.fuse(lambda x: x + x.T), [x], [(8, -1)], x[:8].nbytes, tmp_path, spills=True)
    np.testing.assert_array_equal(found.results[0], x + x.T)
    assert found.peak <= 8 * x[:8].nbytes


@pytest.mark.parametrize(
    "holding",
    [
        lambda x: x - x.mean(0),
        lambda x: x.rechunk(-1) * 2,
        lambda x: x * np.asarray(x).max(),
        lambda x: (rows := x.map_blocks(lambda chunk: chunk[:1], chunks=(1, 4))).rechunk(-1).sum() + rows,
    ],
    ids=["a second pass", "one chunk", "computed on the way", "small views of large chunks"],
)
def test_the_check_notices(holding, tmp_path):
    def on(count):
        return run(holding, [np.ones((8 * count, 4))], [(8, 4)], 256, tmp_path)

    with pytest.raises(AssertionError, match="the peak grows"):
        check_bounded(on(FEW), on(MANY), lambda: on(2 * MANY))
