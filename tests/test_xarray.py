"""xarray's objects go through the transforms, and give what plain xarray does."""

import os
import subprocess
import sys
from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from live_bytes import counting, drain, stored

import portensor as pt
from portensor.base.settings import forced


def weather(days=96, places=(3, 4), chunks=None, gaps=True):
    values = np.random.default_rng(0).normal(10, 3, (days, *places))
    values.flat[:: 37 if gaps else values.size] = np.nan if gaps else 1
    coords = {
        "t": pd.date_range("2000-01-01", periods=days, freq="5D"),
        "y": np.linspace(-60, 60, places[0]),
        "x": np.arange(places[1]),
        "height": ("x", np.arange(places[1]) * 10.0),
    }
    data = values if chunks is None else stored(values, (chunks, -1, -1))
    return xr.DataArray(data, coords, ("t", "y", "x"), name="heat", attrs={"units": "K"})


def by_month(d):
    return d.groupby("t.month")


POINTS = xr.DataArray([0, 2, 1], dims="point")
#: Those that have gradients.
SMOOTH = {
    "anomalies": lambda d: d - d.mean("t"),
    "standardised": lambda d: (d - d.mean("t")) / d.std("t", ddof=1),
    "by dimension name": lambda d: d.sum("x").T * d.isel(t=0, drop=True) + np.sin(d.x),
    "extremes": lambda d: d.max(["t", "x"]) - d.min("t", skipna=False) + d.var("t"),
    "monthly anomalies": lambda d: by_month(d) - by_month(d).mean(),
    "groupby.map": lambda d: by_month(d).map(lambda group: group / group.sum("t")),
    "resample": lambda d: d.resample(t="QS").mean(),
    "where": lambda d: d.where(d > 9).mean("y") + d.where(d.y > 0, 0).fillna(1).clip(0, 12),
    "xr.where": lambda d: xr.where(d > d.mean(), d, -d),
    "rolling": lambda d: d.rolling(t=5, center=True, min_periods=2).mean(),
    "rolling extremes": lambda d: d.rolling(t=3).max() + d.rolling(t=4, x=2).std(),
    "coarsen": lambda d: d.coarsen(t=4, x=3, boundary="trim").mean(),
    "weighted": lambda d: d.weighted(np.cos(np.deg2rad(d.y))).mean(["y", "x"]),
    "weighted by the data": lambda d: d.weighted(abs(d).fillna(0)).std("t"),
    "shifts": lambda d: d.shift(t=2) + d.roll(t=1) * d.pad(t=1, mode="edge").diff("t").isel(t=3, drop=True),
    "sel": lambda d: d.sel(t=slice("2000-02", "2000-09"), x=[3, 0]).isel(y=[1, 1], t=slice(None, None, -2)),
    "points": lambda d: d.isel(y=POINTS, x=POINTS) + d.isel(t=POINTS, x=POINTS, drop=True).sum("y"),
    "alignment": lambda d: d[10:] + d[:-20].reindex(x=[0, 2, 9]),
    "stack": lambda d: d.stack(place=["y", "x"]).cumsum("t").unstack(),
    "concat": lambda d: xr.concat([d, d * 2], "run").transpose("x", ...).expand_dims(one=1),
    "dot": lambda d: xr.dot(d.fillna(0), d.height, dim="x") + xr.corr(d, d**2, "t").sum("x"),
    "calculus": lambda d: d.fillna(0).differentiate("y").integrate("x"),
    "order": lambda d: d.median("t") + d.quantile([0.1, 0.9], "t"),
    "an op": lambda d: d.copy(data=pt.nn.softmax(d.fillna(0).data, d.get_axis_num("t"))),
    "apply_ufunc": lambda d: xr.apply_ufunc(pt.nn.gelu, d, dask="allowed"),
}
FUNCTIONS = SMOOTH | {
    "counts": lambda d: (d.count("t") + (d > 9).any("t") + d.fillna(0).argmax("t")).astype("f4").round(),
    "a traced coordinate": lambda d: d.assign_coords(level=d.mean("t")),
    "idxmax": lambda d: d.idxmax("y"),
    "a Dataset": lambda d: xr.Dataset({"mean": d.mean("t"), "twice": d * 2, "when": d.t.rename("when")}),
}
#: Those for which a default run compiles kernels and takes gradients. CONFORMANCE_FULL=1 does so for all.
USUAL = ["by dimension name", "monthly anomalies", "where", "rolling", "weighted", "points"]
FULL = int(os.environ.get("CONFORMANCE_FULL") or 0)


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_same(actual, expected):
    xr.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)
    xr.testing.assert_identical(
        xr.zeros_like(actual.reset_coords(drop=True)), xr.zeros_like(expected.reset_coords(drop=True))
    )
    variables = actual.variables if isinstance(actual, xr.Dataset) else {**actual.coords, "data": actual}
    assert {type(x.data) for x in variables.values()} == {np.ndarray}
    assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "chunks"),
    [*[(name, 40) for name in FUNCTIONS], *[(name, None) for name in (FUNCTIONS if FULL else USUAL)]],
)
def test_fuse_gives_what_xarray_does(name, chunks):
    with counting() as live, nullcontext() if chunks else forced():
        result = pt.fuse(FUNCTIONS[name])(weather(chunks=chunks))
    assert not live.tasks or name in ("weighted by the data", "idxmax")
    assert_same(pt.compute(result), FUNCTIONS[name](weather()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SMOOTH if FULL else USUAL)
def test_gradients_have_labels_and_match_differences(name):
    def loss(d):
        return np.sin(SMOOTH[name](d).fillna(0)).sum()

    d = weather(days=48, gaps=False)
    value, gradient = pt.value_and_grad(loss)(d)
    assert_same(value, loss(d))
    step = d.copy(data=np.random.default_rng(1).normal(0, 1e-7, d.shape))
    assert float((gradient * step).sum()) == pytest.approx(
        float(loss(d + step) - loss(d - step)) / 2, rel=1e-4
    )
    assert_same(pt.compute(pt.grad(loss)(weather(48, chunks=20, gaps=False))), gradient)


def test_a_fit_of_labelled_parameters_to_lazy_data_with_gaps():
    def loss(params, d):
        return ((params.slope * d.y + params.level - d) ** 2).mean()

    d = weather(chunks=40)
    params = xr.Dataset({"slope": 0.5, "level": xr.ones_like(d.height)})
    value, gradient = pt.compute(pt.value_and_grad(loss)(params, d))
    errors = (params.slope * d.y + params.level - d).compute()
    assert float(value) == pytest.approx(float((errors**2).mean()))
    xr.testing.assert_allclose(gradient.level, 2 * errors.sum(["t", "y"]) / errors.count())
    xr.testing.assert_allclose(gradient.slope, 2 * (errors * d.y).mean())
    captured = pt.grad(lambda params: loss(params, d))(params)
    xr.testing.assert_allclose(pt.compute(captured), gradient)


def test_fusion_is_on():
    d = weather(1000, (20, 30))
    assert pt.explain(lambda d: np.exp(-((d - d.mean("t")) ** 2)).sum("x"), d).startswith("2 kernel(s)")
    assert pt.explain(SMOOTH["anomalies"], weather(chunks=40)).startswith("1 pass(es)")


BOUNDED = "anomalies, standardised, monthly anomalies, resample, xr.where, rolling, weighted, shifts".split(
    ", "
)


@pytest.mark.parametrize(
    ("name", "backwards"),
    [
        *[(name, False) for name in BOUNDED],
        *[(name, True) for name in BOUNDED[:2]],
    ],
)
def test_memory_does_not_grow_with_the_data(name, backwards):
    peaks, size = [], 73 * 12 * 8
    function = pt.grad(lambda d: (SMOOTH[name](d) ** 2).sum()) if backwards else pt.fuse(SMOOTH[name])
    for years in (12, 36):
        with dask.config.set({"portensor": {"hold": 2 * size, "chunk-size": size}}), counting() as live:
            drain([function(weather(73 * years, chunks=73)).data])
        peaks.append(live.peak)
    assert peaks[1] - peaks[0] <= 24 * size / 4


def test_compute_takes_all_the_variables_together():
    d = weather(chunks=40).assign_coords(area=("x", da.ones(4)))
    tree = {"both": xr.Dataset({"low": d.min("t"), "high": d.max("t"), "when": d.t.chunk().rename("when")})}
    reads = []
    tree["total"] = d.copy(data=d.data.map_blocks(lambda x: reads.append(1) or x, meta=d.data._meta)).sum()
    tree["twice"] = tree["total"] * 2
    result = pt.compute(tree)
    assert len(reads) == 3
    for name, x in tree.items():
        assert not dask.is_dask_collection(result[name])
        xr.testing.assert_identical(result[name], x.compute())


def test_variables_that_are_not_numbers_and_index_coordinates_pass_through():
    data = weather().to_dataset().assign(station=("x", list("abcd")))
    assert_same(pt.fuse(lambda data: data.assign(heat=data.heat * 2))(data), data.assign(heat=data.heat * 2))
    assert_same(pt.grad(lambda y: (y**2).sum())(data.y).drop_attrs(), (2 * data.y).drop_attrs())


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.__setitem__("more", data.heat * 2),
        lambda data: data.attrs.update(title="new"),
        lambda data: data.coords.update({"height": ("x", np.zeros(4))}),
    ],
)
def test_a_change_in_place_would_be_lost_and_is_an_error(change):
    with pytest.raises(TypeError, match="changed a Dataset"):
        pt.fuse(change)(weather().to_dataset())


