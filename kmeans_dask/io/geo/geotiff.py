"""Convert between GeoTIFF tags and `Georeference`."""

import functools
import importlib.util
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tifffile

from kmeans_dask.io.geo.crs import get_meters_per_unit, is_geographic
from kmeans_dask.io.geo.tiff_tags import ASCII, DOUBLE, SHORT, Tag, make_tag
from kmeans_dask.io.metadata import Georeference, Transform

_PIXEL_SCALE_TAG, _TIEPOINT_TAG, _TRANSFORMATION_TAG, _RPC_TAG = 33550, 33922, 34264, 50844
_KEY_DIRECTORY_TAG, _DOUBLE_PARAMS_TAG, _ASCII_PARAMS_TAG = 34735, 34736, 34737
_TRANSFORM_TAGS = (_PIXEL_SCALE_TAG, _TIEPOINT_TAG, _TRANSFORMATION_TAG)
_CRS_TAGS = (_KEY_DIRECTORY_TAG, _DOUBLE_PARAMS_TAG, _ASCII_PARAMS_TAG)
_MIN_VALUE_COUNTS = {
    _PIXEL_SCALE_TAG: ("ModelPixelScale", 2),
    _TIEPOINT_TAG: ("ModelTiepoint", 6),
    _TRANSFORMATION_TAG: ("ModelTransformation", 16),
}
_NON_DOUBLE_FIELD_TYPES = {_KEY_DIRECTORY_TAG: SHORT, _ASCII_PARAMS_TAG: ASCII}

_MODEL_TYPE_KEY, _RASTER_TYPE_KEY = 1024, 1025
_GEOGRAPHIC_CRS_KEY, _PROJECTED_CRS_KEY = 2048, 3072
_CITATION_KEY, _LINEAR_UNIT_KEY, _LINEAR_UNIT_SIZE_KEY = 3073, 3076, 3077
_PROJECTED_MODEL, _GEOGRAPHIC_MODEL, _USER_DEFINED = 1, 2, 32767
_PIXEL_IS_AREA, _PIXEL_IS_POINT = 1, 2
# By EPSG unit code: metre, foot, US survey foot and kilometre.
_METERS_PER_UNIT = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937, 9036: 1000.0}
_WKT_CITATION_PREFIX = "ESRI PE String = "  # The only convention for storing WKT in a GeoTIFF.
_PLACEHOLDER_TRANSFORM = (2, 0, 0, 0, -2, 0)  # rasterio warns about an identity transform.


def read_georeference(page: Any) -> Georeference | None:
    """Read the GeoTIFF and RPC tags of a tifffile page; return None if it has none."""
    tags = [
        make_geotiff_tag(code, value)
        for code in (*_TRANSFORM_TAGS, *_CRS_TAGS, _RPC_TAG)
        if (value := page.tags.valueof(code)) is not None
    ]
    if not tags:
        return None
    tag_values = _get_tag_values(tags)
    _check_transform_tags(tag_values)
    keys = _parse_geokeys(tag_values)
    is_geographic_model = keys.get(_MODEL_TYPE_KEY) == _GEOGRAPHIC_MODEL
    crs_code = keys.get(_GEOGRAPHIC_CRS_KEY if is_geographic_model else _PROJECTED_CRS_KEY, 0)
    epsg = int(crs_code) if 0 < crs_code < _USER_DEFINED else None
    wkt = unit_size = None
    if not is_geographic_model:
        unit_code = keys.get(_LINEAR_UNIT_KEY, 0)
        unit_size = _METERS_PER_UNIT.get(unit_code, keys.get(_LINEAR_UNIT_SIZE_KEY))
    # Most files state an EPSG code and a unit, and so need neither GDAL nor pyproj.
    if keys.keys() - {_RASTER_TYPE_KEY} and not (epsg and (is_geographic_model or unit_size)):
        wkt, gdal_unit_size = _decode_crs_with_gdal(
            tuple(tag for tag in tags if tag[0] in _CRS_TAGS)
        )
        wkt = wkt or str(keys.get(_CITATION_KEY, "")).partition(_WKT_CITATION_PREFIX)[2] or None
        unit_size = unit_size or gdal_unit_size or (get_meters_per_unit(epsg) if epsg else None)
    return Georeference(
        transform=_parse_transform(tag_values),
        epsg=epsg,
        wkt=wkt,
        tiff_tags=tuple(tags),
        meters_per_unit=unit_size,
    )


def make_geotiff_tag(code: int, value: Any) -> Tag:
    """Return the GeoTIFF or RPC tag `code`, in the field type that its specification requires."""
    return make_tag(code, _NON_DOUBLE_FIELD_TYPES.get(code, DOUBLE), value)


def get_geotiff_tags(geo: Georeference) -> Sequence[Tag]:
    """Return the original tags of `geo`, or else tags built from its transform and CRS."""
    return geo.tiff_tags or [
        *_make_transform_tags(geo.transform, 0),
        *make_crs_tags(geo.epsg, geo.wkt),
    ]


