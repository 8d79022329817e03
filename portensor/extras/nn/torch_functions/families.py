"""Entering several functions that share a signature."""

from collections.abc import Callable
from typing import Any

from ....dispatch import restates

Op = Callable[..., Any]


def restate_each(make: Callable[[Op], Op], module: Any, names: str, runner: Any, *examples: str) -> None:
    """Enter functions that have one signature, and the names of their ops. In an example, # is the rank."""
    for name in names.split():
        rank = name[-2] if name[-2].isdigit() else ""
        listed = [each.replace("#", rank) for each in examples]
        restates(f"F.{name}", runner, *listed)(make(getattr(module, name)))
