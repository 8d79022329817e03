"""Tells a test of an object's class in Python code from one that an extension module makes."""

import dis
from functools import lru_cache
from types import CodeType, FrameType


@lru_cache(1024)
def _offsets(code: CodeType) -> frozenset[int]:
    """Return the offsets of the calls of ``isinstance``, the class patterns and the uses of ``__class__``."""
    # A call starts where the expression for its function does.
    starts, spans = set(), set()
    for each in dis.get_instructions(code):
        if each.positions is not None and each.argval == "isinstance":
            starts.add((each.positions.lineno, each.positions.col_offset))
        elif each.opname == "MATCH_CLASS" or each.argval == "__class__":
            spans.add(each.positions)
    return frozenset(
        2 * number
        for number, span in enumerate(code.co_positions())
        if (span[0], span[2]) in starts or span in spans
    )


def asks_for_a_class(frame: FrameType) -> bool:
    """Whether a frame's current instruction asks for a class itself."""
    return frame.f_lasti in _offsets(frame.f_code)