def replace_transform(geo: Georeference, transform: Transform) -> Georeference:
    """Return `geo` with `transform` and the matching tags."""
    tags = [tag for tag in get_geotiff_tags(geo) if tag[0] not in _TRANSFORM_TAGS]
    tags += _make_transform_tags(transform, _get_pixel_offset(_get_tag_values(tags)))
    return replace(geo, transform=transform, tiff_tags=tuple(tags))


def replace_control_points(geo: Georeference, points: Iterable[Sequence[float]]) -> Georeference:
    """Return `geo` with ground control `points`, each (column, row, x, y, z), and no transform."""
    tiepoints = [value for column, row, *xyz in points for value in (column, row, 0, *xyz)]
    tags = (make_tag(_TIEPOINT_TAG, DOUBLE, tiepoints), *make_crs_tags(geo.epsg, geo.wkt))
    return replace(geo, transform=None, tiff_tags=tags)


def replace_rpc(geo: Georeference, coefficients: Sequence[float]) -> Georeference:
    """Return `geo` with the rational polynomial (RPC) model `coefficients`, in tag order."""
    other_tags = (tag for tag in get_geotiff_tags(geo) if tag[0] != _RPC_TAG)
    return replace(geo, tiff_tags=(*other_tags, make_tag(_RPC_TAG, DOUBLE, coefficients)))


def shift_georeference(geo: Georeference, row: float, column: float) -> Georeference:
    """Return `geo` for a crop whose corner is at `row` and `column`."""
    if geo.transform:
        a, b, c, d, e, f = geo.transform
        x, y = c + a * column + b * row, f + d * column + e * row
        geo = replace_transform(geo, (a, b, x, d, e, y))
    tag_values = _get_tag_values(geo.tiff_tags)
    if _TIEPOINT_TAG in tag_values and not geo.transform:
        points = np.reshape(tag_values[_TIEPOINT_TAG], (-1, 6))
        tag_values[_TIEPOINT_TAG] = points - (column, row, 0, 0, 0, 0)
    if _RPC_TAG in tag_values:
        tag_values[_RPC_TAG] = rpc = np.array(tag_values[_RPC_TAG])
        rpc[2:4] -= (row, column)  # LINE_OFF, SAMP_OFF
    return replace(geo, tiff_tags=tuple(make_geotiff_tag(*item) for item in tag_values.items()))


def scale_georeference(geo: Georeference, y_factor: float, x_factor: float) -> Georeference:
    """Return `geo` for an overview whose pixels are `y_factor` by `x_factor` times as large."""
    if geo.transform:
        a, b, c, d, e, f = geo.transform
        geo = replace_transform(geo, (a * x_factor, b * y_factor, c, d * x_factor, e * y_factor, f))
    tag_values = _get_tag_values(geo.tiff_tags)
    if _TIEPOINT_TAG in tag_values and not geo.transform:
        offset = _get_pixel_offset(tag_values)
        points = np.reshape(tag_values[_TIEPOINT_TAG], (-1, 6)).astype(float)
        points[:, :2] = (points[:, :2] + offset) / (x_factor, y_factor) - offset
        tag_values[_TIEPOINT_TAG] = points
    if _RPC_TAG in tag_values:
        rpc = np.array(tag_values[_RPC_TAG])
        rpc[2:4] = (rpc[2:4] + 0.5) / (y_factor, x_factor) - 0.5  # LINE_OFF, SAMP_OFF
        rpc[7:9] /= (y_factor, x_factor)  # LINE_SCALE, SAMP_SCALE
        tag_values[_RPC_TAG] = rpc
    tags = (make_tag(code, field_type, tag_values[code]) for code, field_type, *_ in geo.tiff_tags)
    return replace(geo, tiff_tags=tuple(tags))


def make_crs_tags(epsg: int | None, wkt: str | None) -> list[Tag]:
    """Return the GeoKey tags of a CRS: GDAL's if available, or else a minimal set."""
    if not (epsg or wkt):
        return []
    # GDAL returns no keys for a projection that has no GeoTIFF code, such as Equal Earth.
    if _has_gdal() and (tags := _encode_crs_with_gdal(f"EPSG:{epsg}" if epsg else wkt)):
        return list(tags)
    # Each key maps to (tag that stores the value, or 0 for inline; count; value or offset).
    keys = {_RASTER_TYPE_KEY: (0, 1, _PIXEL_IS_AREA)}
    ascii_tags = []
    if epsg and epsg < _USER_DEFINED:
        is_geographic_crs = is_geographic(epsg)
        keys[_MODEL_TYPE_KEY] = (0, 1, _GEOGRAPHIC_MODEL if is_geographic_crs else _PROJECTED_MODEL)
        keys[_GEOGRAPHIC_CRS_KEY if is_geographic_crs else _PROJECTED_CRS_KEY] = (0, 1, epsg)
    elif wkt:
        citation = f"{_WKT_CITATION_PREFIX}{wkt}|"
        keys[_MODEL_TYPE_KEY] = (0, 1, _USER_DEFINED)
        keys[_CITATION_KEY] = (_ASCII_PARAMS_TAG, len(citation.encode()), 0)
        ascii_tags = [make_tag(_ASCII_PARAMS_TAG, ASCII, citation)]
    entries = [value for key in sorted(keys) for value in (key, *keys[key])]
    return [make_tag(_KEY_DIRECTORY_TAG, SHORT, [1, 1, 0, len(keys), *entries]), *ascii_tags]


