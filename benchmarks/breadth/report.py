"""The table of families, the ranked losses, and the chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..timing import table
from .run import FAMILIES, FORMS, Timing, timings

CHART = Path(__file__).parents[2] / "docs" / "breadth.svg"
_COLUMNS = [(form, backwards) for form in FORMS for backwards in (False, True)]
_COLOURS = {"small": "#999999", "medium": "#e69f00", "large": "#0072b2", "strided": "#009e73"}


def _title(form: str, backwards: bool) -> str:
    return f"{form}, both ways" if backwards else form


def _mean(rows: Sequence[Timing]) -> Any:
    return statistics.geometric_mean(row.ratio for row in rows) if rows else ""


def _in_column(rows: Sequence[Timing], column: tuple[str, bool]) -> list[Timing]:
    return [row for row in rows if (row.form, row.backwards) == column]


def _means(rows: Sequence[Timing]) -> None:
    large = [row for row in rows if row.inputs in ("large", "strided")]
    groups = {family: [row for row in large if row.family == family] for family in FAMILIES}
    groups |= {f"all, {inputs}": [row for row in rows if row.inputs == inputs] for inputs in _COLOURS}
    lines = [
        [name, *[_mean(_in_column(each, column)) for column in _COLUMNS]]
        for name, each in groups.items()
        if each
    ]
    table("Times as fast as by hand: geometric means", ["ops", *[_title(*each) for each in _COLUMNS]], lines)


def _losses(rows: Sequence[Timing]) -> None:
    """Rank what takes longer than the formula plus 10% and a fixed cost: that of the median small call."""
    small = [row for row in rows if row.inputs == "small"]
    fixed = {
        each: statistics.median([row.ours for row in _in_column(small, each)] or [0]) for each in _COLUMNS
    }
    table(
        "The fixed cost of a call, in µs",
        [_title(*each) for each in fixed],
        [[1e6 * x for x in fixed.values()]],
    )

    def excess(row: Timing) -> float:
        return row.ours / (1.1 * row.by_hand + fixed[row.form, row.backwards])

    lost = sorted((row for row in rows if excess(row) > 1), key=excess, reverse=True)
    lines = [
        [row.op, _title(row.form, row.backwards), row.inputs, 1e3 * row.ours, 1e3 * row.by_hand, row.ratio]
        for row in lost
    ]
    title = (
        f"{len(lost)} of {len(rows)} timings of {len({row.op for row in rows})} ops are over the allowance"
    )
    table(title, ["op", "form", "input", "ms", "by hand, ms", "x by hand"], lines)


def _draw(rows: Sequence[Timing]) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "breadth"})
    figure, axes = pyplot.subplots(figsize=(8, 6), layout="constrained")
    for place, (inputs, colour) in enumerate(_COLOURS.items()):
        chosen = [row for row in rows if row.inputs == inputs]
        heights = np.asarray([_COLUMNS.index((row.form, row.backwards)) for row in chosen]) + 0.19 * (
            place - 1.5
        )
        axes.plot([row.ratio for row in chosen], heights, "|", color=colour, markersize=7, label=inputs)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as fast as the formula by hand (one mark for each op)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(_COLUMNS)), [_title(*each) for each in _COLUMNS])
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def everything(ops: list[str]) -> None:
    """Print the tables. A run of every op also draws the chart in the docs."""
    rows = list(timings(ops))
    _means(rows)
    _losses(rows)
    if not ops:
        _draw(rows)
