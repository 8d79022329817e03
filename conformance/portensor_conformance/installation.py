"""What the harness needs from the Python that runs it."""

from importlib.util import find_spec

_EXTRA = ("array_api_strict", "hypothesis", "mpmath", "pytest", "rich")


def needs_extra(extra: str) -> str:
    """Return the words that tell how to get an extra."""
    return f"needs the {extra} extra: pip install 'portensor[{extra}]'"


def require_extra() -> None:
    """Raise unless the ``conformance`` extra is installed."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"portensor_conformance {needs_extra('conformance')} (missing: {', '.join(missing)})",
            name=missing[0],
        )


def require_assertions() -> None:
    """Raise if Python drops ``assert`` statements, without which a wrong result would pass."""
    if not __debug__:
        raise ValueError("the checks cannot fail under python -O or PYTHONOPTIMIZE; run without it")