def _has_gdal() -> bool:
    return importlib.util.find_spec("rasterio") is not None


def _get_tag_values(tags: Iterable[Tag]) -> dict[int, Any]:
    return {code: value for code, _, _, value in tags}


def _parse_geokeys(tag_values: Mapping[int, Any]) -> dict[int, Any]:
    """Return the value of each GeoKey by its ID; of an array, only the first element."""
    keys = {}
    directory = tag_values.get(_KEY_DIRECTORY_TAG, ())
    for start in range(4, len(directory) - 3, 4):
        key, tag_code, count, value_offset = directory[start : start + 4]
        if tag_code == 0:  # The value is stored inline.
            keys[key] = value_offset
        elif values := tag_values.get(tag_code, ())[value_offset : value_offset + count]:
            keys[key] = values.rstrip("|") if tag_code == _ASCII_PARAMS_TAG else values[0]
    return keys


def _get_pixel_offset(tag_values: Mapping[int, Any]) -> float:
    """Return 0.5 if the tags locate pixel centres (PixelIsPoint), or 0 if they locate corners."""
    return 0.5 if _parse_geokeys(tag_values).get(_RASTER_TYPE_KEY) == _PIXEL_IS_POINT else 0.0


def _check_transform_tags(tag_values: Mapping[int, Any]) -> None:
    for code, (name, min_count) in _MIN_VALUE_COUNTS.items():
        values = tag_values.get(code)
        if values is not None and (len(values) < min_count or not np.isfinite(values).all()):
            raise ValueError(f"its GeoTIFF tag {name} has the invalid value {values[:16]}")


def _parse_transform(tag_values: Mapping[int, Any]) -> Transform | None:
    tiepoints = tag_values.get(_TIEPOINT_TAG, ())
    pixel_scale = tag_values.get(_PIXEL_SCALE_TAG, (0,))
    if len(tiepoints) >= 6 and all(pixel_scale[:2]):
        column, row, _, x, y, _ = tiepoints[:6]
        a, e = pixel_scale[0], -abs(pixel_scale[1])
        b, c, d, f = 0.0, x - column * a, 0.0, y - row * e
    elif len(matrix := tag_values.get(_TRANSFORMATION_TAG, ())) == 16:
        a, b, _, c, d, e, _, f = matrix[:8]
    else:
        return None
    offset = _get_pixel_offset(tag_values)
    return a, b, c - offset * (a + b), d, e, f - offset * (d + e)


def _make_transform_tags(transform: Transform | None, pixel_offset: float) -> list[Tag]:
    if transform is None:
        return []
    a, b, c, d, e, f = transform
    x, y = c + pixel_offset * (a + b), f + pixel_offset * (d + e)
    if b == d == 0 and a > 0 > e:  # North up.
        return [
            make_tag(_PIXEL_SCALE_TAG, DOUBLE, [a, -e, 0]),
            make_tag(_TIEPOINT_TAG, DOUBLE, [0, 0, 0, x, y, 0]),
        ]
    return [make_tag(_TRANSFORMATION_TAG, DOUBLE, [a, b, 0, x, d, e, 0, y, 0, 0, 0, 0, 0, 0, 0, 1])]


@functools.lru_cache(maxsize=16)
def _decode_crs_with_gdal(crs_tags: tuple[Tag, ...]) -> tuple[str | None, float | None]:
    """Return the WKT and metres per unit of `crs_tags`. Only GDAL interprets arbitrary GeoKeys."""
    if not _has_gdal():
        return None, None
    import rasterio

    tags = (*_make_transform_tags(_PLACEHOLDER_TRANSFORM, 0), *crs_tags)
    extra_tags: Any = [
        (code, field_type, count, value.encode() if isinstance(value, str) else value, True)
        for code, field_type, count, value in tags
    ]
    tifffile.imwrite(buffer := io.BytesIO(), np.zeros((1, 1), np.uint8), extratags=extra_tags)
    with rasterio.MemoryFile(buffer.getvalue()) as memory_file, memory_file.open() as dataset:
        if not (crs := dataset.crs):
            return None, None
        return crs.to_wkt(), crs.linear_units_factor[1] if crs.is_projected else None


@functools.lru_cache(maxsize=16)
def _encode_crs_with_gdal(definition: str) -> tuple[Tag, ...]:
    """Return the GeoKey tags that GDAL writes for the CRS `definition`."""
    import rasterio

    transform = rasterio.Affine(*_PLACEHOLDER_TRANSFORM)
    with rasterio.MemoryFile() as memory_file:
        memory_file.open("GTiff", 1, 1, 1, definition, transform, "uint8").close()
        with tifffile.TiffFile(io.BytesIO(memory_file.read())) as file:
            tags = [tag for tag in file.pages.first.tags if tag.code in _CRS_TAGS]
            return tuple(make_tag(tag.code, tag.dtype, tag.value) for tag in tags)
