"""The cost model of ``fuse``: whether recording one call is paying for itself.

It reads counts and sizes only, so a call makes the same choices whatever ran before it. The unit is a byte
that the array library reads or writes, of which about 48 KiB take a microsecond.
"""

import math
from collections.abc import Sequence

from ..base.dtypes import BITS, KIND
from ..base.settings import LARGE_TRACED
from ..ir.primitive import INPUT
from ..ir.terms import Term
from ..primitives.products import MATMUL
from .llvm.costs import COSTLY, cost_of

_MICROSECOND = 48 << 10
#: What it costs to pass one operation through a stand-in.
OPERATION = 8 * _MICROSECOND
_TERM_VISIT, _EVALUATION, _PLANNING = _MICROSECOND, 80 * _MICROSECOND, 1000 * _MICROSECOND
# What a call may lose before anything has paid, and the most that it may save up.
_ALLOWANCE, _MOST = 256 * OPERATION, 1024 * OPERATION
# Plans are cached, so planning counts only in a call that keeps needing new ones.
_FREE_PLANS = 32
#: Arrays of this many elements are worth fusing in a function that keeps working on them.
MEDIUM = 1 << 16
_MEDIUM_RESULTS = 16

# The primitives whose kernels give the library's own bits for floats. The larger of 0 and -0 may be either.
_EXACT = frozenset(
    "abs add all any astype ceil concat divide equal floor full_like greater greater_equal isfinite isinf "
    "isnan less less_equal logical_and logical_not logical_or logical_xor multiply negative not_equal "
    "reciprocal sqrt square subtract trunc where".split()
)


def _bytes(term: Term) -> int:
    return math.prod(term.shape) * BITS[term.dtype] // 8


def _traffic(term: Term) -> int:
    return _bytes(term) + sum(map(_bytes, term.args))


def _fuses(term: Term) -> bool:
    """Whether a term can be quicker than the library's own call: in a kernel, or as a stack of products."""
    if term.primitive is MATMUL:
        return len(term.shape) > 2 or KIND[term.dtype] != "f"
    return bool(term.args) and term.primitive.kind != "view" and KIND[term.dtype] != "c"


def _is_plain_product(term: Term) -> bool:
    """Whether BLAS gets the same two matrices, in the same layout, as it would from the library."""
    return term.primitive is MATMUL and all(
        len(x.shape) == 2 and min(x.shape) > 1 and x.primitive in (INPUT, MATMUL) for x in term.args
    )


class Ledger:
    """What fusion has saved in one call, less what recording has cost."""

    def __init__(self) -> None:
        #: What the call may still lose. Below 0, it should stop recording.
        self.balance: float = _ALLOWANCE
        self.profit: float = 0
        #: Whether all results so far have the bits that the function would give as written.
        self.exact = True
        #: The number of elements from which work on known values is deferred.
        self.fuse_from: float = LARGE_TRACED
        #: How many results of at least `MEDIUM` elements the library has made.
        self.medium_results = 0
        self._plans: set[int] = set()

    def allow_for(self, argument_bytes: int) -> None:
        """Be more patient with a function that has large arguments."""
        self.balance = min(_MOST, self.balance + argument_bytes)

    def charge(self, cost: float) -> None:
        """Count a cost."""
        self.balance -= cost
        self.profit -= cost

    def library_result(self, size: int) -> None:
        """Count a new array that the library has made."""
        if size >= MEDIUM:
            self.medium_results += 1
            if self.medium_results == _MEDIUM_RESULTS and self.balance >= 0:
                self.fuse_from = MEDIUM

    def deferred(self, term: Term) -> None:
        """Credit the pass that the library would have made for a term."""
        name, kind = term.primitive.name, term.primitive.kind
        if kind == "view":
            return
        kinds = {KIND[each.dtype] for each in (term, *term.args)}
        self.exact &= "c" not in kinds and (name in _EXACT or "f" not in kinds or _is_plain_product(term))
        saved = _traffic(term)
        if "c" not in kinds and cost_of(name, term.dtype) >= COSTLY:
            saved *= 4
        self.balance = min(_MOST, self.balance + saved)
        self.profit += saved

    def visited(self, terms: Sequence[Term]) -> None:
        """Charge for a search through pending terms."""
        self.charge(len(terms) * _TERM_VISIT)

    def evaluated(self, terms: Sequence[Term], roots: Sequence[Term], plan: int) -> None:
        """Charge for running some terms, whose graph and shapes hash to ``plan``."""
        # Kernels read each input and write each root. The other terms are library calls, which save nothing.
        moved, unfused = {id(term): _bytes(term) for term in roots if _fuses(term)}, 0
        for term in terms:
            if _fuses(term):
                moved.update({id(x.value): _bytes(x) for x in term.args if x.primitive is INPUT})
            elif term.args and term.primitive.kind != "view":
                unfused += _traffic(term)
        new = plan not in self._plans and len(self._plans) >= _FREE_PLANS
        self._plans.add(plan)
        self.charge(
            _EVALUATION + len(terms) * _TERM_VISIT + sum(moved.values()) * 3 // 4 + unfused + new * _PLANNING
        )
