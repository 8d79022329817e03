"""The pytest plugin. It imports no array library until a test asks for one of its fixtures."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from .installation import require_extra

if TYPE_CHECKING:
    from .targets import Target


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest rewrites the assertions of every package in a plugin's distribution, which would double the time
    # to import portensor. There is no public way to opt out.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("portensor")
    text = "a backend for the xp fixture, by name or import path (default: every one that is installed)"
    parser.getgroup("portensor").addoption(
        "--conformance-backend", action="append", metavar="NAME", help=f"{text}; repeatable"
    )
    parser.addini("conformance_backends", text, type="args")


def _asked(config: pytest.Config) -> list[str]:
    return list(config.getoption("conformance_backend") or config.getini("conformance_backends"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # Not "xp" itself, which many projects define for themselves.
    if "xp_target" in metafunc.fixturenames:
        require_extra()
        from .namespaces import BUILT_IN, canonical

        names = dict.fromkeys(map(canonical, _asked(metafunc.config) or BUILT_IN))
        metafunc.parametrize("xp_target", list(names), indirect=True)


@pytest.fixture
def xp_target(request: pytest.FixtureRequest) -> "Target":
    """Each backend's ``Target``, whose ``array`` and ``numpy`` move values there and back."""
    from .namespaces import find_target
    from .targets import Unavailable

    try:
        return find_target(request.param)
    except Unavailable as error:
        reason = str(error)
    if _asked(request.config):
        pytest.fail(f"{request.param} was asked for but not run: {reason}", pytrace=False)
    pytest.skip(f"{request.param} was not run: {reason}")


@pytest.fixture
def xp(xp_target: "Target") -> Iterator[Any]:
    """Each backend's array API namespace."""
    with xp_target.as_default():
        yield xp_target.namespace()
