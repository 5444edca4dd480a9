"""`normalize`, `smooth`, `min_bands` and `background`, against NumPy and SciPy."""

import csv
import json
import pickle

import dask.array as da
import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from PIL import Image
from scipy import ndimage

import kmeans_dask as kd
from kmeans_dask.core.initialization.registry import INIT_METHODS
from kmeans_dask.errors import InputError, OutputError, UsageError

SHAPE = (70, 90)
TRUE_LABELS = np.arange(SHAPE[1]) // 30 + np.zeros((SHAPE[0], 1), int)
STAINS = np.array([(90, 40, 130), (200, 110, 170), (232, 198, 218)])
CONVERGED = {"tol": 0, "channel_axis": -1}


def make_scene(band_count=6, gap_fraction=0.0, seed=0):
    """Return uint16 pixels of three classes, with 0 in a random `gap_fraction` of the values."""
    spectra = np.random.default_rng(1).uniform(1000, 5000, (3, band_count))
    rng = np.random.default_rng(seed)
    values = (spectra[TRUE_LABELS] + rng.normal(0, 100, (*SHAPE, band_count))).astype(np.uint16)
    values[rng.random(values.shape) < gap_fraction] = 0
    return values


def make_slide(glass_level=243):
    """Return an RGB slide, and the mask of its tissue."""
    is_tissue = np.zeros(SHAPE, bool)
    is_tissue[20:50] = True
    colors = np.where(is_tissue[..., None], STAINS[TRUE_LABELS], glass_level)
    noise = np.random.default_rng(0).normal(0, 2, colors.shape)
    return (colors + noise).clip(0, 255).astype(np.uint8), is_tissue


def write_geotiff(path, values, nodata=0, scale=1.0, offset=0.0):
    height, width, count = values.shape
    grid = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=values.dtype, nodata=nodata, **grid, **tiles
    ) as dataset:
        dataset.write(values.transpose(2, 0, 1))
        dataset.scales, dataset.offsets = [scale] * count, [offset] * count
    return path


def read_labels(path):
    return tifffile.imread(path).astype(int) - 1


def read_band_columns(path, prefix):
    rows = csv.DictReader(path.read_text().splitlines())
    return [[float(row[key] or "nan") for key in row if key.startswith(prefix)] for row in rows]


def to_nan(values):
    return np.where(values == 0, np.nan, values)


def smooth_with_scipy(values, sigma):
    sums, weights = (
        ndimage.gaussian_filter(array * 1.0, sigma, mode="constant", axes=(-3, -2))
        for array in (np.nan_to_num(values), np.isfinite(values))
    )
    return sums / np.where(np.isfinite(values), weights, np.nan)


def assert_is_lloyd_fixed_point(palette, labels, features, atol):
    """Check the labels and the centres against `features`, which have NaN for missing values."""
    valid = labels >= 0
    differences = (features[valid][:, None] - palette.centers) * (palette.band_weights or 1)
    distances = np.nansum(np.abs(differences) ** (1 if palette.metric == "l1" else 2), axis=-1)
    assert np.array_equal(labels[valid], distances.argmin(axis=1))
    means = [np.nanmean(features[labels == i], axis=0) for i in range(palette.n_clusters)]
    np.testing.assert_allclose(palette.centers, means, atol=atol)
    assert np.array_equal(palette.counts, np.bincount(labels[valid]))


def assert_recovers_classes(labels):
    valid = labels >= 0
    assert len(set(zip(labels[valid], TRUE_LABELS[valid], strict=True))) == 3
    assert len(set(labels[valid])) == 3


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("sum", 1)])
@pytest.mark.parametrize("is_picture", [False, True])
def test_normalize_removes_shade(norm, order, is_picture):
    shade = np.linspace(0.3, 1, SHAPE[0])[:, None, None]
    colors = np.array([(200, 60, 60), (60, 200, 90), (120, 120, 220)], np.uint8)
    unshaded = colors[TRUE_LABELS] if is_picture else make_scene()
    values = (unshaded * shade).astype(unshaded.dtype)
    palette = kd.fit(values, 3, normalize=norm, **CONVERGED)
    assert_recovers_classes(labels := palette.predict(values))
    features = values / np.linalg.norm(values * 1.0, order, axis=-1, keepdims=True)
    assert_is_lloyd_fixed_point(palette, labels, features, 1e-6)
    np.testing.assert_allclose(palette.colors, palette.centers, atol=1e-6)


