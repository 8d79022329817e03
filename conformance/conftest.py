import json
from typing import NamedTuple

import pytest

from portensor_conformance import cases, command


class Done(NamedTuple):
    status: int
    output: str
    report: dict

    def having(self, status):
        return {each["check"]: each for each in self.report["results"] if each["status"] == status}


@pytest.fixture
def conform(tmp_path, capsys):
    """Run the command, by default in this process."""

    def run(line, *more):
        report = tmp_path / "report.json"
        try:
            status = command.run(["--jobs", "0", "--report", str(report), *line.split(), *map(str, more)])
        except SystemExit as stop:
            return Done(stop.code, capsys.readouterr().err, {})
        return Done(status, capsys.readouterr().out, json.loads(report.read_text("utf-8")))

    return run


@pytest.fixture
def unshrunk(monkeypatch):
    """Keep the first failing case, for tests that only ask whether there is one."""
    monkeypatch.setattr(cases, "_SHRINKING_SECONDS", 0)
