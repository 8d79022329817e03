"""Chunks that must wait go to disk on a local scheduler, and come back as they were."""

import threading
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from live_bytes import counting, drain, stored
from numpy.testing import assert_allclose, assert_array_equal

import portensor as pt
from portensor.backends.dask.results import Results
from portensor.backends.dask.spilling import SpillingCache

DATA = np.random.default_rng(0).standard_normal((64 * 512, 64))


@pytest.fixture(autouse=True)
def small_limits(tmp_path):
    with dask.config.set({"portensor.hold": 1 << 16, "temporary-directory": tmp_path, "num_workers": 2}):
        yield
    assert not list(tmp_path.iterdir())


def waiting_for_all(x):
    """Return a sum that holds every chunk, in plain Dask code that nothing rewrites."""
    return abs(x - x.mean(0)).sum()


def spilled_by(compute):
    """Return the names of the keys that are spilled at some time."""
    names = set()

    def note(key, result, graph, state, worker):
        names.update(key[0] for key in getattr(state["cache"], "spilled", ()))

    with Callback(posttask=note):
        compute()
    return names


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
def test_dasks_own_compute_spills_after_an_op(scheduler):
    total = waiting_for_all(pt.array_namespace(x := stored(DATA, (512, -1))).roll(x, 1, axis=0))
    assert spilled_by(lambda: total.compute(scheduler=scheduler))
    tracemalloc.start()
    result = total.compute(scheduler=scheduler)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(result, waiting_for_all(DATA))
    assert peak < DATA.nbytes / 2


def test_other_work_on_the_same_source_is_left_alone():
    x = stored(DATA, (512, -1))
    pt.standardize(x, axis=0)
    assert not spilled_by(waiting_for_all(x).compute)


@pytest.mark.parametrize("ending", [da.Array.compute, da.Array.persist])
def test_results_are_not_spilled(ending):
    y = pt.array_namespace(x := stored(DATA, (512, -1))).roll(x, 1, axis=0)
    # A few of the operands may wait long for their neighbours.
    assert all(name.startswith(("stored-", "halos-")) for name in spilled_by(lambda: ending(y)))


def test_nor_are_results_that_something_else_reads():
    y = pt.nn.relu(stored(DATA, (512, -1)))
    assert not spilled_by(lambda: dask.persist(y, y.sum()))


def after_an_op():
    """The optimiser fuses the op's tasks into the product's, under that one's name."""
    return waiting_for_all(pt.nn.relu(stored(DATA, (512, -1))) * 2)


def test_an_op_is_found_inside_fused_tasks():
    assert spilled_by(after_an_op().compute)


def test_overlapping_computations_leave_spilling_on():
    total, started, ended = after_an_op(), threading.Event(), threading.Event()
    other = threading.Thread(
        target=dask.delayed(lambda: (started.set(), ended.wait()), name="waits")().compute
    )
    dask.delayed(lambda: (other.start(), started.wait()), name="starts")().compute(scheduler="synchronous")
    ended.set()
    other.join()
    assert spilled_by(total.compute)


def test_the_file_is_closed_though_a_callback_keeps_the_state():
    caches = []
    with Callback(posttask=lambda key, result, graph, state, worker: caches.append(state["cache"])):
        after_an_op().compute()
    assert caches[0].file.file.closed


def test_a_directory_that_cannot_be_written_loses_nothing():
    unusable = {"temporary-directory": f"{__file__}/inside"}
    with dask.config.set(unusable), pytest.warns(RuntimeWarning, match="temporary-directory"):
        result = after_an_op().compute()
    assert_allclose(result, waiting_for_all(np.maximum(DATA, 0) * 2))


@pytest.mark.parametrize("step", [1, -1])
def test_a_scan_of_a_scan_of_short_chunks_is_bounded(step):
    def job(x):
        xp = pt.array_namespace(x)
        return xp.cumulative_sum(xp.cumulative_sum(x, axis=0)[::step], axis=0)

    data = DATA.reshape(64, -1)
    with counting(spilling=True) as live:
        (result,) = drain([job(stored(data, (1, -1)))])
    assert_allclose(result, job(data), atol=1e-10)
    assert live.peak < 8 * data[0].nbytes


def test_a_job_in_passes_needs_no_disk():
    assert not spilled_by(pt.standardize(stored(DATA, (512, -1)), axis=0).sum().compute)


def test_a_cold_chunk_is_spilled_early_and_one_in_use_is_not():
    readers = {key: {"end"} for key in ("shared", "cold", *range(40))}
    cache = SpillingCache(
        {"cache": {}, "dependents": readers, "waiting_data": readers, "dependencies": {"end": ()}}
    )
    chunk = DATA[:128]  # as large as portensor.hold
    cache["cold"] = cache["shared"] = cache[38] = cache[39] = chunk
    for turn in range(38):
        cache[turn] = cache["shared"]
        del cache[turn]
        assert turn > 4 or not cache.spilled
    assert list(cache.spilled) == ["cold"]
    assert_array_equal(cache["cold"], chunk)
    cache.close()


def test_values_and_layouts_come_back_and_the_file_is_used_again():
    block = DATA[:4096].reshape(64, 64, 64)
    values = [block, block.T, block.transpose(1, 2, 0), block[::-1, ::2], block > 0, block.astype(">c8")]
    values += [block.astype("M8[s]"), block[0, 0, 0, ...], block[:, None]]
    keys = [(place, turn) for turn in range(12) for place in range(len(values))]
    readers = {key: {"end"} for key in keys}
    cache = SpillingCache(
        {"cache": {}, "dependents": readers, "waiting_data": readers, "dependencies": {"end": ()}}
    )
    ends = []
    for _ in range(2):
        for place, turn in keys:
            cache[place, turn] = Results([values[place]] * 2) if turn % 2 else values[place]
        assert {place for place, _ in cache.spilled} == set(range(len(values)))
        for place, turn in keys:
            value, wanted = cache.pop((place, turn)), values[place]
            for x in value.arrays if turn % 2 else [value]:
                assert_array_equal(x, wanted, strict=True)
                assert np.empty_like(x.squeeze()).strides == np.empty_like(wanted.squeeze()).strides
        ends.append(cache.file.end)
    cache.close()
    assert (len(cache), cache.size, ends[1]) == (0, 0, ends[0])