def test_normalize_uses_physical_values_and_keeps_zero_vectors(tmp_path):
    values = make_scene()
    values[0, 0] = 2048
    path = write_geotiff(tmp_path / "in.tif", values, scale=0.5, offset=-1024)
    palette = kd.segment(path, tmp_path / "out.zarr", 3, normalize="l2", tol=0).palette
    physical = values * 0.5 - 1024
    features = physical / np.maximum(np.linalg.norm(physical, axis=-1, keepdims=True), 1e-9)
    palette.save(tmp_path / "palette.json")
    labels = kd.Palette.load(tmp_path / "palette.json").predict(path)
    assert labels.min() == 0
    assert_is_lloyd_fixed_point(palette, labels, features, 1e-6)
    assert "scale_factor" not in zarr.open_group(tmp_path / "out.zarr")["palette"].attrs


@pytest.mark.parametrize(("sigma", "min_bands"), [(0.1, None), (1.5, None), (1.5, 3), (25, None)])
def test_smooth_matches_normalized_convolution(sigma, min_bands):
    values = np.stack([make_scene(gap_fraction=0.05, seed=seed) for seed in range(2)])
    options = {"smooth": sigma, "min_bands": min_bands, "chunk_size": 40, "max_iter": 999}
    palette = kd.fit(values, 3, nodata=0, **options, **CONVERGED)
    labels, features = palette.predict(values, nodata=0), to_nan(values)
    if not min_bands:
        features[(values == 0).any(axis=-1)] = np.nan
    assert np.array_equal(labels >= 0, np.isfinite(features).sum(axis=-1) >= (min_bands or 6))
    assert_is_lloyd_fixed_point(palette, labels, smooth_with_scipy(features, sigma), 0.01)


def test_smooth_is_the_same_in_strips_of_a_wide_image():
    values = np.random.default_rng(0).random((120, 4000, 3), np.float32)
    values[60, 7] = np.nan
    palette = kd.fit(values[:20, :20], 1, smooth=1)
    distances = palette.predict(values, return_distance=True)[1]
    expected = np.linalg.norm(smooth_with_scipy(values, 1) - palette.centers[0], axis=-1)
    np.testing.assert_allclose(distances, expected, atol=1e-6)
    _, lazy_distances = palette.predict(da.from_array(values, (50, 999, 3)), return_distance=True)
    np.testing.assert_array_equal(lazy_distances.compute(), distances)


def test_smooth_keeps_fractions_of_low_counts():
    counts = np.random.default_rng(0).poisson(np.array([0.1, 0.5, 1])[TRUE_LABELS]).astype(np.uint8)
    np.testing.assert_allclose(kd.fit(counts, 3, smooth=5).centers[:, 0], [0.1, 0.5, 1], atol=0.1)


@pytest.mark.parametrize(
    "options", [{}, {"standardize": True}, {"metric": "l1"}, {"min_moved": 1, "n_init": 2}]
)
def test_min_bands_uses_valid_bands(options):
    values = to_nan(make_scene(24, 0.2))
    values[:5, :, 8:] = np.inf
    palette = kd.fit(values, 3, min_bands=12, **options, **CONVERGED)
    labels, features = palette.predict(values), np.where(np.isinf(values), np.nan, values)
    assert np.array_equal(labels >= 0, np.isfinite(values).sum(axis=-1) >= 12)
    assert_recovers_classes(labels)
    assert_is_lloyd_fixed_point(palette, labels, features, 1e-6)
    errors = (features - palette.centers[labels])[labels >= 0]
    assert palette.sse == pytest.approx(np.nansum(errors**2))
    if "standardize" in options:
        deviations = np.nanstd(features[labels >= 0], axis=0)
        np.testing.assert_allclose(palette.band_weights, 1 / deviations)


@pytest.mark.slow
@pytest.mark.parametrize("init", INIT_METHODS)
def test_min_bands_supports_every_initialization(init):
    values = to_nan(make_scene(12, 0.2)).astype(np.float32)
    palette = kd.fit(values, 3, min_bands=4, init=init, **CONVERGED)
    assert_is_lloyd_fixed_point(palette, palette.predict(values), values * np.float64(1), 1e-6)


def test_min_bands_does_not_cluster_the_pattern_of_gaps():
    values = to_nan(make_scene(12)).astype(np.float32)
    values[:30, :, :6] = values[40:, :, 6:] = values[..., 3] = np.nan
    palette = kd.fit(values, 3, min_bands=5, standardize=True)
    assert_recovers_classes(palette.predict(values))
    assert np.isfinite(palette.centers).all()
    assert np.ptp(palette.centers[:, 3]) == 0


def test_min_bands_with_fewer_distinct_pixels_than_clusters():
    values = np.array([[[1, 2, np.nan], [np.nan, 50, 60]]] * 4)
    palette = kd.fit(values, 5, min_bands=2)
    assert (palette.n_clusters, palette.sse) == (2, 0)
    assert palette.predict(values).tolist() == [[0, 1]] * 4


