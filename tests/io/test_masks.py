"""Raster masks and areas of interest, compared with GDAL's resampling and rasterization."""

import json

import numpy as np
import pyproj
import pytest
import pyvips
import rasterio
import rasterio.features
import rasterio.warp
from affine import Affine
from PIL import Image

from kmeans_dask.errors import InputError, UsageError
from kmeans_dask.io.masks.template import expand_mask_path, normalize_mask_path
from kmeans_dask.io.readers import open_image
from kmeans_dask.io.sources import Scene
from kmeans_dask.settings import Settings
from tests.end_to_end.samples import UTM_GEOREFERENCE, save_geotiff, save_image
from tests.io.rasters import make_noise, read_pixels

SHAPE = (42, 66)
TRANSFORM = UTM_GEOREFERENCE["transform"]


@pytest.fixture
def scene(tmp_path):
    return save_geotiff(tmp_path / "scene.tif", np.ones((*SHAPE, 2), "uint16"))


def read_valid(image, mask, window_shape=(7, 11), **options):
    (raster,) = open_image(str(image), Settings.from_mapping({"mask": mask, **options}), "segment")
    return read_pixels(raster, window_shape, leading_step=1)[1]


def save_geojson(path, document, encoding="utf-8"):
    path.write_text(json.dumps(document), encoding)
    return path


def make_box(west, south, east, north):
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (TRANSFORM @ Affine.scale(2), (21, 33)),
        (TRANSFORM @ Affine.scale(6), (7, 11)),
        (TRANSFORM @ Affine.scale(1 / 3), (126, 198)),
        (TRANSFORM @ Affine.scale(66 / 46, 42 / 30), (30, 46)),
        (TRANSFORM @ Affine.translation(-7.2, -4.2), (60, 80)),
        (TRANSFORM @ Affine.translation(0, 42) @ Affine.scale(2, -2), (21, 33)),
    ],
    ids=["20m", "60m", "finer", "fractional", "larger", "south-up"],
)
@pytest.mark.parametrize("is_tiled", [False, True])
def test_mask_is_sampled_as_gdal_does(tmp_path, scene, transform, shape, is_tiled):
    values = make_noise((*shape, 1), "uint8", 9)
    tiling = {"tiled": True, "blockxsize": 16, "blockysize": 16} if is_tiled else {}
    mask = save_geotiff(tmp_path / "mask.tif", values, transform=transform, **tiling)
    expected, crs = np.zeros(SHAPE, "uint8"), UTM_GEOREFERENCE["crs"]
    rasterio.warp.reproject(
        values[..., 0], expected, transform, None, None, crs, None, TRANSFORM, crs
    )
    for window_shape in [(7, 11), SHAPE]:
        valid = read_valid(scene, mask, window_shape, mask_values="0,4-6")
        np.testing.assert_array_equal(valid, np.isin(expected, [0, 4, 5, 6]))


@pytest.mark.parametrize("shape", [(14, 22), (5, 9), (126, 198)])
def test_mask_without_georeference_is_stretched(tmp_path, scene, shape):
    values = make_noise(shape, "uint8", 1) * 255
    expected = Image.fromarray(values).resize(SHAPE[::-1], Image.Resampling.NEAREST)
    valid = read_valid(scene, save_image(tmp_path / "mask.png", values))
    np.testing.assert_array_equal(valid, np.asarray(expected) > 0)


@pytest.mark.parametrize(
    ("shape", "profile", "reason"),
    [
        (SHAPE, {"transform": TRANSFORM @ Affine.translation(1, 0)}, "bounds are .500010,"),
        ((21, 30), {"transform": TRANSFORM @ Affine.scale(2)}, "bounds"),
        (SHAPE, {"transform": TRANSFORM @ Affine.rotation(1)}, "rotated"),
        (SHAPE, {"crs": "EPSG:32634"}, "EPSG:32634"),
        ((41, 66), None, "66 x 41 and 66 x 42"),
        ((33, 21), None, "21 x 33 and 66 x 42"),
    ],
)
def test_mask_of_another_extent_is_rejected(tmp_path, scene, shape, profile, reason):
    values = np.ones((*shape, 1), "uint8")
    if profile:
        mask = save_geotiff(tmp_path / "mask.tif", values, **profile)
    else:
        mask = save_image(tmp_path / "mask.png", values)
    with pytest.raises(InputError, match=f"does not cover the extent of .*scene.tif.*{reason}"):
        read_valid(scene, mask)


