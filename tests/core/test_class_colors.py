import numpy as np
import pytest
from skimage.color import deltaE_ciede2000, rgb2lab

from kmeans_dask.core.labeling.class_colors import get_class_colors
from kmeans_dask.core.palette import BasePalette
from kmeans_dask.core.pixels import PixelFormat


def generate_class_colors(n_clusters):
    return get_class_colors(
        BasePalette(centers=np.arange(n_clusters * 1.0)[:, None], format=PixelFormat("uint16", 1))
    )


def test_rgb_palette_colors_are_used_unless_two_round_to_the_same_value():
    pixel_format = PixelFormat("uint8", 4, "rgb", alpha=True)
    centers = np.array([[1.2, 2, 3, 40], [200, 99.7, 0, 255]])
    colors = get_class_colors(BasePalette(centers=centers, format=pixel_format))
    assert colors.tolist() == [[1, 2, 3, 255], [200, 100, 0, 255]]
    centers[1, :3] = 0.9, 2, 3
    colors = get_class_colors(BasePalette(centers=centers, format=pixel_format))
    np.testing.assert_array_equal(colors, generate_class_colors(2))


@pytest.mark.parametrize("n_clusters", [1, 2, 256, 257, 65_535])
def test_generated_colors_are_distinct_and_opaque(n_clusters):
    colors = generate_class_colors(n_clusters)
    assert (colors.shape, colors.dtype) == ((n_clusters, 4), np.uint8)
    assert len(np.unique(colors, axis=0)) == n_clusters
    assert (colors[:, 3] == 255).all()


@pytest.mark.parametrize(("n_clusters", "min_delta_e"), [(8, 15), (16, 10)])
def test_generated_colors_exceed_a_minimum_color_difference(n_clusters, min_delta_e):
    lab = rgb2lab(generate_class_colors(n_clusters)[:, :3])
    first, second = np.triu_indices(n_clusters, 1)
    assert deltaE_ciede2000(lab[first], lab[second]).min() > min_delta_e
