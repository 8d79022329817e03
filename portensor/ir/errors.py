"""The errors for a gradient that would be lost, and for a function that cannot be recorded."""

import sys
import traceback
from collections.abc import Iterator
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


#: For a package of SciPy's or NumPy's, what to use in place of its functions that convert their arguments.
_OURS = {
    "scipy.linalg": {
        "cho_solve expm lstsq lu solve_triangular": "pt.{}",
        "cho_factor": "np.linalg.cholesky, whose lower factor pt.cho_solve takes",
        "lu_factor": "pt.lu",
        "lu_solve": "pt.solve_triangular with the factors from pt.lu",
        "expm_frechet": "pt.jvp of pt.expm",
        "cholesky": "np.linalg.cholesky, which by default gives the lower factor,",
        "det eig eigh eigvals eigvalsh inv norm pinv qr solve svd svdvals": "np.linalg.{}",
        "pinvh": "np.linalg.pinv",
        "solve_banded solveh_banded solve_toeplitz": "np.linalg.solve of the full matrix",
        "block_diag": "np.block, with blocks of zeros,",
        "toeplitz": "c[abs(i[:, None] - i)], with i = np.arange(len(c)), for a symmetric matrix",
        "circulant": "c[i[:, None] - i], with i = np.arange(len(c)),",
        "sqrtm logm": "v * f(w) @ v.T, with w, v = np.linalg.eigh(a), for a symmetric matrix",
        "solve_discrete_lyapunov": "np.linalg.solve(np.eye(a.size) - np.kron(a, a), q.ravel()), reshaped,",
    },
    "scipy.special": {
        "logsumexp polygamma": "pt.special.{}",
        "softmax log_softmax": "pt.nn.{}, whose default is the last axis,",
        "factorial": "pt.special.gamma(n + 1)",
        "comb perm multigammaln": "a sum of pt.special.gammaln, or its exponential,",
    },
    "scipy.stats": {
        "pdf logpdf pmf logpmf cdf logcdf sf logsf ppf isf": "the distribution's formula, with pt.special,",
        "zscore": "pt.standardize",
        "entropy": "a sum of pt.special.entr or scipy.special.rel_entr, of normalised probabilities,",
        "pearsonr": "np.corrcoef",
    },
    "scipy.signal": {
        "convolve correlate fftconvolve oaconvolve convolve2d correlate2d": (
            "np.convolve or np.correlate for vectors, or pt.nn.conv2d, which correlates,"
        ),
        "lfilter sosfilt": "pt.scan over the samples",
        "stft istft": "pt.signal.{}, which has torch's arguments,",
    },
    "scipy.integrate": {
        "trapezoid": "np.trapezoid",
        "cumulative_trapezoid": "np.cumsum(np.diff(x) * (y[1:] + y[:-1]) / 2)",
        "solve_ivp odeint": "pt.scan over the steps of a Runge-Kutta method",
    },
    "scipy.fft": {"fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn": "np.fft.{}"},
    "scipy.spatial.distance": {"cdist pdist": "pt.cdist(a, b), for Euclidean distances,"},
    "numpy.polynomial.polynomial": {
        "polyval polyfit": "np.{}, whose highest power comes first,",
        "polyvander": "np.vander with increasing=True",
    },
}
#: The same, for all of a package's other functions and methods.
_OTHERWISE = {
    "scipy.sparse": "pt.sparse.from_scipy(matrix) @ x",
    "scipy.interpolate": "np.interp, or a constant matrix of basis functions times the coefficients,",
    "scipy.ndimage": "np.pad with np.convolve or pt.nn.conv2d, for a linear filter,",
    "numpy.polynomial": "np.polyval, or a constant matrix of basis functions times the coefficients,",
    "numpy.ma": "np.where, or a reduction's where argument,",
}
_CLASSES = {
    "AxisConcatenator": "np.hstack or np.column_stack in place of np.r_ or np.c_",
    "vectorize": "pt.vmap(function) in place of np.vectorize",
    "poly1d": "np.polyval in place of np.poly1d",
}
_BUILDING = (
    "To build an array, as in np.array([a, b]), or to fill one, as in np.zeros(n)[i] = a, import "
    "portensor.numpy as np. Use np.stack on a list of values, and plain @ x in place of plain.dot(x). "
)


def _called() -> Iterator[tuple[str, str]]:
    """Yield the module and the name of each function that led here, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("scipy._lib"):  # A decorator that loops over stacks reads the arrays first.
            functions = [x for x in frame.f_locals.values() if isinstance(x, FunctionType)]
            yield from [(x.__module__ or "", x.__name__) for x in functions]
        else:
            yield module, frame.f_code.co_qualname


def instead_of_scipy() -> str:
    """If a function of SciPy's or NumPy's led here, return a sentence that names what works in its place."""
    found, inside = "", False
    for module, qualified in _called():
        if module.startswith("portensor."):
            if inside:  # What is further out, such as an ODE solver, called the transform.
                break
            continue
        inside = True
        name = qualified.rpartition(".")[2]
        for package, ours in _OTHERWISE.items():
            if f"{module}.".startswith(f"{package}."):
                found = f"Use {ours} in place of {package}. "
        for package, functions in _OURS.items():
            for names, ours in functions.items() if f"{module}.".startswith(f"{package}.") else ():
                if name in names.split():
                    method = package == "scipy.stats" and "." in qualified
                    theirs = f"the method {name} of {package}" if method else f"{package}.{name}"
                    found = f"Use {ours.format(name)} in place of {theirs}. "
        if module.startswith("numpy.lib") and (owner := qualified.partition(".")[0]) in _CLASSES:
            found = f"Use {_CLASSES[owner]}. "
    return found


def lost(what: str, advice: str = "") -> GradientError:
    """Return the error for handing a differentiated value to code that is not traced."""
    advice = advice or instead_of_scipy() or (_BUILDING if what.startswith(("Conversion", "float(")) else "")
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
        "transformed. Write a = a + x, or make the array inside the function with pt.array_namespace(x) or "
        "portensor.numpy"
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
