"""Which specs and checks a run covers."""

import difflib
import fnmatch
import functools
import importlib
import runpy
from collections.abc import Iterable, Mapping, Sequence

from .spec import Spec


@functools.cache
def load_specs(source: str | None = None) -> dict[str, Spec]:
    """Return the ``SPECS`` of a module or a ``.py`` file by name. The default is portensor's own."""
    source = source or "portensor_conformance.specs"
    try:
        names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except (ImportError, OSError) as error:
        raise ValueError(f"the specs in {source} cannot be loaded: {error}") from error
    found = names.get("SPECS")
    specs = list(found.values()) if isinstance(found, Mapping) else found
    if not isinstance(specs, (list, tuple)) or not specs or not all(isinstance(x, Spec) for x in specs):
        raise ValueError(f"{source} must define SPECS, a list of at least one Spec")
    by_name = {spec.name: spec for spec in specs}
    for spec in specs:
        if by_name[spec.name] is not spec:
            raise ValueError(f"{source} has two specs for ops named {spec.name}")
    return by_name


def matching(what: str, patterns: Sequence[str] | None, names: Iterable[str]) -> list[str]:
    """Return the names that match any of some shell patterns. Every pattern must match one."""
    names = list(names)
    for pattern in patterns or ():
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            close = difflib.get_close_matches(pattern, names)
            hint = f"; did you mean {' or '.join(close)}?" if close else ""
            raise ValueError(f"no {what} matches {pattern!r}{hint}")
    return [name for name in names if any(fnmatch.fnmatchcase(name, each) for each in patterns or ["*"])]
