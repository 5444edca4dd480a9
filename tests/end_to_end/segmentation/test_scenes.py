"""Satellite scenes, slides and data cubes keep their nodata, georeference and axes."""

import csv

import numpy as np
import pytest
import xarray as xr
import zarr
from affine import Affine
from ome_zarr_models.v05.image import Image as OmeImage

import kmeans_dask as kd
from kmeans_dask.errors import InputError
from tests.end_to_end.readers import (
    OUTPUT_FORMATS,
    find_nearest_centers,
    open_gdal,
    open_xarray,
    read_labels,
    read_zarr_values,
)
from tests.end_to_end.samples import (
    UTM_GEOREFERENCE,
    make_photo,
    save_geotiff,
    save_image,
    save_ome_zarr,
    save_zarr,
    snapshot_directory,
)
from tests.s3 import SECRET_KEY

NODATA_MASK = np.zeros((90, 130), bool)
NODATA_MASK[:40, :50] = NODATA_MASK[70, 100] = True


def save_scene_with_nodata(directory, nodata_source):
    """Return the path, the values, and the options that mark `NODATA_MASK` as nodata."""
    values = make_photo(band_count=5, dtype="float32" if nodata_source == "nan" else "int16")
    path = directory / "in.tif"
    if nodata_source in ("tag", "option", "nan"):
        values[NODATA_MASK, 2] = np.nan if nodata_source == "nan" else -9999
    save_geotiff(path, values, nodata=-9999 if nodata_source == "tag" else None)
    if nodata_source == "internal":
        with open_gdal(path, "r+") as scene:
            scene.write_mask(~NODATA_MASK)
    mask = save_image(directory / "mask.png", ~NODATA_MASK)
    return (
        path,
        values,
        {"option": {"nodata": -9999}, "file": {"mask": mask}}.get(nodata_source, {}),
    )


@pytest.mark.parametrize("nodata_source", ["tag", "option", "nan", "internal", "file"])
@pytest.mark.parametrize("chunk_size", [2048, 30])
def test_nodata_is_excluded_from_fit_and_preserved(tmp_path, nodata_source, chunk_size):
    path, values, options = save_scene_with_nodata(tmp_path, nodata_source)
    summary = kd.segment(path, tmp_path / "classes", 4, chunk_size=chunk_size, tol=0, **options)
    with open_gdal(tmp_path / "classes" / "in.tif") as result:
        assert (result.crs, result.transform, result.nodata) == (*UTM_GEOREFERENCE.values(), 0)
        assert len({result.colormap(1)[label] for label in range(1, 5)}) == 4
        labels = result.read(1)
    assert np.array_equal(
        labels, np.where(NODATA_MASK, 0, find_nearest_centers(values, summary.centers) + 1)
    )
    means = [values[labels == label].mean(axis=0, dtype=float) for label in range(1, 5)]
    assert np.allclose(summary.centers, means)
    assert np.array_equal(summary.palette.predict(path, **options), labels.astype(int) - 1)

    for name in ("out.tif", "out.zarr"):
        kd.quantize(path, tmp_path / name, 4, chunk_size=chunk_size, **options)
    with open_gdal(tmp_path / "out.tif") as result:
        assert np.array_equal(result.dataset_mask() == 0, NODATA_MASK)
    assert np.array_equal(
        open_xarray(tmp_path / "out.zarr").image.isnull().all("band"), NODATA_MASK
    )


def test_rgb_pixel_needs_any_valid_band_for_quantize_and_all_for_segment(tmp_path):
    values = make_photo()
    values[NODATA_MASK], values[-1] = 0, (0, 0, 255)
    path = save_geotiff(tmp_path / "in.tif", values, nodata=0, photometric="rgb")
    kd.quantize(path, tmp_path / "out.tif", 4)
    kd.segment(path, tmp_path / "classes.tif", 4)
    with open_gdal(tmp_path / "out.tif") as result:
        assert np.array_equal(result.dataset_mask() == 0, NODATA_MASK)
    assert np.array_equal(read_labels(tmp_path / "classes.tif")[0] == 0, (values == 0).any(axis=-1))


