from collections import Counter

import numpy as np
import pytest
from scipy import ndimage

from kmeans_dask.core.labeling import sieve as sieve_module
from kmeans_dask.core.labeling.sieve import Sieve
from kmeans_dask.core.pixels import get_relative_window, make_full_window, split_window

NODATA = 5


@pytest.fixture(autouse=True, params=["smallest_cells", "preferred_cells"])
def small_cells(request, monkeypatch):
    """Shrink the grid, so that a small image has every kind of zone."""
    monkeypatch.setattr(sieve_module, "_MIN_CELL_SIZE", 1)
    if request.param == "smallest_cells":
        monkeypatch.setattr(sieve_module, "_MAX_PREFERRED_CELL_SIZE", 1)


def apply_sieve(labels, min_size, chunk_shape=None):
    sieve, result = Sieve(min_size), np.empty_like(labels)
    for window in split_window(make_full_window(labels.shape), chunk_shape or labels.shape):
        halo_window = sieve.get_halo_window(window, labels.shape)
        chunk = labels[halo_window].copy()
        sieve.filter_plane(chunk, halo_window, window, NODATA)
        result[window] = chunk[get_relative_window(window, halo_window)]
    return result


def compute_region_sizes(labels):
    """Return the size of each pixel's region, and 0 for no data."""
    sizes = np.zeros(labels.shape, int)
    for label in range(NODATA):
        regions = ndimage.label(labels == label)[0]
        sizes += np.bincount(regions.ravel())[regions] * (regions > 0)
    return sizes


def merge_reference(labels, min_size, zone):
    """Merge the smallest region of `zone`, a set of pixels, and search again until none is left."""

    def iter_neighbors(y, x):
        pixels = (y - 1, x), (y, x - 1), (y, x + 1), (y + 1, x)
        return (pixel for pixel in pixels if pixel in labels)

    def describe_region(pixel):
        region, border = [pixel], []
        for member in region:
            for neighbor in iter_neighbors(*member):
                if neighbor not in zone or len(region) >= min_size:
                    return None
                if labels[neighbor] not in (labels[pixel], NODATA):
                    border.append(neighbor)
                elif labels[neighbor] != NODATA and neighbor not in region:
                    region.append(neighbor)
        is_mergeable = border and len(region) < min_size
        return (len(region), sorted(region), sorted(border)) if is_mergeable else None

    for size in range(1, min_size):
        for pixel in sorted(zone):
            description = labels[pixel] != NODATA and describe_region(pixel)
            if description and description[0] == size and description[1][0] == pixel:
                ((label, _),) = Counter(map(labels.get, description[2])).most_common(1)
                labels.update(dict.fromkeys(description[1], label))


