"""Libraries that have no target of their own."""

import dataclasses
import sys
import types

import numpy as np
import pytest

import portensor as pt
from portensor_conformance import SPECS, Unavailable, check, find_target
from portensor_conformance.targets import STANDARD


@pytest.fixture(params=["made_up.minimal", "mlx.core"])
def other(request):
    pytest.importorskip(request.param)
    return find_target(request.param)


@pytest.mark.parametrize("op", ["cdist", "einsum", "lu", "take_along_axis"])
def test_ops_do_without_the_optional_parts_of_the_standard(other, op):
    check(dataclasses.replace(SPECS[op], dtypes=["float32"]), backends=other, examples=8)


def test_the_portable_linalg():
    target, rng = find_target("made_up.minimal"), np.random.default_rng(0)
    a, b = rng.standard_normal((2, 4, 4)), rng.standard_normal((3, 1, 4, 5))
    a[:, 0, 0] = 0
    linalg = pt.array_namespace(target.array(a)).linalg
    for right in (b, b[0, 0, :, 0]):
        found = linalg.solve(target.array(a), target.array(right))
        np.testing.assert_allclose(target.numpy(found), np.linalg.solve(a, right), rtol=1e-11)
    for offset in (-9, -1, 0, 2, 5):
        found = linalg.diagonal(target.array(b), offset=offset)
        np.testing.assert_array_equal(target.numpy(found), np.linalg.diagonal(b, offset=offset))


def test_a_dtype_that_a_library_lacks_is_named(other):
    with pytest.raises(TypeError, match=r"^concatenate: the result needs complex128, which .* lacks"):
        pt.concatenate([other.array(np.ones(1)), other.array(np.ones(1, np.complex64))])


@pytest.mark.parametrize(
    ("library", "words"),
    [
        ("unmakeable", "make an array from a list (ZeroDivisionError: division by zero)"),
        ("untyped", "find an array's dtype (TypeError: array_api_strict.float64 equals none of"),
        ("unreadable", "read an array back (ValueError: [[1.5, 0.0, -2.0], [0.25, 4.0, 8.0]] came back as"),
    ],
)
def test_the_preflight_stops_with_one_sentence(conform, library, words):
    done = conform(f"--backend made_up.{library}")
    sentence, _ = done.output.splitlines()
    assert (done.status, done.report["results"]) == (2, [])
    assert f"the preflight could not {words}" in sentence


@pytest.mark.parametrize("library", ["uninspectable", "half_inspectable"])
def test_the_inspection_api_and_numpy_arguments_are_not_needed(library):
    target = find_target(f"made_up.{library}")
    assert (target.dtypes, target.default_float, target.default_integer) == (STANDARD, "float64", "int64")
    for x in (np.zeros((0, 3), np.int8), np.asarray(2**64 - 1, np.uint64), np.eye(2, dtype=np.complex64)):
        np.testing.assert_array_equal(target.numpy(target.array(x)), x, strict=True)
    check(dataclasses.replace(SPECS["add_dim"], dtypes=["float32"]), backends=target, examples=5)


def test_a_namespace_may_be_an_attribute(monkeypatch):
    holder = types.ModuleType("holder")
    holder.inner = types.SimpleNamespace(xp=find_target("made_up.sound").namespace())
    monkeypatch.setitem(sys.modules, "holder", holder)
    assert find_target("holder.inner.xp").namespace() is holder.inner.xp
    with pytest.raises(Unavailable, match="has no attribute 'other'"):
        find_target("holder.other")


def test_a_failed_import_inside_a_namespace_is_shown(monkeypatch, tmp_path):
    (tmp_path / "needy").mkdir()
    (tmp_path / "needy/xp.py").write_text("import its_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Unavailable, match="No module named 'its_dependency'"):
        find_target("needy.xp")
