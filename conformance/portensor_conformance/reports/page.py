"""The HTML report: one file, with no scripts and nothing to fetch."""

import html
from collections.abc import Iterator

from ..results import LEGEND, Cell, Outcome, Run, Status, error_text, worst_of
from .text import printable

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>portensor conformance</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.15rem; margin-top: 2rem; } h3 { font-size: 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .7rem; text-align: left; border: 1px solid #8884; white-space: nowrap; }
thead th { position: sticky; top: 0; background: Canvas; }
tbody th { font: .9rem ui-monospace, monospace; }
small, dt, .not-run, .not-applicable { color: light-dark(#555, #aaa); }
td small { margin-left: .4rem; } a { color: inherit; }
.passed { background: #2da44e38; } .part { background: #218bff22; } .known-gap { background: #d4a72c50; }
.failed, .gap-closed { background: #e5303050; }
.verdict { padding: .6rem .9rem; font-weight: 600; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem; } dd { margin: 0; }
pre { background: #8881; padding: .7rem; white-space: pre-wrap; }
pre, p, h3, li, dd, summary { overflow-wrap: anywhere; }
details { margin: .4rem 0; } details details { margin-left: 1rem; } summary { cursor: pointer; }
</style>
<h1>portensor conformance</h1>"""


class _Markup(str):
    """HTML that this module made. Any other string is text, and is escaped."""


def _tag(name: str, /, *children: str, **attributes: str) -> _Markup:
    def escaped(text: str) -> str:
        return text if isinstance(text, _Markup) else html.escape(printable(text))

    given = "".join(f' {key.rstrip("_")}="{escaped(value)}"' for key, value in attributes.items())
    return _Markup(f"<{name}{given}>{''.join(map(escaped, children))}</{name}>")


def _anchor(outcome: Outcome) -> str:
    return "-".join(outcome.job)


def _cell(cell: Cell) -> _Markup:
    partial = cell.status is Status.PASSED and not cell.complete
    label = str(cell)
    if cell.status.ran and cell.status is not Status.PASSED:
        first = next(each for each in cell.outcomes if each.status is cell.status)
        label = _tag("a", label, href=f"#{_anchor(first)}")
    return _tag(
        "td",
        label,
        _tag("small", "" if cell.worst is None else f"{cell.worst:.3g}"),
        class_="part" if partial else cell.status.replace(" ", "-"),
        title="\n".join(f"{each.job.check}: {each.status}" for each in cell.outcomes),
    )


def _matrix(run: Run) -> _Markup:
    head = _tag("tr", *[_tag("th", name, scope="col") for name in ("op", *run.columns, "worst error")])
    rows = [
        _tag(
            "tr",
            _tag("th", op, scope="row"),
            *map(_cell, row.values()),
            _tag("td", error_text(worst_of(row.values()), run.ulps[op])),
        )
        for op, row in run.matrix().items()
    ]
    return _tag("table", _tag("thead", head), _tag("tbody", *rows))


def _details(outcome: Outcome, opened: bool = False) -> _Markup:
    parts = [_tag("summary", _tag("b", str(outcome.job)), f" \N{EM DASH} {outcome.headline[:200]}")]
    parts.append(_tag("pre", outcome.details()))
    if outcome.status.bad and outcome.failure and outcome.failure.traceback:
        parts.append(_tag("details", _tag("summary", "traceback"), _tag("pre", outcome.failure.traceback)))
    return _tag("details", *parts, id=_anchor(outcome), **({"open": ""} if opened else {}))


def _sections(run: Run) -> Iterator[str]:
    verdict = "; ".join([*run.shortfalls(), run.summary()])
    yield _tag("p", verdict, class_=f"verdict {'failed' if run.exit_code else 'passed'}")
    yield _tag("ul", *[_tag("li", str(backend)) for backend in run.backends])
    yield _tag("p", _tag("small", f"{LEGEND} Each cell ends with its own worst error."))
    yield _matrix(run)
    if run.failures:
        yield _tag("h2", "Failures")
    for group in run.groups():
        yield _tag("h3", group.title)
        yield from (_details(each, opened=each is group.outcomes[0]) for each in group.outcomes)
    if gaps := [each for each in run.outcomes if each.status is Status.GAP]:
        yield _tag("h2", "Known gaps")
        yield from map(_details, gaps)
    for status in (Status.NOT_RUN, Status.NOT_APPLICABLE):
        skipped: dict[str, list[str]] = {}
        for each in run.outcomes:
            if each.status is status:
                skipped.setdefault(each.reason, []).append(str(each.job))
        if skipped:
            yield _tag("h2", status.capitalize())
        for reason, jobs in skipped.items():
            yield _tag("details", _tag("summary", f"{len(jobs)}: {reason}"), _tag("pre", "\n".join(jobs)))
    yield _tag("h2", "Settings and versions")
    facts = {**run.settings, **run.environment}
    texts = {name: ", ".join(x) if isinstance(x, list) else str(x) for name, x in facts.items()}
    yield _tag("dl", *[part for name, text in texts.items() for part in (_tag("dt", name), _tag("dd", text))])


def as_html(run: Run) -> str:
    """Return a run as a page."""
    return "\n".join([_HEAD, *_sections(run), "</html>\n"])
