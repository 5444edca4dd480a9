"""The polygons of a GeoJSON file (RFC 7946), as directed edges."""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.errors import InputError
from kmeans_dask.io import storage
from kmeans_dask.io.raster import wrap_read_errors

_DEFAULT_CRS = "OGC:CRS84"


class Polygons(NamedTuple):
    edges: Array
    """Shape (edge, endpoint, xy). Exterior rings run counterclockwise, and holes clockwise."""
    crs: str


def is_geojson(location: str) -> bool:
    return location.partition("?")[0].lower().endswith((".geojson", ".json"))


def read_polygons(location: str) -> Polygons:
    """Read all polygons at `location`, or raise `InputError`. Points and lines have no area."""
    with wrap_read_errors(location):
        content = storage.read_bytes(location)
    try:
        return _parse_polygons(content)
    except KeyError as error:
        reason = f"an object lacks the member {error}"
    except (TypeError, AttributeError, IndexError) as error:
        reason = f"a member has the wrong type ({error})"
    except (ValueError, RecursionError) as error:
        reason = str(error).rstrip(".")
    raise InputError(f"The mask {location} is not a GeoJSON area of interest: {reason}.")


@functools.lru_cache(maxsize=1)  # Every input of a job may have the same mask.
def _parse_polygons(content: bytes) -> Polygons:
    document = json.loads(content)
    edges = [
        _make_ring_edges(ring, is_hole=index > 0)
        for polygon in _iter_polygons(document)
        for index, ring in enumerate(polygon)
    ]
    if not edges:
        raise ValueError("it has no Polygon or MultiPolygon")
    # RFC 7946 dropped the member `crs`, but GDAL and QGIS write it for other systems.
    crs = document["crs"]["properties"]["name"] if document.get("crs") else _DEFAULT_CRS
    return Polygons(np.concatenate(edges), str(crs))


def _iter_polygons(node: Any) -> Iterator[Any]:
    match node["type"] if node else None:
        case "FeatureCollection":
            for feature in node["features"]:
                yield from _iter_polygons(feature)
        case "GeometryCollection":
            for geometry in node["geometries"]:
                yield from _iter_polygons(geometry)
        case "Feature":
            yield from _iter_polygons(node["geometry"])
        case "MultiPolygon":
            yield from node["coordinates"]
        case "Polygon":
            yield node["coordinates"]
        case None | "Point" | "MultiPoint" | "LineString" | "MultiLineString":
            pass
        case unknown_type:
            raise ValueError(f"it has an object of the unknown type {unknown_type!r}")


def _make_ring_edges(ring: Any, *, is_hole: bool) -> Array:
    """Return the edges of `ring`, closed and in the direction that `Polygons` requires."""
    points = np.array([position[:2] for position in ring], np.float64)
    if points.shape[1:] != (2,) or len(points) < 3 or not np.isfinite(points).all():
        raise ValueError("a ring does not have three or more positions of two finite numbers")
    x, y = (points - points[0]).T
    if (x @ np.roll(y, -1) < y @ np.roll(x, -1)) != is_hole:  # The sign of the shoelace formula.
        points = points[::-1]
    return np.stack([points, np.roll(points, -1, axis=0)], axis=1)