def test_saved_palette_restores_bands_and_standardization(tmp_path):
    values = make_photo(band_count=5, dtype="uint16") // np.array([1, 1000, 1, 1, 1], np.uint16)
    path, selected_bands = save_geotiff(tmp_path / "in.tif", values), values[..., [3, 1]]
    kd.fit(path, 5, bands=[4, 2], standardize=True).save(tmp_path / "palette.json")
    palette, std = kd.Palette.load(tmp_path / "palette.json"), selected_bands.std(axis=(0, 1))
    expected = find_nearest_centers(selected_bands / std, palette.centers / std)
    kd.segment(path, tmp_path / "out.tif", palette=tmp_path / "palette.json")
    assert np.array_equal(read_labels(tmp_path / "out.tif")[0], expected + 1)
    for image in (path, values, selected_bands):
        assert np.array_equal(palette.predict(image), expected)


@pytest.mark.parametrize("chunk_size", [2048, 25])
def test_stack_uses_given_band_order_on_finest_grid(tmp_path, chunk_size):
    paths, bands = [], []
    for name, step in (("B11", 2), ("B04", 1), ("B09", 6)):
        band = make_photo(60 // step, 72 // step, 1, "uint16", seed=step)
        grid = UTM_GEOREFERENCE["transform"] @ Affine.scale(step)
        paths.append(save_geotiff(tmp_path / f"{name}.tif", band, transform=grid))
        bands.append(band.repeat(step, 0).repeat(step, 1))
    kd.fit(paths, 5, stack=True, chunk_size=chunk_size).save(
        palette_path := tmp_path / "palette.json"
    )
    kd.segment(paths, tmp_path / "out.tif", palette=palette_path, chunk_size=chunk_size)
    palette = kd.Palette.load(palette_path)
    expected = find_nearest_centers(np.dstack(bands), palette.centers)
    with open_gdal(tmp_path / "out.tif") as result:
        assert result.transform == UTM_GEOREFERENCE["transform"]
        assert np.array_equal(result.read(1), expected + 1)
    assert np.array_equal(palette.predict(paths), expected)

    shifted = UTM_GEOREFERENCE["transform"] @ Affine.translation(0.5, 0)
    misaligned = save_geotiff(tmp_path / "B02.tif", bands[0], transform=shifted)
    with pytest.raises(InputError, match=r"B02\.tif"):
        kd.segment([*paths, misaligned], tmp_path / "rejected.tif", stack=True)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 30, "majority": 5}])
def test_class_table_matches_output_in_physical_units(tmp_path, options):
    values = make_photo(band_count=2, dtype="uint16")
    values[NODATA_MASK] = 0
    path = save_geotiff(tmp_path / "in.tif", values, nodata=0, scales=(-2e-5, 1), offsets=(-0.2, 0))
    kd.segment(path, tmp_path / "out.tif", 4, class_table=tmp_path / "table.csv", **options)
    [labels] = read_labels(tmp_path / "out.tif")
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert len(rows) == 4
    for label, row in enumerate(rows, 1):
        band = values[labels == label, 0] * -2e-5 - 0.2
        expected = [
            band.size,
            band.size / (~NODATA_MASK).sum(),
            band.size * 100,
            band.mean(),
            band.std(),
        ]
        names = ("pixels", "share", "area_m2", "mean_1", "std_1")
        assert np.allclose([float(row[name]) for name in names], expected)


def make_volume():
    return np.stack([make_photo(50, 70, 2, "uint16", seed) for seed in range(3)])


@pytest.mark.parametrize("level", [0, 1])
def test_slide_keeps_z_axis_and_scale_at_any_level(tmp_path, level):
    values = make_volume()
    path = save_ome_zarr(tmp_path / "in.ome.zarr", np.moveaxis(values, -1, 0))
    summary = kd.segment(path, tmp_path / "out", 4, level=level, chunk_size=40)
    output, step = tmp_path / "out" / "in.ome.zarr", 2**level
    assert np.array_equal(
        read_labels(output), find_nearest_centers(values[:, ::step, ::step], summary.centers) + 1
    )
    finest = zarr.open_group(output, mode="r").attrs["ome"]["multiscales"][0]["datasets"][0]
    assert finest["coordinateTransformations"][0]["scale"][-3:] == [2, step / 2, step / 2]


