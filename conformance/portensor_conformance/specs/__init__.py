"""One spec for each public op."""

from ..spec import Spec
from . import (
    along_axis,
    elementwise,
    gather,
    linalg,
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
    )
    for spec in module.SPECS
}
