"""The Dask executor: one fused task for each chunk and pass, in memory that does not grow with the data."""

from collections.abc import Sequence
from typing import Any

from ..execute import Runner
from ..settings import Settings
from .builder import Builder


class ChunkedRunner(Runner):
    """Runs a graph on Dask arrays, lazily."""

    def run(self, inputs: Sequence[Any], settings: Settings) -> list[Any]:
        return Builder(self, inputs, settings).outputs()
