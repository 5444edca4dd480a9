"""`per_axis` gives each index of an axis the result that it has as an image of its own."""

import dask.array as da
import numpy as np
import pytest
import tifffile
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.engine import axis_fit
from kmeans_dask.engine.passes import checkpoint
from tests.end_to_end.readers import open_xarray, read_frames
from tests.end_to_end.samples import make_photo, run_cli_json, save_image

CLASSES = np.random.default_rng(0).integers(1, 4, (4, 2, 30, 40), np.uint8)
NOISE = np.random.default_rng(1).uniform(-100, 100, CLASSES.shape)
TIME_LAPSE = ((CLASSES * 1000.0 + NOISE) * 0.4 ** np.arange(4)[:, None, None, None]).astype("u2")
DIMENSIONS = ("time", "z", "y", "x")


def save_time_lapse(path, values=TIME_LAPSE):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, values, ome=True, photometric="minisblack", metadata={"axes": "TZYX"})
    return path


@pytest.mark.parametrize("chunk_size", [32, 70, 2048])
@pytest.mark.parametrize("kind", ["file", "numpy", "dask"])
def test_bleached_classes_are_recovered(tmp_path, kind, chunk_size):
    source = {
        "file": save_time_lapse(tmp_path / "in.ome.tif"),
        "numpy": xr.DataArray(TIME_LAPSE, dims=DIMENSIONS),
        "dask": xr.DataArray(da.from_array(TIME_LAPSE, (3, 1, 20, 20)), dims=DIMENSIONS),
    }[kind]
    summary = kd.segment(source, tmp_path / "out.zarr", 3, per_axis="t", chunk_size=chunk_size)
    output = open_xarray(tmp_path / "out.zarr")
    assert_array_equal(output.labels, CLASSES)
    means = [[TIME_LAPSE[t][CLASSES[t] == c].mean() for c in (1, 2, 3)] for t in range(4)]
    assert output.palette.dims[0] == output.labels.dims[0]
    assert_allclose(output.palette[..., 0], means)
    centers = np.array(means)[np.arange(4)[:, None, None, None], CLASSES - 1]
    assert summary.sse == pytest.approx(((TIME_LAPSE - centers) ** 2).sum())
    assert (summary.palette, summary.centers, summary.counts) == (None, None, None)
    assert "Palette: per index of t" in str(summary)


@pytest.mark.parametrize("options", [{}, {"dither": "floyd-steinberg"}, {"chunk_size": 64}])
@pytest.mark.parametrize("name", ["in.png", "in.tif"])
def test_each_frame_is_quantized_like_a_single_picture(tmp_path, name, options):
    photos = [make_photo(seed=seed) for seed in range(3)]
    first, *others = map(Image.fromarray, photos)
    first.save(tmp_path / name, save_all=True, append_images=others)
    kd.quantize(tmp_path / name, tmp_path / "out.zarr", 100, per_axis="t", **options)
    for index, frame in enumerate(open_xarray(tmp_path / "out.zarr").image):
        kd.quantize(photos[index], tmp_path / f"{index}.png", 100, **options)
        assert_array_equal(frame, Image.open(tmp_path / f"{index}.png").convert("RGB"))


def test_animation_may_have_more_colors_than_one_table_holds(tmp_path):
    first, second = (Image.fromarray(make_photo(seed=seed)) for seed in range(2))
    first.save(tmp_path / "in.png", save_all=True, append_images=[second])
    kd.quantize(tmp_path / "in.png", tmp_path / "out.png", 200, per_axis="frame")
    frames = read_frames(tmp_path / "out.png")
    assert [len(np.unique(f.reshape(90 * 130, -1), axis=0)) for f in frames] == [200, 200]


@pytest.mark.parametrize("chunk_size", [16, 2048])
def test_masked_and_uniform_indices(tmp_path, chunk_size):
    values, mask = TIME_LAPSE.copy(), np.ones(TIME_LAPSE.shape, np.uint8)
    values[2], mask[1], mask[2, :, :5] = 7, 0, 0
    options = {"per_axis": "t", "chunk_size": chunk_size}
    options["mask"] = save_time_lapse(tmp_path / "mask.ome.tif", mask)
    source = xr.DataArray(values, dims=DIMENSIONS)
    kd.segment(source, tmp_path / "a.ome.zarr", 3, **options)
    expected = np.where(values == 7, 1, CLASSES) * mask
    assert_array_equal(kd.open_image(tmp_path / "a.ome.zarr").squeeze(), expected)
    kd.quantize(source, tmp_path / "b.zarr", 3, **options)
    image = open_xarray(tmp_path / "b.zarr").image
    assert_array_equal(image.notnull(), mask)
    assert image[2].max() == 7


def test_inner_axis_and_pages_of_different_sizes(tmp_path):
    source = xr.DataArray(TIME_LAPSE, dims=DIMENSIONS).transpose("z", ...)
    kd.segment(source, tmp_path / "a.zarr", 3, per_axis="time")
    assert_array_equal(open_xarray(tmp_path / "a.zarr").labels, CLASSES.swapaxes(0, 1))
    with tifffile.TiffWriter(tmp_path / "in.tif") as file:
        file.write(TIME_LAPSE[0, 0])
        file.write(TIME_LAPSE[3, 0, :20])
    kd.segment(tmp_path / "in.tif", tmp_path / "b.zarr", 3, per_axis="page")
    output = open_xarray(tmp_path / "b.zarr")
    assert_array_equal(output.labels, CLASSES[0, 0])
    assert_array_equal(output.labels_2, CLASSES[3, 0, :20])


