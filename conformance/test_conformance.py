import inspect

import pytest

import portensor as pt
from portensor_conformance import CHECKS, SPECS, TARGETS
from portensor_conformance.applicability import NotApplicable, why_inapplicable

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
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "optim",
    "io",
    # These take containers. Their products have specs, and the rest are tested apart.
    "sparse",
    "quantize",
    "tree_map",
    "release_memory",
    *pt.transforms.__all__,
}


def public_ops(module):
    for name in set(module.__all__) - NOT_OPS:
        value = getattr(module, name)
        yield from public_ops(value) if inspect.ismodule(value) else [inspect.unwrap(value)]


def test_every_public_op_has_a_spec():
    assert set(public_ops(pt)) <= {inspect.unwrap(spec.op) for spec in SPECS.values()}


#: Calls that should fuse, and do not yet.
NOT_YET_FUSED = {
    "einsum": "an index that is repeated in one operand runs as written",
}


# An op meets all its targets in a row, while the kernels that they share are still cached.
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("target", TARGETS, indirect=True)
@pytest.mark.parametrize("op", SPECS)
def test_op(op, check, target, effort, request):
    if reason := why_inapplicable(check, SPECS[op], target):
        raise NotApplicable(reason)
    if not effort.runs(check, SPECS[op], target):
        pytest.skip(f"not this op's turn on {target.name}; CONFORMANCE_FULL=1 runs every check")
    if check == "fusion" and (reason := NOT_YET_FUSED.get(op)):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    CHECKS[check](SPECS[op], target, effort)
