"""Grows random NumPy and torch programs with views, calls that return their operand, and writes."""

import contextlib
import math
import random
import warnings

import numpy as np
import torch

import portensor as pt

_VALUES = """
{a} * {b}; {a} + {b}; {a} - 0.5 * {b}; lib.sin({a}); lib.tanh({a} + {b}.T); {a} * c; {a} + c.T; -{a}
{a}.sum(0) / n; {a}.mean(); {a} @ {b} / n; xp.where({a} > 9, {a}, {b}); xp.concat([{a}[:1], {b}[1:]])
xp.astype({a}, {a}.dtype); xp.zeros_like({a}); {a}[[1, 0]]; pt.nn.softmax({a}); xp.roll({a}, 1, axis=0)
"""
_VIEWS = """
{a}.T; {a}[1:]; {a}[:, ::2]; {a}[1]; {a}[:, 2]; {a}[1, 2]; {a}[...]; {a}[None]; {a}[1:3, 1:]; {a}.reshape(-1)
{a}.reshape(n, -1); {a}.reshape(2, -1); {a}.T.reshape(-1); {a}.ravel(); {a}.flatten(); {a}.squeeze(); {a}.real
{a}.conj(); +{a}; xp.asarray({a}); xp.astype({a}, {a}.dtype, copy=False); xp.flip({a}, axis=0); {a}.diagonal()
xp.moveaxis({a}, 0, -1); xp.unstack({a})[1]; pt.swapaxes({a}, 0, 1); pt.flatten({a}); pt.split({a}, 2)[1]
pt.checkpoint(lambda t: t[1:])({a}); pt.fuse(lambda t: t.T)({a})
"""
_WRITES = """
{a} += {b}; {a} *= 0.5; {a} -= lib.sin({b}); {a} += c; {a}[0] = {b}[1]; {a}[1:] = {b}[:-1] * 0.5
{a}[...] = {b} * 1; {a}[0] += 1; {a}[:, 1] *= {b}[0] * 1; {a}[1, 1] = {b}.mean(); {a}[[0, 2]] = 0.25
{a}[{b} > 9] = 0; {a}[::2] = 0.5
lib.sin({b} * 1, out={a}); lib.add({a}, {b} * 1, out={a}); pt.checkpoint(halve)({a}); c[0] += 0.25
"""
_OWN = {
    np: (
        "{a}.copy(); np.copy({a}); {a}[::-1]; {a}[:, ::-1]; np.real({a}); np.swapaxes({a}, 0, 1)",
        "{a}.fill(0.5); np.copyto({a}, {b} * 1); {a} += {a}.T; {a}[1:] = {a}[:-1]; np.negative(c, out={a})",
    ),
    torch: (
        "{a}.clone(); {a}.contiguous(); {a}.view(-1); {a}.t(); {a}.double(); {a}.unsqueeze(0);"
        "{a} * p; {a} @ p / n",
        "{a}.add_({b} * 1); {a}.mul_(0.5); {a}.zero_(); {a}.copy_({b} * 1); {a}.tanh_(); {a} += p",
    ),
}
# These hide work from the derivative, so finite differences do not apply.
_UNTRACKED = "{a}.detach()", "with torch.no_grad(): {a}[0] = 0.5; with torch.no_grad(): {a} *= 0.5"


def _options(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


def halve(x):
    x *= 0.5


class Stop(Exception):
    """Raised midway through a program."""


class Program:
    """A function of two arrays that returns all its variables. It captures ``c`` and, in torch, ``p``."""

    def __init__(self, seed, lib, size, length=9):
        self.lib, self.size, self.seed, choose = lib, size, seed, random.Random(seed)
        self.aliased, self.fortran = choose.random() < 0.15, choose.random() < 0.3
        self.untracked = lib is torch and choose.random() < 0.3
        self.learns = lib is torch and choose.random() < 0.3
        values, writes = _options(_VALUES + _VIEWS * 2 + _OWN[lib][0]), _options(_WRITES + _OWN[lib][1])
        if self.untracked:
            values, writes = values + _options(_UNTRACKED[0]) * 8, writes + _options(_UNTRACKED[1]) * 4
        self.lines, self.names = [], ["v0", "v1"]
        while len(self.lines) < length:
            a, b = (choose.choice(self.names[-3:] if choose.random() < 0.6 else self.names) for _ in "ab")
            write = choose.random() < 0.4
            line = choose.choice(writes if write else values).format(a=a, b=b)
            name = [] if write else [f"v{len(self.names)}"]
            self.lines.append(line if write else f"{name[0]} = {line}")
            self.names += name
            if not self._is_valid():
                self.lines.pop()
                del self.names[len(self.names) - len(name) :]

    def _is_valid(self):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="error"):
            function, _, arguments = self.fresh(size=4)
            assert all(math.prod(y.shape) for y in function(*arguments))
            function, _, arguments = self.fresh(size=6)
            sizes = [math.prod(y.shape) for y in function(*arguments) if y.mean() is not None]
            return 0 < min(sizes) <= max(sizes) <= 72
        return False

    def __repr__(self):
        return f"seed {self.seed}, aliased {self.aliased}, fortran {self.fortran}\n" + "\n".join(self.lines)

    def array(self, number, size=None):
        size = size or self.size
        values = np.random.default_rng([self.seed, number]).uniform(-1, 1, (size, size))
        return self.lib.asarray(values).T if self.fortran and number == 0 else self.lib.asarray(values)

    def fresh(self, size=None, stop=False):
        """Return the function, the variables that it captures, and arguments for it."""
        size = size or self.size
        scope = {"np": np, "torch": torch, "pt": pt, "lib": self.lib, "halve": halve, "Stop": Stop, "n": size}
        scope |= {"c": self.array(2, size), "p": self.array(3, size), "kept": []}
        if self.learns:
            scope["p"].requires_grad_()
        ending = "kept.extend([{}]); raise Stop" if stop else "return {},"
        body = ["xp = pt.array_namespace(v0)", *self.lines, ending.format(", ".join(self.names))]
        exec("def function(v0, v1):\n" + "".join(f"    {line}\n" for line in body), scope)
        first = self.array(0, size)
        return scope["function"], scope, (first, first[...] if self.aliased else self.array(1, size))
