"""Peak memory and time on Zarr data, each job in a fresh process, beside the same job by hand in Dask.

``python -m benchmarks.out_of_core GIB [--cluster] [JOB ...]`` runs the analyses at any size. Their rivals
need the ``benchmarks`` extra.
"""

import argparse
import contextlib
import importlib
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np

import portensor as pt

from .timing import medians, table

COLUMNS, ROWS_PER_CHUNK = 1024, 8192  # 32 MiB of float32
# A job by hand is stopped here, rather than be left to take the machine down.
_CAP = 12 << 30
Job = Callable[[Any], Any]
_rng = np.random.default_rng(0)
_W1, _W2, _QUERIES = (
    _rng.standard_normal(s, np.float32) / 32 for s in [(COLUMNS, 128), (128, 10), (16, COLUMNS)]
)


def _drained(y: Any) -> Any:
    """Stand in for writing a large result: make every chunk, and keep one element of each."""
    corner = (slice(1),) * y.ndim
    return y.map_blocks(lambda chunk: chunk[corner].copy(), chunks=(1,) * y.ndim, dtype=y.dtype)


def _standardized(x: Any, axis: int = 0) -> Any:
    return (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)


def _softmax(x: Any, axis: int) -> Any:
    terms = da.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def _logsumexp(x: Any) -> Any:
    return da.log(da.exp(x - x.max(0)).sum(0)) + x.max(0)


def _ids(x: Any, count: int) -> Any:
    return (da.arange(x.shape[0], chunks=x.chunks[0]) * 7919) % count


def _user(x: Any) -> Any:
    centred = x - x.mean(axis=0)
    return centred / abs(centred).max()


def _rmse(w: Any, x: Any) -> Any:
    return (((x @ w) ** 2).mean()) ** 0.5


def _rmse_by_hand(x: Any) -> Any:
    y = x @ _W1
    return x.T @ (y / ((y**2).mean() ** 0.5 * y.size))


def _mlp(params: Any, x: Any) -> Any:
    xp = pt.array_namespace(x)
    return xp.mean((xp.tanh(x @ params[0]) @ params[1] - x[:, :10]) ** 2)


def _mlp_by_hand(x: Any) -> Any:
    hidden = da.tanh(x @ _W1)
    error = hidden @ _W2 - x[:, :10]
    g = error * np.float32(2 / error.size)
    return (error**2).mean(), [x.T @ ((g @ _W2.T) * (1 - hidden**2)), hidden.T @ g]


def _nearest_by_hand(x: Any) -> Any:
    scores = (x / da.sqrt((x * x).sum(1, keepdims=True))) @ _QUERIES.T
    return da.topk(scores, 10, axis=0)


def _long_vectors(x: Any) -> Any:
    size = int(x.size**0.5)
    return x[:size, 0], x[-size:, 1]


def _repeated(function: Job, x: Any) -> Any:
    for _ in range(8):
        x = function(x)
    return _drained(x)


def _running(x: Any) -> Any:
    return (x - x.mean(0)).cumsum(0)


def _spread(data: Any) -> Any:
    return ((data - data.mean("time")) ** 2).max()


