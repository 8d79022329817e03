"""The errors for a gradient that would be lost, and for a function that cannot be recorded."""

import sys
import traceback
from pathlib import Path
from types import FunctionType


class GradientError(TypeError):
    """A gradient cannot be taken, or would be lost. The message says what to do instead.

    Examples
    --------
    >>> pt.grad(lambda x: float(x))(1.0)
    Traceback (most recent call last):
    portensor.GradientError: float(), or a function such as math.sin that calls it, would lose ...
    """

    __module__ = "portensor"


class UnknownSizesError(GradientError, ValueError):
    """A lazy array's sizes are not known, and a derivative needs them."""


#: For a package of SciPy's, what to use in place of its functions that convert their arguments.
_OURS = {
    "scipy.linalg": {
        "cho_solve expm lstsq lu solve_triangular": "pt.{}",
        "cho_factor": "np.linalg.cholesky, whose lower factor pt.cho_solve takes",
        "lu_factor": "pt.lu",
        "lu_solve": "pt.solve_triangular with the factors from pt.lu",
        "expm_frechet": "pt.jvp of pt.expm",
        "cholesky": "np.linalg.cholesky, which by default gives the lower factor,",
        "det eig eigh eigvals eigvalsh inv norm pinv qr solve svd svdvals": "np.linalg.{}",
    },
    "scipy.special": {
        "logsumexp polygamma": "pt.special.{}",
        "softmax log_softmax": "pt.nn.{}, whose default is the last axis,",
        "factorial": "pt.special.gamma(n + 1)",
        "comb perm multigammaln": "a sum of pt.special.gammaln, or its exponential,",
    },
    "scipy.stats": {
        "pdf logpdf pmf logpmf cdf logcdf sf logsf ppf isf": "the distribution's formula, with pt.special,",
    },
}


def instead_of_scipy() -> str:
    """If one of SciPy's functions led here, return a sentence that names what works in its place."""
    package = name = ""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        called = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name)]
        if called[0][0].startswith(
            "scipy._lib"
        ):  # A decorator that loops over stacks reads the arrays first.
            called = [
                (x.__module__, x.__name__) for x in frame.f_locals.values() if isinstance(x, FunctionType)
            ]
        ours = [(each, name) for module, name in called for each in _OURS if module.startswith(each)]
        package, name = ours[0] if ours else (package, name)
    found = [ours.format(name) for names, ours in _OURS.get(package, {}).items() if name in names.split()]
    theirs = f"the method {name} of {package}" if package == "scipy.stats" else f"{package}.{name}"
    return f"Use {found[0]} in place of {theirs}. " if found else ""


def lost(what: str, advice: str = "") -> GradientError:
    """Return the error for handing a differentiated value to code that is not traced."""
    advice = advice or instead_of_scipy()
    return GradientError(
        f"{what} would lose the gradient of a value that is being differentiated. {advice}Compute with the "
        "functions of pt.array_namespace(x), and pass other arrays as arguments. An array to be filled "
        "must come from those functions too, or from portensor.numpy. To treat the value as a "
        "constant, use pt.stop_gradient(x); to give other code a derivative, use pt.custom_vjp"
    )


def escaped() -> GradientError:
    """Return the error for a differentiated value that is used after its transform has returned."""
    return GradientError(
        "a value that was being differentiated has outlived its transform, so no gradient can reach it. "
        "Return it with has_aux=True, or store pt.stop_gradient(x) instead"
    )


def into_plain_array() -> GradientError:
    """Return the error for a write of a traced value into an array that the transform does not follow."""
    return GradientError(
        "a traced value cannot be written into an array from outside the function that is being "
        "transformed. Write a = a + x, or make the array inside the function with pt.array_namespace(x)"
    )


def written_elsewhere(transform: str) -> GradientError:
    """Return the error for a write that a transform could not follow."""
    return GradientError(
        f"{transform}: an array that the function was given, or a large one that it captured, was written "
        "through one name and is needed through another, such as a global, an attribute or an earlier view. "
        "Use one name for it inside the function, or pass a copy"
    )


class JitError(GradientError):
    """A function cannot be recorded once and replayed. The message says what to do instead.

    Examples
    --------
    >>> pt.jit(lambda x: x if x.sum() > 0 else -x)(np.ones(2))
    Traceback (most recent call last):
    portensor.JitError: jit: A branch depends on the values of an array, ...
    """

    __module__ = "portensor"


def _place() -> str:
    """Quote the line of the user's that led here."""
    for frame in reversed(traceback.extract_stack()):
        if (
            Path(__file__).parents[1] not in Path(frame.filename).parents
            and "site-packages" not in frame.filename
        ):
            return f"\n  {frame.filename}, line {frame.lineno}" + (f": {frame.line}" if frame.line else "")
    return ""


def needs_value(what: str, recording: bool = True, plain: bool = False) -> JitError:
    """Return the error for something that a recording cannot know. ``plain`` adds advice on plain arrays."""
    advice = "Use where in place of an if or a mask, pt.while_loop for a loop, or pt.fuse in place of pt.jit"
    if plain:
        advice = (
            f"{instead_of_scipy()}"
            "Code that needs a plain array, as most of SciPy does, cannot be recorded. To fill an array or "
            "to index a plain one, import portensor.numpy as np, and use np.zeros(n) or np.asarray(table). "
            f"Or else: {advice}"
        )
    return JitError(
        f"jit: {what} depends on the values of an array, which a recording does not have. {advice}"
        + (_place() if recording else "")
    )


def into_captured() -> JitError:
    """Return the error for a write into an array that is from outside the code that is traced."""
    return JitError(
        "jit: a traced value cannot be written into an array from outside the function, or from outside a "
        "transform or a loop's body in it. Pass the array in, or make it there with portensor.numpy"
    )


def outlived_jit() -> JitError:
    """Return the error for a traced array that is used after its recording has ended."""
    return JitError(
        "an array that jit traced has outlived its recording, and has no values; return it instead"
    )
