import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.pixels import PixelFormat

RGBA = PixelFormat("uint8", 4, "rgb", alpha=True)


def composite_over(background, pixels):
    image = Image.fromarray(pixels[None])
    composite = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return np.asarray(composite)[0, :, :3]


def test_translucent_feature_distances_correlate_with_composited_distances():
    pixels = np.random.default_rng(0).integers(1, 255, (200, 4), np.uint8)
    composite_distances = sum(
        pdist(composite_over(color, pixels), "sqeuclidean") for color in ("black", "white")
    )
    feature_distances = pdist(FeatureSpace(RGBA).transform(pixels), "sqeuclidean")
    assert np.corrcoef(composite_distances, feature_distances)[0, 1] > 0.995


@pytest.mark.parametrize("space_name", ["rgb", "lab", "oklab"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(("band_count", "color"), [(2, "grey"), (4, "rgb")])
def test_transform_round_trips_at_every_alpha(space_name, dtype, band_count, color):
    space = FeatureSpace(PixelFormat(dtype, band_count, color, alpha=True), space_name)
    peak = np.iinfo(dtype).max
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, peak, (3000, band_count), dtype, endpoint=True)
    pixels[:2000, -1] = rng.choice([1, 2, peak - 1, peak], 2000)
    features = space.transform(pixels)
    assert features.dtype.kind == "i"
    np.testing.assert_array_equal(features, space.transform(pixels * 1.0))
    np.testing.assert_array_equal(np.rint(space.inverse_transform(features)), pixels)
