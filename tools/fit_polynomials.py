"""Fit the coefficients in ``portensor/primitives/special.py`` and ``portensor/compiler/llvm``.

Each fit minimises the largest weighted error by Lawson's reweighted least squares, in 60 digits.
Coefficients are printed lowest power first. Needs mpmath.
"""

from collections.abc import Callable

import mpmath as mp

Function = Callable[[mp.mpf], mp.mpf]
mp.mp.dps = 60


def fit(name: str, f: Function, weight: Function, lo: float, hi: float, top: int, bottom: int = 0) -> None:
    """Print ``P / Q`` of degrees ``top`` and ``bottom``, with ``Q(0) = 1``, that follows ``f``."""
    count = 8 * (top + bottom + 1)
    xs = [lo + (hi - lo) * mp.sin(mp.pi * (i + 0.5) / (2 * count)) ** 2 for i in range(count)]
    ys, ws = [f(x) for x in xs], [weight(x) for x in xs]
    emphasis, qs = [mp.mpf(1)] * count, [mp.mpf(1)] * count
    for step in range(25):
        scales = [w * mp.sqrt(e) / q for w, e, q in zip(ws, emphasis, qs, strict=True)]
        rows = [
            [s * x**k for k in range(top + 1)] + [-s * y * x**k for k in range(1, bottom + 1)]
            for x, y, s in zip(xs, ys, scales, strict=True)
        ]
        wanted = [s * y for s, y in zip(scales, ys, strict=True)]
        solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(wanted))[0])
        p, q = solution[: top + 1], [mp.mpf(1), *solution[top + 1 :]]
        qs = [mp.polyval(q[::-1], x) for x in xs]
        errors = [abs(mp.polyval(p[::-1], x) / d - y) * w for x, y, w, d in zip(xs, ys, ws, qs, strict=True)]
        if step > 3:
            emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    print(f"# {name}: relative error {mp.nstr(max(errors), 2)}")
    for coefficients in (p, q) if bottom else (p,):
        print(tuple(float(c) for c in coefficients))


def exp_rest(r: mp.mpf) -> mp.mpf:
    return (mp.expm1(r) - r) / r**2


def log_rest(z: mp.mpf) -> mp.mpf:
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z


def erf_rest(z: mp.mpf) -> mp.mpf:
    return mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1


def erfcx(x: mp.mpf) -> mp.mpf:
    return mp.erfc(x) * mp.exp(x * x)


def odd_rest(f: Function) -> Function:
    """Return ``(f(x) - x) / x**3`` as a function of ``x**2``."""
    return lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def fit_odd(name: str, f: Function, end: float, top: int, bottom: int = 0) -> None:
    rest = odd_rest(f)
    fit(name, rest, lambda z: z / (1 + z * rest(z)), 0, end**2, top, bottom)


def cos_rest(z: mp.mpf) -> mp.mpf:
    return (mp.cos(mp.sqrt(z)) - 1) / z


def atanh_rest(z: mp.mpf) -> mp.mpf:
    return (odd_rest(mp.atanh)(z) - mp.mpf(1) / 3) / z


if __name__ == "__main__":
    fit("exp beside 1, 32 bits", exp_rest, lambda r: r * r / mp.exp(r), -0.3467, 0.3468, 3)
    for bits, exp, log, erf, erfc, end in [(32, 4, 2, 6, 4, 10.5), (64, 10, 6, 12, 10, 27.5)]:
        fit(f"exp, {bits} bits", exp_rest, lambda r: abs(r * r / mp.expm1(r)), -0.3467, 0.3468, exp)
        fit(f"log, {bits} bits", log_rest, lambda z: z / 2, 0, 0.0295, log)
        fit(f"erf, {bits} bits", erf_rest, lambda z: 1 / (1 + erf_rest(z)), 0, 1, erf)
        fit(f"erfcx, {bits} bits", erfcx, lambda x: 1 / erfcx(x), 0, end, erfc, erfc + 1)
    for bits, end, sin, cos, asin, atan, sinh, atanh in [
        (32, 0.83, 2, 3, 4, 7, 2, 2),
        (64, 0.786, 5, 6, 11, 19, 6, 6),
    ]:
        fit_odd(f"sin, {bits} bits", mp.sin, end, sin)
        fit(f"cos, {bits} bits", cos_rest, lambda z: z / mp.cos(mp.sqrt(z)), 0, end**2, cos)
        fit_odd(f"tan, {bits} bits", mp.tan, end, *{32: (1, 2), 64: (2, 3)}[bits])
        fit_odd(f"asin, {bits} bits", mp.asin, 0.5, asin)
        fit_odd(f"atan, {bits} bits", mp.atan, 1, atan)
        fit_odd(f"sinh, {bits} bits", mp.sinh, 1, sinh)
        fit(f"atanh for pow, {bits} bits", atanh_rest, lambda z: z * z, 0, 0.0295, atanh)
    with mp.workprec(1300):
        print(f"# 2 / pi\n{int(2**1168 * 2 / mp.pi):x}")
