"""The image table, and the areas and volumes that it shares with the class table."""

import csv
import shutil

import numpy as np
import pandas as pd
import pyproj
import pytest
import tifffile
import xarray as xr
from PIL import Image
from rasterio.transform import Affine

import kmeans_dask as kd
from tests.end_to_end.readers import read_labels
from tests.end_to_end.samples import make_photo, run_cli_json, save_geotiff, save_image


def save_photos(directory, count=3):
    return [save_image(directory / f"{seed}.png", make_photo(seed=seed)) for seed in range(count)]


@pytest.mark.parametrize("per_image", [False, True])
def test_segment_rows_match_the_outputs(tmp_path, per_image):
    (tmp_path / "in").mkdir()
    scenes = {
        name: make_photo(band_count=2, dtype="uint16", seed=len(name)) for name in ("a", "bc")
    }
    for name, values in scenes.items():
        values[:20, :50] = 0
        scaling = {"scales": (2e-5, 1), "offsets": (-0.2, 0)}
        save_geotiff(tmp_path / "in" / f"{name}.tif", values, nodata=0, **scaling)
    options = {"per_image": per_image, "majority": 3, "image_table": tmp_path / "t.csv"}
    kd.segment(tmp_path / "in", tmp_path / "out", 3, **options)
    table = pd.read_csv(tmp_path / "t.csv")
    assert " ".join(table) == "input class name color pixels share area_m2 mean_1 mean_2"
    assert table["class"].tolist() == [1, 2, 3] * 2
    for row in table.to_dict("records"):
        name = row["input"].removeprefix(f"{tmp_path}/in/").removesuffix(".tif")
        [labels] = read_labels(path := tmp_path / "out" / f"{name}.tif")
        pixels = scenes[name][labels == row["class"]]
        assert (row["pixels"], row["area_m2"]) == (len(pixels), 100 * len(pixels))
        assert row["share"] == pytest.approx(len(pixels) / np.count_nonzero(labels))
        means = pixels.mean(axis=0) * (2e-5, 1) - (0.2, 0)
        assert [row["mean_1"], row["mean_2"]] == pytest.approx(means)
        with tifffile.TiffFile(path) as file:
            color = file.pages[0].colormap[:, row["class"]] >> 8
        assert row["color"] == "#{:02x}{:02x}{:02x}".format(*color)


def test_quantize_rows_count_the_written_colors(tmp_path):
    save_photos(tmp_path / "in", 2)
    save_image(tmp_path / "in" / "grey.png", make_photo(band_count=1))
    options = {"per_image": True, "dither": "ordered", "image_table": tmp_path / "t.csv"}
    kd.quantize(tmp_path / "in", tmp_path / "out", 4, **options)
    table = pd.read_csv(tmp_path / "t.csv")
    assert table.mean_3.isna().tolist() == [False] * 8 + [True] * 4
    for path, rows in table.groupby("input"):
        colors = Image.open(path.replace("/in/", "/out/")).convert("RGB").getcolors()
        expected = {f"#{bytes(color).hex()}": count for count, color in colors}
        assert dict(zip(rows.color, rows.pixels, strict=True)) == expected


