"""One spec for each public op."""

from ..spec import Spec
from . import (
    activations,
    along_axis,
    elementwise,
    gather,
    layers,
    linalg,
    losses,
    norms,
    order,
    products,
    reductions,
    scatter,
    shape,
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
        activations,
        norms,
        losses,
        layers,
    )
    for spec in module.SPECS
}