def test_job_file_selects_an_unnamed_axis_by_index(tmp_path):
    np.save(tmp_path / "in.npy", TIME_LAPSE)
    (tmp_path / "job.toml").write_text(
        "command = 'segment'\ninputs = ['in.npy']\noutput = 'out.zarr'\n"
        "n_clusters = 3\nchannel_axis = 'none'\nper_axis = 0\n"
    )
    run_cli_json("run", tmp_path / "job.toml")
    assert_array_equal(open_xarray(tmp_path / "out.zarr").labels, CLASSES)


@pytest.mark.parametrize("chunk_size", [32, 2048])
@pytest.mark.parametrize(
    "options",
    [{"smooth": 1}, {"min_bands": 1}, {"normalize": "l2"}, {"background": "dark"}, {"min_size": 9}],
)
def test_each_index_is_preprocessed_like_a_single_image(tmp_path, options, chunk_size):
    values = np.stack([make_photo(40, 50, dtype="uint16", seed=t) >> t for t in range(2)])
    values[1, :9, :, 0] = 0
    options = {"n_clusters": 3, "nodata": 0, "chunk_size": chunk_size, **options}
    summary = kd.segment(values, tmp_path / "out.zarr", per_axis="t", **options)
    expected_sse = 0
    for index, labels in enumerate(open_xarray(tmp_path / "out.zarr").labels):
        output = tmp_path / f"{index}.zarr"
        expected_sse += kd.segment(values[index], output, **options).sse
        assert_array_equal(labels, open_xarray(output).labels)
    assert summary.sse == pytest.approx(expected_sse)


def test_archive_fits_each_input_and_reports_one_without_the_axis(tmp_path):
    save_time_lapse(tmp_path / "in" / "a.ome.tif")
    save_time_lapse(tmp_path / "in" / "b.ome.tif", TIME_LAPSE[:2] * 5)
    arguments = "segment", tmp_path / "in", "-o", tmp_path / "out", "-k", "3", "--per-axis", "t"
    assert run_cli_json(*arguments)["done"] == 2
    outputs = sorted((tmp_path / "out").glob("*.tif"))
    for output, expected in zip(outputs, (CLASSES, CLASSES[:2]), strict=True):
        assert_array_equal(tifffile.imread(output), expected)
    save_image(tmp_path / "in" / "c.png", make_photo())
    summary = kd.segment(tmp_path / "in", tmp_path / "out", 3, per_axis="t")
    assert summary.skipped == 2
    assert "has no axis 't'" in summary.failures[str(tmp_path / "in" / "c.png")]
    with pytest.raises(kd.OutputError, match="per_axis was t"):
        kd.segment(tmp_path / "in", tmp_path / "out", 3, per_axis="z")


@pytest.mark.parametrize(("stage", "expected_fit_count"), [("Fitting", 3), ("Writing", 0)])
def test_interrupted_run_keeps_its_palettes(tmp_path, monkeypatch, stage, expected_fit_count):
    def interrupt(current_stage, *_):
        if current_stage == stage:
            raise KeyboardInterrupt

    def count_fit(*arguments):
        fits.append(arguments)
        return kd.api.fit_sources(*arguments)

    monkeypatch.setattr(checkpoint, "_MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_MAX_SAVE_TIME_FRACTION", np.inf)
    arguments = save_time_lapse(tmp_path / "in.ome.tif"), tmp_path / "out.zarr", 3
    options, fits = {"per_axis": "t", "chunk_size": 16}, []
    with pytest.raises(KeyboardInterrupt):
        kd.segment(*arguments, **options, progress=interrupt)
    monkeypatch.setattr(axis_fit, "fit_sources", count_fit)
    assert kd.segment(*arguments, **options).valid_pixels == CLASSES.size
    assert len(fits) == expected_fit_count
    assert_array_equal(open_xarray(tmp_path / "out.zarr").labels, CLASSES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_axis": "x"}, "no axis 'x'.*one of: t, z"),
        ({"per_axis": "x", "dry_run": True}, "no axis 'x'"),
        ({"per_axis": "t", "palette": [[0], [9]]}, "`palette` and `per_axis`"),
        ({"per_axis": "t", "class_table": "a.csv"}, "`class_table` needs one palette"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, message):
    with pytest.raises(kd.KMeansDaskError, match=message):
        kd.segment(save_time_lapse(tmp_path / "in.ome.tif"), tmp_path / "out.zarr", **options)
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [32, 70])
def test_cluster_gives_the_same_classes(tmp_path, dask_cluster, chunk_size):
    array, path = xr.DataArray(TIME_LAPSE, dims=DIMENSIONS), save_time_lapse(tmp_path / "a.ome.tif")
    options = {"chunk_size": chunk_size, "scheduler_file": dask_cluster.scheduler_file}
    for index, source in enumerate((path, array, kd.open_image(path, masked=True))):
        kd.segment(source, output := tmp_path / f"{index}.zarr", 3, per_axis="t", **options)
        assert_array_equal(open_xarray(output).labels, CLASSES)
