"""One spec for each public op."""

from ..spec import Spec
from . import along_axis, elementwise, products, reductions, shape

SPECS: dict[str, Spec] = {
    spec.name: spec
    for module in (along_axis, products, shape, reductions, elementwise)
    for spec in module.SPECS
}
