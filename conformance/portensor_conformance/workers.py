"""Worker processes that a backend may crash or hang without ending the run."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

#: Libraries keep what they compile, about 30 MB an op, so a process is replaced after this many batches.
_BATCHES = 25


class Lost(NamedTuple):
    """Stands for the result of a task whose process did not survive it."""

    reason: str


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the run.
    # JAX would take most of a GPU's memory in each process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    gc.set_threshold(20_000)  # The collector would walk through every loaded library again and again.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, task = connection.recv()
            connection.send(function(task))


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA and JAX do not survive a fork.
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()
        #: The task in hand, and the time by which it must be done.
        self.busy: tuple[Any, float] | None = None

    def stop(self) -> None:
        """Let an idle process clean up after itself, and kill a busy one."""
        self.connection.close()
        self.process.join(0 if self.busy else 20)
        self.process.kill()
        self.process.join()

    def start(self, function: Callable[[Any], Any], task: Any, deadline: float) -> None:
        self.busy = task, deadline
        with contextlib.suppress(ConnectionError):  # A death shows when the answer is read.
            self.connection.send((function, task))

    def answer(self) -> Any:
        """Read the result of the task in hand."""
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            code = self.process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Lost(f"the worker process died: {cause}")
        self.busy = None
        return result


class Pool:
    """Up to ``size`` processes, started when they are needed. With a size of 0, tasks run in this one."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size, self.timeout = size, timeout
        self._workers: dict[int, _Worker] = {}

    def close(self) -> None:
        for worker in self._workers.values():  # so that they all wind down at once
            worker.connection.close()
        while self._workers:
            self._workers.popitem()[1].stop()

    def map(
        self, function: Callable[[Any], Any], batches: Iterable[Iterable[Any]]
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each task with its result or a `Lost`, as they finish. A batch stays on one process."""
        if not self.size:
            yield from ((task, function(task)) for batch in batches for task in batch)
            return
        waiting = iter(batches)

        def tasks_for(place: int) -> Iterator[Any]:
            for count, batch in enumerate(waiting):
                if count and count % _BATCHES == 0 and place in self._workers:
                    self._workers.pop(place).stop()
                yield from batch

        queues = [tasks_for(place) for place in range(self.size)]

        def advance(place: int) -> None:
            if (task := next(queues[place], None)) is not None:
                if place not in self._workers:
                    self._workers[place] = _Worker()
                self._workers[place].start(function, task, time.monotonic() + self.timeout)

        for place in range(self.size):
            advance(place)
        while busy := [(place, each, *each.busy) for place, each in self._workers.items() if each.busy]:
            # Unlike poll, this does not raise on Windows if a process has died.
            ready = wait([worker.connection for _, worker, *_ in busy], 0.5)
            for place, worker, task, deadline in busy:
                if worker.connection in ready:
                    result = worker.answer()
                elif time.monotonic() >= deadline:
                    result = Lost(f"no answer in {self.timeout:g} s; --timeout sets the limit")
                else:
                    continue
                if isinstance(result, Lost):
                    self._workers.pop(place).stop()
                advance(place)
                yield task, result
