import gc
import os
import subprocess

import pytest

from portensor_conformance import TARGETS, Effort, Unavailable

EFFORT = pytest.StashKey[Effort]()


def seed_of_commit(folder):
    """Return a number that the checked-out commit determines, or 0 if there is no commit or no git."""
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return 0
    return int(done.stdout[:7], 16)


def effort_for(folder):
    """Let the commit choose which checks have their turn.

    It does not redraw the examples, or a rare one could fail a commit that has nothing to do with it.
    CONFORMANCE_SEED does both.
    """
    given = {}
    for field in Effort._fields:
        if text := os.environ.get(name := f"CONFORMANCE_{field.upper()}"):
            if not text.isdecimal():
                raise pytest.UsageError(f"{name} must be a whole number, got {text!r}")
            given[field] = int(text)
    if "sample" not in given:
        given["sample"] = given["seed"] if "seed" in given else seed_of_commit(folder)
    return Effort(**given)


def pytest_configure(config):
    # A worker takes the controller's, in case a commit is made while they start.
    shared = getattr(config, "workerinput", {}).get("effort")
    config.stash[EFFORT] = Effort(*shared) if shared else effort_for(config.rootpath)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["effort"] = tuple(node.config.stash[EFFORT])


def pytest_terminal_summary(terminalreporter, config):
    effort = config.stash[EFFORT]
    terminalreporter.write_line(
        f"conformance seeds: repeat this run with CONFORMANCE_SEED={effort.seed} "
        f"CONFORMANCE_SAMPLE={effort.sample}"
    )


def pytest_collection_finish():
    # The collector would walk through every loaded library again and again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=TARGETS)
def target(request):
    try:
        return TARGETS[request.param]()
    except Unavailable as reason:
        pytest.skip(f"{request.param} was not run: {reason}")


@pytest.fixture
def effort(request):
    return request.config.stash[EFFORT]