def test_min_bands_reads_every_kind_of_gap(tmp_path):
    values = make_scene(gap_fraction=0.3)
    expected = kd.fit(to_nan(values).astype(np.float32), 3, min_bands=3).centers
    band_paths = [write_geotiff(tmp_path / f"{i}.tif", values[..., [i]]) for i in range(6)]
    vrt_bands = "".join(
        f'<VRTRasterBand dataType="UInt16" band="{i + 1}"><NoDataValue>{i}</NoDataValue>'
        f"<ComplexSource><SourceFilename>{path}</SourceFilename><NODATA>0</NODATA></ComplexSource>"
        "</VRTRasterBand>"
        for i, path in enumerate(band_paths)
    )
    vrt_path = tmp_path / "in.vrt"
    vrt_path.write_text(f'<VRTDataset rasterXSize="90" rasterYSize="70">{vrt_bands}</VRTDataset>')
    Image.new("L", SHAPE[::-1], 255).save(tmp_path / "mask.png")
    for source, options in [
        (write_geotiff(tmp_path / "in.tif", values), {"mask": tmp_path / "mask.png"}),
        (band_paths, {"stack": True}),
        (vrt_path, {}),
        (np.ma.masked_equal(values, 0), {"bands": "1-6"}),
        (da.ma.masked_equal(da.from_array(values, 32), 0), {}),
    ]:
        palette = kd.fit(source, 3, min_bands=3, **options)
        assert np.array_equal(palette.centers, expected)
        assert np.array_equal(np.asarray(palette.predict(source)) >= 0, (values > 0).sum(-1) >= 3)


def test_min_bands_applies_to_a_palette_of_complete_pixels():
    palette, values = kd.fit(make_scene(), 3), make_scene(gap_fraction=0.3)
    assert_recovers_classes(labels := palette.predict(values, nodata=0, min_bands=4))
    assert np.array_equal(labels >= 0, (values > 0).sum(axis=-1) >= 4)


