import numpy as np
import pytest
from skimage import data
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import metrix
from tests.metrics.feeding import assert_close, named

pytestmark = pytest.mark.usefixtures("each_route")

GAUSSIAN = {"gaussian_weights": True, "use_sample_covariance": False, "sigma": 1.5}


@pytest.mark.parametrize("channel_axis", [-1, 1, None])
def test_quality_matches_scikit_image(rng, channel_axis):
    originals = data.astronaut()[:480].reshape(4, 120, 512, 3)[:, :, 200:300]
    noisy = np.clip(
        originals + rng.normal(0, [[[[1]]], [[[5]]], [[[20]]], [[[90]]]], originals.shape), 0, 255
    )
    pair = [
        x[..., 0] if channel_axis is None else np.moveaxis(x, -1, channel_axis)
        for x in (originals, noisy.astype("u1"))
    ]
    within = {"channel_axis": {1: 0}.get(channel_axis, channel_axis), "data_range": 255}
    each = list(zip(*(x.astype("f8") for x in pair), strict=True))
    wanted = {
        "psnr": np.mean([peak_signal_noise_ratio(*x, data_range=255) for x in each]),
        "ssim": np.mean([structural_similarity(*x, **within, **GAUSSIAN) for x in each]),
    }
    metrics = {n: metrix.create(n, data_range=255, channel_axis=channel_axis) for n in wanted}
    assert_close(named(metrics, *pair), wanted)


def test_cases_that_other_libraries_got_wrong():
    flat = np.full((1, 12, 12), 1000, "f4")
    checkered = flat + (np.indices((12, 12)).sum(0) % 2 / 16).astype("f4")
    grey = {"channel_axis": None, "data_range": 1}
    assert_close(metrix.evaluate("ssim", flat, checkered, **grey), 0.4796, 1e-5)
    errors = np.broadcast_to([[[1 / 4]], [[1 / 64]]], (2, 2, 2))
    assert_close(metrix.evaluate("psnr", 0 * errors, errors, **grey), 24.0824)
    a, b = np.uint8([[[[10, 200], [0, 255]]], [[[26, 168], [48, 255]]]])
    assert_close(metrix.evaluate("psnr", a, b, channel_axis=None, data_range=255), 18.60772)
    a, b = np.float32([[[0, 0], [1, 0], [0, 2], [1, 3]], [[0, 1], [2, 0], [1, 1], [3, 3]]]) + 8192
    assert_close(metrix.evaluate("fid", a, b, num_features=2), 1.631059)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 10, 40, 3), "10 x 40 pixels, fewer than the window's 11 x 11; enlarge"),
        ((2, 3, 40, 40), "pass channel_axis=1"),
        ((40, 40, 3), r"picture\[None\]"),
    ],
)
def test_pictures_that_do_not_fit(shape, message):
    with pytest.raises(ValueError, match=message):
        metrix.SSIM(data_range=1).update(np.zeros(shape), np.zeros(shape))
