"""Invariants: a fit uses every pixel, is deterministic, and labels with the nearest centre."""

import dask.array as da
import numpy as np
import pytest
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.core.initialization.registry import INIT_METHODS
from kmeans_dask.errors import InputError
from tests import oracles
from tests.core.samples import STRATEGIES, flatten_pixels, make_blob_image, write_and_read_output
from tests.oracles import sort_rows

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Each (dtype, band count) compiles its own kernels.
COMMON_PIXEL_TYPES = [("uint8", 3), ("uint8", 1), ("uint16", 1), ("float64", 2)]
RARE_PIXEL_TYPES = [
    *[("uint8", 2), ("uint8", 4), ("int8", 3), ("uint16", 3), ("int16", 1), ("int16", 20)],
    *[("uint32", 2), ("int32", 1), ("int64", 2), ("float32", 1), ("float32", 3)],
]
parametrize_pixel_types = pytest.mark.parametrize(
    ("dtype", "band_count", "seeds"),
    [
        *((*pixel_type, range(len(INIT_METHODS))) for pixel_type in COMMON_PIXEL_TYPES),
        *(
            pytest.param(*pixel_type, range(20, 90), marks=pytest.mark.slow)
            for pixel_type in COMMON_PIXEL_TYPES + RARE_PIXEL_TYPES
        ),
    ],
)


def make_random_values(rng, pixel_count, band_count, dtype):
    """Return values that are uniform, close to a limit of `dtype`, or of mixed magnitudes."""
    distribution, shape = rng.integers(3), (pixel_count, band_count)
    if np.dtype(dtype).kind == "f":
        max_exponent = 30 if dtype == "float32" else 100
        exponents = rng.integers(-max_exponent, max_exponent, shape if distribution == 0 else ())
        return ((rng.normal(size=shape) + 1000 * (distribution == 1)) * 10.0**exponents).astype(
            dtype
        )
    low, high = max(np.iinfo(dtype).min, -(2**40)), min(np.iinfo(dtype).max, 2**40)
    low, high = [(low, high), (low, low + 12), (high - 12, high)][distribution]
    return rng.integers(low, high, shape, dtype, endpoint=True)


