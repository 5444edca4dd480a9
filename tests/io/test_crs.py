import subprocess
import sys

import pyproj
import pytest
import rasterio

from kmeans_dask.io.geo.crs import get_wkt, is_geographic, is_mercator, parse_crs
from kmeans_dask.io.metadata import Georeference

DATUM_SHIFT = "+ellps=intl +towgs84=-87,-98,-121"


def make_wkt(definition, version="WKT1_GDAL"):
    return rasterio.CRS.from_user_input(definition).to_wkt(version=version)


@pytest.mark.parametrize("version", ["WKT1_GDAL", "WKT2_2019"])
@pytest.mark.parametrize(
    ("definition", "epsg", "meters_per_unit"),
    [
        ("EPSG:32633", 32633, 1),
        ("EPSG:2263", 2263, 1200 / 3937),
        ("EPSG:7415", 7415, 1),
        ("EPSG:4326", 4326, None),
        ("+proj=utm +zone=33 +datum=WGS84", None, 1),
        (f"+proj=laea +units=km {DATUM_SHIFT}", None, 1000),
    ],
)
def test_wkt_gives_its_declared_code_and_unit(definition, version, epsg, meters_per_unit):
    geo = parse_crs(wkt := make_wkt(definition, version))
    assert (geo.wkt, geo.epsg) == (wkt, epsg)
    assert geo.meters_per_unit == pytest.approx(meters_per_unit)


def test_wkt_with_a_datum_shift_keeps_its_code():
    datum_code = 'AUTHORITY["EPSG","6230"]'
    wkt = make_wkt("EPSG:23032").replace(datum_code, f"TOWGS84[-87,-98,-121,0,0,0,0],{datum_code}")
    assert "TOWGS84" in wkt
    assert parse_crs(wkt).epsg == 23032


@pytest.mark.parametrize(
    "text", ["EPSG:3035", "+init=epsg:3035", "http://www.opengis.net/def/crs/EPSG/0/3035"]
)
def test_epsg_code_is_parsed(text):
    assert parse_crs("unknown", text) == Georeference(epsg=3035)


def test_code_of_the_wkt_takes_precedence():
    assert parse_crs("EPSG:3035", make_wkt("EPSG:32633")).epsg == 32633


def test_invalid_definition_raises_unless_another_is_valid():
    assert parse_crs("PROJCS[", "EPSG:3035") == Georeference(epsg=3035)
    with pytest.raises(ValueError, match=r"'PROJCS\[' is not a valid CRS"):
        parse_crs("PROJCS[", "unknown")


@pytest.mark.parametrize("epsg", [32633, 2263, 4326, 4979, 4087])
def test_epsg_code_resolves_as_in_gdal(epsg):
    expected = rasterio.CRS.from_epsg(epsg)
    assert rasterio.CRS.from_wkt(get_wkt(Georeference(epsg=epsg))) == expected
    assert is_geographic(epsg) == expected.is_geographic


def test_unknown_epsg_code_has_no_wkt():
    assert get_wkt(Georeference(epsg=1)) is None


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ("+proj=merc +lon_0=7 +datum=WGS84", True),
        (f"+proj=merc {DATUM_SHIFT}", True),
        ("+proj=webmerc +lon_0=7 +datum=WGS84", True),
        ("+proj=tmerc +lon_0=7 +datum=WGS84", False),
        ("+proj=longlat +datum=WGS84", False),
    ],
)
def test_mercator_is_detected_from_wkt(definition, expected):
    assert is_mercator(Georeference(wkt=make_wkt(definition, "WKT2_2019"))) == expected


@pytest.mark.slow
def test_mercator_codes_match_the_epsg_database():
    for epsg in map(int, pyproj.get_codes("EPSG", "PROJECTED_CRS", allow_deprecated=True)):
        wkt = pyproj.CRS.from_epsg(epsg).to_wkt()
        assert is_mercator(Georeference(epsg=epsg)) == is_mercator(Georeference(wkt=wkt)), epsg


def test_epsg_code_needs_no_pyproj_import():
    script = (
        "import sys; from kmeans_dask.io.geo import crs;"
        "crs.is_mercator(crs.parse_crs('EPSG:32633')); print('pyproj' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