def sieve_reference(image, min_size):
    """Assign each pixel of the whole image to its zones, and filter them in order."""
    labels, zones = dict(np.ndenumerate(image)), {}
    cell_size, margin = Sieve(min_size).cell_size, min_size + 1

    def find_nearest_line(index, length):
        lines = range(cell_size, length, cell_size)
        return min([(margin, 0), *((abs(index + 0.5 - line), line) for line in lines)])

    for y, x in labels:
        (dy, row), (dx, column) = map(find_nearest_line, (y, x), image.shape, strict=True)
        keys = {
            (1, row, column): max(dy, dx) < margin,
            (2, "horizontal", row, x // cell_size): dy < dx,
            (2, "vertical", y // cell_size, column): dx < dy,
            (3, y // cell_size, x // cell_size): True,
        }
        for key in filter(keys.get, keys):
            zones.setdefault(key, set()).add((y, x))
    for key in sorted(zones):
        merge_reference(labels, min_size, zones[key])
    return np.array(list(labels.values())).reshape(image.shape)


def make_snakes(rng, shape, length):
    """Return random walks of about `length` pixels, in shades of one background."""
    labels = np.zeros(shape, int)
    for _ in range(labels.size // (2 * length)):
        directions = rng.permutation([(0, 1), (1, 0), (0, -1), (-1, 0)])[: rng.integers(1, 4)]
        steps = rng.choice(directions, length + rng.integers(-1, 2))
        labels[*((rng.integers(shape) + steps.cumsum(axis=0)) % shape).T] = rng.integers(1, NODATA)
    return labels


def make_map(kind, shape, min_size):
    rng, (y, x) = np.random.default_rng(min_size), np.indices(shape)
    return {
        "noise": lambda: rng.integers(0, NODATA, shape),
        "gaps": lambda: np.where(rng.random(shape) < 0.4, NODATA, rng.integers(0, 3, shape)),
        "checkerboard": lambda: (y + x) % 2,
        "dashes": lambda: y % 2 * 2 + (x + 3 * y) // (min_size - 1) % 2,
        "corridors": lambda: np.where(x % 2, NODATA, (y + x) // (min_size - 1) % 3),
        "snakes": lambda: make_snakes(rng, shape, min_size),
    }[kind]().astype(np.uint8)


KINDS = ["noise", "gaps", "checkerboard", "dashes", "corridors", "snakes"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("min_size", [2, 3, 7])
def test_result_equals_the_reference(kind, min_size):
    labels = make_map(kind, (37, 42), min_size)
    np.testing.assert_array_equal(apply_sieve(labels, min_size), sieve_reference(labels, min_size))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("min_size", [7, 15, 31, 40])
def test_only_isolated_small_regions_remain_at_any_chunk_shape(kind, min_size):
    labels = make_map(kind, (129, 160), min_size)
    result = apply_sieve(labels, min_size)
    original_sizes = compute_region_sizes(labels)
    is_fixed = (original_sizes >= min_size) | (labels == NODATA)
    np.testing.assert_array_equal(result[is_fixed], labels[is_fixed])
    # A region without a neighbour fills its island of valid pixels.
    island_sizes = compute_region_sizes(np.where(labels == NODATA, NODATA, 0))
    assert (compute_region_sizes(result) >= np.minimum(island_sizes, min_size)).all()
    for chunk_shape in (32, 32), (23, 160), (64, 47), (128, 159):
        np.testing.assert_array_equal(apply_sieve(labels, min_size, chunk_shape), result)


@pytest.mark.parametrize("min_size", [3, 7])
def test_bent_line_is_removed_at_every_position(min_size):
    """The longest small regions test that the margin is sufficient, around a corner of the grid."""
    cell_size = Sieve(min_size).cell_size
    positions = range(cell_size - min_size - 1, cell_size + min_size + 1)
    for height in range(1, min_size):
        for y in positions:
            labels = np.zeros((2 * cell_size + min_size, 3 * cell_size * len(positions)), np.uint8)
            for index, x in enumerate(positions):
                x += 3 * cell_size * index
                labels[y : y + height, x] = labels[y, x : x + min_size - height] = 1
            assert not apply_sieve(labels, min_size).any()


@pytest.mark.parametrize(
    ("labels", "min_size", "expected"),
    [
        ([[0, 0, 1, 2, 2, 2]], 2, [[0, 0, 0, 2, 2, 2]]),  # A tie goes to the first neighbour.
        ([[2, 2, 1, 0, 0, 0]], 2, [[2, 2, 2, 0, 0, 0]]),
        ([[0, 0, 0], [2, 1, 2], [2, 2, 2]], 2, [[0, 0, 0], [2, 2, 2], [2, 2, 2]]),
        ([[1, 5], [5, 2]], 9, [[1, 5], [5, 2]]),  # Neither no data nor a diagonal is a neighbour.
        ([[1, 2, 2]], 9, [[2, 2, 2]]),
        ([[3]], 9, [[3]]),
    ],
)
def test_merge_rule(labels, min_size, expected):
    assert apply_sieve(np.array(labels, np.uint8), min_size).tolist() == expected
