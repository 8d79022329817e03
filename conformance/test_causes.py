"""Failures name the library's function, show its frame, and are grouped by cause."""

import dataclasses
from xml.etree import ElementTree

import pytest

from portensor_conformance import SPECS, check, find_target

pytestmark = pytest.mark.usefixtures("unshrunk")


def test_failures_with_one_cause_are_shown_once_with_its_frames(conform, tmp_path):
    page, junit = tmp_path / "r.html", tmp_path / "r.xml"
    line = "--backend made_up.single --op erfc --op softmax --op relu --check values --report"
    done = conform(line, page, "--report", junit)
    cause = "made_up.single.exp raised NotImplementedError: an array of shape _ is not _"
    (group,) = done.report["causes"]
    assert (group["cause"], {each["op"] for each in group["failures"]}) == (cause, {"erfc", "softmax"})
    assert f"2 failed on made_up.single: {cause}" in done.output
    assert done.output.count("to reproduce:") == 1
    failure = ElementTree.parse(junit).find(".//failure")
    assert failure.get("type") == cause
    assert failure.get("message").startswith("made_up.single.exp: NotImplementedError")
    for text in (done.output, failure.text, page.read_text("utf-8")):
        assert "xp.exp(" in text or "m.exp_of_negative(" in text  # the line in softmax, or in erfc
        assert "made_up.py" in text
        assert "raise NotImplementedError(" in text


@pytest.mark.parametrize(
    ("library", "op", "cause"),
    [
        ("lacking", "erfc", "made_up.lacking.exp is missing"),
        ("keywordless", "softmax", "made_up.keywordless.sum raised TypeError"),
        ("inexact", "erfc", "erfc: got _ where _ was expected"),
    ],
)
def test_the_cause_is_named(conform, library, op, cause):
    (group,) = conform(f"--backend made_up.{library} --op {op} --check values").report["causes"]
    assert group["cause"].startswith(cause)


def test_a_compiled_function_is_named_from_its_call(monkeypatch):
    xp = find_target("made_up.sound").namespace()
    monkeypatch.setattr(xp, "exp", ord)

    def faulty(x):
        return xp.exp(x)

    spec = dataclasses.replace(SPECS["erf"], op=faulty, decorated=False)
    with pytest.raises(AssertionError, match=r"made_up\.sound\.exp raised TypeError"):
        check(spec, backends="made_up.sound", checks="values")


def test_an_operator_is_named():
    def faulty(x):
        return x @ x[0, 0]

    spec = dataclasses.replace(SPECS["erf"], op=faulty, decorated=False)
    with pytest.raises(AssertionError, match=r"array\.__matmul__ raised"):
        check(spec, backends="made_up.sound", checks="repeatable")


def test_an_error_of_the_op_itself_is_not_laid_on_the_library():
    def faulty(x):
        raise KeyError(x.shape)

    spec = dataclasses.replace(SPECS["erf"], op=faulty, decorated=False)
    with pytest.raises(
        AssertionError, match=r"2 failed on strict: test_causes\.faulty raised KeyError"
    ) as caught:
        check(spec, backends="strict", checks=["edges", "repeatable"])
    assert "the library's function" not in str(caught.value)
