"""What library authors use: ``check``, their own specs, and the pytest plugin."""

import os
import re
import subprocess
import sys
import textwrap
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from array_api_compat import array_namespace
from hypothesis import strategies as st

import portensor as pt
from portensor_conformance import Call, Unavailable, check

pytestmark = pytest.mark.usefixtures("unshrunk")
X = np.asarray([[0.5, 0.25, 0.0], [0.75, 0.75, 0.125]])


def snippet_in(error):
    return textwrap.dedent(re.search(r"to reproduce:\n((?:    .*\n?)+)", str(error))[1])


def softmax(x, axis=-1):
    xp = array_namespace(x)
    e = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return e / xp.sum(e, axis=axis, keepdims=True)


def test_a_sound_function_passes(target):
    run = check(
        softmax, X, kwargs={"axis": st.sampled_from([0, -1])}, backends=target, checks="values", examples=3
    )
    assert run.counts()["passed"] == 1


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (softmax, ()),
        (lambda a, b: array_namespace(a).sum(a * b), ()),
        (lambda x: [array_namespace(x).argmax(x), x > 0.3, x[::-1, :]], (X,)),
        (lambda x, i: array_namespace(x).take(x, i, axis=1), (X, np.asarray([2, 0, 0]))),
        (lambda x, p: array_namespace(x).asin(x) ** p, (st.builds(Call, st.just(X), p=st.integers(1, 3)),)),
        (lambda x: array_namespace(x).fft.rfft(x), (X,)),
        (lambda x: abs(x), (X + 1j,)),
        (lambda i: i * 2, (np.arange(3, dtype=np.int32),)),
        (pt.nn.relu, (X,)),
    ],
)
def test_the_forms_of_arguments_and_results(f, args):
    assert check(f, *args, backends=["numpy", "strict"], examples=6).counts()["passed"] >= 4


class Layer(NamedTuple):
    w: object
    gain: float


SPARSE = pt.sparse.from_dense(X)


@pytest.mark.parametrize(
    ("f", "args", "kwargs"),
    [
        (lambda p, x: p["w"] * x, ({"w": np.ones(3)}, np.ones(3)), {}),
        (lambda p: p[0]["a"][1] * p[1], (({"a": [None, X], "b": "text"}, X[0]),), {}),
        (lambda x, *, p: p["w"] * x, (X,), {"p": OrderedDict(w=X)}),
        (lambda layer: layer.w * layer.gain, (Layer(X, 2.0),), {}),
        (lambda p: p["w"] ** p["n"], ({"w": st.just(X), "n": st.integers(2, 3)},), {}),
        (lambda p: {"b": p["w"] * 2, "a": [-p["w"]]}, ({"w": X},), {}),
        (lambda p, x: p["a"] @ x, ({"a": SPARSE}, X.T), {}),
    ],
)
def test_nested_arrays_are_cast_and_moved(f, args, kwargs):
    run = check(f, *args, kwargs=kwargs, backends=["numpy", "strict"], examples=3)
    assert run.counts()["passed"] == 6


def doubling(p):
    p["layers"][0].w[...] *= 2
    return p["layers"][0].w


def test_a_change_to_a_nested_array_is_caught_and_replayed():
    nested = {"layers": (Layer(X, 2.0),), "more": OrderedDict(a=SPARSE)}
    with pytest.raises(AssertionError, match="an input was changed") as caught:
        check(doubling, nested, backends="numpy", checks="values")
    with pytest.raises(AssertionError, match="an input was changed"):
        exec(snippet_in(caught.value), {})


def widening(x):
    xp = array_namespace(x)
    return x * xp.ones(x.shape, device=x.device)


def mutating(x):
    x *= 2
    return x


def computing(x):
    return x / float(array_namespace(x).sum(x * x))


def misplacing(x):
    return array_namespace(x).zeros(x.shape, dtype=x.dtype)


def detached(x):
    return x * pt.stop_gradient(x)


def cancelling(x):
    return (x + 1000) - 1000