@pytest.mark.parametrize("background", ["bright", "dark"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
def test_background_removes_glass_and_keeps_faint_stain(background, scale):
    slide, is_tissue = make_slide()
    values = (slide if background == "bright" else 255 - slide) * scale
    palette = kd.fit(values, 3, background=background, **CONVERGED)
    labels = palette.predict(values)
    assert np.array_equal(labels >= 0, is_tissue)
    assert_is_lloyd_fixed_point(palette, labels, values * np.float64(1), 1e-6)


@pytest.mark.parametrize("background", ["bright", "dark"])
def test_background_keeps_faint_stain_that_is_more_frequent_than_glass(background):
    levels = np.repeat([243, 195, 50], [15, 45, 30]) + np.zeros((SHAPE[0], 1))
    slide = (levels + np.random.default_rng(0).normal(0, 2, SHAPE)).astype(np.uint8)
    values = slide if background == "bright" else 255 - slide
    labels = kd.fit(values, 2, background=background).predict(values)
    assert np.array_equal(labels >= 0, levels < 243)


@pytest.mark.parametrize("background", ["bright", "dark"])
def test_noise_of_a_nearly_blank_slide_is_background(background):
    slide = np.random.default_rng(0).normal(235, 4, (400, 400, 3)).round().clip(0, 255)
    slide[:2, :5] = STAINS[0]
    values = (slide if background == "bright" else 255 - slide).astype(np.uint8)
    is_specimen = kd.fit(values, 2, background=background).predict(values) >= 0
    assert is_specimen[:2, :5].all()
    assert is_specimen.mean() < 0.001


def test_background_threshold_is_shared_and_stored(tmp_path):
    (tmp_path / "in").mkdir()
    for level in (235, 245):
        Image.fromarray(make_slide(level)[0]).save(tmp_path / "in" / f"{level}.png")
    palette = kd.segment(tmp_path / "in", tmp_path / "out", 3, background="bright").palette
    for level in (235, 245):
        labels = np.asarray(Image.open(tmp_path / "out" / f"{level}.png"))
        assert np.array_equal(labels > 0, make_slide()[1])
    assert (palette.predict(make_slide()[0][:20]) == -1).all()
    assert (palette.predict(make_slide()[0][20:50]) >= 0).all()


@pytest.mark.parametrize("options", [{"space": "lab"}, {"dither": "floyd-steinberg"}])
def test_quantize_smooths_and_makes_background_transparent(tmp_path, options):
    slide, is_tissue = make_slide()
    Image.fromarray(slide).save(tmp_path / "in.png")
    options = {"smooth": 1, "background": "bright", "keep": "#000000", **options}
    outputs = []
    for chunk_size in (24, 2048):
        path = tmp_path / f"{chunk_size}.png"
        summary = kd.quantize(tmp_path / "in.png", path, 4, chunk_size=chunk_size, **options)
        outputs.append(np.asarray(Image.open(path).convert("RGBA")))
        assert summary.sse == np.square(outputs[-1][..., :3] - slide.astype(int))[is_tissue].sum()
    assert np.array_equal(*outputs)
    assert np.array_equal(outputs[0][..., 3] > 0, is_tissue)


ALL_STEPS = {"normalize": "l2", "smooth": 1.5, "min_bands": 3, "background": "dark"}


@pytest.fixture(params=[*ALL_STEPS, "all"])
def step_options(request):
    return ALL_STEPS if request.param == "all" else {request.param: ALL_STEPS[request.param]}


def test_chunks_and_saving_do_not_change_the_result(tmp_path, step_options):
    values = make_scene(gap_fraction=0.03)
    values[:20] //= 20
    path = write_geotiff(tmp_path / "in.tif", values)
    palette = kd.segment(path, tmp_path / "whole.tif", 5, **step_options).palette
    expected, lazy_values = read_labels(tmp_path / "whole.tif"), da.from_array(values, (3, 50, 2))
    for index, source in enumerate([path, lazy_values]):
        output = tmp_path / f"{index}.tif"
        summary = kd.segment(source, output, 5, nodata=0, chunk_size=20, **step_options)
        assert np.array_equal(summary.palette.centers, palette.centers)
        assert np.array_equal(read_labels(output), expected)
    palette.save(tmp_path / "palette.json")
    assert json.loads((tmp_path / "palette.json").read_text())["version"] == 2
    for copy in (kd.Palette.load(tmp_path / "palette.json"), pickle.loads(pickle.dumps(palette))):
        assert np.array_equal(copy.predict(path), expected)
        assert np.array_equal(copy.predict(lazy_values, nodata=0).compute(), expected)
    filtered = []
    for chunk_size in (20, 2048):
        output, options = tmp_path / f"m{chunk_size}.tif", {"majority": 5, "chunk_size": chunk_size}
        kd.segment(path, output, palette=tmp_path / "palette.json", **options)
        filtered.append(read_labels(output))
    assert np.array_equal(*filtered)
    assert np.array_equal(filtered[0] >= 0, expected >= 0)


@pytest.mark.slow
def test_cluster_gives_the_local_result(tmp_path, dask_cluster):
    values, options = make_scene(gap_fraction=0.1), {"nodata": 0, **ALL_STEPS}
    expected = kd.fit(values, 3, **options)
    options |= {"scheduler_file": dask_cluster.scheduler_file, "chunk_size": 40}
    summary = kd.segment(values, tmp_path / "out.tif", 3, **options)
    assert np.array_equal(summary.palette.centers, expected.centers)
    assert np.array_equal(read_labels(tmp_path / "out.tif"), expected.predict(values, nodata=0))


def test_class_table_has_physical_input_values(tmp_path, step_options):
    scenes = [make_scene(gap_fraction=0.2, seed=seed) for seed in range(2)]
    scenes[0][..., 0][:40] = 0
    (tmp_path / "in").mkdir()
    for index, values in enumerate(scenes):
        write_geotiff(tmp_path / "in" / f"{index}.tif", values, scale=0.5, offset=10)
    table = tmp_path / "classes.csv"
    kd.segment(tmp_path / "in", tmp_path / "out", 2, class_table=table, report=True, **step_options)
    labels = np.stack([read_labels(tmp_path / "out" / f"{index}.tif") for index in range(2)])
    physical = to_nan(np.stack(scenes)) * 0.5 + 10
    for prefix, function in {"mean_": np.nanmean, "std_": np.nanstd}.items():
        expected = [function(physical[labels == label], axis=0) for label in range(2)]
        np.testing.assert_allclose(read_band_columns(table, prefix), expected, rtol=1e-8)
    assert np.ravel(read_band_columns(table, "pixels")).tolist() == [
        (labels == i).sum() for i in range(2)
    ]


@pytest.mark.parametrize("per_axis", [None, "time"])
def test_error_of_normalized_classes_is_about_their_means(tmp_path, per_axis):
    values = np.stack([make_scene(seed=seed) for seed in range(2)])
    cube = xr.DataArray(values, dims=("time", "y", "x", "band"))
    summary = kd.segment(cube, tmp_path / "out.zarr", 3, normalize="l2", per_axis=per_axis)
    groups = values[:, None] if per_axis else [values]
    classes = [group[:, label == TRUE_LABELS] for group in groups for label in range(3)]
    expected = sum(np.square(pixels - pixels.mean(axis=(0, 1))).sum() for pixels in classes)
    assert summary.sse == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "strategy", "passes"),
    [
        ({"normalize": "l2", "background": "bright"}, "histogram", "1 to fit, 1 to write"),
        ({"smooth": 1, "background": "bright"}, "blockwise", "1 for the background, 1 to write"),
        ({"min_bands": 2}, "blockwise", "iteration, to fit, 1 to write"),
    ],
)
def test_dry_run_describes_the_passes(tmp_path, options, strategy, passes):
    Image.fromarray(make_slide()[0]).save(tmp_path / "in.png")
    dry_run = kd.segment(tmp_path / "in.png", tmp_path / "out.png", dry_run=True, **options)
    assert dry_run.strategy.startswith(strategy)
    assert dry_run.passes.endswith(passes)