def test_attach_adds_labels_and_changes_nothing_else(tmp_path):
    values = make_volume()
    path = save_ome_zarr(tmp_path / "in.ome.zarr", np.moveaxis(values, -1, 0))
    before = snapshot_directory(path)
    summary = kd.segment(path, n_clusters=4, attach="tissue", chunk_size=40)
    kd.segment(path, n_clusters=2, attach="coarse")
    labels = OmeImage.from_zarr(zarr.open_group(path, mode="r")).labels
    assert labels.ome_attributes.labels == ["tissue", "coarse"]
    written = zarr.open_array(path / "labels" / "tissue" / "0", mode="r")[:].squeeze()
    assert np.array_equal(written, find_nearest_centers(values, summary.centers) + 1)
    after = snapshot_directory(path).items()
    assert {
        file: data for file, data in after if "labels" not in file.relative_to(path).parts
    } == before


def test_cube_keeps_coordinates_and_requires_variable(tmp_path):
    values, days = make_volume()[..., 0], np.arange("2024-01-01", "2024-01-04", dtype="M8[D]")
    coordinates = {"time": days, "lat": np.linspace(60, 11, 50), "lon": np.linspace(0, 69, 70)}
    cube = xr.Dataset({name: (list(coordinates), values) for name in ("ice", "snow")}, coordinates)
    cube.to_zarr(tmp_path / "in.zarr", consolidated=False)
    with pytest.raises(InputError, match="`variable`: ice, snow"):
        kd.segment(tmp_path / "in.zarr", tmp_path / "rejected.zarr", 3)
    for index, source in enumerate((tmp_path / "in.zarr", cube, cube.chunk(time=1))):
        summary = kd.segment(source, output := tmp_path / f"{index}.zarr", 3, variable="snow")
        expected = cube.snow.copy(data=find_nearest_centers(values[..., None], summary.centers))
        xr.testing.assert_equal(open_xarray(output).labels.reset_coords(drop=True), expected + 1)
        assert (summary.palette.predict(source, variable="snow") == expected.values).all()


def test_unnamed_array_requires_channel_axis(tmp_path):
    values = make_photo(band_count=6)
    path = save_zarr(tmp_path / "in.zarr", np.moveaxis(values, -1, 0))
    with pytest.raises(InputError, match="`channel_axis`"):
        kd.segment(path, tmp_path / "out.zarr", 3)
    summary = kd.segment(path, tmp_path / "out.zarr", 3, channel_axis=0)
    assert np.array_equal(
        read_labels(tmp_path / "out.zarr")[0], find_nearest_centers(values, summary.centers) + 1
    )
    kd.segment(path, tmp_path / "planes.zarr", 3, channel_axis="none")
    assert read_zarr_values(tmp_path / "planes.zarr").shape == (6, 90, 130, 1)


@pytest.mark.slow
@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_archive_is_read_from_and_written_to_s3(tmp_path, s3, format):
    directory, values = tmp_path / "in", make_photo()
    save_image(directory / "a b" / "é.png", values)
    save_geotiff(directory / "b.tif", values, tiled=True, blockxsize=32, blockysize=32)
    save_zarr(directory / "c.zarr", values, (64, 64))
    options = {"format": format, "chunk_size": 100}
    s3.drop_connection("GET", "b.tif")
    summary = kd.segment(s3.upload_path(directory), f"{s3.url}/out", 3, **options)
    assert (summary.done, summary.failed) == (3, 0)
    results = s3.download_path("out", tmp_path)
    for stem in ("a b/é", "b", "c"):
        [labels] = read_labels(results / f"{stem}.{format}")
        assert np.array_equal(labels, find_nearest_centers(values, summary.centers) + 1)
    assert not any(
        SECRET_KEY.encode() in data for data in snapshot_directory(results).values() if data
    )
    assert kd.segment(f"{s3.url}/in", f"{s3.url}/out", 3, **options).skipped == 3