@pytest.mark.parametrize("options", [{}, {"per_axis": "t"}, {"chunk_size": 32}])
def test_time_lapse_has_a_volume_for_each_time_point(tmp_path, options):
    planes = [make_photo(40, 50, 1, "uint16", seed)[..., 0] for seed in range(6)]
    values = np.reshape(planes, (3, 2, 40, 50))
    metadata = {"axes": "TZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3}
    tifffile.imwrite(path := tmp_path / "in.ome.tif", values, metadata=metadata)
    if "per_axis" not in options:
        options = options | {"class_table": tmp_path / "classes.csv"}
    kd.segment(path, tmp_path / "out.zarr", 2, image_table=tmp_path / "t.csv", **options)
    labels = xr.open_zarr(tmp_path / "out.zarr", consolidated=False).labels.values
    table = pd.read_csv(tmp_path / "t.csv")
    assert " ".join(table) == "input t class name color pixels share volume_um3 mean_1"
    assert table.t.tolist() == [0, 0, 1, 1, 2, 2]
    for row in table.to_dict("records"):
        voxels = values[row["t"]][labels[row["t"]] == row["class"]]
        expected = [len(voxels), len(voxels) / 4000, len(voxels) * 0.75, voxels.mean()]
        names = ("pixels", "share", "volume_um3", "mean_1")
        assert [row[name] for name in names] == pytest.approx(expected)
    if "class_table" in options:
        volumes = pd.read_csv(options["class_table"]).volume_um3_per_stack
        assert volumes.tolist() == pytest.approx(table.groupby("class").volume_um3.mean().tolist())


def compute_geodesic_areas(crs, transform, shape):
    """Return the area of each pixel as that of the geodesic polygon through its corners."""
    crs = pyproj.CRS(crs)
    transformer = pyproj.Transformer.from_crs(crs, crs.geodetic_crs, always_xy=True)
    geod, areas = crs.get_geod(), np.empty(shape)
    for row, column in np.ndindex(shape):
        x, y = transform @ (column + np.array([0, 1, 1, 0]), row + np.array([0, 0, 1, 1]))
        areas[row, column] = abs(geod.polygon_area_perimeter(*transformer.transform(x, y))[0])
    return areas


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", Affine(0.02, 0, 10, 0, -0.03, 70)),
        ("EPSG:4326", Affine(0.02, 0.01, 10, 0.01, -0.02, -50)),
        ("EPSG:3857", Affine(2000, 0, 1e6, 0, -2000, 9e6)),
        ("EPSG:3395", Affine(2000, 0, 1e6, 0, 2000, -8e6)),
        ("+proj=merc +lat_ts=40 +lon_0=180 +R=6e6 +units=ft", Affine(5000, 0, 0, 0, -5000, 2e7)),
    ],
)
def test_areas_are_ground_areas_for_any_chunk_size(tmp_path, crs, transform):
    values = make_photo(40, 50, 1)
    values[:9, :20] = 0
    path = save_geotiff(tmp_path / "in.tif", values, nodata=0, crs=crs, transform=transform)
    for chunk_size in (16, 2048):
        tables = {
            name: tmp_path / f"{name}{chunk_size}.csv" for name in ("image_table", "class_table")
        }
        kd.segment(path, tmp_path / f"{chunk_size}.tif", 3, chunk_size=chunk_size, **tables)
    [labels] = read_labels(tmp_path / "16.tif")
    areas = compute_geodesic_areas(crs, transform, labels.shape)
    expected = np.bincount(labels.ravel(), areas.ravel())[1:]
    columns = [pd.read_csv(table).area_m2.tolist() for table in tmp_path.glob("*.csv")]
    assert columns == [columns[0]] * 4
    assert columns[0] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("suffix", ["zarr", "png"])
def test_global_grid_covers_the_ellipsoid(tmp_path, suffix):
    latitudes, longitudes = np.arange(-90.0, 91, 4), np.arange(0.0, 360, 4)
    values = np.broadcast_to(latitudes[:, None] > 0, (46, 90)).astype("float32")
    values[-1] = 2
    coordinates = {
        "lat": ("lat", latitudes, {"units": "degrees_north"}),
        "lon": ("lon", longitudes, {"units": "degrees_east"}),
    }
    xr.Dataset({"zone": (("lat", "lon"), values)}, coordinates).to_netcdf(tmp_path / "in.nc")
    kd.segment(tmp_path / "in.nc", tmp_path / f"out.{suffix}", 3, image_table=tmp_path / "t.csv")
    south, north, cap = pd.read_csv(tmp_path / "t.csv").area_m2
    assert (south, north + cap) == pytest.approx([510_065_621.724e6 / 2] * 2, rel=1e-8)
    assert cap == pytest.approx(np.pi * 223.4e3**2, rel=1e-3)


def test_table_is_added_later_and_covers_the_whole_output(tmp_path):
    paths, table = save_photos(tmp_path / "in"), tmp_path / "out" / "t.csv"
    kd.quantize(tmp_path / "in", tmp_path / "out", 2, per_image=True)
    with pytest.raises(kd.OutputError, match="`image_table` must cover all results"):
        kd.quantize(paths[:2], tmp_path / "out", 2, per_image=True, image_table=table)
    kd.quantize(tmp_path / "in", tmp_path / "out", 2, per_image=True, image_table=table)
    save_image(paths[0], np.zeros((5, 5, 3), np.uint8))
    assert kd.quantize(paths[:2], tmp_path / "out", 2, per_image=True).done == 1
    assert pd.read_csv(table).groupby("input").pixels.sum().tolist() == [25, 11700, 11700]


@pytest.mark.parametrize("name", ["in/0.png", "notes.csv", "out/0.png", "classes.csv"])
def test_table_never_replaces_another_file(tmp_path, name):
    [path] = save_photos(tmp_path / "in", 1)
    (tmp_path / "notes.csv").write_text("input,pixels,share,notes")
    content, tables = path.read_bytes(), {"class_table": tmp_path / "classes.csv"}
    with pytest.raises(kd.OutputError):
        kd.segment(tmp_path / "in", tmp_path / "out", 2, image_table=tmp_path / name, **tables)
    assert path.read_bytes() == content
    assert (tmp_path / "notes.csv").read_text() == "input,pixels,share,notes"


