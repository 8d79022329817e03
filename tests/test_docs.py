"""The examples in the README, the docs and the docstrings run, and types reach users' checkers."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import portensor as pt

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```pycon" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page):
    source = "\n".join(re.findall(r"```pycon\n(.*?)```", page.read_text(), re.DOTALL))
    for library in sorted(set(re.findall(r"\b(?:jax|torch)\b", source))):
        pytest.importorskip(library)
    examples = doctest.DocTestParser().get_doctest(source, {"np": np, "pt": pt}, page.name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted
    assert not failed


def test_the_reference_holds_every_docstring_with_its_example():
    generated = subprocess.check_output([sys.executable, ROOT / "tools/write_reference.py"], text=True)
    assert (ROOT / "docs/reference.md").read_text() == generated, "run make docs"
    assert generated.count("\n## ") == generated.count("```pycon")


def test_the_array_type_that_goes_in_comes_out(tmp_path):
    pytest.importorskip("mypy")
    pytest.importorskip("torch")
    (tmp_path / "user.py").write_text("""
from typing import assert_type
import numpy as np, numpy.typing as npt, torch
import portensor as pt

def f(x: npt.NDArray[np.float32], t: torch.Tensor) -> None:
    assert_type(pt.nn.softmax(x), npt.NDArray[np.float32])
    assert_type(pt.multiply_dim(t, [1, 2], 0, alpha=0.5, c=t), torch.Tensor)
    assert_type(pt.split(t, 2), tuple[torch.Tensor, ...])
    assert_type(pt.fuse(f)(x, t), None)
""")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "user.py"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_the_site_builds_without_warnings(tmp_path):
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pt.nn.softmax" in (tmp_path / "reference/index.html").read_text()
