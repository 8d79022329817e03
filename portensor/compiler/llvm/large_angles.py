"""Payne and Hanek's reduction of a large angle, as one scalar function that a module's kernels share."""

import math
from contextlib import nullcontext

from ...base.dtypes import BITS
from .builder import Value, Variable

# The first 1168 bits of 2 / pi.
_BITS = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921cfe1d"
    "eb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b"
    "5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d085603",
    16,
)
_TABLE = "".join(f"\\{byte:02X}" for byte in _BITS.to_bytes(160, "little"))
# The angle of the last of the 54 high bits of a fraction of pi / 2, in two parts.
_UNIT, _UNIT_LOW = math.pi / 2 * 2.0**-54, 6.123233995736766e-17 * 2.0**-54
# For x = m * 2**e, the product of m with 192 bits of the table is x * 2 / pi modulo 4, in fixed point. Higher
# bits give multiples of 4. The table is read from a whole byte, and m takes the rest of the shift.
_DEFINITION = f"""
@two_over_pi = private constant [160 x i8] c"{_TABLE}"
define internal <2 x double> @reduce_angle(double %x) cold noinline nounwind {{
  %raw = bitcast double %x to i64
  %biased = lshr i64 %raw, 52
  %place = sub i64 {1168 - 190 + 1075 + 7}, %biased
  %byte = lshr i64 %place, 3
  %address = getelementptr i8, ptr @two_over_pi, i64 %byte
  %window = load i192, ptr %address, align 1
  %stored = and i64 %raw, {2**52 - 1}
  %m = or i64 %stored, {2**52}
  %bit = and i64 %place, 7
  %shift = xor i64 %bit, 7
  %shifted = shl i64 %m, %shift
  %wide = zext i64 %shifted to i192
  %product = mul i192 %wide, %window
  %rounded = add i192 %product, {2**189}
  %top = lshr i192 %rounded, 190
  %quadrant = trunc i192 %top to i32
  %middle = lshr i192 %product, 62
  %fraction = trunc i192 %middle to i128
  %negative = icmp slt i128 %fraction, 0
  %opposite = xor i128 %fraction, -1
  %size = select i1 %negative, i128 %opposite, i128 %fraction
  %size.74 = lshr i128 %size, 74
  %size.11 = lshr i128 %size, 11
  %high.bits = trunc i128 %size.74 to i64
  %low.bits = trunc i128 %size.11 to i63
  %high = sitofp i64 %high.bits to double
  %low = uitofp i63 %low.bits to double
  %low.angle = fmul double %low, {_UNIT * 2.0**-63:.17e}
  %rest = call double @llvm.fma.f64(double %high, double {_UNIT_LOW:.17e}, double %low.angle)
  %angle = call double @llvm.fma.f64(double %high, double {_UNIT:.17e}, double %rest)
  %minus = fneg double %angle
  %r = select i1 %negative, double %minus, double %angle
  %k = sitofp i32 %quadrant to double
  %first = insertelement <2 x double> poison, double %r, i32 0
  %both = insertelement <2 x double> %first, double %k, i32 1
  ret <2 x double> %both
}}"""


def _of_scalar(x: Value) -> tuple[Value, Value]:
    code, double = x.code, x.dtype == "float64"
    code.declarations |= {_DEFINITION, "declare double @llvm.fma.f64(double, double, double)"}
    wide = x if double else x.convert("fpext", "float64")
    both = code.emit(f"call <2 x double> @reduce_angle({wide})", "float64", 2)
    r, quadrant = both.lane(0), both.lane(1).convert("fptosi", f"int{BITS[x.dtype]}")
    return r if double else r.convert("fptrunc", x.dtype), quadrant


def reduce_large(x: Value, limit: float, r: Variable, quadrant: Variable) -> None:
    """In the lanes where ``x`` is finite and above ``limit``, set ``x = quadrant * pi / 2 + r``."""
    code = x.code
    with code.when(code.any(x > limit)), code.loop(0, x.lanes) if x.lanes else nullcontext(0) as lane:
        angle = x.lane(lane) if x.lanes else x
        with code.when((angle > limit) & (angle < math.inf)):
            for variable, value in zip((r, quadrant), _of_scalar(angle), strict=True):
                variable.set(variable.get().with_lane(lane, value) if x.lanes else value)
