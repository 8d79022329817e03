"""What to tell a user whose call of NumPy or SciPy has no derivative."""

import difflib
import inspect

import numpy as np

from ....ir.errors import instead_of_scipy
from ...namespace import scipy_ufunc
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
    "frexp": "x / 2.0**e, with e = np.frexp(pt.stop_gradient(x))[1]",
    "spacing": "np.spacing(pt.stop_gradient(x))",
    "poly polydiv": "np.convolve, np.polyval or np.polyfit",
    "subtract.reduce subtract.accumulate": "np.sum or np.cumsum of the negated terms",
    "divide.reduce divide.accumulate": "np.prod or np.cumprod of the reciprocals",
    "hypot.reduce": "np.linalg.vector_norm",
    "special.beta": "np.exp(pt.special.betaln(a, b)), for positive a and b",
    "special.binom": "np.exp(-pt.special.betaln(n - k + 1, k + 1)) / (n + 1)",
    "special.poch": "np.exp(pt.special.gammaln(z + m) - pt.special.gammaln(z))",
    "special.rgamma": "1 / pt.special.gamma(x)",
    "special.iv special.ive": "scipy.special.i0, i1, i0e or i1e, for orders 0 and 1",
    "special.gammainc special.gammaincc special.betainc special.betaincc special.chdtr special.chdtrc "
    "special.fdtr special.gdtr special.stdtr": "pt.custom_vjp, with the density as the derivative in x",
    "special.kv special.kve": "pt.custom_vjp, or the closed form of a half-integer order",
    "special.ndtri_exp": "pt.special.ndtri(np.exp(y))",
    "special.zeta": "pt.special.polygamma, for whole exponents",
    "ascontiguousarray": "np.copy",
    "histogram_bin_edges": "np.histogram(x, bins)[1]",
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
    """Return a sentence that names the nearest thing that works."""
    name = name.removeprefix("_")  # SciPy's zeta calls a ufunc named _zeta.
    owner, _, method = name.partition(".")
    scipys = not hasattr(np, owner) and scipy_ufunc(owner) is not None
    name = "special.zeta" if name == "zeta" else f"special.{name}" if scipys else name
    entries = {each.name: each for each in TABLE.values()}
    if name == "trim_zeros" and (through := instead_of_scipy()):  # np.poly1d calls it
        return through
    if name in INSTEAD:
        return f"Use {INSTEAD[name]} instead. "
    if (entry := entries.get(name)) is not None:
        if name == "matmul":
            return "np.matmul works on arrays. Convert a sparse matrix with pt.sparse.from_scipy. "
        if entry.parameters is None:
            return f"{spelled(name)} works with the arguments that the array API standard gives it. "
        if scipys:
            return f"{spelled(name)} works on real operands, with no keyword but out. "
        taken = ", ".join([each for each in entry.parameters.by_name if each != "out"])
        return f"{spelled(name)} works with the arguments {taken}. {limits(entry)}".rstrip() + " "
    if scipys:  # A special function with a similar name is no substitute.
        return "docs/numpy.md lists the functions of scipy.special that work. "
    # The nearest to a ufunc's method is the ufunc.
    ufunc = name.rpartition(".")[0] if method else ""
    close = [each for each in entries if ufunc in entries and (each == ufunc or each.startswith(f"{ufunc}."))]
    known = {each.rpartition(".")[2]: each for each in sorted(entries) if not each.startswith("special.")}
    known |= {each: each for each in entries if "." not in each}
    close = close or [
        known[each] for each in difflib.get_close_matches(name.rpartition(".")[2], known, 3, 0.75)
    ]
    if not close:
        return "docs/numpy.md lists the calls of NumPy and SciPy that work. "
    return f"The nearest names that work are {', '.join(map(spelled, close))}. "