@pytest.mark.parametrize("name", ["mask.png", "mask.gif", "mask.tif"])
def test_mask_values_are_color_table_indices(tmp_path, scene, name):
    image = Image.fromarray(indices := make_noise(SHAPE, "uint8", 5))
    image.putpalette([200, 10, 10] * 3 + [1, 2, 3] * 3)
    image.save(tmp_path / name, optimize=False)
    valid = read_valid(scene, tmp_path / name, mask_values=[1, 4])
    np.testing.assert_array_equal(valid, np.isin(indices, [1, 4]))


@pytest.mark.parametrize("name", ["mask.png", "mask.tif"])
def test_mask_values_of_a_bilevel_file_are_0_and_1(tmp_path, scene, name):
    Image.fromarray(bits := make_noise(SHAPE, bool, 1)).save(tmp_path / name)
    np.testing.assert_array_equal(read_valid(scene, tmp_path / name, mask_values=1), bits)


@pytest.mark.parametrize("bit_depth", [2, 4, 8])
def test_mask_values_of_a_grey_png_are_not_scaled(tmp_path, scene, bit_depth):
    values = make_noise((*SHAPE, 1), "uint8", 3)
    stored = values * np.uint8(255 // (2**bit_depth - 1))
    pyvips.Image.new_from_array(stored).copy(interpretation="b-w").pngsave(
        tmp_path / "mask.png", bitdepth=bit_depth, palette=False
    )
    assert (tmp_path / "mask.png").read_bytes()[24:26] == bytes([bit_depth, 0])
    valid = read_valid(scene, tmp_path / "mask.png", mask_values=[0, 2])
    np.testing.assert_array_equal(valid, np.isin(values[..., 0], [0, 2]))


def test_listed_value_is_valid_even_as_the_nodata_value(tmp_path, scene):
    values = make_noise((*SHAPE, 1), "uint16", 99)
    mask = save_geotiff(tmp_path / "mask.tif", values, nodata=0)
    np.testing.assert_array_equal(read_valid(scene, mask, mask_values="0-40"), values[..., 0] <= 40)


@pytest.mark.parametrize(
    ("band_count", "mask_values", "message"), [(3, 1, "single band"), (1, 300, "cannot hold")]
)
def test_mask_values_must_suit_the_mask(tmp_path, scene, band_count, mask_values, message):
    mask = save_geotiff(tmp_path / "mask.tif", np.ones((*SHAPE, band_count), "uint8"))
    with pytest.raises(InputError, match=message):
        read_valid(scene, mask, mask_values=mask_values)


@pytest.mark.parametrize(
    "options",
    [
        {"mask_values": 4},
        {"mask": "a.tif", "mask_values": "6-4"},
        {"mask": "a.tif", "mask_values": "cloud"},
        {"mask": "a.tif", "mask_values": [0.5]},
    ],
)
def test_invalid_mask_values_are_rejected(options):
    with pytest.raises(UsageError, match="`mask_values`"):
        Settings.from_mapping(options)


@pytest.mark.parametrize("seed", range(6))
def test_area_is_rasterized_as_gdal_does(tmp_path, seed):
    rng = np.random.default_rng(seed)
    transform = TRANSFORM @ Affine.rotation(17 * seed)
    scene = save_geotiff(tmp_path / "a.tif", np.ones((*SHAPE, 1), "uint8"), transform=transform)

    def make_ring(center, min_radius, max_radius):
        angles = np.linspace(0, 2 * np.pi, 15, endpoint=False)[:: rng.choice([-1, 1])]
        points = center + rng.uniform(min_radius, max_radius, 15) * np.exp(1j * angles)
        return [transform @ (point.real, point.imag) for point in (*points, points[0])]

    centers = rng.uniform(0, 66, 3) + 1j * rng.uniform(0, 42, 3)
    polygons = [
        {"type": "Polygon", "coordinates": [make_ring(center, 12, 25), make_ring(center, 3, 8)]}
        for center in centers
    ]
    geometries = rasterio.warp.transform_geom(UTM_GEOREFERENCE["crs"], "EPSG:4326", polygons)
    features = [{"type": "Feature", "geometry": geometry} for geometry in (*geometries, None)]
    area = save_geojson(tmp_path / "a.geojson", {"type": "FeatureCollection", "features": features})
    expected = rasterio.features.geometry_mask(polygons, SHAPE, transform, invert=True)
    assert 0 < expected.mean() < 1
    for window_shape in [(7, 11), SHAPE]:
        np.testing.assert_array_equal(read_valid(scene, area, window_shape), expected)


@pytest.mark.parametrize(
    ("crs", "transform", "boxes"),
    [
        ("EPSG:32633", Affine(9000, 0, 2e5, 0, -9000, 6.8e6), [(-170, -80, 170, 60)]),
        ("EPSG:32660", Affine(5000, 0, 6e5, 0, -5000, 2e5), [(179, 0, 180, 1), (-180, 0, -179, 1)]),
        ("EPSG:4326", Affine(360 / 66, 0, 0, 0, -4, 84), [(-60, -31, 40, 31)]),
        ("EPSG:3413", Affine(9e4, 0, -3e6, 0, -9e4, 2e6), [(-180, 80, 180, 90)]),
        ("EPSG:32633", TRANSFORM, [(-100, 10, -99, 11)]),
    ],
    ids=["continent", "antimeridian", "0-to-360", "pole", "disjoint"],
)
def test_area_edges_are_straight_in_longitude_and_latitude(tmp_path, crs, transform, boxes):
    values = np.ones((*SHAPE, 1), "uint8")
    scene = save_geotiff(tmp_path / "a.tif", values, crs=crs, transform=transform)
    document = {"type": "MultiPolygon", "coordinates": [[make_box(*box)] for box in boxes]}
    rows, columns = np.indices(SHAPE) + 0.5
    transformer = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    longitude, latitude = transformer.transform(*(transform @ (columns, rows)))
    longitude = (longitude + 180) % 360 - 180
    expected = np.any(
        [
            (west < longitude) & (longitude < east) & (south < latitude) & (latitude < north)
            for west, south, east, north in boxes
        ],
        axis=0,
    )
    valid = read_valid(scene, save_geojson(tmp_path / "a.geojson", document))
    np.testing.assert_array_equal(valid, expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_area_in_a_named_crs(tmp_path, scene, encoding):
    ring = [[x, y, 7] for x, y in make_box(500_100, 3_999_800, 500_300, 3_999_950)[:-1]]
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}
    document = {"type": "Polygon", "coordinates": [ring], "crs": crs}
    expected = np.zeros(SHAPE, bool)
    expected[5:20, 10:30] = True
    valid = read_valid(scene, save_geojson(tmp_path / "a.json", document, encoding))
    np.testing.assert_array_equal(valid, expected)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"type": "Point", "coordinates": [15, 36]}, "no Polygon"),
        ({"type": "Polygon"}, "lacks the member 'coordinates'"),
        ({"type": "Topology"}, "unknown type 'Topology'"),
        ({"type": "Polygon", "coordinates": [[[15, 36], [16, 36]]]}, "three or more positions"),
        ({"type": "Polygon", "coordinates": make_box(0, 0, 1, 1)}, "wrong type"),
        ({"type": "Polygon", "coordinates": [make_box(5e5, 4e6, 6e5, 5e6)]}, "not a longitude"),
    ],
)
def test_invalid_area_is_rejected(tmp_path, scene, document, message):
    with pytest.raises(InputError, match=f"a.geojson .*{message}"):
        read_valid(scene, save_geojson(tmp_path / "a.geojson", document))


