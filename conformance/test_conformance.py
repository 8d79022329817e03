import inspect

import pytest

import portensor as pt
from portensor_conformance import CHECKS, SPECS, TARGETS

NOT_OPS = {
    "array_namespace",
    "explain",
    "fuse",
    "plain",
    "compute",
    "convert",
    "to_numpy",
    # These have no reference values, and are tested apart.
    "random",
    "dropout",
    "optim",
    "io",
    # These take containers. Their products have specs, and the rest are tested apart.
    "sparse",
    "quantize",
    *pt.autodiff.__all__,
}


def public_ops(module):
    for name in set(module.__all__) - NOT_OPS:
        value = getattr(module, name)
        yield from public_ops(value) if inspect.ismodule(value) else [inspect.unwrap(value)]


def test_every_public_op_has_a_spec():
    assert set(public_ops(pt)) <= {inspect.unwrap(spec.op) for spec in SPECS.values()}


# An op meets all its targets in a row, while the kernels that they share are still cached.
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("target", TARGETS, indirect=True)
@pytest.mark.parametrize("op", SPECS)
def test_op(op, check, target, effort):
    if not effort.runs(check, SPECS[op], target):
        pytest.skip(f"not this op's turn on {target.name}; CONFORMANCE_FULL=1 runs every check")
    CHECKS[check](SPECS[op], target, effort)
