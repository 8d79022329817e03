"""The seeds of this repository's own pytest run."""

import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from portensor_conformance import SPECS, TARGETS, Effort
from portensor_conformance.cases import for_all

ROOT = Path(__file__).parent.parent
effort_for = runpy.run_path(str(ROOT / "conftest.py"))["effort_for"]


@pytest.fixture(autouse=True)
def nothing_inherited(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("CONFORMANCE_", "GIT_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))


def commit(folder):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], [*identity, "commit", "--allow-empty", "--no-verify", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)


def test_each_commit_has_its_own_sample_and_the_same_examples(tmp_path):
    assert effort_for(tmp_path) == Effort(sample=0)
    commit(tmp_path)
    first = effort_for(tmp_path)
    assert first == effort_for(tmp_path)
    commit(tmp_path)
    assert first.sample != effort_for(tmp_path).sample
    assert first.seed == effort_for(tmp_path).seed


def test_the_environment_overrides_the_commit(monkeypatch):
    monkeypatch.setenv("CONFORMANCE_SEED", "7")
    assert effort_for(ROOT) == Effort(seed=7, sample=7)
    monkeypatch.setenv("CONFORMANCE_SAMPLE", "0")
    assert effort_for(ROOT) == Effort(seed=7, sample=0)
    monkeypatch.setenv("CONFORMANCE_SEED", "seven")
    with pytest.raises(pytest.UsageError, match="CONFORMANCE_SEED must be a whole number"):
        effort_for(ROOT)


def test_git_is_not_needed(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert effort_for(tmp_path).sample == 0


def drawn(effort):
    calls = []
    for_all(SPECS["erf"], TARGETS["numpy"](), effort, 1)(lambda call, _: calls.append(repr(call)))
    return calls


def test_the_examples_do_not_depend_on_what_has_been_imported(monkeypatch, tmp_path):
    before = drawn(Effort(examples=60))
    (tmp_path / "many_constants.py").write_text(f"NUMBERS = {list(range(1000, 2000))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_constants")
    assert drawn(Effort(examples=60)) == before


def test_the_sample_moves_the_turns_and_not_the_examples():
    spec, target = SPECS["erf"], TARGETS["numpy"]()
    assert drawn(Effort(sample=1)) == drawn(Effort(sample=2)) != drawn(Effort(seed=1))
    assert sum(Effort(survey=1, sample=each).runs("derivatives", spec, target) for each in range(5)) == 1


def test_a_quiet_run_prints_the_seeds_that_its_worker_used(tmp_path):
    pytest.importorskip("xdist")
    commit(tmp_path)
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text("def test_it(effort): raise ValueError(f'used {effort.sample}!')")
    paths = os.pathsep.join([str(ROOT / "conformance"), str(ROOT)])
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "xdist.plugin", "-n", "1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    ).stdout
    sample = re.search(r"CONFORMANCE_SEED=0 CONFORMANCE_SAMPLE=(\d+)", output)[1]
    assert int(sample) == effort_for(tmp_path).sample
    assert f"used {sample}!" in output
