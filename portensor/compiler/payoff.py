"""The cost model of ``fuse``: whether recording one call is paying for itself.

It reads counts and sizes only, so a call makes the same choices whatever ran before it. The unit is a byte
that the array library reads or writes in cache, of which about 96 KiB take a microsecond.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

from ..backends import Shape
from ..base.dtypes import BITS, KIND
from ..base.settings import LARGE_TRACED
from ..ir.graph import Graph
from ..ir.primitive import INPUT
from ..ir.terms import Term
from ..primitives.gather_scatter import CHECK_INDICES, GATHER, SCATTER, SCATTER_INTO
from ..primitives.products import MATMUL
from .llvm.costs import COSTLY, cost_of

_MICROSECOND = 96 << 10
#: What it costs to pass one operation through a stand-in, and what is added if it takes the general path.
OPERATION, CALL = 3 * _MICROSECOND, 8 * _MICROSECOND
_TERM, _TERM_VISIT, _STEP = 3 * _MICROSECOND, _MICROSECOND, 12 * _MICROSECOND
_EVALUATION, _PLANNING = 60 * _MICROSECOND, 1000 * _MICROSECOND
# What a call may lose in all, and what it may spend between two pieces of large work.
_ALLOWANCE, _PATIENCE = 2000 * _MICROSECOND, 5000 * _MICROSECOND
# A larger array does not stay in cache, and a new one comes from the system page by page.
_CACHED = 1 << 22
# Plans are cached, so planning counts only in a call that keeps needing new ones.
_FREE_PLANS = 32
#: Arrays of this many elements are worth fusing in a function that keeps working on them.
MEDIUM = 1 << 16
_MEDIUM_RESULTS = 16

_MOVES = (CHECK_INDICES, GATHER, SCATTER, SCATTER_INTO)
# The primitives whose kernels give the library's own bits for floats.
_EXACT = frozenset(
    "cumulative_prod cumulative_sum "
    "abs add all any astype ceil concat divide equal floor full_like greater greater_equal isfinite isinf "
    "isnan less less_equal logical_and logical_not logical_or logical_xor multiply negative not_equal "
    "reciprocal sqrt square subtract trunc where".split()
)


def traffic(shape: Shape, dtype: str) -> int:
    """Return the cost of reading or writing an array once."""
    size = math.prod(shape) * BITS[dtype] // 8
    return size if size < _CACHED else 2 * size


def _is_exact(term: Term) -> bool:
    kinds = [KIND[x.dtype] for x in (term, *term.args)]
    if "c" in kinds or "f" not in kinds:
        return "c" not in kinds
    name = term.primitive.name
    if name in ("max", "min"):  # The larger of 0 and -0 may be either.
        return term.args[0].primitive.name in ("abs", "square")
    return name in _EXACT or _is_plain_product(term)


def _is_plain_product(term: Term) -> bool:
    """Whether BLAS gets the same two matrices, in the same layout, as it would from the library."""
    return term.primitive is MATMUL and all(
        len(x.shape) == 2 and min(x.shape) > 1 and x.primitive in (INPUT, MATMUL) for x in term.args
    )


@lru_cache(maxsize=1024)
def stands_alone(graph: Graph, input_shapes: tuple[Shape, ...]) -> bool:
    """Whether a graph only gathers, scatters or multiplies by a vector, beside any small work.

    Those steps join no kernel. A result that outgrows the operands does not count, as tiles may avoid it.
    """
    shapes = graph.shapes(input_shapes)
    limit, found = max(LARGE_TRACED, 2 * max(map(math.prod, input_shapes))), False
    for node, shape in zip(graph.nodes, shapes, strict=True):
        if node.primitive in _MOVES or (node.primitive is MATMUL and 1 in shape[-2:] and len(shape) == 2):
            found = True
            if math.prod(shape) > limit:
                return False
        elif node.primitive.kind not in ("leaf", "view") and any(
            math.prod(each) >= LARGE_TRACED for each in (shape, *[shapes[arg] for arg in node.args])
        ):
            return False
    return found


class Ledger:
    """What fusion has saved in one call, less what recording has cost."""

    def __init__(self) -> None:
        #: What the call may still lose.
        self.balance: float = _ALLOWANCE
        self.profit: float = 0
        self._patience: float = _PATIENCE
        #: Whether all results so far have the bits that the function would give as written.
        self.exact = True
        #: The number of elements from which work on known values is deferred.
        self.fuse_from: float = LARGE_TRACED
        #: How many results of at least `MEDIUM` elements the library has made.
        self.medium_results = 0
        self._plans: set[int] = set()

    @property
    def exhausted(self) -> bool:
        """Whether the call should stop recording."""
        return self.balance < 0 or self._patience < 0

    def allow_for(self, argument_bytes: int) -> None:
        """Be more patient with a function that has large arguments."""
        self.balance = min(_PATIENCE, self.balance + argument_bytes)

    def charge(self, cost: float) -> None:
        """Count a cost."""
        self.balance -= cost
        self.profit -= cost
        self._patience -= cost

    def library_result(self, size: int) -> None:
        """Count a new array that the library has made."""
        if size >= MEDIUM:
            self.medium_results += 1
            if self.medium_results == _MEDIUM_RESULTS and self.balance >= 0:
                self.fuse_from = MEDIUM

    def deferred(self, term: Term) -> None:
        """Credit the pass that the library would have made for a term."""
        saved = -_TERM
        if term.primitive.kind != "view":
            self.exact = self.exact and _is_exact(term)
            moved = sum([traffic(x.shape, x.dtype) for x in (term, *term.args) if x.shape])
            costly = cost_of(term.primitive.name, term.dtype) >= COSTLY and KIND[term.dtype] != "c"
            costly |= term.primitive.name.startswith("cumulative")  # NumPy takes one element at a time.
            saved += 4 * moved if costly else moved
        self.charge(-saved)
        self._patience = min(self._patience, _PATIENCE)

    def visited(self, terms: Sequence[Term]) -> None:
        """Charge for a search through pending terms."""
        self.charge(len(terms) * _TERM_VISIT)

    def evaluated(self, terms: Sequence[Term], plan: int, steps: int, moved: float) -> None:
        """Charge for running some terms, whose graph and shapes hash to ``plan``."""
        new = plan not in self._plans and len(self._plans) >= _FREE_PLANS
        self._plans.add(plan)
        self.charge(_EVALUATION + len(terms) * _TERM_VISIT + steps * _STEP + new * _PLANNING)
        self.moved(moved)

    def moved(self, cost: float) -> None:
        """Charge for memory traffic, which is large work."""
        self.balance -= cost
        self.profit -= cost
