"""The error for a gradient that cannot be taken, and the ways in which one would be lost."""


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


def lost(what: str, advice: str = "") -> GradientError:
    """Return the error for handing a differentiated value to code that is not traced."""
    return GradientError(
        f"{what} would lose the gradient of a value that is being differentiated. {advice}Compute with the "
        "functions of pt.array_namespace(x), and pass other arrays as arguments. To treat the value as a "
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
