"""Whether the fused function that is running is inside one of its own Python loops."""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> tuple[range, ...]:
    """Return the offsets that each backward jump spans."""
    jumps = [each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel]
    # An exception handler jumps back too, with an instruction of its own from Python 3.13 on.
    return tuple(
        [
            range(each.argval, each.offset + 1)
            for each in jumps
            if each.argval < each.offset and not each.opname.endswith("NO_INTERRUPT")
        ]
    )


def in_a_loop() -> bool:
    """Whether any frame of the user's, from the caller's up to ``fuse``, is in a loop."""
    frame: FrameType | None = sys._getframe(1)
    while (
        frame is not None and (module := frame.f_globals.get("__name__", "")) != "portensor.transforms.fuse"
    ):
        ours = module.partition(".")[0] in ("portensor", "numpy", "torch", "array_api_compat")
        if not ours and any(frame.f_lasti in span for span in _loops(frame.f_code)):
            return True
        frame = frame.f_back
    return False
