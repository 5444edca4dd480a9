"""Both commands on every file of the corpus, in every output format."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import pyvips
import tifffile
import xarray as xr
import zarr
from affine import Affine
from PIL import Image

import kmeans_dask as kd
from kmeans_dask.errors import InputError, KMeansDaskError
from kmeans_dask.io.writers import get_format_from_suffix
from tests.end_to_end import readers
from tests.end_to_end.readers import (
    OUTPUT_FORMATS,
    convert_to_rgba,
    find_nearest_centers,
    open_gdal,
    open_xarray,
    read_labels,
)

pytestmark = pytest.mark.slow

CORPUS = Path(os.environ.get("KMEANS_DASK_CORPUS", os.devnull))
# The array path and the band axis of each store.
ZARR_ARRAYS = {
    "6001240_labels_v0.5.zarr": ("2", 0),
    "bioformats2raw.zarr": ("0/0", 1),
    "blobs_image_v05.ome.zarr": ("0", 0),
    "sic_daily_sample.zarr.zip": ("sic_daily_sample.zarr/siconc", None),
    "tubhiswt4D_sub.zarr": ("0", 1),
    "xarray_dataset_3d.zarr": ("dataset", None),
    "xarray_pyramid.zarr": ("0/dataset", None),
}
# The band axis of each TIFF that contains measurements rather than colours.
MEASUREMENT_TIFFS = {
    "10ct_32bit_128.tiff": None,
    "16bit.s.tif": None,
    "8bit.s.tif": None,
    "multi-channel.ome.tif": 0,
    "rgb32f_bw.tiff": -1,
    "rgb32f_color.tiff": -1,
}


def list_corpus_files(*directories):
    return [
        f"{name}/{path.name}" for name in directories for path in sorted(CORPUS.glob(f"{name}/*"))
    ]


def run_for_all_formats(command, source, directory, n_clusters):
    """Return the summary and the output path by format, omitting unsupported PNG or OME-Zarr."""
    summary = command(source, directory / "default", n_clusters)
    [path] = (directory / "default").glob("[!.]*")
    outputs = {get_format_from_suffix(path.name): path}
    for format in (format for format in OUTPUT_FORMATS if format not in outputs):
        try:
            other = command(source, path := directory / f"result.{format}", n_clusters)
        except KMeansDaskError as error:
            if format in ("png", "ome.zarr") and "cannot store" in str(error):
                continue
            raise
        assert (other.centers.tolist(), other.sse) == (summary.centers.tolist(), summary.sse)
        outputs[format] = path
    if shutil.which("pngcheck") and "png" in outputs:
        subprocess.run(["pngcheck", "-q", outputs["png"]], check=True)
    return summary, outputs


def read_displayed_pixels(path):
    """Decode `path` with libvips, or with another library if libvips cannot."""
    if path.name == "12bit.cropped.tif":
        return tifffile.imread(path)[None, ..., None]
    if path.name == "tiff_tiled_planar_16bit_RGBa.tiff":
        return read_displayed_pixels(path.with_name("tiff_16bit_RGBa.tiff"))  # The same pixels.
    if "overviews" in path.name:
        return np.array(Image.open(path))[None]
    if path.suffix == ".bmp" or path.name.startswith("old-style"):
        return np.array(Image.open(path).convert("RGBA"))[None]
    return np.stack(readers.read_frames(path))


DISPLAY_IMAGES = list_corpus_files(
    "anim", "bmp", "exif", "jpeg", "kodak", "pngsuite", "scans", "tiff"
)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in DISPLAY_IMAGES
        if Path(name).name not in (*MEASUREMENT_TIFFS, "multipage.tiff")
    ],
)
def test_output_matches_displayed_input(corpus, tmp_path, name):
    pixels = read_displayed_pixels(corpus / name)
    source = convert_to_rgba(pixels)
    summary, outputs = run_for_all_formats(kd.quantize, corpus / name, tmp_path / "quantize", 40)
    displayed, *others = map(readers.read_colors, outputs.values())
    assert displayed.shape == source.shape
    assert all(np.array_equal(other, displayed) for other in others)
    for level in (0, 1):
        assert np.array_equal(displayed[..., 3] == level, source[..., 3] == level)
    # Decoders and colour engines differ slightly.
    reported_rmse = 10 ** (-summary.psnr / 20)
    assert np.sqrt(((displayed - source)[..., :3] ** 2).mean()) < 1.2 * reported_rmse + 0.012

    summary, outputs = run_for_all_formats(kd.segment, corpus / name, tmp_path / "segment", 3)
    labels, *others = map(read_labels, outputs.values())
    assert all(np.array_equal(other, labels) for other in others)
    assert np.array_equal(labels == 0, source[..., 3] == 0)
    colors = source[labels > 0][:, :3] / source[labels > 0][:, 3:]
    expected = find_nearest_centers(colors, summary.centers / summary.palette.format.white_level)
    assert (labels[labels > 0] == expected + 1).mean() > 0.95


def test_pages_of_different_sizes_are_preserved(corpus, tmp_path):
    path = corpus / "tiff" / "multipage.tiff"
    outputs = run_for_all_formats(kd.quantize, path, tmp_path / "quantize", 8)[1]
    for page, displayed in zip(
        readers.read_frames(path), readers.read_frames(outputs["tif"]), strict=True
    ):
        assert np.array_equal(displayed, page)
    outputs = run_for_all_formats(kd.segment, path, tmp_path / "segment", 3)[1]
    assert [page.shape[0] for page in readers.read_frames(outputs["tif"])] == [10, 10, 20]


def test_icc_profile_is_preserved(corpus, tmp_path):
    path = corpus / "jpeg" / "P3-sRGB-color-bars.jpg"
    outputs = run_for_all_formats(kd.quantize, path, tmp_path, 8)[1]
    images = (
        pyvips.Image.new_from_file(str(image_path))
        for image_path in (path, outputs["png"], outputs["tif"])
    )
    assert len({image.get("icc-profile-data") for image in images}) == 1


def read_with_gdal(path, any_band):
    """Return the colours or values with the band axis last, and the mask of valid pixels."""
    with open_gdal(path) as scene:
        interpretations = [interpretation.name for interpretation in scene.colorinterp]
        band_numbers = [
            number
            for number, interpretation in enumerate(interpretations, 1)
            if interpretation != "alpha"
        ]
        values = np.moveaxis(scene.read(band_numbers), 0, -1)
        masks = scene.read_masks(band_numbers) > 0
        valid = masks.any(axis=0) if any_band and "red" in interpretations else masks.all(axis=0)
        if interpretations == ["palette"]:
            colormap = np.array(list(scene.colormap(1).values()), np.uint8)[values[..., 0]]
            values, valid = colormap[..., :3], valid & (colormap[..., 3] > 0)
    return values, valid & np.isfinite(values).all(axis=-1)


def check_georeference(source, outputs):
    with open_gdal(source) as scene:
        georeference = scene.crs, scene.transform
    with open_gdal(outputs["tif"]) as result:
        assert (result.crs, result.transform) == georeference
        assert result.compression
        assert result.overviews(1) or max(result.shape) <= 256 or not result.crs
    dataset = open_xarray(outputs["zarr"])
    if georeference[0]:
        with open_gdal(
            f'ZARR:"{outputs["zarr"]}":/{"image" if "image" in dataset else "labels"}'
        ) as zarr_raster:
            assert zarr_raster.crs == georeference[0]
            assert Affine.almost_equals(zarr_raster.transform, georeference[1])


@pytest.mark.parametrize("name", list_corpus_files("geotiff"))
def test_output_preserves_georeference_and_nodata(corpus, tmp_path, name):
    if name.endswith("all-nodata.tif"):
        with pytest.raises(InputError, match="No pixel has data"):
            kd.segment(corpus / name, tmp_path / "out.tif")
        return
    subsample = (slice(None, None, 7),) * 2 if name.endswith("cog_cmap.tif") else ...
    values, valid = (array[subsample] for array in read_with_gdal(corpus / name, any_band=True))
    summary, outputs = run_for_all_formats(kd.quantize, corpus / name, tmp_path / "quantize", 8)
    check_georeference(corpus / name, outputs)
    written, output_valid = (
        array[subsample] for array in read_with_gdal(outputs["tif"], any_band=True)
    )
    assert np.array_equal(output_valid, valid)
    band_count = values.shape[-1]
    centers = summary.centers[:, :band_count]
    min_agreement = 0.98 if name.endswith("cogeo.tif") else 1  # JPEG decoders differ slightly.
    expected = centers[find_nearest_centers(values[valid], centers)]
    assert (written[valid][:, :band_count] == expected).mean() >= min_agreement
    for format in ("zarr", "ome.zarr"):
        stored = readers.read_zarr_values(outputs[format])[subsample]
        assert np.array_equal(stored[valid][:, :band_count], written[valid][:, :band_count])

    valid = read_with_gdal(corpus / name, any_band=False)[1][subsample]
    summary, outputs = run_for_all_formats(kd.segment, corpus / name, tmp_path / "segment", 4)
    check_georeference(corpus / name, outputs)
    expected = np.where(valid, find_nearest_centers(values, summary.centers) + 1, 0)
    labels, *others = (read_labels(path)[0][subsample] for path in outputs.values())
    assert (labels == expected).mean() >= min_agreement
    assert all(np.array_equal(other, labels) for other in others)


def read_measurements(path):
    """Return the stored values as floats with the band axis last, and NaN for nodata."""
    if path.name in MEASUREMENT_TIFFS:
        values, axis = tifffile.imread(path), MEASUREMENT_TIFFS[path.name]
    else:
        store = zarr.storage.ZipStore(path) if path.suffix == ".zip" else path
        name, axis = ZARR_ARRAYS[path.name]
        values = zarr.open_array(store, path=name, mode="r")[:]
        if axis is None:
            group, _, variable = name.rpartition("/")
            is_nodata = open_xarray(store, group=group or None, decode_times=False)[
                variable
            ].isnull()
            values = np.where(is_nodata, np.nan, values)
    return (values[..., None] if axis is None else np.moveaxis(values, axis, -1)).astype(float)


@pytest.mark.filterwarnings("ignore:Found an empty list of filters")
@pytest.mark.parametrize(
    "name", [*list_corpus_files("zarr"), *(f"tiff/{name}" for name in MEASUREMENT_TIFFS)]
)
def test_measurements_are_assigned_to_nearest_centers(corpus, tmp_path, name):
    values = read_measurements(corpus / name)
    valid = np.isfinite(values).all(axis=-1)
    summary, outputs = run_for_all_formats(kd.segment, corpus / name, tmp_path / "segment", 4)
    expected = np.where(valid, find_nearest_centers(values, summary.centers) + 1, 0)
    for format, path in outputs.items():
        # This map's latitudes ascend. PNG has no georeference, so its rows are written north up.
        row_step = -1 if (format, name) == ("png", "zarr/sic_daily_sample.zarr.zip") else 1
        labels = read_labels(path).reshape(expected.shape)
        assert np.array_equal(labels[..., ::row_step, :], expected)

    summary, outputs = run_for_all_formats(kd.quantize, corpus / name, tmp_path / "quantize", 8)
    expected = summary.centers[find_nearest_centers(values[valid], summary.centers)]
    with tifffile.TiffFile(outputs["tif"]) as file:
        series = file.series[0]
        tiff, colormap = series.asarray(), series.keyframe.colormap
        tiff = tiff if colormap is None else colormap[0].take(tiff) >> 8
        tiff = xr.DataArray(tiff, dims=list(series.axes))
    band_dims = [axis for axis in tiff.dims if axis in "CS"]
    arrays = [readers.read_zarr_values(outputs[format]) for format in ("zarr", "ome.zarr")]
    for written in (tiff.transpose(..., *band_dims).values, *arrays):
        assert np.array_equal(written.reshape(values.shape)[valid], expected)
