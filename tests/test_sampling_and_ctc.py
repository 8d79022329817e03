"""What the specs of sampling and CTC leave out: large inputs, and lengths that are arrays."""

import itertools

import dask.array as da
import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import portensor as pt
from portensor.transforms import forced

rng = np.random.default_rng(0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_many_points_of_a_strided_image(mode, padding):
    x = rng.standard_normal((2, 23, 17, 3)).transpose(0, 3, 1, 2)
    grid = rng.uniform(-1.5, 1.5, (2, 1, 2051, 2))  # The last part has fewer points than a vector.
    expected = functional.grid_sample(torch.tensor(x), torch.tensor(grid), mode, padding, False)
    assert_allclose(pt.nn.grid_sample(x, grid, mode, padding), expected.numpy(), atol=1e-13)


def test_a_pixel_that_is_not_a_tap_does_not_leak():
    x = np.pad(np.full((2, 2), np.nan), 1, constant_values=1)[None, None]
    grid = np.tile([[-1, -1], [1, 0], [0, 1], [1.1, -1.1]], (1, 9, 1, 1))
    with forced():
        assert_allclose(pt.nn.grid_sample(x, grid)[0, 0], [[0.25, 0.5, 0.5, 0.09]] * 9)


def test_whole_offsets_move_a_large_convolution():
    x, weight = (rng.standard_normal(shape, np.float32) for shape in [(4, 16, 48, 48), (8, 16, 3, 3)])
    offset = np.broadcast_to(np.tile(np.float32([1, -2]), 9)[:, None, None], (4, 18, 48, 48))
    assert "in tiles" in pt.explain(lambda *xs: pt.nn.deform_conv2d(*xs, padding=1), x, offset, weight)
    moved = functional.conv2d(functional.pad(torch.tensor(x), (3, -1, 0, 2)), torch.tensor(weight))
    assert_allclose(pt.nn.deform_conv2d(x, offset, weight, padding=1), moved.numpy(), atol=1e-4)


def test_ctc_sums_over_every_path():
    scores, totals = rng.standard_normal((5, 3)), {}
    for path in itertools.product(range(3), repeat=5):
        spelled = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[spelled] = totals.get(spelled, 0) + np.exp(scores[range(5), path].sum())
    targets = [each for length in range(6) for each in itertools.product((1, 2), repeat=length)]
    batch = np.broadcast_to(scores[:, None], (5, len(targets), 3))
    joined, lengths = [label for each in targets for label in each], list(map(len, targets))
    losses = pt.nn.ctc_loss(batch, joined, [5] * len(targets), lengths, reduction="none")
    assert_allclose(np.exp(-losses), [totals.get(each, 0) for each in targets])


def _batch(times, width):
    """Return logits, targets and lengths. The second target has too many repeats for its frames."""
    targets = rng.integers(1, 5, (4, width))
    targets[1] = 2
    frames, lengths = [times, 2 * width - 2, times // 2, times], [width, width, width // 3, 0]
    return rng.standard_normal((times, 4, 5)), targets, np.asarray(frames), np.asarray(lengths)


def _by_torch(logits, *rest):
    leaf = torch.tensor(logits, requires_grad=True)
    loss = functional.ctc_loss(leaf.log_softmax(-1), *map(torch.tensor, rest), zero_infinity=True)
    return loss.item(), torch.autograd.grad(loss, leaf)[0].numpy()


def _loss(logits, *rest, zero_infinity=True):
    return pt.nn.ctc_loss(pt.nn.log_softmax(logits), *rest, zero_infinity=zero_infinity)


def test_a_long_padded_batch_has_torchs_loss_and_gradient():
    logits, *rest = _batch(600, 70)
    expected, slopes = _by_torch(logits, *rest)
    loss, gradient = pt.value_and_grad(_loss)(logits.astype(np.float32), *rest)
    assert_allclose(loss, expected, rtol=1e-5)
    assert_allclose(gradient, slopes, atol=1e-4 * abs(slopes).max())
    # An impossible target makes the mean infinite, and leaves the gradient as it was.
    loss, same = pt.value_and_grad(_loss)(logits.astype(np.float32), *rest, zero_infinity=False)
    assert loss == np.inf
    assert_array_equal(same, gradient)


def test_lengths_may_be_lazy_or_traced():
    logits, targets, frames, lengths = batch = _batch(8, 3)
    joined, expected = targets[np.arange(3) < lengths[:, None]], _by_torch(*batch)[0]
    assert_allclose(jax.jit(_loss)(logits, joined, frames, lengths), expected, rtol=1e-5)
    lazy = [da.from_array(x, chunks=3) for x in (logits, joined, frames, lengths)]
    assert_allclose(_loss(*lazy).compute(scheduler="synchronous"), expected)


@pytest.mark.parametrize("make", [np.asarray, torch.tensor, da.from_array])
@pytest.mark.parametrize(
    ("targets", "frames", "length", "message"),
    [
        ([[1, 1]], 4, 1, "input_lengths must be from 0 to 3"),
        ([[1, 1]], -1, 1, "input_lengths must be from 0 to 3"),
        ([[1, 1]], 3, 3, "target_lengths must be from 0 to 2"),
        ([1, 1], 3, 1, "target_lengths must add up to 2"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(make, targets, frames, length, message):
    arrays = [make(np.asarray(x)) for x in (np.zeros((3, 1, 2)), targets, [frames], [length])]
    with pytest.raises(ValueError, match=f"^ctc_loss: {message}"):
        pt.compute(pt.nn.ctc_loss(*arrays))
