"""Fit the coefficients in ``portensor/primitives/special`` and ``portensor/compiler/llvm``.

Each fit minimises the largest weighted error by Lawson's reweighted least squares, in 60 digits.
Coefficients are printed lowest power first. Needs mpmath. Name some groups of fits, such as ``gamma``, to run
only those.
"""

import sys
from collections.abc import Callable

import mpmath as mp

Function = Callable[[mp.mpf], mp.mpf]
mp.mp.dps = 60


def fit(name: str, f: Function, weight: Function, lo: float, hi: float, top: int, bottom: int = 0) -> None:
    """Print ``P / Q`` of degrees ``top`` and ``bottom``, with ``Q(0) = 1``, that follows ``f``."""
    count = 8 * (top + bottom + 1)
    shares = [mp.sin(mp.pi * (i + 0.5) / (2 * count)) ** 2 for i in range(count)]
    xs = [lo + (4 * u / (1 - u) if hi == mp.inf else (hi - lo) * u) for u in shares]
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


def fit_relative(name: str, f: Function, lo: float, hi: float, top: int, bottom: int = 0) -> None:
    fit(name, f, lambda x: 1 / abs(f(x)), lo, hi, top, bottom)


def stirling_rest(z: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def digamma_rest(z: mp.mpf) -> mp.mpf:
    x = 1 / mp.sqrt(z)
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) / z


def hazard_excess(t: mp.mpf) -> mp.mpf:
    return mp.npdf(t) / mp.ncdf(-t) - t


def erfinv_ratio(w: mp.mpf) -> mp.mpf:
    """Return ``erfinv(y) / y``, where ``w = -log(1 - y**2)``."""
    y = mp.sqrt(-mp.expm1(-w))
    return mp.findroot(lambda x: mp.log(mp.erfc(x) * (1 + y)) + w, mp.sqrt(w) * 0.9, solver="newton") / y


def erfcinv_rest(beyond: mp.mpf) -> mp.mpf:
    """Return ``erfcinv(q) - s``, where ``s = sqrt(-log(q))`` is 2.5 more than the argument."""
    s = beyond + 2.5
    return mp.findroot(lambda x: mp.log(mp.erfc(x)) + s * s, s, solver="newton") - s


def gamma() -> None:
    root, negative = (mp.findroot(mp.digamma, start) for start in (1.5, -0.5))
    print(f"# the first two zeros of digamma\n{mp.nstr(root, 40)}\n{mp.nstr(negative, 40)}")
    for bits, degree in [(32, 3), (64, 6)]:
        fit_relative(
            f"digamma's dip, {bits} bits",
            lambda d: mp.digamma(negative + d) / d,
            -0.25,
            0.2501,
            degree,
            degree,
        )
    for bits, middle, far, sine, reciprocal in [(32, (5, 5), 1, 3, 7), (64, (10, 10), 5, 7, 13)]:
        fit_relative(f"gammaln, {bits} bits", lambda x: mp.loggamma(x) / (x - 1) / (x - 2), 0.7, 8, *middle)
        fit(f"Stirling's series, {bits} bits", stirling_rest, mp.sqrt, 0, 1 / 64, far)
        fit_relative(
            f"digamma, {bits} bits",
            lambda x: x * mp.digamma(x) / (x - root),
            0,
            8,
            *{32: (5, 4), 64: (9, 8)}[bits],
        )
        fit(f"digamma's series, {bits} bits", digamma_rest, lambda z: z / 2, 0, 1 / 64, far)
        fit_odd(f"sinpi, {bits} bits", lambda x: mp.sinpi(x) / mp.pi, 0.5, sine)
        fit(f"1 / gamma, {bits} bits", lambda f: (mp.rgamma(1 + f) - 1) / f, lambda f: f, 0, 1, reciprocal)


def normal() -> None:
    for bits, excess, centre, end, tail in [(32, 5, (4, 4), 10.2, 3), (64, 10, (9, 9), 27.3, 9)]:
        fit_relative(f"hazard, {bits} bits", hazard_excess, 0, mp.inf, excess, excess + 1)
        fit_relative(f"erfinv's centre, {bits} bits", erfinv_ratio, 0, 6.25, *centre)
        fit(f"erfinv's tail, {bits} bits", erfcinv_rest, lambda s: 1 / (s + 2.3), 0, end - 2.5, tail, tail)


def elementary() -> None:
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


if __name__ == "__main__":
    for group in (elementary, gamma, normal):
        if group.__name__ in sys.argv[1:] or not sys.argv[1:]:
            group()
