from collections import Counter

import numpy as np
import pytest

from kmeans_dask.core.labeling.majority import apply_majority_filter


def filter_reference(labels, n_clusters, size):
    result, radius = labels.copy(), size // 2
    for (y, x), center_label in np.ndenumerate(labels):
        if center_label == n_clusters:
            continue
        window = labels[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1]
        votes = Counter(window[window != n_clusters].tolist())
        max_count = max(votes.values())
        modes = [label for label, count in votes.items() if count == max_count]
        result[y, x] = center_label if center_label in modes else min(modes)
    return result


def make_noisy_labels(rng, shape, n_clusters, n_used_labels):
    """Return rectangular regions with label noise, scattered nodata and a nodata rectangle."""
    used_labels = np.r_[0, n_clusters - 1, rng.integers(0, n_clusters, n_used_labels)][
        :n_used_labels
    ]
    regions = (
        rng.choice(used_labels, shape).repeat(5, axis=0).repeat(7, axis=1)[: shape[0], : shape[1]]
    )
    labels = np.where(rng.random(shape) < 0.7, rng.choice(used_labels, shape), regions)
    labels[rng.random(shape) < 0.1] = n_clusters
    labels[3:12, 5:30] = n_clusters
    return labels.astype(np.uint16)


@pytest.mark.parametrize("size", [3, 5, 17])
@pytest.mark.parametrize(
    ("n_clusters", "n_used_labels"), [(2, 2), (8, 8), (256, 200), (65_535, 5), (65_535, 900)]
)
def test_filter_matches_the_reference_implementation(size, n_clusters, n_used_labels):
    labels = make_noisy_labels(
        np.random.default_rng([size, n_clusters]), (37, 70), n_clusters, n_used_labels
    )
    np.testing.assert_array_equal(
        apply_majority_filter(labels, n_clusters, size), filter_reference(labels, n_clusters, size)
    )


@pytest.mark.parametrize("size", [3, 255])
@pytest.mark.parametrize("shape", [(1, 1), (1, 130), (70, 1), (2, 2), (0, 4)])
def test_filter_matches_the_reference_on_arrays_smaller_than_the_window(size, shape):
    labels = np.random.default_rng(0).integers(0, 4, shape).astype(np.uint16)
    np.testing.assert_array_equal(
        apply_majority_filter(labels, 3, size), filter_reference(labels, 3, size)
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 7, 15, 41])
def test_filter_matches_the_reference_for_more_window_sizes(size):
    for n_clusters in (3, 500):
        labels = make_noisy_labels(np.random.default_rng(size), (70, 135), n_clusters, n_clusters)
        np.testing.assert_array_equal(
            apply_majority_filter(labels, n_clusters, size),
            filter_reference(labels, n_clusters, size),
        )


def test_tie_keeps_the_center_label_or_takes_the_lowest_mode():
    assert apply_majority_filter(np.array([[0, 2, 1]], np.uint16), 3, 3).tolist() == [[0, 2, 1]]
    assert apply_majority_filter(np.array([[2, 2, 0, 1, 1]], np.uint16), 3, 5)[0, 2] == 1


def test_chunk_with_a_halo_matches_the_full_image():
    labels = make_noisy_labels(np.random.default_rng(1), (90, 150), 6, 6).T
    labels.flags.writeable = False
    chunk = apply_majority_filter(labels[18:102, 38:72], 6, 5)[2:-2, 2:-2]
    np.testing.assert_array_equal(chunk, apply_majority_filter(labels, 6, 5)[20:100, 40:70])
