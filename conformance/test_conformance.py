import inspect

import pytest

import portensor as pt
from portensor_conformance import CHECKS, SPECS

NOT_OPS = {
    "array_namespace",
    "explain",
    "fuse",
    "plain",
    "compute",
    "convert",
    "to_numpy",
    "random",  # It has no reference values, and is tested apart.
    "dropout",  # Likewise.
    *pt.autodiff.__all__,
}


def public_ops(module):
    for name in set(module.__all__) - NOT_OPS:
        value = getattr(module, name)
        yield from public_ops(value) if inspect.ismodule(value) else [value]


def test_every_public_op_has_a_spec():
    assert set(public_ops(pt)) == {spec.op for spec in SPECS.values()}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("op", SPECS)
def test_op(op, check, target, effort):
    CHECKS[check](SPECS[op], target, effort)