def _tall(x: Any) -> Any:
    """Read the store as a matrix of 64 columns."""
    chunks = (ROWS_PER_CHUNK * COLUMNS // 64, 64)
    return x.map_blocks(lambda chunk: chunk.reshape(-1, 64), chunks=chunks, meta=x._meta)


def _linalg(x: Any) -> Any:
    return pt.array_namespace(x).linalg


#: Each job as ours and by hand.
JOBS: dict[str, tuple[Job, Job | None]] = {
    "read only": (_drained, None),
    "softmax, rows": (lambda x: _drained(pt.nn.softmax(x)), lambda x: _drained(_softmax(x, 1))),
    "layer norm, rows": (lambda x: _drained(pt.nn.layer_norm(x)), lambda x: _drained(_standardized(x, 1))),
    "softmax": (lambda x: _drained(pt.nn.softmax(x, 0)), lambda x: _drained(_softmax(x, 0))),
    "layer norm": (lambda x: _drained(pt.nn.layer_norm(x, axis=0)), lambda x: _drained(_standardized(x))),
    "standardize": (lambda x: _drained(pt.standardize(x)), lambda x: _drained(_standardized(x))),
    "logsumexp": (partial(pt.logsumexp, axis=0), _logsumexp),
    "median": (partial(pt.median, axis=0), partial(da.median, axis=0)),
    "top_k": (lambda x: pt.top_k(x, 10, 0)[0], lambda x: da.topk(x, 10, axis=0)),
    "segment_sum": (lambda x: pt.segment_sum(x, _ids(x, 1000), 1000), None),
    "take, 5,000 rows": (
        lambda x: pt.take(x, _rng.integers(0, len(x), 5000)),
        lambda x: x[_rng.integers(0, len(x), 5000)],
    ),
    "take, a permutation": (
        lambda x: _drained(pt.take(x, _rng.permutation(len(x)))),
        lambda x: _drained(x[_rng.permutation(len(x))]),
    ),
    "svdvals": (lambda x: _linalg(x).svdvals(_tall(x)), lambda x: da.linalg.svd(_tall(x))[1]),
    "qr": (lambda x: _drained(_linalg(x).qr(_tall(x))[0]), lambda x: _drained(da.linalg.qr(_tall(x))[0])),
    "lstsq": (lambda x: pt.lstsq(_tall(x)[:, 1:], _tall(x)[:, 0])[0], None),
    "outer": (
        lambda x: _drained(pt.outer(*_long_vectors(x))),
        lambda x: _drained(da.outer(*_long_vectors(x))),
    ),
    "mul_and_shift": (
        lambda x: pt.mul_and_shift(x, x[:, :64], 1, transpose_x=True),
        lambda x: x.T @ x[:, :64] + 1,
    ),
    "einsum": (
        lambda x: pt.einsum("ij,ik,i->jk", x, x[:, :64], x[:, 0]),
        lambda x: da.einsum("ij,ik,i->jk", x, x[:, :64], x[:, 0], optimize=True),
    ),
    "nearest neighbours": (lambda x: pt.top_k(pt.normalize(x) @ _QUERIES.T, 10, 0)[0], _nearest_by_hand),
    "fuse": (lambda x: _drained(pt.fuse(_user)(x)), lambda x: _drained(_user(x))),
    "grad of sqrt(mean(...))": (partial(pt.grad(_rmse), _W1), _rmse_by_hand),
    "the same, data captured": (lambda x: pt.grad(lambda w: _rmse(w, x))(_W1), None),
    "running sum of anomalies": (lambda x: _drained(pt.fuse(_running)(x)), lambda x: _drained(_running(x))),
    "fuse, of a DataArray": (
        lambda x: pt.fuse(_spread)(_labelled(x)).data,
        lambda x: _spread(_labelled(x)).data,
    ),
    "MLP step": (partial(pt.value_and_grad(_mlp), [_W1, _W2]), _mlp_by_hand),
    "8 x standardize": (partial(_repeated, pt.standardize), partial(_repeated, _standardized)),
}


def _hours(x: Any) -> Any:
    return np.datetime64("1950-01-01", "s") + np.arange(len(x)) * np.timedelta64(1, "h")


def _anomalies(x: Any) -> Any:
    months = _hours(x).astype("datetime64[M]").astype(int) % 12
    return pt.fuse(lambda x: x - pt.take(pt.segment_mean(x, months, 12, skipna=True), months))(x)


def _labelled(x: Any) -> Any:
    import xarray

    return xarray.DataArray(x, {"time": _hours(x)}, ("time", "place"))


def _anomalies_in_xarray(x: Any) -> Any:
    by_month = _labelled(x).groupby("time.month")
    return (by_month - by_month.mean()).data


def _standardized_in_xarray(x: Any) -> Any:
    data = _labelled(x)
    return ((data - data.mean("time")) / data.std("time")).data


def _rolling_in_xarray(x: Any) -> Any:
    import xarray

    with xarray.set_options(use_bottleneck=True):
        return _labelled(x).rolling(time=_WINDOW, center=True, min_periods=1).mean().data


def _holding(job: Job) -> Job:
    """Return a job that reads its data once and holds it all."""

    def run(x: Any) -> Any:
        with dask.config.set({"portensor.hold": "1 PiB"}):  # The scheduler reads it too.
            return pt.compute(_drained(job(x)))

    return run


def _then_drained(*jobs: Job) -> Any:
    return tuple([lambda x, job=job: _drained(job(x)) for job in jobs])


_WINDOW = 24 * 7
_STANDARDIZE = partial(pt.standardize, skipna=True)
_SOFTMAX, _LAYER_NORM = partial(pt.nn.softmax, axis=0), partial(pt.nn.layer_norm, axis=0)
#: Jobs on hourly data with 1% of its values missing, as ours and in xarray with flox and bottleneck.
ANALYSES: dict[str, tuple[Job, Job | None]] = {
    "reading alone": (_drained, None),
    "mean": (partial(pt.average, axis=0, skipna=True), lambda x: _labelled(x).mean("time").data),
    "moments": (partial(pt.moments, axis=0, skipna=True), lambda x: _labelled(x).var("time").data),
    "histogram": (partial(pt.histogram, bins=100, range=(-5, 5)), None),
    "monthly anomalies": _then_drained(_anomalies, _anomalies_in_xarray),
    "standardize with gaps": _then_drained(_STANDARDIZE, _standardized_in_xarray),
    "rolling mean": _then_drained(
        partial(pt.rolling_mean, window=_WINDOW, center=True, min_count=1, skipna=True), _rolling_in_xarray
    ),
    "quartiles": (partial(pt.quantile, q=[0.25, 0.5, 0.75], axis=0, skipna=True), None),
}
#: Jobs that read twice, beside the same with all the data held, and beside plain Dask, which holds it too.
REREADS: dict[str, tuple[Job, Job | None]] = {
    f"{name}, against {rival}": (*_then_drained(job), other)
    for name, job, by_hand in [
        ("softmax", _SOFTMAX, partial(_softmax, axis=0)),
        ("layer norm", _LAYER_NORM, _standardized),
        ("standardize", pt.standardize, _standardized),
    ]
    for rival, other in [("Dask", *_then_drained(by_hand)), ("holding", _holding(job))]
}
EVERY_JOB = JOBS | ANALYSES | REREADS


def _high_water() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@contextlib.contextmanager
def _scheduler(cluster: bool, directory: Path) -> Iterator[Callable[[], float]]:
    """Compute on two threads, here or in a worker with 1 GiB. Give what reads that process's peak."""
    if not cluster:
        resource.setrlimit(resource.RLIMIT_DATA, (_CAP, _CAP))
        with dask.config.set(num_workers=2):
            yield _high_water
        return
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(directory)}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, memory_limit="1 GiB", **options) as local,
        local.get_client() as client,
    ):
        for module in ("portensor", "zarr"):
            client.run(exec, f"import {module}")
        yield lambda: max(client.run(_high_water).values())