def test_an_op_says_to_pass_the_data():
    d = weather()
    for call in (
        pt.standardize,
        pt.array_namespace,
        lambda d: pt.concatenate([d, d]),
        lambda d: pt.take(d.data, d.x),
    ):
        for function in (call, pt.fuse(call)):
            with pytest.raises(TypeError, match=r"is an xarray DataArray; pass its \.data"):
                function(d)


def test_transforms_that_change_shapes_say_to_pass_the_data():
    for function in (pt.vmap(lambda d: d * 2), pt.jacobian(lambda d: d * 2)):
        with pytest.raises(TypeError, match=r"pass its \.data"):
            function(weather(2))


def test_a_cotangent_must_have_the_labels_of_its_output():
    d = weather(3, gaps=False)
    y, pull = pt.vjp(lambda d: d * 3, d)
    xr.testing.assert_equal(pull(y)[0], d * 3 * 3)
    for other in (y.transpose("y", "t", "x"), y.sortby("y", ascending=False)):
        with pytest.raises(ValueError, match="must be nested as"):
            pull(other)


def test_tree_map_takes_a_data_array_for_a_leaf():
    d = pt.compute(weather())
    assert_same(pt.tree_map(lambda d: d.mean("t"), [d])[0], d.mean("t"))


def test_xarray_is_not_imported():
    code = "import sys, portensor as pt; pt.compute([pt.grad(lambda x: x[0])([1.0])]); "
    code += "sys.exit('xarray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_jit_takes_labels_as_fuse_does():
    d = xr.DataArray([1.0, 3.0], dims="t")
    xr.testing.assert_allclose(pt.jit(lambda d: d - d.mean("t"))(d), d - 2)
