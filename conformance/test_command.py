"""The command: its arguments, exit status, known gaps, workers and reports."""

import contextlib
import html.parser
import math
import operator
import os
import subprocess
import sys
import time
import types
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from portensor_conformance import (
    SPECS,
    TARGETS,
    Call,
    Effort,
    command,
    judging,
    reproduction,
    runner,
    targets,
    workers,
)
from portensor_conformance.gaps import SHIPPED, load_gaps
from portensor_conformance.reports.text import printable

HERE = Path(__file__).parent
ERFC = "--op erfc --check values --examples 8"


def python(*arguments):
    paths = os.pathsep.join([str(HERE), str(HERE.parent)])
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--op sofmax", "no op matches 'sofmax'; did you mean softmax"),
        ("--op erf --op z*", "no op matches 'z*'"),
        ("--check nothing", "no check matches"),
        ("--examples 0", "at least 1"),
        ("--report x.txt", "must end in one of"),
        ("--report nowhere/x.json", "does not exist"),
        ("--gaps nowhere.toml", "cannot be read"),
        ("--specs nowhere", "cannot be loaded"),
        ("--specs math", "must define SPECS"),
        ("--op erf --backend nowhere", "nowhere was asked for but not run"),
        ("--op erf --backend math", "not an array API namespace"),
        ("--op erf --backend strict --check kinks", "no check was run"),
    ],
)
def test_a_request_that_cannot_be_met(conform, line, words):
    done = conform(line)
    assert done.status == 2
    assert words in done.output


def test_a_namespace_that_ops_would_not_call_is_refused(conform, monkeypatch):
    facade = types.ModuleType("facade")
    facade.asarray = np.asarray
    monkeypatch.setitem(sys.modules, "facade", facade)
    assert "ops would not call it" in conform("--op erf --backend facade").output


def test_only_a_backend_that_was_asked_for_must_be_there(conform, monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "BUILT_IN", ("strict", "nowhere"))
    done = conform(ERFC)
    assert (done.status, done.report["backends"][0]["version"]) == (0, TARGETS["strict"]().xp.__version__)
    assert "nowhere was not run" in done.output
    done = conform(f"{ERFC} --backend strict --backend nowhere --report", tmp_path / "r.xml")
    assert (done.status, done.report["counts"]["passed"]) == (2, 1)
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("errors") == "1"


def test_a_failure_shows_its_shrunk_input_and_both_results(conform):
    done = conform(f"{ERFC} --backend made_up.inexact")
    result = done.having("failed")["values"]
    failure = result["failure"]
    x = eval(failure["input"], {"np": np, "erfc": lambda x: x})
    assert x.size == 1
    assert float(failure["expected"].split()[0]) == pytest.approx(math.erfc(x.item()))
    assert float(failure["actual"].split()[0]) == pytest.approx(math.erfc(x.item()) * 1.0001)
    assert result["worst_error"] > done.report["ops"]["erfc"]["allowed_error"]
    for part in ("input", "expected", "actual", "snippet"):
        assert all(line in done.output for line in failure[part].splitlines())