@pytest.mark.parametrize(
    ("f", "backend", "options", "words"),
    [
        (softmax, "numpy", {"reference": np.exp}, "was expected"),
        (abs, "numpy", {"reference": lambda x: abs(x) * 1.0001, "dtypes": ["float32"]}, "was expected"),
        (cancelling, "numpy", {}, "was expected"),
        (widening, "numpy", {}, "the dtype is float64, not float32"),
        (mutating, "numpy", {}, "an input was changed"),
        (computing, "dask", {"checks": "values"}, "computed during the call"),
        (misplacing, "strict", {}, "CPU_DEVICE"),
        (detached, "numpy", {}, "finite differences"),
    ],
)
def test_a_broken_function_is_caught(f, backend, options, words):
    with pytest.raises(AssertionError, match=words) as caught:
        check(f, backends=backend, **options)
    with pytest.raises(AssertionError, match=words):
        exec(snippet_in(caught.value), {"reference": options.get("reference")})


def test_cancellation_can_be_accepted():
    check(cancelling, scale=1000, backends="numpy", checks="values")


@pytest.mark.parametrize(
    ("args", "options", "error", "words"),
    [
        ((3,), {}, TypeError, "must be a function or a Spec"),
        ((softmax, [1.0]), {}, TypeError, "must include a NumPy array"),
        ((softmax,), {"dtypes": "float32"}, ValueError, "dtypes must be a list"),
        ((softmax,), {"ulps": np.nan}, ValueError, "ulps must be finite"),
        ((softmax,), {"checks": "value"}, ValueError, "did you mean values"),
        ((softmax,), {"backends": "nowhere"}, Unavailable, "nowhere was asked for"),
        ((softmax,), {"backends": []}, AssertionError, "no check was run"),
        (
            (softmax,),
            {"backends": "strict", "dtypes": ["float16"], "checks": "values"},
            AssertionError,
            "no case",
        ),
    ],
)
def test_a_request_that_cannot_be_met(args, options, error, words):
    with pytest.raises(error, match=words):
        check(*args, **options)


def test_the_command_takes_a_file_of_specs(conform, tmp_path):
    (specs := tmp_path / "specs.py").write_text("""
import numpy as np
from portensor_conformance import Call, Edge, Expected, Spec, spec_of, strategies

def cube(x):
    return x * x * x

def half(x):
    return x / 2.001

SPECS = [
    Spec(
        cube,
        "real",
        lambda dtypes: strategies.arrays(dtypes, (2, 3)).map(Call),
        lambda x: Expected(x**3, abs(x) ** 3),
        ulps=2,
        example=Call(np.ones(3)),
        edges=[Edge(Call(np.asarray([2.0])), [8])],
        decorated=False,
    ),
    spec_of(half, reference=lambda x: x / 2),
]
""")
    assert conform("--backend strict --op cube --specs", specs).status == 0
    failure = conform("--backend strict --op half --specs", specs).having("failed")["values"]["failure"]
    with pytest.raises(AssertionError, match="was expected"):
        exec(failure["snippet"], {})


def run_pytest(folder, source, *options):
    (folder / "test_user.py").write_text(source)
    here = Path(__file__).parent
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-v", *options, "-p", "portensor_conformance.plugin"],
        cwd=folder,
        env=os.environ
        | {"PYTHONPATH": f"{here}{os.pathsep}{here.parent}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    ).stdout


def test_the_plugin_loads_nothing_and_leaves_another_xp_alone(tmp_path):
    source = """
import importlib.util, sys, pytest

@pytest.fixture
def xp():
    return "mine"

def test_mine(xp):
    assert xp == "mine"
    assert not {"numpy", "hypothesis", "portensor", "rich"} & set(sys.modules)
    assert "Rewriting" not in type(importlib.util.find_spec("portensor").loader).__name__
"""
    # Any plugin of an installed distribution has its packages marked like this.
    (tmp_path / "marking.py").write_text("import pytest; pytest.register_assert_rewrite('portensor')")
    assert "= 1 passed in" in run_pytest(tmp_path, source, "-p", "marking")


def test_the_plugin_gives_each_backend_and_fails_for_a_missing_one(tmp_path):
    source = """
def test_sum(xp, xp_target):
    assert xp_target.numpy(xp.sum(xp.asarray([1.0, 2.0]))) == 3
"""
    output = run_pytest(
        tmp_path, source, "-o", "conformance_backends=numpy array_api_strict made_up.sound no"
    )
    assert "test_sum[strict] PASSED" in output
    assert "no was asked for but not run" in output
    assert "3 passed, 1 error" in output


def test_a_namespace_makes_the_arrays_of_its_target(target):
    with target.as_default():
        assert type(target.namespace().ones(1)) is type(target.array(X))
    assert target.version()
    assert bool(target.gpu()) == (target.name in ("cupy", "torch-cuda")) or target.name == "jax"
