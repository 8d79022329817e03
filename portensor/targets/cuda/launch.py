"""A CUDA launch: a nest's kernel, its parameters and its grid."""

import math
import operator
import struct
from array import array
from typing import Any

from ...backends import Shape
from ...backends.gpu import Gpu
from ...compiler.loop_nest import Access, Nest
from .kernel import Operand, Spec
from .mapping import VECTOR_BYTES, Mapping

#: Counts and offsets below this are computed in 32 bits.
NARROW_LIMIT = 1 << 31


def _division(size: int) -> tuple[int, int, int]:
    """Return a size, and the multiplier and the shift that divide any number below ``2**31`` by it."""
    shift = 31 + (size - 1).bit_length()
    return size, -(-(1 << shift) // size), shift


class CudaLaunch:
    """A nest, ready to run on any arrays with its strides."""

    def __init__(self, nest: Nest, mapping: Mapping, gpu: Gpu, driver: Any) -> None:
        self.nest, self.mapping, self.gpu, self.driver = nest, mapping, gpu, driver
        sizes = [
            size // mapping.width if dim == mapping.lanes else size for dim, size in enumerate(nest.sizes)
        ]
        row_sizes, term_sizes = ([sizes[dim] for dim in dims] for dims in (mapping.kept, mapping.reduced))
        if mapping.partial:
            row_sizes.append(-(-term_sizes[0] // (mapping.team * mapping.spots)))
        rows, terms = math.prod(row_sizes), math.prod(term_sizes)
        per_block = mapping.threads // mapping.team * (1 if mapping.reduced else mapping.spots)
        self.blocks = -(-rows // per_block)

        accesses = [*nest.loads, *nest.stores]
        layouts: dict[Shape, int] = {}
        operands = [self._operand(x, place >= len(nest.loads), layouts) for place, x in enumerate(accesses)]
        digits = [*row_sizes, *term_sizes]
        reaches = [
            sum(abs(stride) * size for stride, size in zip(each[1:], digits, strict=True)) for each in layouts
        ]
        narrow = max(self.blocks * per_block, terms + mapping.team * mapping.spots, *reaches) < NARROW_LIMIT
        numbered = mapping._replace(
            kept=tuple(range(len(row_sizes))),
            reduced=tuple(range(len(row_sizes), len(digits))),
            lanes=0 if mapping.lanes in mapping.kept else len(row_sizes),
        )
        moves = tuple([tuple(map(bool, each[1:])) for each in layouts])
        self.spec = Spec(
            nest.exprs, nest.results, tuple(operands), moves, numbered, "int32" if narrow else "int64"
        )
        words = [rows, terms, *[word for size in digits for word in _division(size)]]
        words += [word for step, *strides in layouts for word in (step, *filter(None, strides))]
        self.table = array("q", words)

        #: For each operand, its word among the arguments of a call, and what to add to that.
        self.pick = operator.itemgetter(*[x.offset // 8 if x.array < 0 else x.array for x in accesses])
        self.offsets = [0 if x.array < 0 else x.offset for x in accesses]
        self.vectors = [
            (place, min(VECTOR_BYTES, x.item * mapping.width))
            for place, x in enumerate(accesses)
            if operands[place].lanes == "vector"
        ]
        self.functions: dict[tuple[int, bool], Any] = {}

    def _strides(self, x: Access, is_store: bool) -> Shape:
        """Return an array's step from lane to lane, and then its strides along the digits."""
        mapping, strides, part = self.mapping, list(x.strides), list[int]()
        if mapping.partial:
            dim = mapping.reduced[0]  # A store steps from part to part, and a load from term to term.
            part, strides[dim] = ([strides[dim]], 0) if is_store else ([0], strides[dim])
        step = strides[mapping.lanes]
        strides[mapping.lanes] *= mapping.width
        kept, reduced = ([strides[dim] for dim in dims] for dims in (mapping.kept, mapping.reduced))
        return (step, *kept, *part, *reduced)

    def _operand(self, x: Access, is_store: bool, layouts: dict[Shape, int]) -> Operand:
        """Describe an access, and add its strides to the ``layouts``."""
        if x.array < 0:
            return Operand(None, "same")
        mapping, (step, *strides) = self.mapping, self._strides(x, is_store)
        layout = layouts.setdefault((step, *strides), len(layouts))
        if not step or mapping.width == 1:
            return Operand(layout, "same")
        size = min(VECTOR_BYTES, x.item * mapping.width)
        aligned = step == x.item and not any(n % size for n in (x.offset, *strides))
        return Operand(layout, "vector" if aligned else "apart")

    def _function(self, device: int, aligned: bool) -> Any:
        spec = self.spec
        if not aligned:  # The same sums in the same order, so that results do not depend on addresses.
            operands = [x._replace(lanes="apart") if x.lanes == "vector" else x for x in spec.operands]
            spec = spec._replace(operands=tuple(operands))
        return self.functions.setdefault((device, aligned), self.driver.load(spec, device))

    def run(self, arguments: bytes, threaded: bool) -> None:
        """Put the kernel on the current stream."""
        given = self.pick(struct.unpack(f"{len(arguments) // 8}q", arguments))
        words = array("q", map(operator.add, given, self.offsets))
        device, aligned = self.gpu.current(), not any(words[place] % size for place, size in self.vectors)
        function = self.functions.get((device, aligned)) or self._function(device, aligned)
        self.driver.launch(function, self.blocks, words + self.table, self.gpu.stream(device))

    def __str__(self) -> str:
        mapping = self.mapping
        notes = [
            f"{self.blocks} block(s) of {mapping.threads} threads",
            f"{mapping.spots * mapping.width} element(s) each",
        ]
        if mapping.reduced:
            notes.append(f"{mapping.team} to a reduction")
        if mapping.partial:
            notes.append("partial reductions")
        return f"pass over {' x '.join(map(str, self.nest.sizes))}: {', '.join(notes)}"