def test_fit_per_image_writes_only_the_table(tmp_path):
    paths, table = save_photos(tmp_path / "in"), tmp_path / "colors.csv"
    shutil.copy(paths[0], odd_path := tmp_path / "in" / 'a,"b";\n=é.png')
    assert run_cli_json("fit", tmp_path / "in", "--per-image", "-k", 3, "-o", table)["done"] == 4
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"in", "colors.csv"}
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert rows[-1]["input"] == str(odd_path).replace("\n", "\\n")
    palette = kd.fit(paths[1], 3)
    counts = np.bincount(palette.predict(paths[1]).ravel())
    assert [(row["color"], int(row["pixels"])) for row in rows[3:6]] == [
        (f"#{color.tobytes().hex()}", count)
        for color, count in zip(palette.colors, counts, strict=True)
    ]


def test_fit_per_image_resumes_and_follows_its_inputs(tmp_path):
    paths, table = save_photos(tmp_path / "in", 6), tmp_path / "colors.csv"

    def interrupt(stage, done, total, unit):
        if unit == "files" and done >= 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kd.fit_per_image(tmp_path / "in", table, 3, progress=interrupt)
    assert not table.exists()
    assert kd.fit_per_image(tmp_path / "in", table, 3).skipped >= 2
    content = table.read_bytes()
    assert kd.verify(table).exit_status == 0
    table.write_bytes(content + b"edited")
    assert kd.verify(table).changed == [str(table)]
    table.unlink()
    assert kd.verify(table).missing == [str(table)]
    assert kd.fit_per_image(paths[:2], table, 3).done == 0
    assert table.read_bytes() == content

    paths.pop().unlink()
    paths.pop().write_bytes(b"not an image")
    save_image(paths[0], np.zeros((5, 5, 3), np.uint8))
    summary = kd.fit_per_image(tmp_path / "in", table, 3, report=True)
    assert (summary.done, summary.skipped, summary.failed) == (1, 3, 1)
    assert pd.read_csv(table).groupby("input").pixels.sum().tolist() == [25, *[11700] * 3]
    with pytest.raises(kd.OutputError, match="n_clusters was 3"):
        kd.fit_per_image(paths, table, 2)
    assert kd.fit_per_image(paths[1:], table, 2, overwrite=True).done == 3
    assert len(pd.read_csv(table)) == 6


def test_fit_per_image_is_the_same_for_chunked_files_and_arrays(tmp_path):
    values = make_photo()
    tifffile.imwrite(path := tmp_path / "in.tif", values, tile=(32, 32))
    kd.fit_per_image(path, tmp_path / "file.csv", 4, chunk_size=32)
    kd.fit_per_image(values, tmp_path / "array.csv", 4)
    file_table, array_table = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("file", "array"))
    assert file_table.drop(columns="input").equals(array_table.drop(columns="input"))
    assert not list(tmp_path.rglob("*.partial"))
    with pytest.raises(kd.UsageError, match=r"ends in \.csv"):
        kd.fit_per_image(path, tmp_path / "palette.json")


@pytest.mark.slow
def test_tables_from_a_cluster_equal_local_ones(tmp_path, dask_cluster):
    (tmp_path / "in").mkdir()
    grid = {"crs": "EPSG:4326", "transform": Affine(0.1, 0, 10, 0, -0.1, 70), "tiled": True}
    for seed, height in enumerate((40, 600)):
        save_geotiff(tmp_path / "in" / f"{seed}.tif", make_photo(height, 300, seed=seed), **grid)
    (legend := tmp_path / "legend.csv").write_text("class,name\n1,a\n2,b\n3,a\n")
    cluster_options = {"scheduler_file": dask_cluster.scheduler_file, "chunk_size": 64}
    for name, options in {"local": {}, "cluster": cluster_options}.items():
        table_options = {"legend": legend, "image_table": tmp_path / name / "classes.csv"}
        kd.segment(tmp_path / "in", tmp_path / name, 3, **table_options, **options)
        kd.fit_per_image(tmp_path / "in", tmp_path / name / "colors.csv", 3, **options)
    for name in ("classes.csv", "colors.csv"):
        assert (tmp_path / "cluster" / name).read_text() == (tmp_path / "local" / name).read_text()