@pytest.mark.parametrize("dtype", TARGETS["numpy"]().dtypes)
def test_a_snippet_holds_a_call_exactly(dtype):
    values = np.asarray([1 / 3, 1e-7, 100.7, -0.0] + [np.nan, -np.inf] * (np.dtype(dtype).kind in "fc"))
    x = values.astype(dtype)
    call = Call(
        [x.reshape(2, -1), x[:0].reshape(0, 3)], np.asarray(x[0]), axis=(1,), dtype=x.dtype.type, a=1j
    )
    again = eval(reproduction.source(call), {"np": np, "inf": np.inf, "nan": np.nan, "Call": Call})
    assert again.kwargs == call.kwargs
    for a, b in zip(again.arrays(), call.arrays(), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def test_what_was_not_run_is_not_shown_as_passed(conform, monkeypatch, tmp_path):
    monkeypatch.setattr(Effort, "runs", lambda self, check, *_: check in ("lists", "values"))
    monkeypatch.setitem(sys.modules, "torch", None)
    line = "--backend strict --op add_dim --op conv1d --examples 3 --report"
    done = conform(line, tmp_path / "r.xml")
    passed = [(x["op"], x["check"]) for x in done.report["results"] if x["status"] == "passed"]
    assert passed == [("add_dim", "values"), ("add_dim", "lists")]
    rows = {line.split()[0]: line for line in done.output.splitlines() if line.strip()}
    assert "part 2/" in rows["add_dim"]
    assert "not run" in rows["conv1d"]
    assert "the reference needs torch" in done.output
    totals = ElementTree.parse(tmp_path / "r.xml").getroot().attrib
    assert int(totals["tests"]) - int(totals["skipped"]) == 2


def test_a_check_that_does_not_apply_is_not_a_pass(conform, tmp_path):
    page, junit = tmp_path / "r.html", tmp_path / "r.xml"
    line = "--backend strict --op erf --check values --check out --check machinery --examples 3 --report"
    done = conform(line, page, "--report", junit)
    assert done.status == 0
    assert (list(done.having("passed")), list(done.having("not applicable"))) == (
        ["values"],
        ["out", "machinery"],
    )
    for words in ("ok 1/1", "1 passed, 2 not applicable", "the op has no out"):
        assert words in done.output
        assert words in page.read_text(encoding="utf-8")
    skipped = ElementTree.parse(junit).find(".//testcase[@name='out']/skipped")
    assert skipped.get("message") == "not applicable: the op has no out"


def test_the_ops_are_listed(capsys):
    assert command.run(["--list"]) == 0
    rows = {op: checks for op, *checks in map(str.split, capsys.readouterr().out.splitlines())}
    assert list(rows) == list(SPECS)
    assert set(rows["add_dim"]) - set(rows["erf"]) >= {"lists", "out"}
    command.run(["--list", "--op", "erf*", "--check", "values"])
    assert capsys.readouterr().out == "erf     values\nerfc    values\nerfinv  values\n"


def test_five_surveys_leave_nothing_out(target):
    for check in ("derivatives", "machinery", "edges", "repeatable", "refusals"):
        assert any(Effort(seed=seed, survey=1).runs(check, SPECS["erf"], target) for seed in range(5))
    assert all(Effort(survey=1).runs("values", spec, target) for spec in SPECS.values())


def test_an_interrupted_run_reports_what_it_has(conform, monkeypatch):
    def judge(job, *args):
        if job.check == "laws":
            raise KeyboardInterrupt
        return judging.judge(job, *args)

    monkeypatch.setattr(runner, "judge", judge)
    done = conform("--backend strict --op erf --examples 3")
    assert (done.status, list(done.having("passed"))) == (130, ["values", "edges", "refusals"])
    assert done.having("not run")["laws"]["reason"] == "the run was interrupted"


@pytest.mark.parametrize(
    ("library", "more", "status"),
    [
        ("inexact", "", "known gap"),
        ("inexact", "error = 'was expected'", "known gap"),
        ("widening", "error = 'was expected'", "failed"),
        ("sound", "", "gap closed"),
        ("inexact64", "dtypes = ['float64', '*int*', 'bool']", "known gap"),
        ("inexact", "dtypes = ['float64']", "failed"),
        ("inexact64", "dtypes = ['float32']", "failed"),
        ("hostile", "error = 'hostile.exp raised'", "known gap"),
    ],
)
def test_a_known_gap_excuses_only_what_it_names(
    conform, tmp_path, monkeypatch, unshrunk, library, more, status
):
    monkeypatch.setattr(judging, "_PERSISTENCE", 1)
    (gaps := tmp_path / "gaps.toml").write_text(
        f"[[gap]]\nbackend = 'made_up.{library}'\nops = ['erf*']\n"
        f"checks = ['values']\nreason = 'poor exp'\n{more}"
    )
    done = conform(f"{ERFC} --backend made_up.{library} --gaps", gaps)
    assert (done.status, list(done.having(status))) == (status != "known gap", ["values"])
    assert ("poor exp" in done.output) == (status != "failed")


@pytest.mark.parametrize(
    ("library", "error", "status"),
    [
        ("single", "single.exp raised", "known gap"),
        ("single", "single.log raised", "failed"),
        ("single_and_inexact", "exp raised", "failed"),
        ("sound", "exp raised", "passed"),
    ],
)
def test_a_gap_with_no_ops_excuses_only_the_cases_that_meet_it(
    conform, tmp_path, unshrunk, library, error, status
):
    (gaps := tmp_path / "gaps.toml").write_text(
        f"[[gap]]\nbackend = 'made_up.{library}'\nerror = '{error}'\nreason = 'no float64 exp'"
    )
    done = conform(f"--op erfc --check values --backend made_up.{library} --gaps", gaps)
    assert (done.status, list(done.having(status))) == (status == "failed", ["values"])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("ops = ['erf'], checks = ['values']", "gap 1 in .*: it has no reason"),
        ("reason = 'r'", "it has no ops"),
        ("error = '', reason = 'r'", "it has no error"),
        ("ops = ['gone'], checks = ['values'], reason = 'r'", "no op matches 'gone'"),
        ("ops = 'erf', checks = ['values'], reason = 'r'", "ops must be a list"),
        ("op = ['erf']", "op is none of"),
        ("ops = ['erf'], checks = ['values'], reason = 'r', error = '('", "unterminated"),
        ("ops = ['erf'], checks = ['laws'], reason = 'r', dtypes = ['int8']", "dtypes can narrow only"),
        ("ops = [", "cannot be read"),
    ],
)
def test_a_bad_file_of_gaps_is_refused(tmp_path, entry, words):
    (gaps := tmp_path / "gaps.toml").write_text(f"gap = [{{backend = 'jax', {entry}}}]")
    with pytest.raises(ValueError, match=words):
        load_gaps(gaps, SPECS)


