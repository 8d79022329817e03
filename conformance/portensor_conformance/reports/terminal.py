"""Progress and results on a terminal, or in a log."""

import contextlib
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..results import LEGEND, Cell, Outcome, Run, Status, error_text, worst_of
from .text import printable

_COLOURS = {Status.PASSED: "green", Status.GAP: "yellow", Status.NOT_RUN: "dim", Status.NOT_APPLICABLE: "dim"}


def _console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Outcome, int], None]]:
    """Show a bar on stderr, or where that is no terminal, a line for each twentieth of the checks."""
    console = _console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
    bar.add_task("loading backends", total=None)
    (task,) = bar.tasks

    def advance(outcome: Outcome, total: int) -> None:
        bar.update(task.id, advance=1, total=total, description=printable(outcome.job.op))
        done = int(task.completed)
        if outcome.status.bad:
            console.print(printable(f"{outcome.status}: {outcome.job}"), style="red")
        if bar.disable and (done % max(total // 20, 20) == 0 or done == total):
            console.print(f"{done}/{total} checks, {task.elapsed:.0f} s")

    with bar:
        yield advance


def _cell(cell: Cell) -> Text:
    partial = cell.status is Status.PASSED and not cell.complete
    return Text(str(cell), "cyan" if partial else _COLOURS.get(cell.status, "bold red"))


def show(run: Run) -> None:
    """Print the table of ops by backends, the failures by cause, and the totals."""
    console = _console(stderr=False)

    def say(text: str, style: str = "") -> None:
        console.print(printable(text, console.encoding), style=style)

    if run.outcomes:
        table = Table("op", *map(printable, run.columns), "worst error", box=box.SIMPLE_HEAD, pad_edge=False)
        for op, row in run.matrix().items():
            table.add_row(
                printable(op), *map(_cell, row.values()), error_text(worst_of(row.values()), run.ulps[op])
            )
        # At its natural width, since a narrower table would cut names short.
        console.width = console.measure(table, options=console.options.update_width(10_000)).maximum
        console.print(table)
        say(LEGEND + "\n", "dim")
    groups = run.groups()
    for group in groups:
        say(group.title, "bold red")
        say(group.details() + "\n")
    if len(groups) > 1:
        for group in groups:
            say(group.title, "red")
    excused = [each for each in run.outcomes if each.status is Status.GAP or not each.status.ran]
    reasons = [f"{each.status} on {each.job.backend}: {each.reason}" for each in excused]
    for reason in dict.fromkeys(reasons):
        say(f"{reasons.count(reason)} {reason}")
    shortfalls = run.shortfalls()
    for backend in run.backends:
        if str(backend) not in shortfalls:
            say(str(backend))
    for shortfall in shortfalls:
        say(f"error: {shortfall}", "bold red")
    say(run.summary(), "bold red" if run.exit_code else "bold green")
