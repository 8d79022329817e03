"""What to tell a user whose call of NumPy has no derivative."""

import difflib
import inspect

from .table import TABLE, Entry

_INSTEAD = {
    "apply_along_axis apply_over_axes vectorize": "pt.vmap(function)",
    "piecewise": "np.select or np.where",
    "partition .partition": "np.sort or pt.top_k",
    "unique": "xp.unique_values, with xp = pt.array_namespace(x)",
    "roots": "np.linalg.eigvals of the companion matrix",
    "polymul": "np.convolve",
    "histogram2d histogramdd": "np.bincount of flat bin numbers, with weights",
    "linalg.tensorinv linalg.tensorsolve": "np.linalg.inv or np.linalg.solve, after np.reshape",
    "ldexp": "x * 2.0**exponent",
    "real_if_close": "np.real",
    "place": "x[mask] = values",
    "trim_zeros": "a slice",
    "sort_complex": "np.take(x, np.argsort(x))",
    ".flat": "x.reshape(-1)",
    ".item .tolist": "the array itself, or list(x)",
    ".resize": "np.resize",
    "lib.stride_tricks.as_strided": "np.lib.stride_tricks.sliding_window_view",
}
INSTEAD = {name: instead for names, instead in _INSTEAD.items() for name in names.split()}


def spelled(name: str) -> str:
    """Return a name of the table as a program writes it."""
    return f"x{name}" if name[0] == "." else f"scipy.{name}" if name.startswith("special.") else f"np.{name}"


def limits(entry: Entry) -> str:
    """Return what a decomposition's docstring and signature say that it does not cover."""
    if entry.function is None or entry.parameters is None:
        return ""
    fixed = [f"`{name}`" for name, _, _ in entry.parameters.fixed if name != "out"]
    notes = [inspect.getdoc(entry.function) or "", f"Defaults only for {', '.join(fixed)}." * bool(fixed)]
    return " ".join(" ".join(notes).split())


def advice(name: str) -> str:
    """Return a sentence that names the nearest thing that works, or nothing."""
    if name in INSTEAD:
        return f"Use {INSTEAD[name]} instead. "
    if (entry := TABLE.get(name) or TABLE.get(f"ufunc {name}")) is not None:
        if entry.parameters is None:
            return f"{spelled(entry.name)} works with the arguments that the array API standard gives it. "
        taken = ", ".join([each for each in entry.parameters.by_name if each != "out"])
        return f"{spelled(entry.name)} works with the arguments {taken}. {limits(entry)}".rstrip() + " "
    known = [each.name for each in TABLE.values()]
    close = [spelled(each) for each in difflib.get_close_matches(name, known, 3, 0.75)]
    return f"The nearest names that work are {', '.join(close)}. " if close else ""