def make_random_case(seed, dtype, band_count):
    """Return a random image, its validity mask, and random settings."""
    rng = np.random.default_rng([seed, band_count, np.dtype(dtype).num])
    shape = rng.choice([1, 2, 7, 23, 40], 2)
    values = make_random_values(rng, rng.choice([1, 3, 12, 60, 2000]), band_count, dtype)
    image = values[(rng.random(shape) ** 3 * len(values)).astype(int)]
    valid = rng.random(shape) < rng.choice([0.6, 1])
    valid[: rng.choice([0, shape[0] // 2])] = False
    valid[-1, -1] = True
    if image.dtype.kind == "f":
        image[~valid, rng.integers(band_count)] = rng.choice(
            [np.nan, np.inf, -np.inf], (~valid).sum()
        )
    else:
        image = np.ma.array(image, mask=np.repeat(~valid[..., None], band_count, axis=2))
    settings = {
        "n_clusters": rng.choice([1, 2, 5, 11, 17, 50]),
        "init": list(INIT_METHODS)[seed % len(INIT_METHODS)],
        "seed": seed,
        "metric": rng.choice(["l2", "l2", "l1"]),
        "algorithm": rng.choice(["lloyd", "lloyd", "online"]),
        "strategy": rng.choice(["auto", *STRATEGIES]),
        "standardize": rng.random() < 0.2,
        "n_init": rng.choice([1, 1, 2]),
        "max_iter": rng.choice([0, 2, 8]),
        "channel_axis": -1,
    }
    return image, valid, settings


@parametrize_pixel_types
def test_labels_are_nearest_and_no_cluster_is_empty(dtype, band_count, seeds, tmp_path):
    for seed in seeds:
        image, valid, settings = make_random_case(seed, dtype, band_count)
        points, n_clusters = np.asarray(image)[valid], settings.pop("n_clusters")
        colors = np.unique(points, axis=0)
        summary, quantized = write_and_read_output(
            kd.quantize, image, tmp_path, n_clusters, **settings
        )
        palette, quantized = summary.palette, quantized.reshape(image.shape)[valid]
        distance = palette.metric, np.array(palette.band_weights or 1.0)
        labels = palette.predict(image)

        assert (labels[~valid] == -1).all()
        oracles.assert_nearest(labels[valid], points, palette.centers, *distance)
        np.testing.assert_array_equal(np.bincount(labels[valid]), palette.counts)
        error = oracles.compute_inertia(points, labels[valid], palette.centers)
        assert palette.sse == pytest.approx(error, rel=1e-9, abs=0)

        used_colors, quantized_labels = np.unique(quantized, axis=0, return_inverse=True)
        np.testing.assert_array_equal(used_colors, sort_rows(palette.colors))
        oracles.assert_nearest(quantized_labels.ravel(), points, used_colors, *distance)
        assert len(used_colors) == np.count_nonzero(palette.counts) == min(n_clusters, len(colors))
        if len(colors) <= n_clusters:
            np.testing.assert_array_equal(quantized, points)


@parametrize_pixel_types
def test_fit_is_independent_of_chunking_and_worker_count(dtype, band_count, seeds):
    for seed in seeds:
        image, _, settings = make_random_case(seed + 100, dtype, band_count)
        rng = np.random.default_rng(seed)
        expected = kd.fit(image, workers=1, **settings)
        execution_options = {"workers": rng.integers(1, 4), "cache": rng.choice([0, 2000, 10**9])}
        if settings["init"] != "bradley-fayyad":
            execution_options["chunk_size"] = rng.integers(8, 20)
            if rng.random() < 0.2:
                image = da.from_array(image, chunks=(*rng.integers(9, 30, 2), 1), asarray=False)
        palette = kd.fit(image, **settings, **execution_options)
        if np.dtype(dtype).kind != "f" and dtype != "int64":
            np.testing.assert_array_equal(palette.centers, expected.centers)
            assert (palette.errors, palette.sse) == (expected.errors, expected.sse)
        else:
            assert palette.sse == pytest.approx(expected.sse, rel=1e-6, abs=0), seed
            np.testing.assert_array_equal(np.sort(palette.counts), np.sort(expected.counts))


@pytest.mark.parametrize("init", INIT_METHODS)
def test_sampled_initialization_is_independent_of_chunking(init):
    image = np.tile(make_blob_image(np.random.default_rng(0), (83, 700), band_count=1), (10, 1, 1))
    image[::7] //= 2
    palettes = [
        kd.fit(
            image,
            5,
            init=init,
            max_iter=1,
            strategy="blockwise",
            chunk_size=chunk_size,
            workers=worker_count,
        )
        for chunk_size, worker_count in [(300, 1), (300 if init == "bradley-fayyad" else 2048, 2)]
    ]
    np.testing.assert_array_equal(palettes[0].centers, palettes[1].centers)


@pytest.mark.parametrize("init", [name for name in INIT_METHODS if name != "auto"])
@pytest.mark.parametrize("options", [{}, {"space": "lab"}, {"metric": "l1", "standardize": True}])
def test_both_strategies_give_bit_identical_results(init, options):
    image = make_blob_image(np.random.default_rng(0), (30, 30)) // 8 * 8
    histogram_palette, blockwise_palette = (
        kd.fit(image, 11, init=init, strategy=name, **options) for name in STRATEGIES
    )
    np.testing.assert_array_equal(histogram_palette.centers, blockwise_palette.centers)
    assert histogram_palette.errors == blockwise_palette.errors


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("image_size", "init"),
    [(1500, "auto"), *(pytest.param(5000, name, marks=pytest.mark.slow) for name in INIT_METHODS)],
)
def test_color_of_20_pixels_in_a_large_image_gets_its_own_cluster(strategy, image_size, init):
    colors = np.array([[0, 0, 90], [20, 140, 30], [200, 190, 120], [21, 140, 30]], np.uint8)
    image = np.tile(colors[np.arange(image_size) * 3 // image_size], (image_size, 1, 1))
    image[777:781, 901:906] = colors[3]
    palette = kd.fit(image, 4, strategy=strategy, init=init, chunk_size=700)
    np.testing.assert_array_equal(sort_rows(palette.centers), sort_rows(colors))
    assert (palette.counts.min(), palette.sse) == (20, 0)


@pytest.mark.parametrize(
    "init",
    [
        name if name == "auto" else pytest.param(name, marks=pytest.mark.slow)
        for name in INIT_METHODS
    ],
)
def test_4096_clusters_are_all_used_and_labels_are_nearest(init, tmp_path):
    image = make_blob_image(np.random.default_rng(0), (80, 80), cluster_std=0.015)
    summary, quantized = write_and_read_output(
        kd.quantize, image, tmp_path, 4096, init=init, max_iter=3
    )
    colors = summary.palette.colors
    assert len(np.unique(flatten_pixels(quantized), axis=0)) == len(colors) == 4096
    np.testing.assert_array_equal(
        flatten_pixels(quantized), colors[oracles.assign_labels(flatten_pixels(image), colors)]
    )


def test_segment_labels_by_unrounded_centers_sorted_by_luma(tmp_path):
    image = make_blob_image(np.random.default_rng(0), (40, 50), cluster_std=0.02)
    image[:9] = 0
    summary, classes = write_and_read_output(
        kd.segment, image, tmp_path, 30, nodata=0, chunk_size=16
    )
    centers = summary.palette.centers
    assert not classes[:9].any()
    oracles.assert_nearest(classes[9:].ravel() - 1, flatten_pixels(image[9:]), centers)
    assert (np.diff(centers @ [0.299, 0.587, 0.114]) > 0).all()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_image_without_valid_pixels_raises(strategy):
    with pytest.raises(InputError, match="No pixel has data"):
        kd.fit(np.full((5, 5, 2), np.nan), 3, strategy=strategy)


@pytest.mark.parametrize("init", ["auto", "kmeans++", "bradley-fayyad", "diagonal"])
def test_sparse_valid_pixels_among_nodata_are_clustered(init):
    image = np.zeros((1500, 1500), np.uint8)
    image[3, 1000:1006] = 10, 11, 100, 101, 200, 201
    palette = kd.fit(image, 3, nodata=0, init=init, strategy="blockwise", chunk_size=700)
    assert palette.centers.ravel().tolist() == [10.5, 100.5, 200.5]


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 200), marks=pytest.mark.slow)])
def test_transparent_and_opaque_pixels_keep_their_alpha(seeds, tmp_path):
    source, output = tmp_path / "in.png", tmp_path / "out.png"
    for seed in seeds:
        rng = np.random.default_rng(seed)
        values = make_random_values(rng, rng.choice([4, 30, 500]), 4, "uint8")
        values[:, 3] = rng.choice([0, 1, 128, 254, 255], len(values), p=rng.dirichlet([0.5] * 5))
        values[0, 3] = rng.choice([9, 255])
        image = values[rng.integers(len(values), size=(20, 25))]
        image[0, 0] = values[0]
        Image.fromarray(image).save(source)
        n_clusters, visible = rng.choice([1, 2, 6, 40]), image[..., 3] > 0
        settings = {
            "init": list(INIT_METHODS)[seed % len(INIT_METHODS)],
            "strategy": rng.choice(STRATEGIES),
            "space": rng.choice(["rgb", "lab", "oklab"]),
        }
        kd.quantize(source, output, n_clusters, overwrite=True, **settings)
        result = np.asarray(Image.open(output).convert("RGBA"))

        np.testing.assert_array_equal(result[..., 3] > 0, visible)
        assert (result[image[..., 3] == 255, 3] == 255).all()
        colors = len(np.unique(image[visible], axis=0))
        assert len(np.unique(result[visible], axis=0)) == min(n_clusters, colors)
        if colors <= n_clusters:
            np.testing.assert_array_equal(result[visible], image[visible])