def _child(name: str, way: int, store: Path, cluster: bool) -> None:
    """Print the seconds of one job, and its peak above the process as it is after the imports."""
    job, x = EVERY_JOB[name][way], da.from_zarr(store)
    assert job is not None
    for module in ("xarray", "flox.xarray", "bottleneck") if way and name in ANALYSES else ():
        importlib.import_module(module)
    with _scheduler(cluster, store.parent) as high_water:
        idle, start = high_water(), time.perf_counter()
        # pt.compute would rewrite a rival's graph to bound its memory.
        (dask.compute if way else pt.compute)(job(x))
        print(json.dumps([time.perf_counter() - start, high_water() - idle]))


def _measured(name: str, way: int, store: Path, cluster: bool = False) -> list[Any]:
    if EVERY_JOB[name][way] is None:
        return ["", ""]
    call = f"_child({name!r}, {way}, Path({str(store)!r}), {cluster})"
    command = [sys.executable, "-c", f"from benchmarks.out_of_core import Path, _child; {call}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode and way and re.search("MemoryError|KilledWorker", done.stderr):
        return ["", "out of memory"]
    if done.returncode:
        raise RuntimeError(done.stderr)
    seconds, peak = json.loads(done.stdout)
    return [seconds, round(peak)]


def _store(directory: str, gibibytes: int, missing: float = 0) -> Path:
    """Write uncompressed noise. Beyond 2 GiB, chunks are links to earlier ones, which spares the disk."""
    import zarr

    path, shape = Path(directory, f"{gibibytes}.zarr"), (gibibytes * 32 * ROWS_PER_CHUNK, COLUMNS)
    array = zarr.create_array(
        path, shape=shape, chunks=(ROWS_PER_CHUNK, COLUMNS), dtype="f4", compressors=None
    )
    for number in range(gibibytes * 32):
        if number < 64:
            chunk = _rng.standard_normal(array.chunks, np.float32)
            chunk.flat[_rng.integers(chunk.size, size=int(missing * chunk.size))] = np.nan
            array.blocks[number] = chunk
        else:
            (path / "c" / str(number)).mkdir()
            os.link(path / "c" / str(number % 64) / "0", path / "c" / str(number) / "0")
    return path


def peaks(gibibytes: int, by_hand: bool, names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        store, rows = _store(directory, gibibytes), []
        for name in [name for name in JOBS if name in names or not names]:
            rows.append([name, *_measured(name, 0, store), *(_measured(name, 1, store) if by_hand else [])])
    heads = ["job", "seconds", "peak MiB", *["by hand, seconds", "by hand, peak MiB"] * by_hand]
    table(f"{gibibytes} GiB in Zarr, along the chunked axis unless by rows", heads, rows)


def _typical(runs: list[list[Any]]) -> list[Any]:
    """Return the median time of some runs and their highest peak, or a run that has neither."""
    failed = [run for run in runs if run[0] == ""]
    return failed[0] if failed else [statistics.median(run[0] for run in runs), max(run[1] for run in runs)]


def analyses(
    gibibytes: int, names: list[str], cluster: bool = False, rivals: bool = True, rounds: int = 3
) -> None:
    where = "a worker with a limit of 1 GiB" if cluster else "two threads"
    heads = ["job", "seconds", "peak MiB", "rival, seconds", "rival, peak MiB", "x rival"]
    for title, jobs, missing in [("beside xarray with flox", ANALYSES, 0.01), ("read twice", REREADS, 0)]:
        if not (chosen := [name for name in jobs if name in names or not names]):
            continue
        with tempfile.TemporaryDirectory() as directory:
            store, rows = _store(directory, gibibytes, missing), []
            for name in chosen:
                runs = [
                    _measured(name, way, store, cluster) if rivals or not way else ["", ""]
                    for way in [0, 1] * rounds
                ]
                ours, theirs = _typical(runs[::2]), _typical(runs[1::2])
                rows.append([name, *ours, *theirs, theirs[0] and theirs[0] / ours[0]])
        table(f"{gibibytes} GiB in Zarr on {where}, {title}", heads, rows)


def graphs(ops: list[str]) -> None:
    many = da.ones((10_000 * 8, 64), chunks=(8, 64), dtype="f4")
    pieces = [da.ones((8, 4), chunks=4) * number for number in range(2000)]
    rows = []
    for name, ours, by_hand in [
        ("softmax of rows, 10,000 chunks", partial(pt.nn.softmax, many), partial(_softmax, many, 1)),
        ("standardize, 10,000 chunks", partial(pt.standardize, many), partial(_standardized, many)),
        ("concatenate 2,000 arrays", partial(pt.concatenate, pieces), partial(da.concatenate, pieces)),
    ]:
        with dask.config.set({"portensor.hold": 0}):  # as for data that is too large to hold
            times = list(medians({"ours": ours, "by hand": by_hand}, rounds=3).values())
        rows.append([name, *(1e3 * each for each in times), times[1] / times[0]])
    table("Building a graph, in ms", ["work", "ours", "by hand", "x Dask"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.out_of_core", description=__doc__)
    parser.add_argument("gibibytes", type=int)
    parser.add_argument("jobs", nargs="*", help=f"any of: {'; '.join(ANALYSES | REREADS)}")
    parser.add_argument("--cluster", action="store_true", help="run on a LocalCluster with a memory limit")
    parser.add_argument("--alone", action="store_true", help="leave the rivals out")
    parser.add_argument(
        "--rounds", type=int, default=3, help="how often each job runs, in turns with its rival"
    )
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.jobs) - (ANALYSES | REREADS).keys():
        parser.error(f"unknown: {'; '.join(sorted(unknown))}")
    analyses(arguments.gibibytes, arguments.jobs, arguments.cluster, not arguments.alone, arguments.rounds)
