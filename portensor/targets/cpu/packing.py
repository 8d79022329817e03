"""Copies a strided block into a block's scratch memory, or back."""

from functools import cache

from ...compiler.llvm.builder import Function, Value, Variable
from .jit import VECTOR_BYTES, Compiled

#: Steps, in elements, that are read a vector at a time.
VECTOR_STEPS = (-1, 2, 3, 4)


def transposed(rows: list[Value]) -> list[Value]:
    size = len(rows)
    low = [lane // 2 + size * (lane % 2) for lane in range(size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[: size // 2], rows[size // 2 :], strict=True)
        rows = [a.shuffle([pick + shift for pick in low], b) for a, b in pairs for shift in (0, size // 2)]
    return rows


@cache
def compile_copy(item: int, transposes: bool, step: int | None) -> Compiled:
    """Compile ``copy(to, outer stride, inner stride, from, outer stride, inner stride, outer, inner)``.

    If it ``transposes``, the source is contiguous along the inner loop and the target along the outer.
    With a ``step``, that is the source's inner stride in elements, and the target is contiguous.
    """
    code = Function("copy", ["ptr", "int64", "int64", "ptr", *["int64"] * 4])
    target, target_outer, target_inner, source, source_outer, source_inner, outer, inner = code.args
    dtype, side = f"uint{8 * item}", min(8, 16 // item)
    if transposes:
        with code.loop(0, outer & -side, side) as i, code.loop(0, inner & -side, side) as j:
            start, end = source + i * source_outer + j * item, target + j * target_inner + i * item
            block = [(start + source_outer * k).load(dtype, side) for k in range(side)]
            for k, column in enumerate(transposed(block)):
                (end + target_inner * k).store(column)
    with code.loop(0, outer) as i:
        start, end = source + i * source_outer, target + i * target_outer
        done = Variable(code.where(i < (outer & -side), inner & -side, 0) if transposes else code.constant(0))
        if step is not None:
            lanes = min(16, VECTOR_BYTES // item)
            # A vector reads the gap after its last element too, so the final one is left to the loop below.
            done.set((inner - (step > 1)) & -lanes)
            first, picks = min(0, step * (lanes - 1)), range(0, step * lanes, step)
            with code.loop(0, done.get(), lanes) as j:
                span = (start + (j * step + first) * item).load(dtype, lanes * abs(step))
                (end + j * item).store(span.shuffle([pick - first for pick in picks]))
        whole = done.get() + ((inner - done.get()) & -4)
        for low, high, unroll in ((done.get(), whole, 4), (whole, inner, 1)):
            with code.loop(low, high, unroll) as j:
                for k in range(unroll):
                    (end + (j + k) * target_inner).store((start + (j + k) * source_inner).load(dtype))
    return Compiled([(code, None)])