def test_distances_are_between_preprocessed_values():
    values = to_nan(make_scene(gap_fraction=0.1))
    palette = kd.fit(values, 3, normalize="l2", smooth=1, min_bands=1)
    labels, distances = palette.predict(da.from_array(values, 32), return_distance=True)
    features = smooth_with_scipy(values, 1)
    features /= np.sqrt(6 * np.nanmean(features**2, axis=-1, keepdims=True))
    expected = np.sqrt(np.nansum((features - palette.centers[labels.compute()]) ** 2, axis=-1))
    np.testing.assert_allclose(distances.compute(), expected, atol=1e-5)


def test_initial_centers_are_normalized_once():
    values = make_scene()
    plain, normalized = kd.fit(values, 3), kd.fit(values, 3, normalize="l2")
    unit_centers = plain.centers / np.linalg.norm(plain.centers, axis=1, keepdims=True)
    for init, expected in [(plain, unit_centers), (normalized, normalized.centers)]:
        centers = kd.fit(values, init=init, normalize="l2", max_iter=0).centers
        np.testing.assert_allclose(np.sort(centers, axis=0), np.sort(expected, axis=0), atol=1e-6)
    with pytest.raises(InputError, match="normalize='l2'"):
        kd.fit(values, init=normalized)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"normalize": "l2", "space": "lab"}, UsageError, "`normalize` cannot .* `space='lab'`"),
        ({"normalize": "sum", "keep": "#fff"}, UsageError, "`keep`"),
        ({"normalize": "l2", "bands": [1]}, InputError, "at least 2 bands"),
        ({"smooth": 1, "target_psnr": 30}, UsageError, "`target_psnr`"),
        ({"smooth": -1}, UsageError, "`smooth` is -1"),
        ({"smooth": float("nan")}, UsageError, "`smooth` is nan"),
        ({"min_bands": 4}, InputError, "`min_bands` is 4, .* 3 bands"),
        ({"min_bands": 2, "algorithm": "online"}, UsageError, "algorithm='online'"),
        ({"min_bands": 2, "strategy": "histogram"}, UsageError, "strategy='histogram'"),
        ({"background": "bright"}, InputError, r"same brightness \(7\)"),
        ({"background": "dark", "nodata": 7}, InputError, "No pixel has data"),
        ({"normalize": "l2", "nodata": 7}, InputError, "No pixel has data"),
        ({"min_bands": 1, "nodata": 7}, InputError, "No pixel has data"),
    ],
)
def test_invalid_options_are_refused(options, error_type, message):
    with pytest.raises(error_type, match=message):
        kd.fit(np.full((4, 4, 3), 7, np.uint8), 2, **options)


@pytest.mark.parametrize("name", ["normalize", "min_bands"])
def test_quantize_refuses_steps_without_pixel_values(tmp_path, name):
    slide, options = make_slide()[0], {name: ALL_STEPS[name]}
    for arguments in (options, {"palette": kd.fit(slide, 2, **options)}):
        with pytest.raises(UsageError, match=f"`{name}`.* segment"):
            kd.quantize(slide, tmp_path / "out.png", **arguments)


def test_palette_refuses_other_steps(tmp_path):
    palette = kd.fit(slide := make_slide()[0], 2, smooth=1)
    with pytest.raises(UsageError, match=r"`smooth` is 2.0, but the palette was fitted with 1.0"):
        kd.segment(slide, tmp_path / "out.png", palette=palette, smooth=2)
    with pytest.raises(OutputError, match=r"Write \.json"):
        kd.fit(slide, 2, normalize="l2").save(tmp_path / "palette.gpl")
