"""Interpret coordinate reference systems (CRS) that are given as an EPSG code or as WKT.

Importing pyproj takes about 0.1 s, so it is imported only to parse WKT or to query its database.
"""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kmeans_dask.io.metadata import Georeference

if TYPE_CHECKING:
    import pyproj

# Listed here because every segmentation of a projected image asks; a test compares it with pyproj.
_MERCATOR_EPSG_CODES = frozenset({
    2934, 3000, 3001, 3002, 3349, 3388, 3395, 3752, 3785, 3832, 3857, 3994, 5329, 5330, 5331, 5641,
    21100, 25700, 900913,
})  # fmt: skip
_MERCATOR_METHOD_PREFIXES = ("Mercator", "Popular Visualisation Pseudo Mercator")


def parse_crs(*definitions: str) -> Georeference:
    """Return a `Georeference`, without a transform, for alternative definitions of one CRS.

    A definition is anything that pyproj accepts; raise `ValueError` if none is valid. The first
    valid WKT is kept verbatim, and its own EPSG code takes precedence over the others.
    """
    epsg = next(filter(None, map(_parse_epsg_code, definitions)), None)
    # An EPSG code alone needs no pyproj.
    for text in [*filter(_is_wkt, definitions), *(() if epsg else definitions)]:
        if (crs := _load_crs(text)) is not None:
            return Georeference(
                epsg=_get_declared_epsg_code(crs) or epsg,
                wkt=text if _is_wkt(text) else crs.to_wkt(),
                meters_per_unit=get_meters_per_unit(text),
            )
    if epsg is None:
        raise ValueError(f"{definitions[0][:80]!r} is not a valid CRS")
    return Georeference(epsg=epsg)


def convert_grid_mapping(attributes: Mapping[str, Any], meters_per_unit: float) -> str:
    """Return the WKT of CF grid mapping parameters, for coordinates of `meters_per_unit`."""
    import pyproj

    name = attributes["grid_mapping_name"]
    try:
        # CF states these in the unit of the coordinates, and pyproj takes them in metres.
        offsets = {
            key: float(attributes[key]) * meters_per_unit
            for key in ("false_easting", "false_northing")
            if key in attributes
        }
        return pyproj.CRS.from_cf({**attributes, **offsets}).to_wkt()
    except KeyError as error:
        raise ValueError(f"its grid mapping {name!r} lacks {error}") from error
    except (pyproj.exceptions.CRSError, TypeError) as error:
        raise ValueError(f"its grid mapping {name!r} is invalid ({error})") from error


def get_satellite_height(definition: int | str) -> float | None:
    """Return the height in metres of a geostationary projection; None for any other CRS."""
    crs = _load_crs(definition)
    return crs.to_cf().get("perspective_point_height") if crs else None


def get_wkt(geo: Georeference) -> str | None:
    """Return `geo.wkt`, or else the WKT of `geo.epsg`; None if the CRS is unknown."""
    if geo.wkt or not geo.epsg or (crs := _load_crs(geo.epsg)) is None:
        return geo.wkt
    from pyproj.exceptions import CRSError

    try:
        return crs.to_wkt("WKT1_GDAL", output_axis_rule=True)  # As GDAL writes it.
    except CRSError:  # WKT 1 cannot express every CRS, such as a 3-D geographic one.
        return crs.to_wkt()


def get_meters_per_unit(definition: int | str) -> float | None:
    """Return the unit length of an EPSG code or WKT; None unless it is a known projected CRS."""
    crs = _load_crs(definition)
    return crs.axis_info[0].unit_conversion_factor if crs and crs.is_projected else None


def is_geographic(definition: int | str) -> bool:
    """Return whether an EPSG code or WKT is a known CRS of latitude and longitude."""
    crs = _load_crs(definition)
    return crs is not None and crs.is_geographic


def is_mercator(geo: Georeference) -> bool:
    """Return whether `geo` is in a normal Mercator projection, which does not preserve area.

    At latitude 60, its areas are four times those on the ground.
    """
    if geo.epsg in _MERCATOR_EPSG_CODES:
        return True
    if geo.epsg or not geo.wkt or (crs := load_horizontal_crs(geo.wkt)) is None:
        return False
    projection = crs.coordinate_operation
    return projection is not None and projection.method_name.startswith(_MERCATOR_METHOD_PREFIXES)


def load_horizontal_crs(definition: int | str) -> pyproj.CRS | None:
    """Return the two-dimensional part of an EPSG code or WKT; None if it is unknown."""
    crs = _load_crs(definition)
    return None if crs is None else _get_horizontal_crs(crs)


@functools.lru_cache(maxsize=16)
def _load_crs(definition: int | str) -> pyproj.CRS | None:
    """Return the CRS of an EPSG code or WKT; None if the code is unknown or the WKT invalid."""
    import pyproj

    try:
        return pyproj.CRS(definition)
    except pyproj.exceptions.CRSError:
        return None


def _is_wkt(text: str) -> bool:
    keyword, bracket, _ = text.partition("[")
    return bool(bracket) and keyword.strip().isidentifier()


def _parse_epsg_code(text: str) -> int | None:
    """Return the code of a text that ends in `EPSG:32633` or `EPSG/0/32633`."""
    authority, _, code = text.upper().replace("/0/", ":").rpartition(":")
    return int(code) if authority.endswith("EPSG") and code.isdecimal() else None


def _get_declared_epsg_code(crs: pyproj.CRS) -> int | None:
    """Return the code that the WKT states. `to_epsg` would search for a similar CRS instead."""
    if crs.is_bound and crs.source_crs:  # WKT with a TOWGS84 node.
        crs = crs.source_crs
    identifier = crs.to_json_dict().get("id", {})
    return _parse_epsg_code(f"{identifier.get('authority')}:{identifier.get('code')}")


def _get_horizontal_crs(crs: pyproj.CRS) -> pyproj.CRS:
    """Return `crs` without its vertical component and its datum transformation."""
    if crs.is_bound and crs.source_crs:
        return _get_horizontal_crs(crs.source_crs)
    return _get_horizontal_crs(crs.sub_crs_list[0]) if crs.is_compound else crs
