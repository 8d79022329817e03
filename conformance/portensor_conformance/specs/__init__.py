"""One spec for each public op."""

from ..spec import Spec
from . import along_axis, elementwise, linalg, products, reductions, shape, statistics

SPECS: dict[str, Spec] = {
    spec.name: spec
    for module in (along_axis, products, shape, reductions, elementwise, statistics, linalg)
    for spec in module.SPECS
}