def test_the_shipped_gaps_are_well_formed():
    load_gaps(SHIPPED, SPECS)


def test_text_from_a_backend_stays_text(conform, tmp_path, unshrunk):
    page, junit = tmp_path / "r.html", tmp_path / "r.xml"
    done = conform(f"{ERFC} --backend made_up.hostile --report", page, "--report", junit)
    shown = r"</pre><script>alert(1)</script> [/red] ]]> & \x1b[2J \x00 \ud800"
    assert shown in done.output
    assert shown in ElementTree.parse(junit).find(".//failure").text
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(page.read_text(encoding="utf-8"))
    assert any(shown in text for text in texts)
    assert "made_up.hostile 1.0 <b>" in texts
    assert not {"script", "link", "img"} & {name for name, _ in tags}
    attributes = [pair for _, pairs in tags for pair in pairs]
    assert [x for key, x in attributes if key == "href"] == [f"#{x}" for key, x in attributes if key == "id"]


def test_text_that_a_terminal_cannot_encode_is_spelled_out():
    assert printable("\N{GREEK SMALL LETTER PI} \N{EURO SIGN}", "cp1252") == "\\u03c0 \N{EURO SIGN}"


def test_a_report_names_the_gpu(conform, monkeypatch, tmp_path):
    monkeypatch.setattr(targets.Strict, "gpu", lambda self: "Card 9")
    page, junit = tmp_path / "r.html", tmp_path / "r.xml"
    done = conform(f"{ERFC} --backend strict --report", page, "--report", junit)
    assert done.report["backends"][0]["gpu"] == "Card 9"
    assert all("Card 9" in text for text in (done.output, page.read_text("utf-8"), junit.read_text("utf-8")))


def test_a_backend_that_crashes_fails_one_check():
    backends = "--backend made_up.crashing --backend strict --jobs 2"
    done = python("-m", "portensor_conformance", *ERFC.split(), *backends.split())
    assert done.returncode == 1
    assert "the worker process died: exit status 7" in done.stdout
    assert "1 failed, 1 passed" in done.stdout
    assert "2/2 checks" in done.stderr


def test_a_worker_that_hangs_is_replaced():
    with contextlib.closing(workers.Pool(1, timeout=0.1)) as pool:
        ((_, lost),) = pool.map(time.sleep, [[600]])
        pool.timeout = 600
        assert list(pool.map(abs, [[-1, -2], [-3]])) == [(-1, 1), (-2, 2), (-3, 3)]
    assert "no answer in 0.1 s" in lost.reason


def test_a_worker_is_replaced_before_it_grows_large(monkeypatch):
    monkeypatch.setattr(workers, "_BATCHES", 2)
    with contextlib.closing(workers.Pool(1, timeout=600)) as pool:
        first, second, third = [pid for _, pid in pool.map(operator.call, [[os.getpid]] * 3)]
    assert first == second != third


def test_checks_that_could_not_fail_are_refused():
    done = python("-O", "-c", "from portensor_conformance.installation import *; require_assertions()")
    assert "cannot fail under python -O" in done.stderr


@pytest.mark.parametrize(
    "use",
    [
        "import runpy; runpy.run_module('portensor_conformance', run_name='__main__')",
        "from portensor_conformance import check",
    ],
)
def test_a_missing_extra_is_named(use):
    done = python("-c", f"import sys; sys.modules['hypothesis'] = None; {use}")
    assert done.returncode
    assert "pip install 'portensor[conformance]' (missing: hypothesis)" in done.stderr
