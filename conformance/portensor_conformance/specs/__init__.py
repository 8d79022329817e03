"""One spec for each public op."""

from ..spec import Spec
from . import (
    activations,
    alignment,
    along_axis,
    attention,
    compressed,
    convolution,
    elementwise,
    gather,
    layers,
    linalg,
    losses,
    norms,
    order,
    pooling,
    products,
    reductions,
    resampling,
    sampling,
    scatter,
    shape,
    signal,
    solvers,
    special,
    statistics,
    windows,
)

SPECS: dict[str, Spec] = {
    spec.name: spec
    for module in (
        along_axis,
        products,
        shape,
        windows,
        gather,
        scatter,
        order,
        reductions,
        elementwise,
        statistics,
        linalg,
        solvers,
        activations,
        norms,
        losses,
        layers,
        convolution,
        pooling,
        resampling,
        attention,
        sampling,
        alignment,
        signal,
        special,
        compressed,
    )
    for spec in module.SPECS
}
