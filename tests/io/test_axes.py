import itertools

import numpy as np
import pytest

from kmeans_dask.io.axes import AxisError, infer_axis_layout


@pytest.mark.parametrize(
    ("shape", "names", "channel_axis", "expected_band_axis", "expected_names"),
    [
        ((5, 3), None, None, None, "y x"),
        ((9, 8, 1), None, None, 2, "y x"),
        ((3, 8, 4), None, None, 2, "y x"),
        ((3, 9, 8), None, 0, 0, "y x"),
        ((9, 8, 7), None, "-1", 2, "y x"),
        ((9, 8, 3), None, "none", None, "axis_0 y x"),
        ((2, 9, 8, 3), None, -1, 3, "axis_0 y x"),
        ((6, 9, 3), "band y x", None, 0, "y x"),
        ((6, 9, 3), "time lat lon", None, None, "time lat lon"),
        ((6, 9, 3), "time lat lon", "time", 0, "lat lon"),
        ((9, 8), "X Y", None, None, "Y X"),
        ((9, 8, 3), "y x time", None, None, "time y x"),
        ((1, 9, 8), "member y x", None, None, "member y x"),
        ((2, 3, 4, 9, 8), "t c z y x", None, 1, "t z y x"),
        ((1, 9, 8, 3), "c y x s", None, 3, "c y x"),
    ],
)
def test_band_axis_and_names_are_inferred(
    shape, names, channel_axis, expected_band_axis, expected_names
):
    layout = infer_axis_layout("a", shape, channel_axis, names and names.split())
    assert (layout.band_axis, layout.names) == (expected_band_axis, tuple(expected_names.split()))


@pytest.mark.parametrize(
    ("shape", "names", "channel_axis", "message"),
    [
        ((3, 9, 8), None, None, r"shape \(3, 9, 8\).*`channel_axis`"),
        ((9, 8, 5), None, None, "`channel_axis`"),
        ((2, 9, 8, 3), None, None, "`channel_axis`"),
        ((5, 9, 8), "member y x", None, "member: 5.*`channel_axis`"),
        ((2, 9, 8, 3), "c y x s", None, "`channel_axis`"),
        ((9, 8, 3), None, 3, "axis 3 cannot"),
        ((9, 8), None, 0, "axis 0 cannot"),
        ((3, 9, 8), "c y x", "band", "axis 'band' cannot"),
        ((9,), None, None, "rows and columns"),
        ((0, 9), None, None, "rows and columns"),
    ],
)
def test_ambiguous_or_invalid_axes_raise(shape, names, channel_axis, message):
    with pytest.raises(AxisError, match=f"^cube .*{message}"):
        infer_axis_layout("cube", shape, channel_axis, names and names.split())


def test_axis_permutations_give_equal_bands_last_arrays():
    image = np.arange(2 * 5 * 6 * 3).reshape(2, 5, 6, 3)
    window = np.s_[1:2, 2:5, 0:4]
    for order in itertools.permutations(range(4)):
        stored = image.transpose(order)
        layout = infer_axis_layout("a", stored.shape, None, ["tyxc"[axis] for axis in order])
        assert np.array_equal(layout.to_bands_last(stored), image)
        assert np.array_equal(layout.to_stored_order(image), stored)
        assert np.array_equal(
            layout.to_bands_last(stored[layout.get_selection(window, 3)]), image[window]
        )