def test_area_needs_a_georeferenced_image(tmp_path):
    document = {"type": "Polygon", "coordinates": [make_box(0, 0, 5, 5)]}
    image = save_image(tmp_path / "a.png", np.ones(SHAPE, "uint8"))
    with pytest.raises(InputError, match=r"a\.png has no CRS"):
        read_valid(image, save_geojson(tmp_path / "a.geojson", document))


@pytest.mark.parametrize(
    ("template", "source", "expected"),
    [
        ("{dir}/{stem}_mask.png", "/a/b.ome.tif", "/a/b_mask.png"),
        ("/masks/{stem}.png", "/a/{dir}.jpg", "/masks/{dir}.png"),
        ("{dir}/{stem}.png", Scene("/a/b.v2", ("/a/b.v2/B1.tif",)), "/a/b.v2/b.v2.png"),
        ("{dir}/SCL.tif", ("/a/B1.tif", "/a/B2.tif"), "/a/SCL.tif"),
        ("{dir}/../masks/{stem}.tif", "s3://bucket/a/b.tif", "s3://bucket/masks/b.tif"),
        ("{dir}/{stem}.png", "https://example.org/a/b.tif?c=d/e", "https://example.org/a/b.png"),
    ],
)
def test_template_is_expanded(template, source, expected):
    assert expand_mask_path(template, source) == expected


@pytest.mark.parametrize("template", ["masks/{name}.png", "masks/{dir}/a.png"])
def test_invalid_template_is_rejected(template):
    with pytest.raises(UsageError, match=r"\{dir\}"):
        normalize_mask_path(template)
