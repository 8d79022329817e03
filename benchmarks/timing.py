"""Timing and tables."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Run = Callable[[], Any]


def medians(
    runs: Mapping[str, Run], rounds: int = 5, seconds: float = 0.04, rest: float = 0.03
) -> dict[str, float]:
    """Return each run's median time. They take turns, so that a noisy spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(rest)  # lets the previous library's threads stop spinning
            start = time.perf_counter()
            run()
            batch = max(1, int(1e-4 / (time.perf_counter() - start)))
            end, count = time.perf_counter() + seconds, 0
            while count < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                for _ in range(batch):
                    run()
                times[name].append((time.perf_counter() - start) / batch)
                count += 1
    return {name: statistics.median(each) for name, each in times.items()}


def check_agreement(label: str, runs: Mapping[str, Run], loose: bool = False) -> None:
    """Raise unless every run gives the first one's result. ``loose`` is for formulas that cancel."""
    results = {name: np.asarray(run()) for name, run in runs.items()}
    expected = next(iter(results.values()))
    for name, result in results.items():
        scale = float(np.abs(expected).max())
        np.testing.assert_allclose(
            result, expected, rtol=2e-3, atol=(1e-3 if loose else 2e-5) * scale, err_msg=f"{label}: {name}"
        )


def table(title: str, heads: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    cells = [list(heads), *([f"{x:.2f}" if isinstance(x, float) else str(x) for x in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(heads))]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print(
            "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |",
            flush=True,
        )
